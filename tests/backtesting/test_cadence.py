import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss

import gradcast
from gradcast.cli.terminal import print_results
from gradcast.evaluation.summary import BacktestSummary

OPTIONS = {"time": "time", "label": "label", "model": "fm", "lr": 0.1, "threads": 1, "policies": "iu", "warmup": 10}
LOG = gradcast.simulate(periods=18, rows=150)
TIMED_LOG = LOG.with_columns(pl.col("time").cast(pl.Datetime) + pl.duration(hours=pl.int_range(pl.len()) * 7 % 24))


def compare_periods(log, periods, **options):
    comparison = gradcast.backtest(log, compare_period=periods, **OPTIONS | options).summary["cadence"]
    return comparison | {entry["period"]: entry for entry in comparison["periods"]}


@pytest.mark.parametrize(("period", "warmup"), [("1w", 1), ("4h", 60)])
def test_each_cadence_equals_its_own_backtest_on_the_same_rows_and_weights(period, warmup):
    log = TIMED_LOG.with_columns(w=1 + pl.col("slot")).sample(fraction=1, shuffle=True, seed=0)
    options = OPTIONS | {"period": period, "warmup": warmup, "weight": "w"}
    predictions = gradcast.backtest(log, save_predictions=True, **options).predictions
    scored = log.with_row_index("row").join(predictions, on="row").with_columns(day=pl.col("time").dt.day())
    days = scored.filter(pl.col("day") > 10).sort("day").partition_by("day")
    expected = [log_loss(day["label"], day["p"], sample_weight=day["w"]) for day in days]
    assert compare_periods(log, period, weight="w")[period]["losses"] == pytest.approx(expected)


def test_no_cadence_is_tuned_on_scored_rows():
    flipped = LOG.with_columns(label=pl.when(pl.col("time").dt.day() > 11).then(1 - pl.col("label")).otherwise("label"))
    original, changed = (compare_periods(log, "2d", lr=None)["2d"]["losses"] for log in (LOG, flipped))
    assert original[0] == changed[0]


@pytest.mark.parametrize("options", [{"sample": 0.5}, {"skip": "2024-01-12"}, {"label_delay": 1, "seeds": 2}])
def test_an_equal_period_reproduces_the_backtest(options):
    comparison = compare_periods(TIMED_LOG, "24h", **options)
    assert comparison["24h"]["losses"] == pytest.approx(comparison["1d"]["losses"])


def test_the_gain_is_small_without_drift_and_large_with_churn():
    none, churn = (
        compare_periods(gradcast.simulate(drift=drift, periods=49, rows=3000), "1w", warmup=21, policies="lookahead")
        for drift in ("none", "churn")
    )
    assert -none["1w"]["gain"]["mean"] < 0.005
    assert -churn["1w"]["gain"]["mean"] > 0.02
    assert (none["recommended"], churn["recommended"]) == ("1w", "1d")


def test_a_config_key_and_a_stream_give_the_comparison_in_every_output(tmp_path, capsys):
    (tmp_path / "settings.toml").write_text('compare-period = ["1w", "2d"]')
    stream = LOG.to_arrow().to_reader()
    result = gradcast.backtest(stream, config=tmp_path / "settings.toml", out=tmp_path, **OPTIONS)
    comparison = result.summary["cadence"]
    assert [(entry["period"], entry["retrainings"]) for entry in comparison["periods"]][::2] == [("1d", 18), ("1w", 3)]
    assert np.isfinite(comparison["periods"][2]["gain"]["low"])
    print_results(BacktestSummary.model_validate(result.summary), None)
    assert comparison["sentence"] in capsys.readouterr().out
    assert comparison["sentence"] in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "compare" not in (tmp_path / "config.toml").read_text()


@pytest.mark.parametrize(
    ("log", "period", "message"),
    [
        (LOG, "4h", "finer than the log's times, which are at least 1 day apart"),
        (TIMED_LOG, "30m", "at least 1 hour apart"),
        (LOG, "1mo", "no such period ends within the warm-up of 10 days"),
        (LOG, "weekly", "expected a duration"),
        (LOG, "1d", "equals --period"),
        (LOG.with_columns(pl.col("time").dt.day()), "1w", "needs dates or times"),
    ],
)
def test_an_unusable_period_is_refused(log, period, message):
    with pytest.raises(gradcast.InputError, match=message):
        compare_periods(log, period)
