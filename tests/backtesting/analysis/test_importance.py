import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.backtesting.analysis.importance import ColumnGroup, permute_columns
from gradcast.policies.iu import IncrementalUpdate
from gradcast.sparse import SparseRows

OPTIONS = {"time": "time", "label": "label", "model": "fm", "lr": 0.1, "threads": 1, "policies": "iu", "warmup": 3}


def create_log(effects, periods=12, rows=1000):
    """Return a log in which each column has four values, whose effects on the logit have the given deviation."""
    rng = np.random.default_rng(0)
    values = {name: rng.integers(0, 4, periods * rows) for name in effects}
    logits = sum(effect * (values[name] - 1.5) / 1.25**0.5 for name, effect in effects.items())
    labels = rng.random(periods * rows) < 1 / (1 + np.exp(1 - logits))
    return pl.DataFrame({"time": np.repeat(np.arange(periods), rows), "label": labels, **values})


def measure_importance(log, **options):
    summary = gradcast.backtest(log, **OPTIONS | options).summary
    return {column["name"]: column for column in summary["policies"][0]["importance"]["columns"]}, summary["verdict"]


def test_columns_are_ordered_by_true_effect_and_noise_has_none():
    log = create_log({"strong": 1, "numeric": 0.6, "tags": 0.3, "noise": 0}).with_columns(
        pl.col("numeric") + np.random.default_rng(1).random(12_000),
        pl.format("{}|all", "tags"),
        weekday=pl.col("time") % 2,
    )
    columns, verdict = measure_importance(log)
    assert list(columns) == ["strong", "numeric", "tags", "noise", "weekday"]
    assert columns["tags"]["low"] > 0
    assert abs(columns["noise"]["mean"]) < 0.002
    assert columns["weekday"]["mean"] is None
    assert verdict["caveats"] == []


def test_the_series_follows_a_column_that_stops_mattering():
    log = create_log({"stable": 1, "broken": 1})
    log = log.with_columns(pl.when(pl.col("time") < 7).then("broken").otherwise(pl.col("broken").shuffle(0)))
    series = measure_importance(log)[0]["broken"]["series"]
    assert min(series[:4]) > 0.08 > 0.03 > max(series[4:])


def test_a_dominant_column_is_named_in_the_verdict():
    _, verdict = measure_importance(create_log({"duration": 2, "weak": 0.2, "noise": 0}))
    assert verdict["caveats"][0].startswith('The column "duration" holds nearly all of the model\'s skill')


def test_a_wide_log_has_bounded_cost_and_its_informative_columns_are_found(monkeypatch):
    scored_counts = []
    compute_logits = IncrementalUpdate.compute_logits
    monkeypatch.setattr(
        IncrementalUpdate,
        "compute_logits",
        lambda self, rows: scored_counts.append(len(rows)) or compute_logits(self, rows),
    )
    log = create_log({f"c{index}": 0 for index in range(200)} | {"c77": 1, "c199": 0.6}, periods=7, rows=600)
    columns, _ = measure_importance(log)
    assert list(columns)[:2] == ["c77", "c199"]
    assert (len(columns), columns[None]["column_count"]) == (21, 180)
    assert sum(scored_counts) < 30_000  # 500 rows for each of 200 columns would be 100,000


@pytest.mark.parametrize("dense_indices", [[1], [1, 5]])
def test_the_fields_and_the_dense_feature_of_a_column_move_together(dense_indices):
    ids = np.arange(12, dtype=np.uint32).reshape(4, 3)
    rows = SparseRows(ids, np.zeros(4, np.float32), np.ones(4, np.float32), dense_features=ids[:, :2] / np.float32(1))
    permuted = permute_columns(rows, ColumnGroup(["price"], np.array([1, 2, 9]), np.array(dense_indices)))
    assert permuted.feature_ids.tolist() == [[0, 10, 11], [3, 1, 2], [6, 4, 5], [9, 7, 8]]
    assert permuted.dense_features.tolist() == [[0, 10], [3, 1], [6, 4], [9, 7]]
