from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.logs import Calendar
from gradcast.logs.time.timezones import DAY, HOUR
from gradcast.policies.delayed_feedback.delay_distribution import Positives
from gradcast.policies.delayed_feedback.known_fractions import KnownFractions, LagHistogram

ROUNDINGS = {
    "exact": lambda times: times,
    "date": lambda times: times // DAY * DAY,
    "end of day": lambda times: times // DAY * DAY + DAY - 1,
    "nightly batch": lambda times: (times + 21 * HOUR) // DAY * DAY + 3 * HOUR,
    "hour": lambda times: times // HOUR * HOUR,
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("period", "length"), [("1d", DAY), ("6h", 6 * HOUR)])
def test_fractions_are_unbiased_at_any_time_of_day_for_rounded_label_times(rounding, period, length):
    rng = np.random.default_rng(0)
    timestamps = rng.integers(0, 20 * DAY, 60_000)
    delays = rng.exponential(DAY, len(timestamps)).astype(np.int64) % (3 * DAY)
    label_timestamps = np.maximum(ROUNDINGS[rounding](timestamps + delays), timestamps)
    histogram = LagHistogram.from_settings(gradcast.Settings(period=period, label_time="known", label_window="4d"))
    numbers = timestamps // length
    for number in range(numbers.max() + 1):
        mask = numbers == number
        histogram.add_period(Positives(timestamps[mask], label_timestamps[mask], np.ones(mask.sum())), 20 * DAY)
    for lag in (0, 1, 2):
        for first_hour in (0, 6, 12, 18):
            mask = timestamps % DAY // (6 * HOUR) == first_hour // 6
            expected = np.mean(label_timestamps[mask] < (numbers[mask] + lag + 1) * length)
            now = (first_hour * HOUR // length + lag + 1) * length
            fractions = histogram.estimate_fractions().compute_known_fractions(timestamps[mask] % DAY, now)
            assert fractions.mean() == pytest.approx(expected, abs=0.04)


def test_clustered_delays_have_large_residuals():
    fractions = KnownFractions(Calendar(gradcast.Settings(period="number")), np.array([[[0.5, 1]]]))
    timestamps, weights = np.zeros(100, np.int64), np.ones(100, np.float32)
    assert fractions.compute_pearson_residual(Positives(timestamps, np.arange(100) % 2, weights), 1) == 0
    assert fractions.compute_pearson_residual(Positives(timestamps, timestamps, weights), 1) == 10
    assert fractions.compute_pearson_residual(Positives(timestamps, timestamps, weights), 2) is None


@pytest.mark.parametrize("first_date", [date(2024, 3, 27), date(2024, 10, 23)], ids=["spring", "autumn"])
@pytest.mark.parametrize("route", ["log", "feed"])
def test_window_of_days_follows_local_time(tmp_path, first_date, route):
    index = pl.int_range(pl.len())
    log = pl.DataFrame({"date": [first_date + timedelta(day) for day in range(10) for _ in range(10)]})
    log = log.with_columns(id=index, item=index % 3, bought=pl.col("date") + pl.duration(days=index % 10))
    inputs = {"data": log} if route == "log" else {"data": log.drop("bought"), "labels": log}
    options = {"label_time": "bought", "label_window": "3d", "timezone": "Europe/Berlin", "row_id": "id"}
    status = gradcast.update(tmp_path / "model", time="date", policy="iu", model="fm", lr=0.1, **options, **inputs)
    assert [period["label_rate"] for period in status["periods"] if period["labels"] == "final"] == [0.4] * 7
