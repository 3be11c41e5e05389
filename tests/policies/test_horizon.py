import copy
from datetime import UTC, date, datetime, timedelta
from importlib.resources import files

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.engine.objective import compute_logloss, compute_probabilities
from gradcast.policies.horizon import compute_horizons, count_elapsed_periods

OPTIONS = {"time": "time", "label": "label", "model": "fm", "lr": 0.1, "threads": 1, "policy": "lookahead"}
LAST_PERIOD = (date(2024, 3, 1) - date(1970, 1, 1)).days
NEXT_DAY = datetime(2024, 3, 2, tzinfo=UTC)
FLIGHTS = str(files("gradcast") / "data" / "flights.parquet")


@pytest.mark.parametrize(
    ("settings", "times", "expected"),
    [
        ({}, ["2024-01-01", "2024-03-02 23:59:59", "2024-03-03", "2024-03-03T00:30+01:00"], [0, 0, 1, 0]),
        ({}, ["soon", None, "1709510400123", "2024-03-05"], [9, 9, 2, 3]),
        ({}, [1709423999, 1709424000, 1709424000_000, 5], [0, 1, 1, 9]),
        ({}, [date(2024, 3, 2), date(2024, 3, 4), None], [0, 2, 9]),
        ({}, [[1], [2]], [9, 9]),
        ({"timezone": "America/New_York"}, [NEXT_DAY + timedelta(hours=hours) for hours in (28, 29)], [0, 1]),
        ({"time_format": "%d/%m/%Y"}, ["02/03/2024", "03/04/2024", "2024-03-03"], [0, 32, 1]),
        ({"period": "number"}, [LAST_PERIOD + 1.0, LAST_PERIOD + 3.0, float("nan")], [0, 2, 9]),
    ],
)
def test_horizon_depends_only_on_the_rows_own_time(settings, times, expected):
    settings, table = gradcast.Settings(time="time", **settings), pl.DataFrame({"Time": times})
    np.testing.assert_array_equal(compute_horizons(table, settings, LAST_PERIOD, 9), expected)
    assert [np.sum(compute_horizons(row, settings, LAST_PERIOD, 9)) for row in table.iter_slices(1)] == expected


def test_horizon_from_year_month_and_day():
    settings, table = gradcast.Settings(time="y,m,d"), pl.DataFrame({"y": 2024, "m": 3, "d": [2, 4, 40]})
    assert compute_horizons(table[:2], settings, LAST_PERIOD, 9).tolist() == [0, 2]
    assert compute_horizons(table, settings, LAST_PERIOD, 9).tolist() == [0, 2, 9]
    assert compute_horizons(table.drop("d"), settings, LAST_PERIOD, 9) == 9


@pytest.mark.parametrize(
    ("period", "hours", "expected"), [("1d", 23, 0), ("4h", 9, 2), ("1d", -30, 0), ("file", 99, 0)]
)
def test_elapsed_periods(period, hours, expected):
    now = NEXT_DAY + timedelta(hours=hours)
    assert count_elapsed_periods(gradcast.Settings(period=period), NEXT_DAY, now) == expected


@pytest.mark.parametrize("label_delay", [0, 1])
def test_later_rows_get_their_own_weekday(label_delay, tmp_path):
    rng, days = np.random.default_rng(0), np.arange(45 * 300) // 300
    users = rng.integers(2, size=len(days))
    labels = rng.random(len(days)) < np.where((days % 7 == 5) & (users == 1), 0.7, 0.2)
    log = pl.DataFrame({"time": days, "user": np.array(["a", "b"])[users], "label": labels})
    learner = gradcast.Learner(label_delay=label_delay, **OPTIONS).update(log)
    rows = pl.DataFrame({"time": range(44, 55), "user": "b"})
    probabilities = learner.predict(rows)
    assert probabilities[0] == probabilities[1] == learner.predict(rows.drop("time"))[0]
    assert set(rows["time"].filter(probabilities > 0.45)) == {47, 54}

    learner.save(tmp_path / "model")
    np.testing.assert_array_equal(gradcast.Learner.load(tmp_path / "model").predict(rows), probabilities)
    learner.default_horizon = 2
    assert learner.predict(rows.drop("time"))[0] == probabilities[3]

    uncached = gradcast.Learner.load(tmp_path / "model")
    next_day = log.head(300).with_columns(time=45)
    np.testing.assert_array_equal(
        copy.deepcopy(learner).update(next_day).predict(rows), uncached.update(next_day).predict(rows)
    )


def test_forecast_expires_with_late_labels():
    log = gradcast.simulate(periods=8, rows=300)
    log = log.with_columns(known=pl.when(pl.col("label") == 1).then(pl.col("time") + timedelta(days=1)))
    learner = gradcast.Learner(label_time="known", label_window="2d", **OPTIONS).update(log)
    rows = log.tail(5).with_columns(pl.col("time") + timedelta(days=2))
    assert (learner.predict(rows) != learner.predict(rows.drop("time"))).all()


def test_one_missed_retraining_on_flights_is_no_worse_than_iu():
    """The trunk is the model that IU trains."""
    learner = gradcast.Learner(**OPTIONS | {"time": "date", "label": "late", "lr": 0.02})
    with learner.open_log(pl.read_parquet(FLIGHTS).filter(pl.col("date").dt.month() <= 5)) as log:
        days = list(log.iter_periods())
    losses = np.zeros(3)
    for index, (day, later_day) in enumerate(zip(days, days[2:], strict=False)):
        learner.learn_period(day)
        if index >= 60 and index % 2:
            rows, policy = learner.encoder.lookup_rows(later_day.columns, len(later_day)), learner.policy
            logits = policy.compute_logits_at(rows, 1), policy.model.compute_logits(rows), policy.compute_logits(rows)
            losses += compute_logloss(later_day.labels, compute_probabilities(np.array(logits))).sum(axis=1)
    expired_loss, iu_loss, unexpired_loss = losses
    assert expired_loss < min(iu_loss, unexpired_loss)
