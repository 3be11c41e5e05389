"""A backtest's results depend neither on where its tasks execute nor on interruptions."""

import logging

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.backtesting.output import CHECKPOINT_DIRECTORY
from gradcast.native import threads
from gradcast.policies.iu import IncrementalUpdate
from gradcast.training import checkpoint, dataset, executor
from gradcast.training.progressive_validation import ProgressiveValidator

LOG = gradcast.simulate(periods=9, rows=300)
OPTIONS = {"time": "time", "label": "label", "seeds": 2, "slice": "site", "save_predictions": True}
POLICIES = ["lookahead", "fgd-2", "frozen"]


def run_backtest(log=LOG, policies=POLICIES, **options):
    return gradcast.backtest(log, policies=policies, **OPTIONS | options)


@pytest.fixture(scope="module")
def expected():
    return run_backtest(jobs=1)


def assert_same_results(actual, expected):
    assert actual.predictions.equals(expected.predictions)
    assert actual.summary["staleness"] == expected.summary["staleness"]
    for actual_policy, expected_policy in zip(actual.summary["policies"], expected.summary["policies"], strict=True):
        for key in ("rates", "periods", "reliability"):
            assert actual_policy[key] == expected_policy[key]
        assert [entry["rows"] for entry in actual_policy["slices"]] == [
            entry["rows"] for entry in expected_policy["slices"]
        ]
    np.testing.assert_array_equal(actual.learner.predict(LOG), expected.learner.predict(LOG))
    assert actual.learner.settings == expected.learner.settings
    np.testing.assert_equal(*(result.learner.replay_checkpoint.policy_state.load() for result in (actual, expected)))


def test_local_processes_give_the_same_results(expected):
    assert_same_results(run_backtest(jobs=2), expected)


def test_concurrent_runs_on_a_spilled_dataset_give_the_same_results(expected, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_IN_MEMORY_IDS", 3000)
    monkeypatch.setattr(executor, "_MIN_PARALLEL_IDS", 0)
    monkeypatch.setattr(threads, "_count_process_cores", lambda: 2)
    thread_counts = []

    def record_thread_count(tasks, thread_count):
        thread_counts.append(thread_count)
        return threads.map_concurrently(tasks, thread_count)

    monkeypatch.setattr(executor, "map_concurrently", record_thread_count)
    assert_same_results(run_backtest(), expected)
    assert set(thread_counts) == {2}


def test_a_locally_defined_policy_runs_in_worker_processes():
    class IuSubclass(IncrementalUpdate):
        pass

    losses = run_backtest(policies=["iu", IuSubclass], lr=0.1, jobs=2).table["logloss"]
    assert losses[0] == losses[1]


def test_a_local_ray_instance_with_a_spilled_dataset_gives_the_same_results(expected, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps it on loopback
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(dataset, "MAX_IN_MEMORY_IDS", 3000)
    with ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100_000_000):
        assert_same_results(run_backtest(ray="auto"), expected)


class Interrupter:
    """Counts the periods that are learned, and stops the backtest after `limit` of them."""

    def __init__(self, monkeypatch):
        self.count, self.limit, learn = 0, None, ProgressiveValidator._learn_period

        def count_and_learn(validator, step):
            if self.count == self.limit:
                raise KeyboardInterrupt
            self.count += 1
            learn(validator, step)

        monkeypatch.setattr(ProgressiveValidator, "_learn_period", count_and_learn)
        monkeypatch.setattr("gradcast.backtesting.run._warm_up_kernels", lambda *_: None)
        monkeypatch.setattr(checkpoint, "_MIN_INTERVAL_SECONDS", 0)
        monkeypatch.setattr(checkpoint, "_MAX_TIME_FRACTION", np.inf)

    def interrupt_backtest(self, limit, **options):
        self.count, self.limit = 0, limit
        with pytest.raises(KeyboardInterrupt):
            run_backtest(**options)
        self.count, self.limit = 0, None


@pytest.mark.parametrize("remaining", [70, 50, 40, 22, 1], ids="{} periods before the end".format)
def test_an_interrupted_backtest_resumes_where_it_stopped(expected, monkeypatch, tmp_path, remaining):
    interrupter = Interrupter(monkeypatch)
    run_backtest()
    interrupter.interrupt_backtest(interrupter.count - remaining, out=tmp_path)
    assert_same_results(run_backtest(out=tmp_path), expected)
    assert remaining <= interrupter.count <= remaining + 3  # the interrupted trial, or the winner's last period
    assert not (tmp_path / CHECKPOINT_DIRECTORY).exists()


@pytest.mark.parametrize(
    "change",
    [{"log": LOG.with_columns(label=1 - pl.col("label"))}, {"dim": 4}, {"save_predictions": True}],
    ids=["log", "dim", "predictions"],
)
def test_checkpoints_of_another_log_or_other_settings_are_ignored(monkeypatch, tmp_path, caplog, change):
    interrupter, options = Interrupter(monkeypatch), {"lr": 0.1, "save_predictions": False}
    interrupter.interrupt_backtest(30, out=tmp_path, **options)
    with caplog.at_level(logging.INFO, "gradcast"):
        run_backtest(out=tmp_path, **options | change)
    assert interrupter.count == 2 * len(POLICIES) * 9
    assert "interrupted" not in caplog.text
