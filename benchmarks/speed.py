"""Time gradcast beside its peers, in one run, on the same rows and cores.

python -m benchmarks.speed [--logs DIRECTORY] [--rounds N] [--match TEXT] [PART ...]

The parts are fm, files, deepfm, backtests, boosted, release_backtest, lookahead, ids and policies.
"""

import argparse
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl

import gradcast
from benchmarks import speed_files, speed_release
from benchmarks.baselines import boosted_trees, xlearn_runner
from benchmarks.real_logs import LOG_OPTIONS, find_logs, read_periods
from benchmarks.timing import TABLE_HEADER, Measurement, compare_timings, measure_seconds
from benchmarks.workload import Workload
from gradcast.engine import create_model
from gradcast.native.threads import get_core_count
from gradcast.sparse import SparseRows, schedule_epoch

THREAD_COUNT = get_core_count()
LARGE_FM = {"model": "fm", "dim": 16, "batch_size": 1024}
PARTS = ("fm", "files", "deepfm", "backtests", "boosted", "release_backtest", "lookahead", "ids", "policies")


def measure_backtest(run_backtest, *arguments):
    losses = []
    return Measurement(measure_seconds(lambda: losses.append(run_backtest(*arguments))), losses[0])


def measure_prediction(learner, rows):
    return Measurement(measure_seconds(partial(learner.predict, rows)))


def prepare_step_timing(id_count, row_count=500_000, field_count=39):
    """Return a function that times one FM step. Ids follow Zipf's law and are scattered over the table."""
    rng = np.random.default_rng(0)
    ids_per_field = id_count // field_count
    ranks = ((ids_per_field + 1) ** rng.random((row_count, field_count))).astype(np.int64) - 1
    feature_ids = 1 + rng.permutation(ids_per_field)[ranks] + ids_per_field * np.arange(field_count)
    labels = (rng.random(row_count) < 0.25).astype(np.float32)
    rows = SparseRows(feature_ids.astype(np.uint32), labels, np.ones_like(labels))
    model = create_model(gradcast.Settings(**LARGE_FM))
    new_ids = np.arange(1, id_count + 1, dtype=np.uint32)
    model.admit_ids([str(field) for field in range(field_count)], id_count + 1, new_ids, new_ids.astype(np.uint64))
    batches = schedule_epoch([rows], [1], 1024, np.uint64(0))
    model.train(batches)
    return lambda: Measurement(measure_seconds(partial(model.train, batches)) / batches.step_count)


