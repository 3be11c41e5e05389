"""A table of every supported dtype scores the same through every format and entry point, whichever one trained."""

import asyncio
import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

import gradcast
from gradcast.export import to_onnx
from gradcast.serve import create_app
from tests.export.onnx_runner import run_onnx

DAY_COUNT, ROWS_PER_DAY, CANDIDATE_COUNT = 3, 200, 12
OPTIONS = {"time": "time", "label": "label", "model": "fm", "policy": "iu", "lr": 0.1, "threads": 1}
MOMENT = datetime(2020, 1, 1, 12, 30, 15)
# Column name → (dtype, function from a random integer in 0..19 to a value)
COLUMNS = {
    "int8": (pl.Int8, lambda n: n - 5),
    "int64": (pl.Int64, lambda n: 2**62 + n),
    "uint64": (pl.UInt64, lambda n: 2**63 + n),
    "float32": (pl.Float32, lambda n: n / 10),
    "float64": (pl.Float64, lambda n: 1.7**n / 1e6),
    "float_id": (pl.Float64, lambda n: 1e18 + n * 1e15),
    "decimal": (pl.Decimal(9, 2), lambda n: Decimal(n * 130) / 100),
    "boolean": (pl.Boolean, lambda n: n > 9),
    "letter": (pl.String, lambda n: "tf01x"[n % 5]),
    "^text.*$": (pl.String, lambda n: f'id "{n}"'),
    "category": (pl.Categorical, lambda n: f"c{n}"),
    "enum": (pl.Enum(["a", "b"]), lambda n: "ab"[n % 2]),
    "binary": (pl.Binary, lambda n: bytes([255, n])),
    "date": (pl.Date, lambda n: date(2020, 1, 1 + n)),
    "datetime_ms": (pl.Datetime("ms"), lambda n: MOMENT + timedelta(n, milliseconds=n)),
    "datetime_zoned": (pl.Datetime("ns", "Asia/Tokyo"), lambda n: MOMENT + timedelta(n)),
    "clock": (pl.Time, lambda n: time(n, 30)),
    "duration": (pl.Duration, lambda n: timedelta(seconds=n * 90.5)),
    "tags": (pl.List(pl.String), lambda n: [f"tag {index}" for index in range(n % 4)]),
    "ids": (pl.List(pl.Int64), lambda n: list(range(n, n + n % 3))),
    "vector": (pl.List(pl.Float64), lambda n: [n / 4, 1.0, -n / 8]),
    "array": (pl.Array(pl.Float32, 2), lambda n: [n / 3, 1 - n / 7]),
}


def create_table(row_count, rng):
    columns = {}
    for name, (dtype, create_value) in COLUMNS.items():
        values = [create_value(int(n)) if n < 20 else None for n in rng.integers(22, size=row_count)]
        columns[name] = pl.Series("", values, dtype)
    return pl.DataFrame(columns)


def format_cell(cell):
    """Return a value that JSON and CSV cannot hold as the text that Python programs write."""
    return cell.hex() if isinstance(cell, bytes) else str(cell)


def create_representations(table, directory):
    """Return `table` as each kind of input, by name."""
    directory.mkdir()
    rows = table.to_dicts()
    json_rows = json.loads(json.dumps(rows, default=format_cell))
    table.write_parquet(directory / "rows.parquet")
    (directory / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in json_rows))
    arrow_backed = table.to_pandas(use_pyarrow_extension_array=True)
    long_ids = {name: arrow_backed[name] for name in ("int64", "uint64")}  # NumPy would round them, having no null
    table.with_columns(pl.col("binary").bin.encode("hex")).write_ndjson(directory / "polars.jsonl")

    def write_csv(name, format_list, booleans, **options):
        def to_text(cell):
            if isinstance(cell, bool):
                return booleans[cell]
            return format_list(cell) if isinstance(cell, list) else None if cell is None else str(cell)

        text_rows = [{column: to_text(cell) for column, cell in row.items()} for row in json_rows]
        pl.DataFrame(text_rows, infer_schema_length=None).write_csv(directory / name, **options)
        return directory / name

    return {
        "polars": table,
        "parquet": directory / "rows.parquet",
        "csv": write_csv("python.csv", str, ("False", "True")),
        "postgres": write_csv("postgres.csv", lambda cell: f"{{{json.dumps(cell)[1:-1]}}}", "ft", null_value="\\N"),
        "jsonl": directory / "rows.jsonl",
        "polars_jsonl": directory / "polars.jsonl",
        "pandas": table.to_pandas().assign(**long_ids),
        "pandas_arrow": arrow_backed,
        "arrow": table.to_arrow(),
        "dicts": rows,
        "json": json_rows,
    }


