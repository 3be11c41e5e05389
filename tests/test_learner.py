"""A learner that is updated from Python, period by period."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast import InputError, Learner
from gradcast.training.progressive_validation import ProgressiveValidator
from tests.daily.simulated_days import OPTIONS, flip_labels, format_day, get_day, get_days


@pytest.mark.parametrize("label_delay", [0, 1])
def test_a_stream_gives_the_backtests_predictions_tuning_included(label_delay):
    options = OPTIONS | {"lr": None, "warmup": 5, "label_delay": label_delay}
    expected = gradcast.backtest(get_days(8), save_predictions=True, **options).predictions["p"]
    daily, cumulative, actual = Learner(**options), Learner(**options), []
    for number in range(7):
        actual.append(daily.update(get_day(number)).predict(get_day(number + 1)))
        np.testing.assert_array_equal(cumulative.update(get_days(number + 1)).predict(get_day(number + 1)), actual[-1])
    np.testing.assert_array_equal(np.concatenate(actual[4:]), expected)


def test_other_rows_for_a_learned_period_are_rejected():
    with pytest.raises(InputError, match=f"not from these rows of {format_day(1)}"):
        Learner(**OPTIONS).update(get_days(3)).update(flip_labels(get_day(1)))


@pytest.mark.parametrize("rejected_day", [3, 5])
def test_a_rejected_period_leaves_the_learner_unchanged(rejected_day):
    learner = Learner(**OPTIONS).update(get_days(3))
    with pytest.raises(InputError, match="has target leakage"):
        learner.update(get_day(rejected_day).with_columns(clicked=pl.col("label"), user=pl.col("user") + 0.5))
    np.testing.assert_array_equal(
        learner.update(get_days(3, 6)).predict(get_day(6)), Learner(**OPTIONS).update(get_days(6)).predict(get_day(6))
    )


def test_options_override_a_settings_object():
    settings = gradcast.Settings.resolve(**OPTIONS)
    assert Learner(settings, dim=4).settings == Learner(**OPTIONS, dim=4).settings
    with pytest.raises(InputError, match="dim"):
        Learner(settings, dim=-1)


def test_empty_list_gives_no_predictions():
    assert Learner(**OPTIONS).update(get_day(0)).predict([]).shape == (0,)


def test_stale_learner_cannot_be_saved(tmp_path):
    directory = tmp_path / "model"
    saved = Learner(**OPTIONS).update(get_days(2))
    saved.save(directory)
    loaded = Learner.load(directory)
    gradcast.update(directory, get_day(2))
    for learner in (saved, copy.deepcopy(loaded), loaded.update(get_days(2, 4))):
        with pytest.raises(InputError, match="version 1: it now serves version 2"):
            learner.save(directory)
    with pytest.raises(InputError, match="now serves"):
        loaded.save(directory.rename(tmp_path / "moved"))
    current = Learner.load(tmp_path / "moved")
    assert [current.update(get_day(day)).save(tmp_path / "moved") for day in (3, 4)] == [3, 4]


def test_other_threads_see_a_period_boundary(tmp_path, monkeypatch):
    learner = Learner(**OPTIONS).update(get_day(0))
    expected = Learner(**OPTIONS).update(get_days(2)).predict(get_day(2))

    def save_and_load():
        learner.save(tmp_path)
        return Learner.load(tmp_path)

    readers = [
        lambda: learner,
        save_and_load,
        lambda: copy.deepcopy(learner),
        lambda: pickle.loads(pickle.dumps(learner)),
    ]
    futures = []
    with ThreadPoolExecutor(len(readers)) as executor:

        def start_readers(policy):  # called after the encoder has advanced, and before the policy does
            futures.extend(executor.submit(lambda read: read().predict(get_day(2)), read) for read in readers)
            assert not wait(futures, timeout=0.2).done
            return ProgressiveValidator(policy)

        monkeypatch.setattr("gradcast.learner.period_learner.ProgressiveValidator", start_readers)
        learner.update(get_day(1))
    for future in futures:
        np.testing.assert_array_equal(future.result(), expected)
