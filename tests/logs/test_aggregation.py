"""Rows with counts of positives and impressions."""

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.logs import limits
from gradcast.logs.readers import arrow
from tests.logs.log_fixtures import get_error_message, read_periods, read_snapshot

MODEL_OPTIONS = {"time": "time", "label": "click", "model": "fm", "lr": 0.1, "threads": 1}
COUNTS = pl.DataFrame(
    {"time": [2, 1, 2, 3], "item": list("abcd"), "w": [1, 2, 3, 4], "click": [2, 0, 1, 0], "shown": [5, 3, 1, 0]}
)
SINGLE_ROWS = COUNTS[[0] * 5 + [1] * 3 + [2]].drop("shown").with_columns(click=pl.Series([1, 1, 0, 0, 0, 0, 0, 0, 1]))


@pytest.mark.parametrize("chunk_cells", [16, arrow.CHUNK_CELLS])
@pytest.mark.parametrize("options", [{}, {"weight": "w", "negative_rate": 0.5, "slice": "item"}, {"sample": 0.5}])
def test_counts_expand_to_single_rows(options, chunk_cells, monkeypatch):
    monkeypatch.setattr(arrow, "CHUNK_CELLS", chunk_cells)
    monkeypatch.setattr(limits, "MAX_BUFFER_BYTES", 0)
    assert read_snapshot(COUNTS, impressions="shown", **options) == read_snapshot(SINGLE_ROWS, **options)


def test_counts_give_the_model_and_metrics_of_single_rows():
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({name: rng.integers(0, 6, 3000) for name in ("time", "item", "site")})
    rows = rows.with_columns(click=(pl.Series(rng.random(3000)) < pl.col("item") / 10).cast(pl.Int8))
    counts = rows.group_by("time", "item", "site").agg(pl.col("click").sum(), shown=pl.len())
    expected = gradcast.backtest(rows, policies="iu", **MODEL_OPTIONS)
    actual = gradcast.backtest(counts, policies="iu", impressions="shown", **MODEL_OPTIONS)
    np.testing.assert_allclose(actual.learner.predict(counts), expected.learner.predict(counts), atol=1e-6)
    for name in ("logloss", "auc"):
        assert actual.table[name].to_list() == pytest.approx(expected.table[name].to_list())


def test_max_repeats_replaces_rows_by_weights():
    table = pl.DataFrame({"time": [1], "click": [2], "shown": [3 * 10**9 + 2]})
    (period,) = read_periods(table, impressions="shown", max_repeats=3)
    assert period.labels.tolist() == [1, 1, 0, 0, 0]
    assert period.sample_weights.tolist() == [1, 1, 1e9, 1e9, 1e9]
    assert period.row_indices.tolist() == [0] * 5


@pytest.mark.parametrize(
    ("click", "shown", "expected"),
    [
        (3, 2, 'row 2: label "click" is "3.0"; that exceeds'),
        (-1, 2, 'row 2: label "click" is "-1.0"; with --impressions, expected a count'),
        (0.25, 2, "expected a count"),
        (0, None, 'row 2: impressions "shown" is empty'),
        (0, float("inf"), "expected a count"),
        (0, 10**10, "set --max-repeats"),
    ],
)
def test_bad_counts_are_named(click, shown, expected):
    table = pl.DataFrame({"time": [1, 1], "click": [0.0, click], "shown": [1.0, shown]})
    assert expected in get_error_message(table, impressions="shown")


@pytest.mark.parametrize("row", ['1,"1,000","12,000"', "1;1,000;12,000", "1;1.000;12.000", "1;1000,0;12000.0"])
def test_counts_may_have_thousands_separators(row, tmp_path):
    path = tmp_path / "report.csv"
    path.write_text(f"{row[1].join(['time', 'click', 'shown'])}\n{row}\n")
    (period,) = read_periods(path, impressions="shown")
    assert (period.labels.sum(), len(period)) == (1000, 12_000)


def test_whole_log_has_a_limit():
    table = pl.DataFrame({"time": range(1000), "click": 0, "shown": 10**6})
    assert "expand the log to over 200,000,000 rows" in get_error_message(table, impressions="shown")
