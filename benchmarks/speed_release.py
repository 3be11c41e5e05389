"""The parts `release_backtest` and `lookahead` of benchmarks.speed: whole backtests, beside the previous release's."""

import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.release import RELEASE_NAME, get_release_environment
from benchmarks.timing import Measurement, measure_process
from gradcast.logs.writer import write_tables
from gradcast.simulation import simulate_periods

RELEASE_POLICIES = ("lookahead", "iu", "bu-3", "fgd-3", "frozen")  # its default


def write_log(directory: Path, day_count: int, rows_per_day: int) -> Path:
    path = directory / f"{day_count}x{rows_per_day}.parquet"
    write_tables(simulate_periods("gradual", day_count, rows_per_day, "criteo"), path)
    return path


def run_backtest(path: Path, policies, options, environment) -> tuple[Measurement, dict]:
    """Return the process's measurement with the winner's logloss, and the winner's entry of results.json."""
    arguments = "--time", "time", "--label", "label", "--policy", ",".join(policies), *options
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        measurement = measure_process("-m", "gradcast", "backtest", path, *arguments, "--out", directory, **environment)
        results = json.loads(Path(directory, "results.json").read_text())
    winner = next(entry for entry in results["policies"] if entry["name"] == results["winner"])
    return measurement._replace(logloss=winner["logloss"]), winner


def compile_kernels(directory: Path) -> None:
    path = write_log(directory, 9, 300)
    for environment in ({}, get_release_environment()):
        run_backtest(path, RELEASE_POLICIES, ("--lr", "0.03"), environment)


def compare_backtest(directory: Path, compare) -> None:
    compile_kernels(directory)
    path = write_log(directory, 50, 100_000)

    def measure_backtest(environment):
        return run_backtest(path, RELEASE_POLICIES, (), environment)[0]

    compare(
        "a backtest of five policies, tuning included, whole process: 5M rows in 50 days, 39 fields",
        partial(measure_backtest, {}),
        {RELEASE_NAME: partial(measure_backtest, get_release_environment())},
    )


def compare_lookahead(directory: Path, compare) -> None:
    """The vocabulary reaches the default limit of 4M ids on the fourth day, and evicts ids from then on."""
    compile_kernels(directory)
    path = write_log(directory, 8, 1_000_000)

    def measure_training(policy, environment):
        measurement, entry = run_backtest(path, [policy], ("--lr", "0.03"), environment)
        return measurement._replace(seconds=entry["train_seconds"])

    compare(
        "`lookahead` training at the defaults: 8M rows in 8 days, 39 fields, 4M ids",
        partial(measure_training, "lookahead", {}),
        {
            "`iu`": partial(measure_training, "iu", {}),
            f"`lookahead` of {RELEASE_NAME}": partial(measure_training, "lookahead", get_release_environment()),
        },
    )
