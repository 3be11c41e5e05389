"""Look-ahead against IU on simulated drift, and its derivatives against finite differences."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.engine import LogitAdjustment
from gradcast.engine.objective import sigmoid
from gradcast.policies.lookahead.offset_features import GRADIENT_FEATURES, compute_positive_rates
from gradcast.policies.lookahead.policy import LookAhead

OPTIONS = {"time": "time", "label": "label", "policies": ["iu", "lookahead"]}


def compare_with_iu(log, **options):
    """Return the logloss by period of IU and of look-ahead, and look-ahead's summary."""
    summaries = gradcast.backtest(log, **OPTIONS | options).summary["policies"]
    iu_loss, lookahead_loss = (np.array([period["logloss"] for period in policy["periods"]]) for policy in summaries)
    return iu_loss, lookahead_loss, summaries[1]


@pytest.mark.parametrize(
    ("log_options", "max_ratio"),
    [
        ({"drift": "none"}, 1.001),
        ({"drift": "gradual"}, 1),
        ({"drift": "abrupt"}, 1),
        ({"drift": "weekly"}, 0.98),
        ({"drift": "churn"}, 0.99),
        ({"rows": 50, "periods": 90}, 1.001),
        ({"label_rate": 0.005, "rows": 4000}, 1.001),
    ],
    ids=str,
)
def test_logloss_is_at_most_that_of_iu_under_every_drift(log_options, max_ratio):
    log = gradcast.simulate(**{"periods": 36, "rows": 1500, "seed": 3} | log_options)
    iu_loss, lookahead_loss, _ = compare_with_iu(log)
    assert lookahead_loss.mean() <= max_ratio * iu_loss.mean()


@pytest.mark.parametrize("drift", ["none", "gradual"])
def test_recovers_from_a_day_without_positives_as_fast_as_iu(drift):
    log = gradcast.simulate(drift=drift, periods=36, rows=1500, seed=4)
    log = log.with_columns(label=pl.col("label") * (pl.col("time").rank("dense") != 21))
    iu_loss, lookahead_loss, _ = compare_with_iu(log)
    assert lookahead_loss[9:].mean() <= 1.001 * iu_loss[9:].mean()
    assert (lookahead_loss[10:] <= 1.01 * iu_loss[10:]).all()


@pytest.mark.parametrize("label_delay", [0, 2])
def test_relies_on_lag_7_under_weekly_drift(label_delay):
    log = gradcast.simulate(drift="weekly", periods=42, rows=1500)
    iu_loss, lookahead_loss, summary = compare_with_iu(log, label_delay=label_delay, lr=0.1)
    effects = np.array(summary["reliance"]["effects"]).sum(axis=0)
    assert summary["reliance"]["lags"][effects.argmax()] == 7
    assert lookahead_loss.mean() < 0.98 * iu_loss.mean()


@pytest.mark.parametrize("label_delay", [0, 1])
def test_feature_groups_selects_the_offset_features(label_delay):
    class GradientsOnly(LookAhead):
        feature_groups = (GRADIENT_FEATURES,)

    log = gradcast.simulate(drift="weekly", periods=12, rows=500)
    *_, summary = compare_with_iu(log, policies=["iu", GradientsOnly], label_delay=label_delay, model="fm", lr=0.1)
    effects = np.array(summary["reliance"]["effects"])
    assert effects[:, GRADIENT_FEATURES].any()
    assert not effects[:, GRADIENT_FEATURES.stop :].any()


def test_trunk_equals_the_iu_model():
    log = gradcast.simulate(periods=8, rows=500)
    iu, lookahead = (
        gradcast.Learner(time="time", label="label", lr=0.1, policy=name).update(log) for name in ("iu", "lookahead")
    )
    np.testing.assert_array_equal(iu.policy.model.tables.embeddings, lookahead.policy.model.tables.embeddings)


def test_derivatives_use_the_served_probabilities_and_match_finite_differences():
    log = gradcast.simulate(drift="churn", periods=9, rows=600)
    log = log.with_columns(tags=pl.format("a{}|b{}", pl.col("user") % 5, pl.col("site") % 3))
    learner = gradcast.Learner(time="time", label="label", lr=0.1).update(log[:-600])
    policy = learner.policy
    rows = learner.encoder.lookup_rows(log[-600:], 600)
    rows = replace(rows, labels=log["label"][-600:].to_numpy().astype(np.float32))
    forecast = policy._get_forecast()
    oov_indices = np.array([field.oov_index for field in learner.encoder.fields], np.uint32)
    derivatives = forecast.compute_derivatives(rows, oov_indices, 1)
    np.testing.assert_allclose(derivatives.served_probabilities, sigmoid(policy.compute_logits(rows)), atol=1e-6)

    def compute_loss(coefficients):
        perturbed = replace(forecast, coefficients=coefficients)
        adjustment = LogitAdjustment(1 + coefficients[0], np.empty(policy.model.table_size, np.float32))
        positive_rates = compute_positive_rates(policy.statistics.values)
        perturbed.fill_adjustment(adjustment, slice(0, policy.model.table_size), positive_rates)
        logits = policy.model.compute_logits(rows, adjustment).astype(float)
        return (np.logaddexp(0, logits) - rows.labels * logits).sum()

    step = np.random.default_rng(0).normal(0, 0.01, len(derivatives.gradient))
    forward, center, backward = (compute_loss(forecast.coefficients + sign * step) for sign in (1, 0, -1))
    assert (forward - backward) / 2 == pytest.approx(derivatives.gradient @ step, rel=0.01)
    assert forward - 2 * center + backward == pytest.approx(step @ derivatives.hessian @ step, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_regression_improves_an_overconfident_trunk_without_diverging(seed):
    log = gradcast.simulate(drift="churn", periods=24, rows=400, seed=seed)
    iu_loss, lookahead_loss, _ = compare_with_iu(log, lr=3, model="fm")
    assert iu_loss.mean() > 1
    assert lookahead_loss.mean() < iu_loss.mean()
