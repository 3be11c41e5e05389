"""How a whole default backtest's time and memory grow with the log. It needs about 30 GB of disk.

python -m benchmarks.scale [--rows 50000000] [more options for backtest]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.timing import measure_process, print_row
from gradcast.logs.writer import write_tables
from gradcast.simulation import FIRST_DAY, simulate_periods

DAY_COUNT = 50


def shuffle_days(tables):
    """Yield the same rows with their days drawn at random: as unsorted as a log can be."""
    rng = np.random.default_rng(0)
    for table in tables:
        days = pl.Series(rng.integers(0, DAY_COUNT, len(table)))
        yield table.with_columns(time=pl.lit(FIRST_DAY) + pl.duration(days=days))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    arguments, options = parser.parse_known_args()
    print("| rows | order | options | seconds | peak GB |\n|---|---|---|---|---|")
    # The order changes only the reading, so one cheap policy is enough to show what it costs.
    for order, arrange, policy_options in (
        ("sorted", iter, ()),
        ("unsorted", shuffle_days, ("--policy", "iu", "--lr", "0.03")),
    ):
        for row_count in (arguments.rows // 10, arguments.rows):
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, "log.parquet")
                write_tables(arrange(simulate_periods("none", DAY_COUNT, row_count // DAY_COUNT, "criteo")), path)
                columns = "--time", "time", "--label", "label", *policy_options
                measurement = measure_process(
                    "-m", "gradcast", "backtest", path, *columns, "--out", Path(directory, "run"), *options
                )
                description = " ".join((*policy_options, *options)) or "none"
                print_row(
                    f"{row_count:,}",
                    order,
                    description,
                    f"{measurement.seconds:.0f}",
                    f"{measurement.peak_gigabytes:.1f}",
                )
