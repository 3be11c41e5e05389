"""A small log with late conversions, its exports as of each day, and the model that it must give."""

from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cache
from itertools import count
from unittest import mock

import numpy as np
import polars as pl

import gradcast

FIRST_TIME = datetime(2024, 1, 1)
DAY_COUNT = 12
WINDOW_DAYS = 3
OPTIONS = {
    "time": "time", "label": "label", "label_time": "bought_at", "label_window": f"{WINDOW_DAYS}d", "row_id": "id",
    "policy": "iu", "model": "fm", "lr": 0.1, "threads": 1,
}  # fmt: skip


@cache
def build_log(row_count=120):
    """Return the final log. Some conversions come after the window, and those rows are negatives."""
    rng = np.random.default_rng(0)
    total = DAY_COUNT * row_count
    seconds = (np.arange(total) + 1) * 86_400 // row_count - 1
    items = rng.integers(8, size=total)
    delays = rng.exponential(86_400, total).astype(int)
    times = np.datetime64(FIRST_TIME, "us") + seconds.astype("m8[s]")
    is_converted = rng.random(total) < 0.15 + 0.05 * items
    log = pl.DataFrame({"id": np.arange(total), "time": times, "item": items, "site": rng.integers(5, size=total)})
    label_times = np.where(is_converted, times + delays.astype("m8[s]"), np.datetime64("NaT", "us"))
    return set_labels(log.with_columns(bought_at=label_times))


def set_labels(rows):
    is_in_window = pl.col("bought_at") - pl.col("time") <= timedelta(WINDOW_DAYS)
    return rows.with_columns(label=is_in_window.cast(pl.Int8))  # null while there is no conversion


def is_in_days(column, first_day, end_day):
    return pl.col(column).is_between(FIRST_TIME + timedelta(first_day), FIRST_TIME + timedelta(end_day), closed="left")


def export_rows(first_day, end_day, known_day=None, log=None):
    """Return the rows of a range of days, with the conversions before `known_day`, by default `end_day`."""
    rows = (build_log() if log is None else log).filter(is_in_days("time", first_day, end_day))
    is_known = is_in_days("bought_at", 0, end_day if known_day is None else known_day)
    return set_labels(rows.with_columns(bought_at=pl.when(is_known).then("bought_at")))


def get_impressions(first_day, end_day):
    return export_rows(first_day, end_day).drop("bought_at", "label")


def get_feed(first_day, end_day):
    return build_log().filter(is_in_days("bought_at", first_day, end_day)).select("id", "bought_at")


@contextmanager
def fail_at_sync(call_index):
    """Abort the block at its `call_index`-th fsync with no cleanup of the directory, which is what a kill does."""
    calls = count()

    def sync_path(path):
        if next(calls) == call_index:
            raise KeyboardInterrupt

    patches = {"_fsync_path": sync_path, "_delete_unlisted_files": lambda path: None}
    with mock.patch.multiple("gradcast.store.directory", **patches), suppress(KeyboardInterrupt):
        yield


def predict_day(model, day):
    learner = model if isinstance(model, gradcast.Learner) else gradcast.Learner.load(model, threads=1)
    return learner.predict(get_impressions(day, day + 1))


def assert_learned(model_directory, end_day, log=None, **options):
    """Assert that the directory serves the model that the final rows before `end_day` give."""
    learner = gradcast.Learner(**OPTIONS | options).update(export_rows(0, end_day, 99, log))
    np.testing.assert_array_equal(predict_day(model_directory, end_day), predict_day(learner, end_day))