class SpeedBenchmarks:
    def __init__(self, directory: Path, log_directory: Path | None, round_count: int, match: str = "") -> None:
        self.directory = directory
        self.logs = find_logs(log_directory)
        self.round_count, self.match = round_count, match
        self.get_workload = cache(partial(Workload, directory))

    def compare(self, description, run_gradcast, peers, round_count=None):
        if self.match in description:
            compare_timings(description, run_gradcast, peers, round_count or self.round_count)

    def train_xlearn(self, workload, dim, epoch_only):
        model_path = self.directory / "xl"
        process, seconds = xlearn_runner.measure_training(workload.write_libsvm()[0], model_path, dim, THREAD_COUNT)
        logloss = xlearn_runner.compute_test_logloss(workload, model_path)
        return Measurement(seconds, logloss) if epoch_only else process._replace(logloss=logloss)

    def compare_fm(self):
        shapes = (5_000_000, 39, 16, 1024), (1_000_000, 39, 8, 256), (1_000_000, 17, 32, 1024), (2_000_000, 6, 8, 256)
        for row_count, field_count, dim, batch_size in shapes:
            workload = self.get_workload(row_count, field_count)
            self.get_workload(1000, field_count).measure_training(model="fm", dim=dim)  # loads the kernels
            self.compare(
                f"FM training: {workload.name}, dim {dim}, batch {batch_size}",
                partial(workload.measure_training, model="fm", dim=dim, batch_size=batch_size),
                {"xLearn": partial(self.train_xlearn, workload, dim, epoch_only=True)},
            )

    def compare_files(self):
        speed_files.compare_files(self)

    def compare_deepfm(self):
        from benchmarks.baselines import torch_deepfm

        sparse_peers = {"FBGEMM tables": "fbgemm", "torch sparse Adam": "sparse_adam"}
        wide_peers = {"the tower alone in torch": "tower_only", "torch-rechub": "rechub"}
        for row_count, field_count, dim, batch_size, hidden, variants in (
            (500_000, 39, 16, 1024, (64, 64), sparse_peers),
            (500_000, 6, 8, 256, (64, 64), sparse_peers),
            (200_000, 39, 16, 1024, (400,) * 3, wide_peers),
        ):
            workload = self.get_workload(row_count, field_count)
            options = {"model": "deepfm", "dim": dim, "hidden": hidden, "batch_size": batch_size}
            peers = {
                name: partial(torch_deepfm.measure_training, variant, workload, dim, hidden, batch_size, THREAD_COUNT)
                for name, variant in variants.items()
            }
            self.get_workload(1000, field_count).measure_training(**options)
            description = f"DeepFM {hidden[0]}×{len(hidden)} training: {workload.name}, dim {dim}, batch {batch_size}"
            self.compare(description, partial(workload.measure_training, **options), peers)

    def compare_backtests(self):
        def run_gradcast(path, options):
            return gradcast.backtest(path, policies="boosted", **options).table["logloss"][0]

        def run_lightgbm(path, options):
            setting = boosted_trees.LIGHTGBM_SETTINGS[0]
            return boosted_trees.run_backtest(read_periods(path, options), options["warmup"], setting, THREAD_COUNT)

        for name, path in self.logs.items():
            own, peer = (
                partial(measure_backtest, run, path, LOG_OPTIONS[name]) for run in (run_gradcast, run_lightgbm)
            )
            self.compare(f"a `boosted` backtest of {name}, tuning included", own, {"LightGBM": peer})

    def compare_boosted(self):
        """Score each log with both policies: here the ratio is the cost of `boosted`."""
        for name, path in self.logs.items():
            rows = pl.read_parquet(path)
            learners = (gradcast.Learner(policy=p, lr=0.1, **LOG_OPTIONS[name]) for p in ("lookahead", "boosted"))
            own, other = (partial(measure_prediction, learner.update(rows), rows[-100_000:]) for learner in learners)
            self.compare(f"`Learner.predict` with `lookahead`: {name}", own, {"`boosted`": other}, round_count=7)

    def compare_release_backtest(self):
        speed_release.compare_backtest(self.directory, self.compare)

    def compare_lookahead(self):
        speed_release.compare_lookahead(self.directory, self.compare)

    def compare_ids(self):
        small, large = prepare_step_timing(200_000), prepare_step_timing(20_000_000)
        self.compare("an FM step with 200k ids", small, {"the same with 20M ids": large}, round_count=15)

    def compare_policies(self):
        """Compare gradcast with itself: here the ratio is a policy's cost."""
        workload = self.get_workload(6_000_000, 39, 6)

        def train(policy, options):
            self.get_workload(1000, 39).measure_training(policy=policy, **options)
            return workload.measure_training(policy=policy, **options)

        for options in (LARGE_FM, LARGE_FM | {"model": "deepfm"}):
            for reference, policy in (("iu", "lookahead"), ("bu-3", "fgd-3")):
                description = f"`{reference}`, {options['model']}: {workload.name}, dim 16, batch 1024"
                peers = {f"`{policy}`": partial(train, policy, options)}
                self.compare(description, partial(train, reference, options), peers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, help="a directory with kuairand.parquet and the other public logs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--match", default="", help="run only the rows whose description contains this text")
    parser.add_argument("parts", nargs="*", default=PARTS)
    arguments = parser.parse_args()
    print(f"{THREAD_COUNT} threads\n\n{TABLE_HEADER}")
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            benchmarks = SpeedBenchmarks(Path(temporary_directory), arguments.logs, arguments.rounds, arguments.match)
            getattr(benchmarks, f"compare_{part}")()
