"""BU, FGD and the smoothed loss share one training step and differ only in weights, so special cases must coincide."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.policies import WindowPolicy
from gradcast.simulation import FIRST_DAY
from tests.policies.policy_fixtures import (
    SEASON,
    compute_flat_gradient,
    compute_progressive_logits,
    create_named_policy,
    create_settings,
    encode_dataset,
    simulate_dataset,
    train_policy,
)

every_model = pytest.mark.parametrize("model", ["fm", "deepfm"])


@pytest.fixture(scope="module")
def dataset():
    return simulate_dataset("gradual", 9, 900)


@every_model
@pytest.mark.parametrize("policy", ["bu-1", "fgd-1", "fgd-linear-1", "decay-1"])
def test_window_of_one_period_equals_iu(dataset, policy, model):
    np.testing.assert_array_equal(
        *(compute_progressive_logits(create_named_policy(name, model=model), dataset) for name in (policy, "iu"))
    )


@every_model
@pytest.mark.parametrize("name", ["fgd-3", "fgd-linear-3"])
def test_fgd_with_an_untrained_generator_equals_bu(dataset, name, model):
    trained, untrained, bu = (create_named_policy(policy, model=model) for policy in (name, name, "bu-3"))
    untrained.generator_steps = untrained.generator_rate = 0
    expected = compute_progressive_logits(bu, dataset)
    np.testing.assert_array_equal(compute_progressive_logits(untrained, dataset), expected)
    assert not np.array_equal(compute_progressive_logits(trained, dataset), expected)


@every_model
def test_smoothed_loss_with_lag_w_as_forecast_equals_bu_w(dataset, model):
    smoothed = create_named_policy("fixed", lag_weights=(0, 0, 1), smooth=3, model=model)
    np.testing.assert_array_equal(
        compute_progressive_logits(smoothed, dataset),
        compute_progressive_logits(create_named_policy("bu-3", model=model), dataset),
    )


def test_smoothing_widens_a_shorter_window(dataset):
    """With m = ∇r_{t-1} and w = 4, m̄ = (2 ∇r_{t-1} + ∇r_{t-2} + ∇r_{t-3}) / 4."""
    smoothed, explicit = create_named_policy("fgd-1", smooth=4), create_named_policy("fixed", lag_weights=(2, 1, 1))
    np.testing.assert_array_equal(
        compute_progressive_logits(smoothed, dataset), compute_progressive_logits(explicit, dataset)
    )


def test_decay_halves_the_weight_with_each_lag(dataset):
    decay, explicit = create_named_policy("decay-3"), create_named_policy("fixed", lag_weights=(4, 2, 1))
    np.testing.assert_array_equal(
        compute_progressive_logits(decay, dataset), compute_progressive_logits(explicit, dataset)
    )


@pytest.mark.parametrize(("start", "epoch_count"), [("unseen", 3), ("latest", 9)])
def test_start_selects_whether_the_served_model_trains_on_every_bth_epoch_or_all(dataset, start, epoch_count):
    policy = train_policy(create_named_policy("bu-3", start=start, batch_size=300), dataset)
    assert policy.model.step_count == 3 * epoch_count


def test_ideal_scores_a_period_with_the_model_that_iu_serves_next(dataset):
    ideal_logits = compute_progressive_logits(create_named_policy("ideal"), dataset, first_index=8)
    iu = train_policy(create_named_policy("iu"), dataset)
    np.testing.assert_array_equal(ideal_logits, iu.compute_logits(dataset[8].period.rows))
    with pytest.raises(gradcast.InputError, match="--label-delay"):
        create_named_policy("ideal", label_delay=1)


class UnnormalizedWeights(WindowPolicy):
    def __init__(self, weights, **options):
        super().__init__(create_settings(**options), SEASON, len(weights))
        self.constant_weights = np.array(weights)

    def forecast(self, period):
        return self.constant_weights


@pytest.mark.parametrize(
    ("weights", "empty_day", "effective_weights"),
    [
        ((0.6, 0.3, 0.1), None, (0.6, 0.3, 0.1)),
        ((0.6, 0.3, 0.1), 1, (6 / 7, 0, 1 / 7)),
        ((2.0, 1.5, 0.1), None, (2.0, 1.5, 0.1)),
        ((0.2, 0.1, 0.05), None, (0.2, 0.1, 0.05)),
    ],
    ids=["simplex", "an empty period", "a sum above 1", "a sum under 1"],
)
def test_training_stops_at_the_first_step_with_a_forecast_gradient_norm_below_delta(
    weights, empty_day, effective_weights
):
    """The periods differ in size, and their sample weights grow each day."""
    day = (pl.col("time") - FIRST_DAY).dt.total_days()
    log = gradcast.simulate(drift="weekly", periods=3, rows=600).with_columns(w=4.0**day * (1 + pl.col("user") % 3))
    log = log.filter(pl.int_range(pl.len()) % (1 + day) == 0)
    log = log if empty_day is None else log.filter(pl.col("time") != FIRST_DAY + timedelta(empty_day))
    dataset, delta = encode_dataset(log, weight="w"), 0.01

    def train_and_measure_norm(max_steps):
        policy = train_policy(UnnormalizedWeights(weights, delta=delta, max_steps=max_steps, lr=0.02), dataset)
        forecast = np.array(effective_weights) @ [compute_flat_gradient(policy.model, rows) for rows in policy.window]
        return np.linalg.norm(forecast), policy.model.step_count

    norm, step_count = train_and_measure_norm(5000)
    assert norm < delta <= train_and_measure_norm(step_count - 1)[0]
