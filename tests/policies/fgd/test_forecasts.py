"""FGD learns periodic drift, and matches BU without drift."""

import numpy as np
import pytest

import gradcast
from gradcast.evaluation.statistics import paired
from tests.policies.policy_fixtures import (
    BASE_OPTIONS,
    create_named_policy,
    encode_dataset,
    simulate_dataset,
    train_policy,
)

FGD_POLICIES = ["fgd-7", "fgd-linear-7"]


def compare_with_bu(drift):
    """Yield each FGD policy's logloss gain over BU and its mean lag weights. Every policy is tuned separately."""
    log = gradcast.simulate(drift=drift, periods=49, rows=1500)
    *fgd_summaries, bu = gradcast.backtest(log, policies=[*FGD_POLICIES, "bu-7"], **BASE_OPTIONS).summary["policies"]
    for fgd in fgd_summaries:
        gain = paired(*([period["logloss"] for period in policy["periods"]] for policy in (bu, fgd)))
        yield gain, np.mean([period["lag_weights"] for period in fgd["periods"]], axis=0)


def test_fgd_weights_lag_7_most_and_beats_bu_under_weekly_drift():
    for gain, weights in compare_with_bu("weekly"):
        assert weights[6] > 1.5 * weights[:6].max()
        assert gain.low > 0.003


def test_fgd_matches_bu_without_drift():
    for gain, weights in compare_with_bu("none"):
        assert abs(gain.mean) < 0.0005
        np.testing.assert_allclose(weights, 1 / 7, atol=0.03)


def learn_lag_weights(name, **options):
    return train_policy(create_named_policy(name, **options), simulate_dataset("weekly", 35, 1500)).get_lag_weights()


@pytest.mark.parametrize("name", FGD_POLICIES)
@pytest.mark.parametrize(
    "options",
    [{"model": "deepfm"}, {"start": "latest"}, {"generator_at": "random"}, {"protocol": "paper", "lr": 0.01}],
    ids=str,
)
def test_every_variant_weights_lag_7_most(name, options):
    weights = learn_lag_weights(name, **options)
    assert weights.argmax() == 6
    assert not np.array_equal(weights, learn_lag_weights(name))


def test_without_the_softmax_the_weights_leave_the_simplex():
    weights = learn_lag_weights("fgd-7", softmax=False)
    assert weights.argmax() == 6
    assert abs(weights.sum() - 1) > 0.05


@pytest.mark.parametrize("name", FGD_POLICIES)
def test_subsampled_periods_weight_lag_7_most(name, monkeypatch):
    monkeypatch.setattr("gradcast.sparse.rows._SAMPLE_ID_COUNT", 4000)
    assert learn_lag_weights(name).argmax() == 6


@pytest.mark.parametrize("name", FGD_POLICIES)
def test_label_delay_of_2_moves_the_weekly_peak_to_lag_5(name):
    dataset = encode_dataset(gradcast.simulate(drift="weekly", periods=35, rows=1500), label_delay=2)
    assert train_policy(create_named_policy(name, label_delay=2), dataset).get_lag_weights().argmax() == 4
