"""Remove the graph inputs of the columns that a model has dropped. Their fields always see a missing value."""

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from gradcast.export.graph import OnnxGraphBuilder, Tensor
from gradcast.export.inputs import get_input_name
from gradcast.features import FeatureEncoder


def remove_dropped_inputs(graph: OnnxGraphBuilder, encoder: FeatureEncoder) -> None:
    """Replace the inputs of each dropped column by missing values, with as many rows as another input has."""
    dropped = encoder.schema.columns.keys() - encoder.columns
    names = set(map(get_input_name, dropped))
    names |= {f"{name}.values" for name in dropped if encoder.schema.columns[name].is_weighted}
    removed = [graph.inputs.pop(name) for name in sorted(names & graph.inputs.keys())]
    consumer_count = len(graph.nodes)
    for value in removed:
        _add_missing_values(graph, value)
    graph.nodes = graph.nodes[consumer_count:] + graph.nodes[:consumer_count]  # producers precede their consumers


def _add_missing_values(graph: OnnxGraphBuilder, value: ValueInfoProto) -> None:
    tensor_type = value.type.tensor_type
    missing = np.array("", object)
    if tensor_type.elem_type != TensorProto.STRING:
        missing = np.array(np.nan, helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
    shape = graph.add_op("Shape", Tensor(next(iter(graph.inputs))), end=1)
    if trailing_dims := [dim.dim_value or 1 for dim in tensor_type.shape.dim[1:]]:
        shape = graph.add_op("Concat", shape, trailing_dims, axis=0)
    graph.nodes.append(helper.make_node("Identity", [graph.add_op("Expand", missing, shape)], [value.name]))
