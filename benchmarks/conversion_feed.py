"""Measure one day of the daily job with a full window of open periods and a feed of conversions.

    python -m benchmarks.conversion_feed [--rows 1000000] [--days 30]

The log has 6 fields, and the model is an FM with `iu`. The measured `update` takes a new day's rows, and a feed with as
many conversions as a day has rows, spread over all open days and mostly overdue, so that
the window is retrained twice. It includes a few that are unmatched or past the window.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.timing import measure_process, print_row

FIELD_SIZES = {"user": 1_000_000, "item": 100_000, "site": 5000, "campaign": 1000, "device": 20, "slot": 8}
FIRST_TIME = np.datetime64("2024-01-01", "us")
DAY = np.timedelta64(86_400_000_000, "us")
CONVERSION_RATE = 0.05


def get_row_times(ids: np.ndarray, row_count: int) -> np.ndarray:
    return FIRST_TIME + ids // row_count * DAY + ids % row_count * (DAY // row_count)


def build_day(day: int, row_count: int, rng: np.random.Generator) -> pl.DataFrame:
    """Return a day's rows, with the conversions that came at once."""
    ids = np.arange(day * row_count, (day + 1) * row_count)
    times = get_row_times(ids, row_count)
    fields = {name: (size ** rng.random(row_count)).astype(np.int64) for name, size in FIELD_SIZES.items()}
    is_converted = rng.random(row_count) < CONVERSION_RATE
    label_times = np.where(is_converted, times, np.datetime64("NaT", "us"))
    return pl.DataFrame({"id": ids, "time": times, "bought_at": label_times, "label": is_converted} | fields)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows per day, and conversions in the feed")
    parser.add_argument("--days", type=int, default=30, help="the label window, and the days learned beforehand")
    arguments = parser.parse_args()
    row_count, day_count = arguments.rows, arguments.days
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "log").mkdir()
        for day in range(day_count):
            build_day(day, row_count, rng).write_parquet(directory / "log" / f"part{day:03}.parquet")
        build_day(day_count, row_count, rng).write_parquet(directory / "today.parquet")
        ids = rng.choice(day_count * row_count, row_count, replace=False) - row_count // 100
        label_times = get_row_times(ids, row_count) + (1 + rng.exponential(day_count / 5, row_count)) * DAY
        pl.DataFrame({"id": ids, "bought_at": label_times}).write_parquet(directory / "feed.parquet")

        command = "-m", "gradcast", "update", directory / "model"
        options = (
            f"--time time --label label --row-id id --label-time bought_at --label-window {day_count}d "
            "--policy iu --model fm --lr 0.1"
        )
        runs = {
            f"the first {day_count} days": (directory / "log", *options.split()),
            "one day, with the feed": (directory / "today.parquet", "--labels", directory / "feed.parquet"),
            "the same again": (directory / "today.parquet", "--labels", directory / "feed.parquet"),
        }
        print(f"{row_count:,} rows a day, a window of {day_count} days\n")
        print("| update | seconds | peak RSS | directory |\n|---|---|---|---|")
        for description, run_arguments in runs.items():
            result = measure_process(*command, *run_arguments)
            size = sum(path.stat().st_size for path in (directory / "model").rglob("*") if path.is_file())
            print_row(description, f"{result.seconds:.1f}", f"{result.peak_gigabytes:.2f} GB", f"{size / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
