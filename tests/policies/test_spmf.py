"""SPMF's reservoir, its replay sampling, and the tuning of `replay_share`."""

import numpy as np
import polars as pl
import pytest

from gradcast import simulate
from gradcast.training.tuning import tune_settings
from tests.policies.policy_fixtures import (
    SEASON,
    compute_progressive_logits,
    create_named_policy,
    create_settings,
    encode_dataset,
    simulate_dataset,
    train_policy,
)


def test_reservoir_is_a_uniform_sample_with_the_size_of_b_periods():
    log = simulate(drift="none", periods=8, rows=1000).with_columns(day=pl.col("time").rank("dense"))
    policy = train_policy(create_named_policy("spmf-2"), encode_dataset(log, weight="day"))  # weight = day number
    assert len(policy.reservoir) == 2000
    np.testing.assert_allclose(np.bincount(policy.reservoir.sample_weights.astype(int))[1:], 250, rtol=0.2)


def test_replay_samples_a_fraction_of_each_class_and_favors_low_scoring_positives():
    policy = train_policy(create_named_policy("spmf-3", replay_share=0.02), simulate_dataset("none", 4, 1000))
    labels, logits = policy.reservoir.labels, policy.model.compute_logits(policy.reservoir)
    samples = [policy.sample_replay_indices(np.random.default_rng(seed)) for seed in range(500)]
    assert all(len(set(indices)) == len(indices) for indices in samples)
    for label, expected_ratio in ((0, 1), (1, np.exp(0.5))):  # the halves' mean ranks are N/2 apart
        draw_counts = np.bincount(np.concatenate(samples), minlength=len(labels))[labels == label]
        assert draw_counts.sum() == 500 * round(0.02 * len(draw_counts))
        lower, higher = np.array_split(draw_counts[np.argsort(logits[labels == label])], 2)
        assert lower.mean() / higher.mean() == pytest.approx(expected_ratio, rel=0.07)


def test_equals_iu_without_replay():
    dataset = simulate_dataset("none", 4, 1000)
    iu_logits = compute_progressive_logits(create_named_policy("iu"), dataset)
    np.testing.assert_array_equal(
        compute_progressive_logits(create_named_policy("spmf-3", replay_share=1e-9), dataset), iu_logits
    )
    assert not np.array_equal(compute_progressive_logits(create_named_policy("spmf-3"), dataset), iu_logits)


def tune_replay_share(drift, **options):
    settings = create_settings("spmf-5", lr=None, **options)
    return tune_settings(simulate_dataset(drift, 12, 1000), 12, settings, SEASON).replay_share


def test_tuning_selects_more_replay_under_periodic_drift_and_keeps_an_explicit_value():
    assert tune_replay_share("weekly") > tune_replay_share("abrupt")
    assert tune_replay_share("weekly", replay_share=0.07) == 0.07
