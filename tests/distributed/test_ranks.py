"""Real processes under torchrun, on loopback."""

import json
import os
import signal
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import gradcast
from benchmarks.ranks import run_torchrun, start_torchrun
from benchmarks.server_process import wait_until
from gradcast import Learner
from tests.distributed.cases import CASES, LEARNER_OPTIONS, measure_bytes_per_rank, run_backtest, simulate_log

CASES_BY_RANK_COUNT = {2: list(CASES), 3: ["fm", "deepfm", "eviction", "wide"]}
TIMEOUT_SECONDS = 300
run_single_process_backtest = cache(run_backtest)


@pytest.fixture(scope="module")
def run_sharded_cases(tmp_path_factory):
    """A function that runs the cases once per rank count, and returns their output directory."""

    @cache
    def run_cases(rank_count):
        output_directory = tmp_path_factory.mktemp("ranks")
        arguments = output_directory, *CASES_BY_RANK_COUNT[rank_count]
        run_torchrun(rank_count, "-m", "tests.distributed.cases", *arguments, timeout=TIMEOUT_SECONDS)
        return output_directory

    return run_cases


@pytest.mark.parametrize(
    ("rank_count", "case"), [(rank_count, case) for rank_count, cases in CASES_BY_RANK_COUNT.items() for case in cases]
)
def test_sharded_backtest_matches_single_process_logloss_and_model(run_sharded_cases, rank_count, case):
    expected = run_single_process_backtest(case)
    output_directory = run_sharded_cases(rank_count) / case
    tolerance = 1e-6 if case == "spmf and asmg" else 0  # the rounding in ASMG's GRUs depends on torch's thread count
    actual = json.loads((output_directory / "results.json").read_text())
    for actual_policy, expected_policy in zip(actual["policies"], expected.summary["policies"], strict=True):
        assert actual_policy["logloss"] == pytest.approx(expected_policy["logloss"], rel=0, abs=tolerance)
    learner = Learner.load(output_directory / "model", trust=expected.learner.settings.model)
    log = simulate_log()
    np.testing.assert_allclose(learner.predict(log), expected.learner.predict(log), rtol=0, atol=tolerance)


@pytest.mark.parametrize("rank_count", CASES_BY_RANK_COUNT)
def test_tables_and_vocabulary_are_sharded_evenly(run_sharded_cases, rank_count):
    (total_bytes,) = measure_bytes_per_rank()
    bytes_per_rank = np.array(json.loads((run_sharded_cases(rank_count) / "bytes.json").read_text()))
    assert len(bytes_per_rank) == rank_count
    np.testing.assert_allclose(bytes_per_rank / total_bytes, 1 / rank_count, rtol=0.15)


def test_update_resumes_with_any_rank_count(tmp_path):
    log = simulate_log()
    days = log.partition_by("time")
    model_directory = tmp_path / "model"
    gradcast.update(model_directory, days[:3], **LEARNER_OPTIONS)
    for rank_count, day_index in ((2, 3), (3, 5)):  # day 4 is skipped, so it is trained on as an empty period
        days[day_index].write_parquet(path := tmp_path / "day.parquet")
        arguments = "update", model_directory, path, "--allow-gaps"
        run_torchrun(rank_count, "-m", "gradcast", *arguments, timeout=TIMEOUT_SECONDS)
    gradcast.update(model_directory, days[6])
    expected = Learner(**LEARNER_OPTIONS).update([*days[:4], *days[5:]])
    np.testing.assert_array_equal(Learner.load(model_directory).predict(log), expected.predict(log))


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the ranks' process ids through /proc")
@pytest.mark.parametrize("killed_rank", [0, 1])
def test_killed_rank_ends_the_job_and_leaves_the_last_version_intact(tmp_path, killed_rank):
    first_day, *later_days = gradcast.simulate(periods=60, rows=1000).partition_by("time")
    model_directory = tmp_path / "model"
    gradcast.update(model_directory, first_day, **LEARNER_OPTIONS, batch_size=4)
    expected = Learner.load(model_directory).predict(first_day)
    for index, day in enumerate(later_days):
        day.write_parquet(tmp_path / f"{index}.parquet")
    with start_torchrun(2, "-m", "gradcast", "update", model_directory, tmp_path / "*.parquet", "--no-gate") as job:
        wait_until(lambda: len(list((model_directory / "rows").glob("*.safetensors"))) > 2)  # the update has started
        process_ids = sorted(map(int, Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()))
        os.kill(process_ids[killed_rank], signal.SIGKILL)
        output = job.communicate(timeout=60)[0]
    assert job.returncode
    assert f"Error: rank {1 - killed_rank} is exiting:" in output
    assert not gradcast.status(model_directory)["damaged"]
    np.testing.assert_array_equal(Learner.load(model_directory).predict(first_day), expected)