@pytest.fixture(scope="module", params=[0])
def inputs(request, tmp_path_factory):
    """Return the representations of a log and of rows to score, and the learner that the Polars log gives."""
    rng, directory = np.random.default_rng(request.param), tmp_path_factory.mktemp("representations")
    days = pl.Series(np.repeat(np.arange(DAY_COUNT), ROWS_PER_DAY) + 19_000).cast(pl.Date)
    log = create_table(len(days), rng).with_columns(time=days, label=rng.integers(2, size=len(days)))
    candidates = create_representations(create_table(CANDIDATE_COUNT, rng), directory / "candidates")
    return create_representations(log, directory / "log"), candidates, gradcast.Learner(**OPTIONS).update(log)


def assert_same_scores(actual, expected, description=""):
    np.testing.assert_allclose(actual, expected, atol=2e-5, err_msg=description)


def test_every_column_is_used(inputs):
    assert set(inputs[-1].encoder.columns) == set(COLUMNS)


def test_rows_score_the_same_in_every_representation(inputs, tmp_path):
    _, candidates, learner = inputs
    expected = learner.predict(candidates["polars"])
    for name, data in candidates.items():
        assert_same_scores(learner.predict(data), expected, name)
    for index in range(CANDIDATE_COUNT):
        representations = create_representations(candidates["polars"][index], tmp_path / str(index))
        for name in ("postgres", "jsonl", "dicts"):
            assert_same_scores(learner.predict(representations[name]), expected[index], f"{name}, row {index}")


@pytest.mark.parametrize("name", ["parquet", "csv", "postgres", "jsonl", "pandas", "dicts"])
def test_every_representation_trains_the_same_model(inputs, name):
    logs, candidates, learner = inputs
    actual = gradcast.Learner(**OPTIONS).update(logs[name]).predict(candidates["polars"])
    assert_same_scores(actual, learner.predict(candidates["polars"]))


async def post_rows(app, rows):
    """Call the ASGI app in process, and return the scores of its response."""
    requests, responses = asyncio.Queue(), asyncio.Queue()
    requests.put_nowait({"type": "http.request", "body": json.dumps({"rows": rows}).encode()})
    scope = {"type": "http", "method": "POST", "path": "/predict", "query_string": b"", "headers": []}
    await app(scope, requests.get, responses.put)
    start, body = responses.get_nowait(), responses.get_nowait()["body"]
    assert start["status"] == 200, body
    return json.loads(body)["p"]


def test_server_gives_the_same_scores(inputs, tmp_path):
    _, candidates, learner = inputs
    expected = learner.predict(candidates["polars"])
    learner.save(tmp_path)
    app, rows = create_app(tmp_path, threads=1), candidates["json"]
    with asyncio.Runner() as runner:
        assert_same_scores(runner.run(post_rows(app, rows)), expected)
        assert_same_scores([runner.run(post_rows(app, [row]))[0] for row in rows], expected)


def convert_to_onnx_input(cells, spec):
    """Return the documented input: lists joined by |, durations in seconds, and NaN or "" for a missing value."""
    cells = [cell.total_seconds() if isinstance(cell, timedelta) else cell for cell in cells]
    tensor_type = spec.type.tensor_type
    if tensor_type.elem_type == TensorProto.STRING:
        texts = ["|".join(map(str, cell)) if isinstance(cell, list) else cell for cell in cells]
        texts = [int(text) if isinstance(text, float) and text.is_integer() else text for text in texts]
        return np.array(["" if text is None else format_cell(text) for text in texts], object)
    missing = np.full([dimension.dim_value for dimension in tensor_type.shape.dim[1:]], np.nan)
    return np.array(
        [missing if cell is None else cell for cell in cells], tensor_dtype_to_np_dtype(tensor_type.elem_type)
    )


def test_onnx_gives_the_same_scores(inputs):
    _, candidates, learner = inputs
    model, rows = to_onnx(learner), candidates["dicts"]
    feeds = {spec.name: convert_to_onnx_input([row[spec.name] for row in rows], spec) for spec in model.graph.input}
    assert_same_scores(run_onnx(model, feeds), learner.predict(rows))
