"""Build an ONNX graph one operator at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NewType

import numpy as np
import onnx
from onnx import helper, numpy_helper

Tensor = NewType("Tensor", str)  # a tensor's name in the graph
OPSETS = {"": 20, "ai.onnx.ml": 4}  # the first with StringSplit, and with a LabelEncoder that takes tensors


class OnnxGraphBuilder:
    """Intermediate tensors have capitalized names, so they cannot collide with the lower-case input names."""

    def __init__(self) -> None:
        self.inputs: dict[str, onnx.ValueInfoProto] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add_input(self, name: str, element_type: int, description: str, *trailing_dims: str | int) -> Tensor:
        """Add a graph input of shape (rows, *trailing_dims)."""
        self.inputs[name] = helper.make_tensor_value_info(name, element_type, ("rows", *trailing_dims), description)
        return Tensor(name)

    def add_constant(self, value: Any) -> Tensor:
        """Add an initializer. A Python float becomes float32, and a Python int becomes int64."""
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"Constant_{len(self.constants)}"))
        return Tensor(self.constants[-1].name)

    def add_op(self, op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Add an operator and return its first output. Inputs that are not tensor names become constants."""
        return self.add_multi_output_op(2 if op_type == "StringSplit" else 1, op_type, *inputs, **attributes)[0]

    def add_multi_output_op(self, output_count: int, op_type: str, *inputs: Any, **attributes: Any) -> list[Tensor]:
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        outputs = [Tensor(f"{op_type}_{len(self.nodes)}_{index}") for index in range(output_count)]
        self.nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return outputs

    def map_tensors(self, function: Callable[[Tensor], Tensor], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Apply an elementwise `function` to several (rows, k) tensors. Its nodes and tables are added only once."""
        if not tensors:
            return {}
        widths = [self.add_op("Shape", tensor, start=1) for tensor in tensors.values()]
        split_sizes = self.add_op("Concat", *widths, axis=0)
        mapped = function(self.add_op("Concat", *tensors.values(), axis=1))
        outputs = self.add_multi_output_op(len(tensors), "Split", mapped, split_sizes, axis=1)
        return dict(zip(tensors, outputs, strict=True))

    def add_lookup(self, queries: Tensor, keys: Sequence[str] | np.ndarray, values: np.ndarray, default: int) -> Tensor:
        """Look `queries` up in a hash table from string or int64 `keys` to int64 `values`."""
        attributes: dict[str, Any] = (
            {"keys_tensor": numpy_helper.from_array(keys)} if isinstance(keys, np.ndarray) else {"keys_strings": keys}
        )
        attributes["values_tensor"] = numpy_helper.from_array(values)
        attributes["default_tensor"] = numpy_helper.from_array(np.array([default], np.int64))
        return self.add_op("LabelEncoder", queries, domain="ai.onnx.ml", **attributes)

    def add_embedding_bags(self, table: np.ndarray, ids: dict[str, Tensor], weights: dict[str, Tensor]) -> Tensor:
        """Return (rows, fields, width): each field's row of `table`, or their weighted sum if it has `weights`."""
        constant, pooled = self.add_constant(table), []
        for name, field_ids in ids.items():
            table_rows = self.add_op("Gather", constant, field_ids)  # (rows, k, width)
            if name in weights:
                weighted_rows = self.add_op("Mul", table_rows, self.add_op("Unsqueeze", weights[name], [2]))
                table_rows = self.add_op("ReduceSum", weighted_rows, [1])
            pooled.append(table_rows)
        return self.add_op("Concat", *pooled, axis=1)

    def build_model(self, result: Tensor, output_name: str) -> onnx.ModelProto:
        """Return the model whose only output is `result`, one float per row."""
        output = helper.make_tensor_value_info(output_name, onnx.TensorProto.FLOAT, ["rows"])
        nodes = [*self.nodes, helper.make_node("Identity", [result], [output_name])]
        graph = helper.make_graph(nodes, "gradcast", list(self.inputs.values()), [output], self.constants)
        opsets = [helper.make_opsetid(domain, version) for domain, version in OPSETS.items()]
        return helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="gradcast")
