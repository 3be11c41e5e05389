"""Time a 10,000-row `update` of a large model, beside the previous release. Each update reads what the last wrote.

python -m benchmarks.daily [--ids N] [--policy NAME] [--rounds N]
"""

import argparse
import sys
import tempfile
from itertools import count
from pathlib import Path

import numpy as np
import polars as pl

import gradcast
from benchmarks.release import RELEASE_NAME, get_release_environment
from benchmarks.timing import TABLE_HEADER, compare_timings, measure_process, measure_seconds

ROW_COUNT = 10_000
STORED_PERIOD_COUNT = 10  # the large first period has left every default policy's window


def create_period(period_number: int, user_count: int, first_user: int = 0) -> pl.DataFrame:
    users = first_user + np.arange(user_count)
    labels = np.random.default_rng(period_number).random(user_count) < 0.1
    return pl.DataFrame({"user": users, "site": users % 50, "label": labels}).with_columns(time=period_number)


def create_model(model_directory: str, policy: str, id_count: int) -> None:
    options = {"time": "time", "label": "label", "id": "user", "lr": 0.05, "max_ids": 2 * id_count}
    learner = gradcast.Learner(policy=policy, **options).update(create_period(0, id_count))
    for period_number in range(1, STORED_PERIOD_COUNT):
        learner.update(create_period(period_number, ROW_COUNT))
    learner.save(model_directory)


def print_update_seconds(model_directory: str, policy: str, period_number: int) -> None:
    """A small model is updated first, which loads the kernels. A twentieth of the period's users are new."""
    period = create_period(period_number, ROW_COUNT, (STORED_PERIOD_COUNT - 1 - period_number) * ROW_COUNT // 20)
    with tempfile.TemporaryDirectory() as directory:
        create_model(directory, policy, ROW_COUNT)
        gradcast.update(directory, create_period(STORED_PERIOD_COUNT, ROW_COUNT))
    print(measure_seconds(lambda: gradcast.update(model_directory, period, retain=2)))


def prepare_update(model_directory: Path, policy: str, id_count: int, **environment):
    """Create a model, and return a function that times its next update in a new process."""

    def call_in_process(function, *arguments):
        call = f"from benchmarks.daily import *; {function.__name__}(*{(str(model_directory), policy, *arguments)!r})"
        return measure_process("-c", call, **environment)

    def measure_update():
        process = call_in_process(print_update_seconds, next(period_numbers))
        return process._replace(seconds=float(process.output.split()[0]))

    period_numbers = count(STORED_PERIOD_COUNT)
    call_in_process(create_model, id_count)
    print(
        f"{model_directory.name}: {sum(f.stat().st_size for f in model_directory.rglob('*')) / 1e9:.2f} GB",
        file=sys.stderr,
    )
    return measure_update


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=10_000_000)
    parser.add_argument("--policy", default="lookahead")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as root:  # the system's temporary directory may be in memory
        own = prepare_update(Path(root, "current"), arguments.policy, arguments.ids)
        peer = prepare_update(Path(root, "release"), arguments.policy, arguments.ids, **get_release_environment())
        print(TABLE_HEADER)
        description = f"`update` with {ROW_COUNT:,} rows, `{arguments.policy}`, {arguments.ids / 1e6:g}M ids"
        compare_timings(description, own, {RELEASE_NAME: peer}, arguments.rounds)


if __name__ == "__main__":
    main()
