"""The diagnostics against their definitions, computed from dense gradients."""

import json
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.backtesting.analysis.gradients import (
    DIAGNOSTIC_NAMES,
    SEGMENT_COUNT,
    compute_diagnostics,
    compute_gradient_gram,
)
from gradcast.engine import LogitAdjustment, Parameters
from gradcast.engine.objective import compute_logloss, compute_probabilities
from gradcast.policies.registry import POLICIES
from gradcast.simulation import FIRST_DAY
from gradcast.training.progressive_validation import ProgressiveValidator
from tests.policies.policy_fixtures import (
    SEASON,
    compute_flat_gradient,
    create_named_policy,
    create_settings,
    simulate_dataset,
)


def compute_squared_norm(vector):
    return vector @ vector


@pytest.mark.parametrize("model", ["fm", "deepfm"])
def test_each_diagnostic_matches_its_formula(model):
    dataset, options = simulate_dataset("weekly", 7, 1100), {"smooth": 2, "warmup": 6, "model": model}
    (actual,) = compute_diagnostics(dataset, create_settings("fgd-3", **options), SEASON).to_dict()["periods"]

    policy = ProgressiveValidator(create_named_policy("fgd-3", **options)).learn_steps(
        dataset[index] for index in range(6)
    )
    parts = [dataset[6].rows, *policy.window]
    current, *past = (compute_flat_gradient(policy.model, rows) for rows in parts)
    forecast = policy.lag_weights @ past
    smoothed = np.mean(
        [compute_logloss(rows.labels, compute_probabilities(policy.compute_logits(rows))).mean() for rows in parts[:2]]
    )
    assert actual["smoothed_logloss"] == pytest.approx(smoothed)
    assert actual["local_regret"] == pytest.approx(compute_squared_norm((current + past[0]) / 2), rel=1e-4)
    assert actual["optimization_error"] == pytest.approx(compute_squared_norm((forecast + past[0]) / 2), rel=1e-4)
    assert actual["gradient_norms"][-1] == pytest.approx(compute_squared_norm(current), rel=1e-4)
    assert actual["relative_errors"][-1] == pytest.approx(
        compute_squared_norm(current - forecast) / compute_squared_norm(current), rel=1e-4
    )
    assert actual["forecast_error"] == pytest.approx(
        max(np.multiply(actual["relative_errors"], actual["gradient_norms"]))
    )
    assert actual["gradient_variation"] == pytest.approx(compute_squared_norm(current - past[1]), rel=0.5)
    assert actual["gradient_variation"] >= compute_squared_norm(current - past[1]) * (1 - 1e-4)
    assert len(set(actual["gradient_norms"])) == SEGMENT_COUNT + 1


def test_the_gradient_with_a_logit_adjustment_is_that_of_the_served_loss():
    dataset = simulate_dataset("weekly", 7, 1100)
    model, rows = (
        ProgressiveValidator(create_named_policy("iu", lr=0.3)).learn_steps(dataset).model,
        dataset[6].period.rows,
    )
    start, rng = model.get_parameters(), np.random.default_rng(0)
    adjustment = LogitAdjustment(0.5, start.linear_weights + rng.normal(0, 0.3, model.table_size).astype(np.float32))
    actual = compute_gradient_gram(model, adjustment, [rows])[0, 0]

    # With a scale of 1/2, an FM serves what it would with its embeddings divided by √2.
    model.set_parameters(Parameters(start.embeddings * np.float32(0.5**0.5), adjustment.linear_weights, start.tower))
    embeddings, weights, _ = model.compute_gradients([rows])
    assert actual == pytest.approx(
        0.5 * compute_squared_norm(embeddings.ravel()) + compute_squared_norm(weights.ravel()), rel=1e-4
    )


@pytest.mark.parametrize("options", [{}, {"label_delay": 1, "max_ids": 200}], ids=["plain", "delayed"])
def test_a_backtest_writes_diagnostics_for_every_policy_on_a_log_with_a_gap_and_a_new_column(options, tmp_path):
    log = gradcast.simulate(drift="churn", periods=8, rows=200).filter(pl.col("time") != FIRST_DAY + timedelta(5))
    log = log.with_columns(tags=pl.when(pl.col("time") > FIRST_DAY + timedelta(3)).then(pl.format("a{}|b", "site")))
    options = options | {"time": "time", "label": "label", "lr": 0.1, "warmup": 3, "lag_weights": (1, 1)}
    names = [name.replace("-b", "-2") for name in POLICIES if name != "ideal" or "label_delay" not in options]
    gradcast.backtest(log, policies=names, diagnostics=True, out=tmp_path, **options)
    for policy in json.loads((tmp_path / "results.json").read_text())["policies"]:
        actual = policy["diagnostics"]
        assert [period["number"] for period in actual["periods"]] == [period["number"] for period in policy["periods"]]
        assert actual["smoothed_logloss"] == pytest.approx(policy["logloss"])  # with w = 1, nothing is smoothed
        missing = {name for name in DIAGNOSTIC_NAMES if actual[name] is None}
        has_lag_weights = policy["name"].startswith(("bu", "fgd", "decay", "fixed"))
        assert missing == (set() if has_lag_weights else {"forecast_error", "optimization_error"})
