"""Lazy frames and Arrow streams."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import gradcast
from gradcast.config import Settings
from gradcast.logs import limits, read_rows
from gradcast.logs.readers import arrow
from gradcast.logs.sources import make_rereadable
from tests.logs.log_fixtures import get_error_message, read_snapshot

LOG = gradcast.simulate(periods=5, rows=100).rename({"label": "click"})
MODEL_OPTIONS = {"time": "time", "label": "click", "model": "fm", "lr": 0.1, "threads": 1}


class OneShotStream:
    """Has only the stream protocol, and counts the batches that were requested."""

    def __init__(self, table=LOG):
        self.table = table.to_arrow()
        self.batch_count = 0

    def __arrow_c_stream__(self, requested_schema=None):
        assert not self.batch_count
        return pa.RecordBatchReader.from_batches(self.table.schema, self.iter_batches()).__arrow_c_stream__()

    def iter_batches(self):
        for batch in self.table.to_batches(20):
            self.batch_count += 1
            yield batch


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(arrow, "CHUNK_CELLS", 60 * max(LOG.width, 8))
    monkeypatch.setattr(limits, "MAX_BUFFER_BYTES", 10_000)


@pytest.mark.parametrize("convert", [OneShotStream, pl.DataFrame.lazy, lambda table: table.to_arrow().to_reader(50)])
def test_batches_give_the_periods_of_the_table(convert):
    table = LOG.sample(fraction=1, shuffle=True, seed=0)
    assert read_snapshot(convert(table)) == read_snapshot(table)


def test_queries_of_one_connection_are_read_in_turn():
    connection = duckdb.connect()
    connection.register("log", LOG.to_arrow())
    queries = [connection.sql(f"select * from log where time {operator} '2024-01-03'") for operator in ("<", ">=")]
    assert read_snapshot(queries) == read_snapshot(LOG)


def test_stream_is_not_read_ahead():
    stream = OneShotStream()
    table, _ = next(read_rows(stream, Settings()))
    assert len(table) == 60
    assert stream.batch_count <= 4


def test_entry_points_read_a_stream_once(tmp_path):
    expected = gradcast.Learner(policy="iu", **MODEL_OPTIONS).update(LOG).predict(LOG)
    winner = gradcast.backtest(OneShotStream(), policies="iu", **MODEL_OPTIONS).learner
    gradcast.update(tmp_path / "model", OneShotStream(), policy="iu", **MODEL_OPTIONS)
    for learner in (winner, gradcast.Learner.load(tmp_path / "model")):
        np.testing.assert_allclose(learner.predict(OneShotStream()), expected, atol=1e-6)
    assert gradcast.write_predictions(winner, OneShotStream(), tmp_path / "scored.parquet") == len(LOG)


def test_stream_can_be_split_or_copied():
    table = LOG.drop("time")
    assert read_snapshot(OneShotStream(table), time=None, split=3) == read_snapshot(table, time=None, split=3)
    with make_rereadable([OneShotStream()]) as data:
        assert read_snapshot(data) == read_snapshot(data) == read_snapshot(LOG)


def test_exhausted_or_failing_stream_is_an_input_error():
    reader = LOG.to_arrow().to_reader()
    read_snapshot(reader)
    assert "a stream that was read before is empty" in get_error_message(reader)

    def iter_batches():
        yield from LOG.to_arrow().to_batches(100)
        raise ConnectionError("connection lost")

    assert "connection lost" in get_error_message(pa.RecordBatchReader.from_batches(reader.schema, iter_batches()))
