"""Conversions that are wrong, missing or delivered in unusual ways."""

import logging
import shutil
import signal
import subprocess
import sys
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast import InputError, Stopped, update
from tests.daily.conversion_log import (
    FIRST_TIME,
    OPTIONS,
    assert_learned,
    build_log,
    export_rows,
    get_feed,
    get_impressions,
    is_in_days,
    predict_day,
    set_labels,
)
from tests.daily.simulated_days import read_files

KILL_SCRIPT = """
import itertools, os, signal, sys
import gradcast
from gradcast.store import directory

calls, fsync_path = itertools.count(), directory._fsync_path
directory._fsync_path = lambda path: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 3 else fsync_path(path)
gradcast.update(sys.argv[1], sys.argv[2], labels=sys.argv[3])
"""


@pytest.fixture(scope="module")
def learned_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("conversions") / "model"
    update(directory, export_rows(0, 7), **OPTIONS)
    return directory


@pytest.fixture
def model_directory(learned_directory, tmp_path):
    """A model directory that has learned days 0 to 6, with the conversions of those days."""
    return shutil.copytree(learned_directory, tmp_path / "model")


def create_wrong_feed(first_day, end_day, label_day):
    return get_impressions(first_day, end_day).select("id", bought_at=FIRST_TIME + timedelta(label_day))


@pytest.mark.parametrize("has_rows", [False, True])
def test_feed_that_converts_every_row_is_refused_until_accepted(model_directory, has_rows):
    before = read_files(model_directory)
    rows, labels = (get_impressions(7, 8), [get_feed(7, 8)]) if has_rows else (None, [])
    labels.append(create_wrong_feed(5, 6, 6 + has_rows))
    with pytest.raises(Stopped, match=r"2024-01-06 would have 120 positives in 120 rows.*--accept 2024-01-06"):
        update(model_directory, rows, labels=labels)
    assert read_files(model_directory) == before
    assert update(model_directory, labels=labels, accept="2024-01-06")["conversions"]["matched"] >= 120


def test_candidate_that_wrong_conversions_harmed_is_worse(new_directory):
    log = build_log(1000)
    update(new_directory, export_rows(0, 7, log=log), batch_size=32, **OPTIONS)
    assert update(new_directory, export_rows(4, 9, log=log), promote=False)["comparison"]["outcome"] != "worse"
    later_rows = export_rows(9, 10, log=log)
    inputs = {"data": later_rows.drop("label", "bought_at"), "labels": later_rows}
    expected = gradcast.status(new_directory, later_rows)["comparison"]["served"]
    assert gradcast.status(new_directory, **inputs)["comparison"]["served"] == expected
    with pytest.raises(InputError, match="pass their conversions with --labels"):
        gradcast.status(new_directory, inputs["data"])
    wrong = export_rows(6, 8, log=log).select("id", bought_at=FIRST_TIME + timedelta(8))
    comparison = update(new_directory, labels=wrong, promote=False, gate=False)["comparison"]
    assert comparison["outcome"] == "worse" and "even on 2024-01-09" in comparison["sentence"]
    comparison = gradcast.status(new_directory, **inputs)["comparison"]
    assert (comparison["outcome"], comparison["served"]["calibration"]) == ("worse", expected["calibration"])


@pytest.mark.parametrize("first_day", [7, 5], ids=["only the new day", "one day too few"])
def test_export_that_omits_open_periods_is_stopped(model_directory, first_day):
    for rows in (export_rows(first_day, 8), None, export_rows(first_day + 1, 9)):
        with pytest.raises(Stopped, match="none of its conversions is for a row of 2024-01-05"):
            update(model_directory, rows)
    update(model_directory, export_rows(4, 9))
    assert_learned(model_directory, 9)


def test_period_that_was_restated_in_time_is_not_needed_again(model_directory):
    is_omitted = is_in_days("time", 4, 5) & is_in_days("bought_at", 7, 99)
    log = set_labels(build_log().with_columns(bought_at=pl.when(~is_omitted).then("bought_at")))
    assert update(model_directory, export_rows(4, 8, log=log).head(-60))["waiting"]  # day 7 is unfinished
    update(model_directory, export_rows(5, 9))
    assert_learned(model_directory, 9, log)


def test_new_directory_that_is_never_restated_is_stopped(new_directory):
    with pytest.raises(Stopped, match="again with their current label times"):
        for day in range(4):
            update(new_directory, export_rows(day, day + 1), **OPTIONS)


def test_final_labels_need_no_restatement(new_directory):
    for day in range(6):
        update(new_directory, export_rows(day, day + 1, 99), **OPTIONS)
    assert_learned(new_directory, 6)


def test_feed_whose_ids_match_no_row_is_named(model_directory):
    feed = get_feed(7, 8).with_columns(pl.format("0{}", "id"))
    with pytest.raises(Stopped, match=f"The feeds have {len(feed)} for this period: check that their ids"):
        update(model_directory, get_impressions(7, 8), labels=feed)


def test_withdrawing_a_cumulative_feed_keeps_what_others_delivered(model_directory):
    update(model_directory, get_impressions(7, 8), labels=get_feed(7, 8))
    wrong = pl.concat([get_feed(0, 8), create_wrong_feed(6, 7, 7).head(9)])
    update(model_directory, labels=wrong)
    for _ in range(2):
        update(model_directory, drop_labels=wrong.reverse())
        assert_learned(model_directory, 8)


@pytest.mark.parametrize("again", [None, "replace"])
@pytest.mark.parametrize("order", [1, -1])
def test_overlapping_exports_in_one_run_count_each_row_once(model_directory, again, order):
    update(model_directory, [export_rows(4, 8), export_rows(5, 9)][::order], again=again)
    assert_learned(model_directory, 9)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_feed_has_its_own_encoding(model_directory, tmp_path, caplog, encoding):
    path = tmp_path / "feed.csv"
    path.write_text(get_feed(7, 8).with_columns(buyer=pl.lit("Müller")).write_csv(), encoding)
    assert update(model_directory, labels=path, encoding=encoding)["settings"]["encoding"] == "utf-8"
    with caplog.at_level(logging.INFO, "gradcast"):
        update(model_directory, get_impressions(7, 8), labels=path)
    late_count = build_log().filter(is_in_days("time", 0, 7), is_in_days("bought_at", 7, 8))["label"].sum()
    assert f"+{late_count} positives" in caplog.text
    assert_learned(model_directory, 8)


def test_refused_change_is_not_announced(model_directory, caplog):
    with caplog.at_level(logging.INFO, "gradcast"), pytest.raises(InputError, match="--negative-rate cannot"):
        update(model_directory, negative_rate=0.5)
    assert "negative_rate is" not in caplog.text


def test_feed_survives_sigkill(model_directory, tmp_path):
    paths = tmp_path / "rows.parquet", tmp_path / "feed.parquet"
    get_impressions(7, 8).write_parquet(paths[0])
    get_feed(7, 8).write_parquet(paths[1])
    expected = predict_day(model_directory, 7)
    process = subprocess.run([sys.executable, "-c", KILL_SCRIPT, model_directory, *paths], check=False)
    assert process.returncode == -signal.SIGKILL
    np.testing.assert_array_equal(predict_day(model_directory, 7), expected)
    update(model_directory, paths[0], labels=paths[1])
    assert_learned(model_directory, 8)
