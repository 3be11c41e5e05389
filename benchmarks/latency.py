"""Time the work that has no peer: start-up, compiling, the demo, tiny periods, metrics and the report.

python -m benchmarks.latency [commands] [compiling] [demo] [small-jobs]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import gradcast
from benchmarks.timing import measure_process, measure_seconds, print_row
from benchmarks.workload import COLUMNS
from gradcast.evaluation.metrics import compute_metrics

run_cli = partial(measure_process, "-m", "gradcast")


def prepare_prediction(directory: Path, **options) -> tuple:
    """Write a tiny log and its model, and return the arguments of `gradcast predict` for them."""
    log = gradcast.simulate(shape="criteo", periods=4, rows=250)
    log.write_csv(directory / "log.csv")
    gradcast.Learner(lr=0.03, **COLUMNS, **options).update(log).save(directory / "model")
    return "predict", directory / "model", directory / "log.csv", "--out", directory / "scored.csv"


def measure_commands(directory: Path) -> None:
    prediction = prepare_prediction(directory)
    log_options = directory / "log.csv", "--time", "time", "--label", "label", "--lr", "0.03"
    commands = {
        "`gradcast --help`": lambda _: ["--help"],
        "`gradcast status`": lambda _: ["status", directory / "model"],
        "`gradcast predict`, 1,000 rows": lambda _: prediction,
        "`gradcast update`, 1,000 rows": lambda index: ["update", directory / f"new-{index}", *log_options],
        "`gradcast backtest`, 1,000 rows, `lookahead`": lambda _: ["backtest", *log_options, "--policy", "lookahead"],
    }
    for description, get_arguments in commands.items():
        print_row(description, f"{np.median([run_cli(*get_arguments(index)).seconds for index in range(3)]):.2f} s")


def measure_compiling(directory: Path) -> None:
    prediction = prepare_prediction(directory)
    seconds = run_cli(*prediction, NUMBA_CACHE_DIR=str(directory / "empty")).seconds
    print_row("the first `gradcast predict`, with an empty kernel cache", f"{seconds:.1f} s")
    cache = directory / "filled"
    print_row("`gradcast compile`", f"{run_cli('compile', NUMBA_CACHE_DIR=str(cache)).seconds:.0f} s")
    entries = set(cache.rglob("*.nbc"))
    seconds = run_cli(*prediction, NUMBA_CACHE_DIR=str(cache)).seconds
    compiled_count = len(set(cache.rglob("*.nbc")) - entries)
    print_row("the first `gradcast predict` after that", f"{seconds:.1f} s, with {compiled_count} kernels compiled")


def measure_demo(directory: Path) -> None:
    for description in ("the first time, with compiling", "after that"):
        seconds = run_cli("demo", "--out", directory / "demo", NUMBA_CACHE_DIR=str(directory / "kernels")).seconds
        print_row(f"`gradcast demo`, {description}", f"{seconds:.0f} s")


def measure_small_jobs(directory: Path) -> None:
    log = gradcast.simulate(periods=3000, rows=20)
    for policy in ("iu", "fgd-3", "lookahead"):
        run_backtest = partial(gradcast.backtest, policies=policy, lr=0.1, **COLUMNS)
        run_backtest(log[:400])
        seconds = measure_seconds(partial(run_backtest, log))
        print_row(f"a backtest of 3,000 periods of 20 rows, `{policy}`, fixed rates", f"{seconds:.1f} s")
    result = gradcast.backtest(gradcast.simulate(periods=365, rows=200), lr=0.1, **COLUMNS)
    seconds = measure_seconds(partial(result.save, directory / "run"))
    print_row("writing the report, results and model of 365 periods", f"{seconds:.1f} s")
    p = np.random.default_rng(0).random(5_000_000)
    labels = (np.random.default_rng(1).random(len(p)) < p).astype(np.float32)
    seconds = measure_seconds(partial(compute_metrics, labels, p, np.ones_like(labels)))
    print_row("all metrics of 5M rows", f"{seconds:.2f} s")


if __name__ == "__main__":
    parts = {
        "commands": measure_commands,
        "compiling": measure_compiling,
        "demo": measure_demo,
        "small-jobs": measure_small_jobs,
    }
    print("| work | takes |\n|---|---|")
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            parts[part](Path(temporary_directory))
