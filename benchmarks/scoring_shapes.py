"""Time the scoring of 1 dict, 100 dicts, a table and a request, for several kinds of model and numbers of columns.

python -m benchmarks.scoring_shapes [--columns N]... [--no-server] [SHAPE...]
"""

import argparse
import json
import tempfile
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import gradcast
from benchmarks.load_generator import measure_throughput
from benchmarks.server_process import run_server
from benchmarks.timing import measure_seconds, print_row

PERIOD_COUNT, PERIOD_ROWS, TABLE_ROWS = 5, 1000, 5000
SHAPES = {
    "ids": "ids",
    "numeric": "half of them floats",
    "vector": "ids, one a vector of 64",
    "time": "ids, and each row's time",
    "boosted": "half of them floats, `boosted`",
    "late": "ids, late labels",
}


def create_log(shape: str, column_count: int) -> pl.DataFrame:
    rng, row_count = np.random.default_rng(0), PERIOD_COUNT * PERIOD_ROWS
    values = rng.normal(size=(column_count, row_count))
    labels = values[0] * values[2] + values[1] + rng.logistic(size=row_count) > 1
    columns = {
        f"c{index}": pl.Series(20 * row).cast(pl.Int64).cast(pl.String) + "_id" for index, row in enumerate(values)
    }
    if shape in ("numeric", "boosted"):
        columns |= {f"c{index}": values[index] for index in range(0, column_count, 2)}
    if shape == "vector":
        columns["c0"] = pl.Series(rng.normal(size=(row_count, 64)).tolist())
    log = pl.DataFrame(columns | {"label": labels})
    log = log.with_columns(time=pl.datetime(2024, 1, 1) + pl.duration(days=pl.int_range(row_count) // PERIOD_ROWS))
    return (
        log.with_columns(label_time=pl.when("label").then(pl.col("time") + timedelta(hours=30)))
        if shape == "late"
        else log
    )


def train_learner(shape: str, log: pl.DataFrame) -> gradcast.Learner:
    options = {"label_time": "label_time", "label_window": "2d"} if shape == "late" else {"label": "label"}
    policy = "boosted" if shape == "boosted" else "lookahead"
    learner = gradcast.Learner(time="time", lr=0.03, policy=policy, **options)
    learner.update(log.drop("label") if shape == "late" else log)
    if shape == "boosted":
        learner.policy.blend.weights[:] = 0.3  # the slowest case: no part is skipped
    return learner


def measure_call(function, argument) -> str:
    call = partial(function, argument)
    call()
    repeats = 1 + int(0.005 / measure_seconds(call))
    return f"{1e6 * min(measure_seconds(call, repeats) for _ in range(7)):,.0f} µs"


def measure_server(learner: gradcast.Learner, rows: list[dict]) -> str:
    bodies = [json.dumps({"rows": [row]}).encode() for row in rows]
    with tempfile.TemporaryDirectory() as directory:
        learner.save(Path(directory, "model"))
        with run_server(Path(directory, "model"), "--poll", "0.5") as server:
            measure_throughput(server.port, "/predict", bodies, 1, 0.1)
            return f"{measure_throughput(server.port, '/predict', bodies, 16, 1).requests_per_second:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, action="append")
    parser.add_argument("--no-server", action="store_true")
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    arguments = parser.parse_args()
    print_row(
        "columns", "1 dict", "100 dicts", f"a table of {TABLE_ROWS:,} rows", "one-row requests a second, 16 at a time"
    )
    print_row(*["---"] * 5)
    for shape in arguments.shapes:
        for column_count in arguments.columns or (6, 39, 500):
            log = create_log(shape, column_count)
            learner = train_learner(shape, log)
            table = log.select(r"^c\d+$", *([pl.col("time").dt.to_string("%FT%T")] if shape == "time" else []))
            rows = table.tail(100).to_dicts()
            timings = [measure_call(learner.predict, data) for data in (rows[:1], rows, table.tail(TABLE_ROWS))]
            rate = "" if arguments.no_server else measure_server(learner, rows)
            print_row(f"{column_count}: {SHAPES[shape]}", *timings, rate)


if __name__ == "__main__":
    main()
