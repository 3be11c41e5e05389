"""Rows dated far from the rest of a log are refused or dropped; real gaps pass."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.logs import Log
from gradcast.logs.outliers import find_outlier_periods
from tests.logs.log_fixtures import LOG_OPTIONS, get_error_message, open_log, read_snapshot

START = datetime(2024, 3, 1)
START_NUMBER = (START.date() - date(1970, 1, 1)).days
TWO_WEEKS = dict.fromkeys(range(14), 200)


def create_log_table(row_counts):
    """`row_counts` maps days since START to the number of rows, which are spread evenly over that day."""
    times = [START + timedelta(days=day + row / count) for day, count in row_counts.items() for row in range(count)]
    return pl.DataFrame({"time": times, "click": 1, "user": "a"})


@pytest.mark.parametrize(
    ("row_counts", "outliers"),
    [
        (TWO_WEEKS, {378: 1}),
        (TWO_WEEKS, {-365: 60}),
        (TWO_WEEKS, {21: 2}),
        (TWO_WEEKS, {-21: 1}),
        (TWO_WEEKS, {-700: 1, -30: 1, 50: 3, 400: 1, 800: 2}),
        (TWO_WEEKS, dict.fromkeys(range(365, 379), 1)),  # one client's clock is a year ahead
        (TWO_WEEKS, dict.fromkeys(range(40, 1500, 50), 1)),
        (TWO_WEEKS | dict.fromkeys(range(70, 80), 200), {100: 1}),  # after a longer, real outage
        (dict.fromkeys(range(700), 200), {720: 1}),
        (dict.fromkeys(range(0, 60, 2), 1), {400: 1}),
        ({0: 30}, {365: 1}),
    ],
)
def test_few_distant_rows_are_outliers(row_counts, outliers):
    assert find_outlier_periods(row_counts | outliers, (), 1) == sorted(outliers)


@pytest.mark.parametrize(
    "row_counts",
    [
        TWO_WEEKS | {400: 200},  # a full day after an outage
        TWO_WEEKS | {17: 1},  # the first row after a weekend
        dict.fromkeys(range(0, 300, 14), 200) | {322: 3},
        dict.fromkeys(range(-60, -10), 2) | TWO_WEEKS,  # a beta test, a pause and the launch
        dict.fromkeys(range(700), 200) | {-20: 1},
        {0: 1, 100: 1},
    ],
)
def test_real_gaps_are_not_outliers(row_counts):
    assert find_outlier_periods(row_counts, (), 1) == []


@pytest.mark.parametrize("mean_gap", [0.5, 3, 20])
def test_sparse_poisson_logs_have_no_outliers(mean_gap):
    for seed in range(50):
        days = np.random.default_rng(seed).exponential(mean_gap, 150).cumsum().astype(int)
        assert find_outlier_periods(dict(zip(*np.unique_counts(days), strict=True)), (), 1) == []


@pytest.mark.parametrize("period", ["1h", "1d", "1w", "1mo"])
def test_error_names_the_row_and_the_option(period):
    message = get_error_message(create_log_table(TWO_WEEKS | {365: 1}), period=period)
    assert 'row 2,801: time "time" is "2025-03-01 00:00:00"' in message
    assert "--outlier-times drop" in message


@pytest.mark.parametrize("is_file", [False, True])
def test_dropping_outliers_equals_the_clean_log(is_file, tmp_path):
    data = create_log_table({-365: 1} | TWO_WEEKS | {365: 2})
    if is_file:
        data.write_parquet(data := tmp_path / "log.parquet")
    assert read_snapshot(data, outlier_times="drop") == read_snapshot(create_log_table(TWO_WEEKS))
    log = open_log(data, outlier_times="drop")
    assert log.row_count == log.sources[0].row_counts.total() == 2800
    assert log.latest_time == datetime(2024, 3, 14, 23, 52, 48, tzinfo=UTC)
    assert open_log(data, outlier_times="keep").row_count == 2803


def test_known_periods_expose_outliers_that_arrive_alone():
    def open_delivery(row_counts, **arguments):
        known = {START_NUMBER + day: count for day, count in TWO_WEEKS.items()}
        return Log(create_log_table(row_counts), Settings(**LOG_OPTIONS), known_row_counts=known, **arguments)

    with pytest.raises(InputError, match="3 rows in 2025-03-01"):
        open_delivery({365: 3})
    assert open_delivery({365: 3}, exempt_numbers=lambda _: {START_NUMBER + 365}).row_count == 3
    assert open_delivery({60: 150}).row_count == 150
    assert open_delivery({2: 1, 14: 200}).row_count == 201  # a late row
