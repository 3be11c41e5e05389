"""A small simulated log, split by day, and assertions on what a model directory has learned from it."""

import multiprocessing
from datetime import timedelta
from functools import cache

import numpy as np
import polars as pl

import gradcast
from gradcast.simulation import FIRST_DAY

OPTIONS = {"time": "time", "label": "label", "policy": "bu-2", "model": "fm", "lr": 0.1}
DAY_COUNT = 16

# Polars' thread pool does not survive a fork, so processes come from a fork server that imports but never runs it.
process_context = multiprocessing.get_context("forkserver")
process_context.set_forkserver_preload(["gradcast.daily", "gradcast.engine.cpu.model", "gradcast.cli"])


def format_day(day):
    return str(FIRST_DAY + timedelta(day))


@cache
def _simulate_days(row_count):
    return gradcast.simulate(periods=DAY_COUNT, rows=row_count).partition_by("time")


def get_day(day, row_count=300):
    return _simulate_days(row_count)[day]


def get_days(*range_arguments, row_count=300):
    return pl.concat(get_day(day, row_count) for day in range(*range_arguments))


def get_timestamped_day(day):
    """Return the day's rows with timestamps that are spread evenly over its 24 hours."""
    seconds = pl.int_range(pl.len()) * 86400 // pl.len() + 1
    return get_day(day).with_columns(time=pl.col("time").cast(pl.Datetime("us")) + pl.duration(seconds=seconds))


def flip_labels(rows, count=10):
    return rows.with_columns(label=pl.when(pl.int_range(pl.len()) < count).then(1 - pl.col("label")).otherwise("label"))


def predict_last_day(model_directory):
    return gradcast.Learner.load(model_directory).predict(get_day(DAY_COUNT - 1))


def assert_learned(model_directory, *tables, **options):
    """Assert that the directory serves the model that one `Learner.update` on `tables` gives."""
    learner = gradcast.Learner(**OPTIONS | options).update(list(tables))
    np.testing.assert_array_equal(predict_last_day(model_directory), learner.predict(get_day(DAY_COUNT - 1)))
    assert gradcast.status(model_directory)["rows_learned"] == learner.rows_learned


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_pending_states(model_directory):
    return {period["start"]: period["state"] for period in gradcast.status(model_directory)["waiting"]}


def run_in_new_process(function, *arguments):
    process = process_context.Process(target=function, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0
