"""The exported graph computes the same bins, dense features, vectors and imputed values as the encoder."""

import numpy as np
import onnx
import polars as pl
import pytest

import gradcast
from gradcast.export import to_onnx
from gradcast.export.graph import OnnxGraphBuilder
from gradcast.export.inputs import add_field_inputs
from tests.export.onnx_runner import run_onnx
from tests.features.numeric_logs import COLUMNS, create_log


@pytest.fixture(scope="module")
def learner_and_rows():
    shape = {"day_count": 5, "rows_per_day": 2000}
    log = create_log("vector", dimension=3, **shape).drop("true_p").rename({"x": "vector"})
    log = log.with_columns(create_log(name, seed=1, **shape)["x"].alias(name) for name in COLUMNS)
    row_index = pl.int_range(pl.len())
    log = log.with_columns(
        count=pl.Series(np.random.default_rng(2).integers(0, 200, len(log))) + 60 * pl.col("y"),
        flag=row_index % 2 == 0,
        late=pl.when(pl.col("day") > 1).then(row_index % 7 / 2),
        late_tags=pl.when(pl.col("day") > 1).then(pl.format("a|{}", row_index % 3)),
        slots=pl.when((pl.col("day") > 0) & (row_index % 2 == 0)).then(pl.lit("1|2")).otherwise(pl.lit("3")),
    )
    learner = gradcast.Learner(time="day", label="y", policy="iu", lr=0.1, threads=1).update(
        log.filter(pl.col("day") < 4)
    )
    rows = log.tail(300).drop("day", "y")
    return learner, rows.with_columns(
        pl.when(row_index % 9 != index % 9).then(name).alias(name) for index, name in enumerate(rows.columns)
    )


@pytest.mark.parametrize("integers", [[], ["count", "view_count"]])
def test_predictions_match(learner_and_rows, integers):
    learner, rows = learner_and_rows
    model = to_onnx(learner, integers)
    onnx.checker.check_model(model, full_check=True)
    inputs = rows.with_columns(pl.col(integers).fill_null(1 - 2**63))
    np.testing.assert_allclose(run_onnx(model, inputs), learner.predict(rows), atol=1e-5)


def test_input_types(learner_and_rows):
    inputs = to_onnx(learner_and_rows[0]).graph.input
    types = {value.name: onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type) for value in inputs}
    expected = {"latitude": "FLOAT", "vector": "FLOAT", "epoch_time": "DOUBLE", "probability_near_1": "DOUBLE"}
    expected |= dict.fromkeys(("count", "view_count", "datetime"), "STRING")
    assert {name: types[name] for name in expected} == expected


def test_dense_features_match(learner_and_rows):
    learner, rows = learner_and_rows
    graph = OnnxGraphBuilder()
    flattened = graph.add_op("Reshape", add_field_inputs(graph, learner.encoder, ()).dense_features, [-1])
    model = graph.build_model(flattened, "p")
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "values"
    expected = learner.encoder.lookup_rows(rows, len(rows)).dense_features
    np.testing.assert_array_equal(run_onnx(model, rows), expected.ravel())
