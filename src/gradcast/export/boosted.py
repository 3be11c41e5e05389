"""The trees and the blend of the policy `boosted`."""

import numpy as np

from gradcast.export.graph import OnnxGraphBuilder, Tensor
from gradcast.export.inputs import FieldInputs
from gradcast.policies.boosted.policy import DIRECT_TREES, SECOND_TRUNK, Boosted
from gradcast.policies.boosted.tree_inputs import LATEST_PERIOD, MAX_VALUE
from gradcast.policies.boosted.trees import TreeEnsemble


def add_blend(
    graph: OnnxGraphBuilder,
    policy: Boosted,
    logits: Tensor,
    second_logits: Tensor | None,
    ids: dict[str, Tensor],
    inputs: FieldInputs,
) -> Tensor:
    """Return what `Boosted.refine_logits` does. `second_logits` is None if the second trunk has no weight."""
    op = graph.add_op
    differences = {SECOND_TRUNK: op("Sub", second_logits, logits)} if second_logits else {}
    if parts := policy.list_served_ensembles():
        matrix = _add_matrix(graph, policy, logits, ids, inputs)
        differences |= {part: _add_ensemble(graph, policy.ensembles[part], matrix) for part in parts}
    if DIRECT_TREES in differences:
        differences[DIRECT_TREES] = op("Sub", differences[DIRECT_TREES], logits)
    terms = [op("Mul", difference, float(policy.blend.weights[part])) for part, difference in differences.items()]
    return op("Sum", logits, *terms)


def _add_matrix(
    graph: OnnxGraphBuilder, policy: Boosted, logits: Tensor, ids: dict[str, Tensor], inputs: FieldInputs
) -> Tensor:
    """Return the matrix that `tree_inputs.build_columns` gives transposed."""
    op = graph.add_op
    logit_column = op("Unsqueeze", logits, [1])
    columns = [op("Expand", LATEST_PERIOD, op("Shape", logit_column)), logit_column]
    if field_ids := {name: ids[name] for name in (policy.model.fields[index] for index in policy.tree_fields)}:
        columns.append(op("Flatten", graph.add_embedding_bags(policy.get_id_table(), field_ids, inputs.weights)))
    if len(policy.fill_values):
        values = op("Slice", inputs.dense_features, [0], [len(policy.fill_values)], [1])
        columns.append(op("Where", op("IsNaN", values), policy.fill_values, op("Clip", values, -MAX_VALUE, MAX_VALUE)))
    return op("Concat", *columns, axis=1)


def _add_ensemble(graph: OnnxGraphBuilder, ensemble: TreeEnsemble, matrix: Tensor) -> Tensor:
    """A tree's nodes are its splits in order, followed by its leaves. Each node covers a range of leaves."""
    nodes, leaves = [], []
    for tree, (start, stop) in enumerate(zip(ensemble.split_offsets, ensemble.split_offsets[1:], strict=False)):
        leaf_ranges = ensemble.leaf_ranges[start:stop].tolist()
        leaf_numbers = range(len(leaf_ranges) + 1)
        covered = [(first, last) for first, _, last in leaf_ranges] + [(leaf, leaf + 1) for leaf in leaf_numbers]
        for node, (first, middle, last) in enumerate(leaf_ranges):
            children = covered.index((first, middle)), covered.index((middle, last))
            split = int(ensemble.features[start + node]), float(ensemble.thresholds[start + node])
            nodes.append((tree, node, "BRANCH_LEQ", *split, *children))
        for node, leaf in enumerate(leaf_numbers, len(leaf_ranges)):
            nodes.append((tree, node, "LEAF", 0, 0.0, 0, 0))
            leaves.append((tree, node, 0, float(ensemble.leaf_values[tree, leaf])))
    node_keys = "treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"
    attributes = {f"nodes_{key}": values for key, values in zip(node_keys, zip(*nodes, strict=True), strict=True)}
    leaf_keys = "treeids", "nodeids", "ids", "weights"
    attributes |= {f"target_{key}": values for key, values in zip(leaf_keys, zip(*leaves, strict=True), strict=True)}
    sums = graph.add_op("TreeEnsembleRegressor", matrix, domain="ai.onnx.ml", n_targets=1, **attributes)
    return graph.add_op("Squeeze", sums, np.array([1]))
