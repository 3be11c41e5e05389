from dataclasses import replace
from datetime import datetime

import numpy as np
import polars as pl
import pytest

from gradcast.features.leakage import LeakageMonitor, TargetLeakageError
from gradcast.logs import RawPeriod


def create_period(create_column, row_count, label_rate, day=0):
    rng = np.random.default_rng(day)
    labels = rng.random(row_count) < label_rate
    columns = pl.DataFrame({"user": rng.integers(0, 50, row_count), "suspect": create_column(labels, rng, day)})
    return replace(RawPeriod.empty(day).with_columns(columns), labels=labels.astype(np.float32))


def run_monitor(create_column, row_count, label_rate, day_count, keep=()):
    monitor = LeakageMonitor()
    for day in range(day_count):
        monitor = monitor.with_period(create_period(create_column, row_count, label_rate, day), keep)
        monitor = LeakageMonitor.from_state_dict(monitor.state_dict())
    return monitor


def drop_positives(labels, rng):
    return labels & (rng.random(len(labels)) > 0.05)


def flip_labels(labels, rng, share):
    return labels ^ (rng.random(len(labels)) < share)


def format_times(labels, rng, day, time_format):
    """Return a time in the row's own day or, for most positive rows, in an earlier one."""
    days = day - drop_positives(labels, rng) * rng.integers(1, 200, len(labels))
    seconds = pl.Series(86_400 * days + rng.integers(0, 86_400, len(labels)))
    return pl.select(pl.lit(datetime(2024, 6, 1)) + pl.duration(seconds=seconds)).to_series().dt.strftime(time_format)


LEAKS = {
    "zero or amount": lambda labels, rng, _: drop_positives(labels, rng) * rng.exponential(9, len(labels)),
    "null or text": lambda labels, rng, _: [
        f"order {index}" if is_set else None for index, is_set in enumerate(drop_positives(labels, rng))
    ],
    "text or null": lambda labels, rng, _: [None if label else f"reason {index}" for index, label in enumerate(labels)],
    "threshold": lambda labels, rng, _: rng.normal(7 * labels),
    "threshold in text": lambda labels, rng, _: rng.normal(7 * labels).astype(str),
    "status codes": lambda labels, rng, _: [f"s{code}" for code in 2 * rng.integers(0, 8, len(labels)) + labels],
    "list": lambda labels, rng, _: [["paid", "new"] if label else [] for label in labels],
    "date": lambda *arguments: format_times(*arguments, "%d %b %Y"),
    "timestamp": lambda *arguments: format_times(*arguments, "%Y-%m-%d %H:%M:%S"),
}
HONEST_FEATURES = {
    "80% agreement": lambda labels, rng, _: flip_labels(labels, rng, 0.2),
    "90% agreement": lambda labels, rng, _: flip_labels(labels, rng, 0.1),
    "score with AUC 0.92": lambda labels, rng, _: rng.normal(2 * labels),
    "unique id": lambda labels, rng, _: rng.integers(0, 2**62, len(labels)).astype(str),
    "constant per period": lambda labels, rng, day: np.full(len(labels), day),
}
SIZES = [(3000, 0.3, 1), (20, 0.3, 50), (1500, 0.004, 20)]  # rows per period, label rate, periods


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("leak", LEAKS)
def test_leak_is_refused(leak, size):
    with pytest.raises(TargetLeakageError, match=r'"suspect" has target leakage.*--keep') as raised:
        run_monitor(LEAKS[leak], *size)
    assert raised.value.column_name == "suspect"


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("feature", HONEST_FEATURES)
def test_honest_feature_passes(feature, size):
    run_monitor(HONEST_FEATURES[feature], *size)


def test_ids_whose_rows_share_a_label_pass():
    rng = np.random.default_rng(0)
    sessions = np.repeat(np.arange(400), 10)
    labels = (rng.random(400) < 0.3).astype(np.float32)[sessions]
    LeakageMonitor().with_period(
        replace(RawPeriod.empty(0).with_columns(pl.DataFrame({"id": sessions})), labels=labels), ()
    )


def test_kept_column_passes():
    run_monitor(LEAKS["threshold"], 3000, 0.3, 1, keep=["suspect"])


@pytest.mark.parametrize("size", SIZES)
def test_leak_that_starts_later_is_refused(size):
    def create_column(labels, rng, day):
        return flip_labels(labels, rng, 0.001) & (day >= 3)

    row_count, label_rate, day_count = size
    with pytest.raises(TargetLeakageError):
        run_monitor(create_column, row_count, label_rate, 3 + 2 * day_count)


def test_pool_is_bounded_and_independent_of_row_order():
    monitor = run_monitor(HONEST_FEATURES["score with AUC 0.92"], 3000, 0.001, 4)
    period = create_period(HONEST_FEATURES["score with AUC 0.92"], 3000, 0.003, 4)
    reversed_period = replace(period.with_columns(period.columns.reverse()), labels=period.labels[::-1])
    state = monitor.with_period(period, ()).state_dict()
    np.testing.assert_equal(monitor.with_period(reversed_period, ()).state_dict(), state)
    assert state["classes"][0]["tokens"].shape == (2, 1024)


@pytest.mark.parametrize("row_count", [200, 3000])
def test_column_name_that_is_a_pattern(row_count):
    period = create_period(LEAKS["timestamp"], row_count, 0.5)
    with pytest.raises(TargetLeakageError) as raised:
        LeakageMonitor().with_period(period.with_columns(period.columns.rename({"suspect": "^a.*$"})), ())
    assert raised.value.column_name == "^a.*$"
