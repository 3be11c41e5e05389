"""Export a tower that is a torch module with `torch.onnx`, and insert it into the graph."""

import logging
import warnings

import onnx

from gradcast.engine import Model
from gradcast.errors import InputError, require_extra
from gradcast.export.graph import OPSETS, OnnxGraphBuilder, Tensor
from gradcast.native.types import Float32Array

with require_extra("torch", "exporting a torch tower"):
    import torch

    from gradcast.engine.torch_tower.template import build_template, load_tower_factory
with require_extra("export", "exporting a torch tower"):
    import onnxscript  # noqa: F401  (torch.onnx would import it only partway through an export)


def add_torch_tower(graph: OnnxGraphBuilder, embeddings: Tensor, model: Model, flat_weights: Float32Array) -> Tensor:
    """Return the tower's term of the logit, (rows,), given (rows, fields, dim) `embeddings`."""
    tower = onnx.compose.add_prefix(_export_module(model, flat_weights), "Tower_").graph
    inputs = graph.add_op("Slice", embeddings, [0], [model.tower_field_count], [1])
    graph.nodes += [onnx.helper.make_node("Identity", [inputs], [tower.input[0].name]), *tower.node]
    graph.constants += tower.initializer
    return graph.add_op("Reshape", tower.output[0].name, [-1])


def _export_module(model: Model, flat_weights: Float32Array) -> onnx.ModelProto:
    settings = model.settings
    template = build_template(load_tower_factory(settings), settings, model.tower_field_count)
    module = template.bind_weights(torch.tensor(flat_weights)).eval()
    example = (torch.zeros(3, model.tower_field_count, settings.dim),)
    shapes = ({0: torch.export.Dim("rows")},)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of each missing torchvision operator
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(module, example, dynamic_shapes=shapes, opset_version=OPSETS[""], verbose=False)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f'torch cannot export the model "{settings.model}": {reason}; use `serve`') from error
    assert program is not None
    exported = program.model_proto
    if exported.graph.input[0].type.tensor_type.shape.dim[0].dim_value:
        raise InputError(
            f'torch can export the model "{settings.model}" for one number of rows only; '
            "in its forward method, write embeddings.shape[0] in place of len(embeddings), or use `serve`"
        )
    for node in exported.graph.node:
        del node.metadata_props[:]  # stack traces, which contain the paths and lines of the user's code
    return exported
