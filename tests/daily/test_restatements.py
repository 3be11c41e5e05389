"""Rows that are delivered again, and the metrics of the periods that this replays."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss

import gradcast
from gradcast import InputError, Learner, update
from tests.daily.simulated_days import (
    OPTIONS,
    assert_learned,
    flip_labels,
    get_day,
    get_days,
    get_timestamped_day,
    read_files,
)

ORIGINAL = get_timestamped_day(2)
RESTATED = flip_labels(ORIGINAL)


def write_file(rows, path):
    rows.write_parquet(path)
    return path


@pytest.mark.parametrize("names", ["xxx", "xyz"], ids=["overwritten", "separate"])
def test_labels_can_be_restated_to_earlier_values(tmp_path, new_directory, names):
    update(new_directory, get_days(2), **OPTIONS)
    for name, rows in zip(names, (ORIGINAL, RESTATED, ORIGINAL), strict=True):
        update(new_directory, write_file(rows, tmp_path / f"{name}.parquet"))
    assert_learned(new_directory, get_days(2), ORIGINAL)


def test_unchanged_log_does_not_revert_a_correction(tmp_path):
    log_path, directory = write_file(get_days(4), tmp_path / "log.parquet"), tmp_path / "model"
    gradcast.backtest(log_path, jobs=1, **OPTIONS).learner.save(directory)
    correction_path = write_file(flip_labels(get_day(2)), tmp_path / "correction.parquet")
    update(directory, correction_path)
    before = read_files(directory)
    for path in (log_path, correction_path):
        update(directory, path)
    assert read_files(directory) == before
    update(directory, write_file(get_days(5), log_path))
    assert_learned(directory, get_days(2), flip_labels(get_day(2)), get_days(3, 5))


def test_rolled_back_rows_do_not_revert_their_correction(new_directory):
    update(new_directory, get_days(2), **OPTIONS)
    update(new_directory, RESTATED)
    gradcast.rollback(new_directory)
    for rows in (ORIGINAL, RESTATED):
        update(new_directory, rows)
    assert_learned(new_directory, get_days(2), ORIGINAL)


@pytest.mark.parametrize("rows", [ORIGINAL, get_day(2), get_day(2).select("time", "label", "slot")])
def test_add_does_not_double_an_export_that_lost_rows(new_directory, rows):
    update(new_directory, rows, **OPTIONS)
    assert update(new_directory, pl.concat([rows[:100], rows[107:]]), again="add")["rows_learned"] == 300
    with pytest.raises(InputError, match="two copies"):
        update(new_directory, pl.concat([rows, rows]), again="add")


@pytest.mark.parametrize("is_one_input", [False, True])
@pytest.mark.parametrize("rows", [ORIGINAL, get_day(2)], ids=["timestamps", "dates"])
def test_add_replaces_the_label_of_a_row_that_is_delivered_again(new_directory, rows, is_one_input):
    update(new_directory, rows, **OPTIONS)
    restated = flip_labels(rows[::30])
    for _ in range(2):
        update(new_directory, [rows, restated] if is_one_input else restated, again="add")
    assert_learned(new_directory, restated, rows.filter(pl.int_range(pl.len()) % 30 > 0))


def test_add_keeps_separate_impressions_that_are_equal_by_chance(new_directory):
    rows = get_day(0).select("time", "label", "site", "slot")
    update(new_directory, [rows[:100], rows[100:200]], again="add", **OPTIONS)
    assert update(new_directory, rows[200:], again="add")["rows_learned"] == 300


def test_metrics_are_those_of_the_served_model_on_the_final_labels(new_directory):
    """Each input has a new day with half of its positives, and the final labels of the two days before it."""
    update(new_directory, get_days(2), **OPTIONS)
    expected = []
    for day in range(2, 6):
        expected.append(log_loss(get_day(day)["label"], Learner.load(new_directory).predict(get_day(day))))
        early_rows = get_day(day).with_columns(pl.col("label") * (pl.int_range(pl.len()) % 2))
        earlier_days = [get_day(day - 1), *([get_day(day - 2)] if day > 2 else [])]
        update(new_directory, [*earlier_days, early_rows], gate=False)
    for rows in (get_day(5), flip_labels(get_day(1))):
        periods = update(new_directory, rows, gate=False)["periods"]
        np.testing.assert_allclose([period["logloss"] for period in periods[2:]], expected, atol=1e-6)
