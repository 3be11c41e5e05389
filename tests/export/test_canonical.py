import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from gradcast import Settings
from gradcast.export.canonical import canonicalize_strings
from gradcast.export.graph import OnnxGraphBuilder
from gradcast.logs import read_rows

CELLS = [
    *("2024-02-29", "1899-12-31", "2400-03-01 00:00", "2024-07-01T12:34:56.789", "1969-12-31 23:59:59.5"),
    *("2024-03-10 02:30:00", "2024-11-03 01:30:00", "2024-03-01T12:00:00Z", "2024-03-01 12:00:00.000000+00:00"),
    *("2024-03-01T12:00:00+05:30", "2024-03-01T12:00:00-0930", "2024-03-01 12:00-03", "2024-03-01T12:00+0045"),
    *("2024-13-01", "1709294400", "never", "12:30:15", "9:30:00.000", "", "t", "F"),
]


@pytest.mark.parametrize("timezone", ["UTC", "America/New_York"])
def test_graph_converts_text_as_the_readers_do(timezone):
    settings = Settings(timezone=timezone, column_formats={"x": {"has_datetimes": True, "is_boolean": True}})
    graph = OnnxGraphBuilder()
    strings = graph.add_op("Unsqueeze", graph.add_input("x", TensorProto.STRING, ""), [1])
    model = graph.build_model(graph.add_op("Squeeze", canonicalize_strings(graph, strings, "x", settings), [1]), "y")
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.STRING
    session = onnxruntime.InferenceSession(model.SerializeToString())
    _, expected = next(read_rows([{"x": cell} for cell in CELLS], settings))
    assert session.run(None, {"x": np.array(CELLS, object)})[0].tolist() == expected["x"].to_list()
    assert session.run(None, {"x": np.array([], object)})[0].tolist() == []
