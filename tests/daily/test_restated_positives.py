"""A job without --label-time whose restatements keep adding positives."""

import polars as pl
import pytest

import gradcast
from gradcast import Stopped, update
from tests.daily.conversion_log import export_rows

OPTIONS = {"time": "time", "label": "label", "policy": "iu", "model": "fm", "lr": 0.1, "threads": 1}


def export_labels(first_day, end_day, known_day=None):
    return export_rows(first_day, end_day, known_day).drop("id", "bought_at").with_columns(pl.col("label").fill_null(0))


def test_third_gain_of_positives_stops_the_job_until_it_is_allowed(new_directory):
    for end_day in (1, 2, 3):
        update(new_directory, export_labels(end_day - 4, end_day), **OPTIONS)
    for rows in (export_labels(0, 4), None):
        with pytest.raises(Stopped, match=r"predicts too low.*--label-time.*--allow-late-labels") as error:
            update(new_directory, rows)
        assert error.value.check == "late_labels"
    status = gradcast.status(new_directory)
    assert (status["learned_through"], status["waiting"][0]["check"]) == ("2024-01-03", "late_labels")
    assert update(new_directory, allow_late_labels=True)["learned_through"] == "2024-01-04"
    assert update(new_directory, export_labels(1, 5))["waiting"] == []


def test_corrections_between_two_periods_count_once(new_directory):
    update(new_directory, [export_labels(day, day + 1) for day in range(4)], **OPTIONS)
    for day in range(4):
        assert update(new_directory, export_labels(day, day + 1, 99))["waiting"] == []


def test_late_rows_are_not_late_labels(new_directory):
    log = export_labels(0, 5, 99).with_row_index()
    for end_day in range(1, 6):
        is_delivered = (pl.col("index") < 120 * (end_day - 1)) | (pl.col("index") % 2 == 1)
        assert update(new_directory, log.head(120 * end_day).filter(is_delivered).drop("index"), **OPTIONS)


def test_labels_that_label_delay_waits_for_pass(new_directory):
    for end_day in range(1, 6):
        assert update(new_directory, export_labels(end_day - 4, end_day), label_delay=3, **OPTIONS)["waiting"] == []


def test_restated_history_has_metrics_on_its_new_labels(new_directory):
    log = gradcast.simulate(periods=6, rows=600)
    is_missing = (pl.col("time").dt.day() > 4) & (pl.int_range(pl.len()) % 3 > 0)
    gradcast.update(new_directory, log.with_columns(pl.col("label") * ~is_missing), gate=False, **OPTIONS)
    period = gradcast.update(new_directory, log, gate=False)["periods"][-1]
    mean_prediction = gradcast.Learner(**OPTIONS).update(log.head(3000)).predict(log.tail(600)).mean()
    assert period["calibration"] * period["label_rate"] == pytest.approx(mean_prediction)
