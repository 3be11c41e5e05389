import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.evaluation.summary import BacktestSummary, FeatureAttribution
from gradcast.report.heatmaps import create_attribution_heatmap, create_lag_heatmap


@pytest.mark.parametrize(
    ("effects", "expected"),
    [
        ([0, 0, 0, 0.2, 0], "repeats daily: a value's deviation 24 hours earlier recurs."),
        ([0.1, 0.1, 0.01, 0, 0], "is short-lived: a value's deviation lasts 4 hours, then decays."),
        ([0.1, 0, 0.08, 0, 0], "drifts: a value's deviation persists over the next few periods."),
        ([0.1, -0.2, 0, 0, 0], "is mean-reverting: a value's deviation 4 hours earlier tends to reverse."),
        ([0.03, 0, 0, 0, -0.2], "is adjusted down for a value that is high in “age”."),
    ],
)
def test_findings_describe_the_effects_of_a_field(effects, expected):
    attribution = FeatureAttribution(
        directions=["step, a", "step, b", "step, c", "step, season", "age"],
        lags=[1, 1, 2, 6, None],
        fields=["negligible", "article"],
        effects=[[0.001] * 5, effects],
    )
    assert create_attribution_heatmap(attribution, "4h", 6, attribution.fields).findings == [("article", expected)]


def test_log_without_drift_has_no_findings():
    rng = np.random.default_rng(0)
    log = pl.DataFrame({name: rng.integers(0, count, 16_000) for name, count in (("city", 4), ("noise", 500))})
    is_positive = rng.random(len(log)) < 0.15 + 0.15 * log["city"].to_numpy()
    log = log.with_columns(time=pl.int_range(len(log)) // 800, label=is_positive)
    result = gradcast.backtest(log, time="time", label="label", lr=0.05, model="fm", policies="lookahead")
    assert [(field["mix_drift"]["mean"], field["rate_drift"]["mean"]) for field in result.summary["fields"]] == [
        (0, 0)
    ] * 2
    assert "no evidence of drift" in result._repr_html_()


def test_slow_drift_is_detected():
    rng = np.random.default_rng(0)
    times, items = np.arange(12_000) // 400, rng.integers(0, 30, 12_000)
    is_positive = rng.random(len(times)) < 0.4 + (items % 2 - 0.5) * (times - 15) / 30
    log = pl.DataFrame({"time": times, "item": items, "site": rng.integers(0, 5, len(times)), "label": is_positive})
    fields = gradcast.backtest(log, time="time", label="label", lr=0.05, model="fm", policies="iu").summary["fields"]
    assert {field["name"]: field["has_rate_drift"] for field in fields} == {"item": True, "site": False}


def test_weekly_seasonality_is_detected():
    log = gradcast.simulate(drift="weekly", periods=35, rows=1500)
    policies = "lookahead,fgd-linear-7,bu-7"
    result = gradcast.backtest(log, time="time", label="label", lr=0.1, model="fm", policies=policies)
    _, learned, uniform = BacktestSummary.model_validate(result.summary).policies
    assert "repeats weekly" in result._repr_html_()
    assert create_lag_heatmap(learned).top_lag == 7
    assert create_lag_heatmap(uniform) is None
