from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.config import LearningRates
from gradcast.training import context, dataset, tuning

OPTIONS = {"time": "time", "label": "label", "warmup": 6, "model": "fm"}


def simulate_log(drift):
    noise = np.random.default_rng(1).integers(0, 1500, 24_000)
    return gradcast.simulate(drift=drift, periods=12, rows=2000).with_columns(noise=noise)


@pytest.fixture(scope="module")
def log():
    return simulate_log("none")


def tune_rates(log, policy="iu", **options):
    return gradcast.backtest(log, policies=policy, **OPTIONS | options).learner.settings.rates


def test_a_field_of_noise_gets_a_lower_rate_than_one_that_matters(log):
    tuned = tune_rates(log)
    assert 4 * tuned.get_field_rate("noise") <= tuned.get_field_rate("user")


def test_rates_tuned_on_a_sample_must_be_confirmed_on_all_of_warm_up(monkeypatch):
    log = simulate_log("churn")
    unsampled_rates = tune_rates(log)
    monkeypatch.setattr(context, "_MAX_TRIAL_IDS", 30_000)
    assert tune_rates(log) not in (unsampled_rates, LearningRates())
    assert tune_rates(log, "bu-2", label_delay=1, max_ids=1000).fields
    monkeypatch.setattr(
        tuning,
        "_search_coordinates",
        lambda start, _: tuning._search_grid([start.replace(rates=LearningRates(weights=50))]),
    )
    assert tune_rates(log) == LearningRates()


@pytest.mark.parametrize(
    ("gains", "is_confirmed"),
    [([0.01, 0.012, 0.008, 0.01], True), ([0.3, 0.001, 0.002, 0.001], False), ([0.01, 0.005], True), ([0.01], True)],
)
def test_tuned_rates_are_kept_only_if_their_gain_is_significant(monkeypatch, gains, is_confirmed):
    def run_trial(_, settings, uses_all_rows):
        return [0.7 - gain * (settings.rates.weights > LearningRates().weights) for gain in gains]

    monkeypatch.setattr(tuning, "_run_trial", run_trial)
    rates = tune_rates(gradcast.simulate(periods=8, rows=100), jobs=1)
    assert (rates != LearningRates()) == is_confirmed


def test_labels_that_are_still_delayed_when_warm_up_ends_are_not_tuned_on(log):
    is_delayed = pl.col("time").rank("dense") > 4
    flipped = log.with_columns(label=pl.when(is_delayed).then(1 - pl.col("label")).otherwise("label"))
    assert tune_rates(log, label_delay=2, warmup=6) == tune_rates(flipped, label_delay=2, warmup=6)
    assert tune_rates(log, warmup=6) != tune_rates(flipped, warmup=6)


def test_a_learner_tunes_once_it_has_warm_up_and_then_agrees_with_the_backtest(log, tmp_path):
    expected = gradcast.backtest(log, policies="lookahead", **OPTIONS).learner
    learner = gradcast.Learner(**OPTIONS)
    for day, rows in enumerate(log.partition_by("time")):
        assert learner.settings.is_tuned == (day >= 6)
        learner.update(rows).save(tmp_path / "model")
        learner = gradcast.Learner.load(tmp_path / "model")
    np.testing.assert_array_equal(learner.predict(log), expected.predict(log))


def test_a_spilled_dataset_gives_the_same_results(log, monkeypatch):
    def predict_all():
        return gradcast.backtest(log, policies=["iu", "fgd-2"], save_predictions=True, **OPTIONS).predictions

    expected = predict_all()
    monkeypatch.setattr(dataset, "MAX_IN_MEMORY_IDS", 30_000)
    assert predict_all().equals(expected)


@pytest.mark.parametrize(
    ("fraction", "protocol", "expected"), [(0.5, None, "bu-3"), (0.05, None, "iu"), (0.05, "paper", "fgd-3")]
)
def test_window_policies_share_the_search_of_bu_or_on_a_small_sample_that_of_iu(fraction, protocol, expected):
    backtest_context = SimpleNamespace(can_tune=True, trial_fraction=fraction)
    settings = gradcast.Settings.resolve(policy="fgd-3", protocol=protocol)
    assert tuning.get_tuning_policy(backtest_context, settings) == expected
