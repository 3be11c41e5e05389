"""The graph from tokens to ids to a probability, and the functions that export it."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from gradcast.config import normalize_column_name
from gradcast.engine import LogitAdjustment, Model
from gradcast.engine.mlp_layout import MlpParameters
from gradcast.engine.objective import MAX_LOGIT
from gradcast.errors import InputError
from gradcast.export.boosted import add_blend
from gradcast.export.dropped_columns import remove_dropped_inputs
from gradcast.export.graph import OnnxGraphBuilder, Tensor
from gradcast.export.inputs import add_field_inputs
from gradcast.features.column import Field
from gradcast.features.vocabulary import COUNT_COLUMN, Vocabulary
from gradcast.learner import Learner
from gradcast.native.hashing import GOLDEN_GAMMA
from gradcast.native.types import Float32Array, UInt64Array
from gradcast.persistence.state_file import write_atomically
from gradcast.policies.boosted.policy import SECOND_TRUNK, Boosted
from gradcast.sparse import BIAS_ID

MAX_BYTES = 2_000_000_000  # a protobuf message is limited to 2 GiB
type FieldTensors = dict[str, Tensor]  # by field name


def write_onnx(learner: Learner, out: str | Path, integers: Collection[str] = ()) -> onnx.ModelProto:
    """Write the model that `to_onnx` returns to a file, atomically.

    Args:
        learner: The trained learner.
        out: The output path. It must end in `.onnx`.
        integers: The categorical columns whose input type is int64 instead of string.

    Returns:
        The model that was written.

    Example:
        >>> import gradcast
        >>> learner = gradcast.Learner(time="time", label="label", model="fm", lr=0.1, policy="iu")
        >>> learner = learner.update(gradcast.simulate(periods=4, rows=200))
        >>> write_onnx(learner, "model.onnx", integers=["user"]).producer_name
        'gradcast'
    """
    if Path(out).suffix.lower() != ".onnx":
        raise InputError(f"{out}: the output path must end in .onnx")
    with write_atomically(Path(out)) as temporary_path:
        model = to_onnx(learner, integers)
        temporary_path.write_bytes(model.SerializeToString())
    return model


def to_onnx(learner: Learner, integers: Collection[str] = ()) -> onnx.ModelProto:
    """Convert the model that `learner` currently serves to ONNX, including its feature encoding.

    Args:
        learner: The trained learner.
        integers: The categorical columns whose input type is int64 instead of string.

    Returns:
        A model with one input per column, and the output `p`: the probability of each row.

    Example:
        >>> import gradcast
        >>> learner = gradcast.Learner(time="time", label="label", model="fm", lr=0.1, policy="iu")
        >>> learner = learner.update(gradcast.simulate(periods=4, rows=200))
        >>> [output.name for output in to_onnx(learner).graph.output]
        ['p']
    """
    encoder = learner.encoder
    policy = learner.policy.get_served_policy()
    model, adjustment = policy.served()
    if not encoder.fields:
        raise InputError("the model has no feature columns yet, so there is nothing to export; run `update` first")
    string_ids, _, string_bytes = encoder.token_strings.state_dict()
    bytes_per_id = 8 * model.settings.dim + 48 if isinstance(policy, Boosted) else 4 * model.settings.dim + 20
    byte_count = model.table_size * bytes_per_id + 12 * len(string_ids) + len(string_bytes)
    if byte_count > MAX_BYTES:
        raise InputError(
            f"the model would take {byte_count / 1e9:.1f} GB, and an ONNX file is limited to {MAX_BYTES / 1e9:.0f} GB; "
            "use `serve`, or train with a smaller --max-ids or --dim"
        )
    graph = OnnxGraphBuilder()
    op = graph.add_op
    integer_columns = [normalize_column_name(name) for name in ([integers] if isinstance(integers, str) else integers)]
    inputs = add_field_inputs(graph, encoder, integer_columns)
    remove_dropped_inputs(graph, encoder)
    if model.fields:  # a policy's model may lack the later fields, or all of them
        ids = _add_id_lookup(graph, encoder.vocabulary, encoder.fields[: len(model.fields)], inputs.tokens)
        logits = _add_logits(graph, model, adjustment, ids, inputs.weights)
        if isinstance(policy, Boosted):
            second_logits = None
            if policy.blend.weights[SECOND_TRUNK]:
                second_logits = _add_logits(graph, *policy.second_trunk.served(), ids, inputs.weights)
            logits = add_blend(graph, policy, logits, second_logits, ids, inputs)
    else:
        logits = op("Expand", model.get_linear_weights()[BIAS_ID], op("Shape", next(iter(graph.inputs)), end=1))
    # ONNX Runtime's Sigmoid is an approximation, which is too coarse for small click probabilities.
    inverse_odds = op("Exp", op("Neg", op("Clip", logits, -MAX_LOGIT, MAX_LOGIT)))
    exported = graph.build_model(op("Reciprocal", op("Add", inverse_odds, 1.0)), "p")
    onnx.helper.set_model_props(exported, {"policy": learner.settings.policy, "model": learner.settings.model})
    return exported


def _add_id_lookup(
    graph: OnnxGraphBuilder, vocabulary: Vocabulary, fields: list[Field], tokens: FieldTensors
) -> FieldTensors:
    """Map tokens to ids. All fields share one hash table, because a vocabulary key does not identify its field."""
    op = graph.add_op
    known_ids = np.flatnonzero(vocabulary.usage[: vocabulary.size, COUNT_COLUMN] >= vocabulary.min_count)
    keys = _invert_mix64(vocabulary.keys[known_ids]).view(np.int64)
    salted = {field.name: op("BitwiseXor", tokens[field.name], field.salt.view(np.int64)) for field in fields}
    if len(known_ids):
        ids = graph.map_tensors(partial(graph.add_lookup, keys=keys, values=known_ids, default=BIAS_ID), salted)
    else:
        ids = {name: op("Mul", tensor, 0) for name, tensor in salted.items()}
    is_unknown = {name: op("Equal", tensor, BIAS_ID) for name, tensor in ids.items()}
    return {field.name: op("Where", is_unknown[field.name], field.oov_index, ids[field.name]) for field in fields}


def _invert_mix64(keys: UInt64Array) -> UInt64Array:
    """Invert `native.hashing.mix64`, which recovers token XOR salt from a vocabulary key."""
    for shift, multiplier in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        keys = (keys ^ keys >> shift ^ keys >> 2 * shift) * np.uint64(pow(multiplier, -1, 2**64))
    return keys - GOLDEN_GAMMA


def _add_logits(
    graph: OnnxGraphBuilder, model: Model, adjustment: LogitAdjustment | None, ids: FieldTensors, weights: FieldTensors
) -> Tensor:
    """Return bias + Σ w + scale · (½ (‖Σ v‖² − Σ ‖v‖²) + tower(v)), for linear weights w and embeddings v."""
    op = graph.add_op
    parameters = model.get_parameters()
    linear_weights = adjustment.linear_weights[: model.table_size] if adjustment else parameters.linear_weights
    table = np.column_stack([parameters.embeddings, linear_weights])
    pooled = graph.add_embedding_bags(table, ids, weights)  # (rows, fields, dim + 1)
    embeddings, linear_terms = graph.add_multi_output_op(2, "Split", pooled, [model.settings.dim, 1], axis=2)
    squared_sum = op("ReduceSumSquare", op("ReduceSum", embeddings, [1]), [1, 2], keepdims=0)
    interaction = op("Mul", op("Sub", squared_sum, op("ReduceSumSquare", embeddings, [1, 2], keepdims=0)), 0.5)
    if len(parameters.tower):
        interaction = op("Add", interaction, _add_tower(graph, embeddings, model, parameters.tower))
    linear = op("Add", op("ReduceSum", linear_terms, [1, 2], keepdims=0), linear_weights[BIAS_ID])
    return op("Add", linear, op("Mul", interaction, float(adjustment.scale) if adjustment else 1.0))


def _add_tower(graph: OnnxGraphBuilder, embeddings: Tensor, model: Model, flat_weights: Float32Array) -> Tensor:
    """Return the tower's term of the logit, (rows,), given (rows, fields, dim) `embeddings`."""
    if model.settings.has_torch_tower:
        from gradcast.export.torch_tower import add_torch_tower  # FM and DeepFM are exported without torch

        return add_torch_tower(graph, embeddings, model, flat_weights)
    layers = MlpParameters(model.settings.hidden, model.settings.dim, len(model.fields)).get_layer_views(flat_weights)
    activations = graph.add_op("Flatten", embeddings)
    for index, (weights, bias) in enumerate(layers):
        inputs = graph.add_op("Relu", activations) if index else activations
        activations = graph.add_op("Gemm", inputs, weights.reshape(-1, len(bias)), bias)
    return graph.add_op("Squeeze", activations, [1])
