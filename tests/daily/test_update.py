"""Which periods `update` learns, and with which settings."""

from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest

import gradcast
from gradcast import InputError, Stopped, update
from tests.daily.simulated_days import (
    OPTIONS,
    assert_learned,
    flip_labels,
    format_day,
    get_day,
    get_days,
    get_pending_states,
    get_timestamped_day,
    read_files,
)

UNTUNED_OPTIONS = OPTIONS | {"lr": None}


def filter_hours(rows, first, stop):
    return rows.filter(pl.col("time").dt.hour().is_between(first, stop, "left"))


def test_growing_file_and_daily_files_give_the_same_model(tmp_path):
    for day in range(11):
        get_days(day + 1).write_csv(tmp_path / "log.csv")
        update(tmp_path / "growing", tmp_path / "log.csv", retain=2, **OPTIONS)
        update(tmp_path / "daily", get_day(day), **OPTIONS)
    assert_learned(tmp_path / "growing", get_days(11))
    assert_learned(tmp_path / "daily", get_days(11))


def test_update_is_idempotent_for_any_row_order_or_format(model_directory, tmp_path):
    before = read_files(model_directory)
    get_days(10).sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "log.csv")
    for data in (
        get_days(10),
        get_day(0),
        tmp_path / "log.csv",
        get_days(10).to_pandas().astype({"user": float}),
        None,
    ):
        update(model_directory, data)
    assert read_files(model_directory) == before


def test_duplicate_rows_are_all_learned(model_directory):
    rows = pl.concat([get_day(10), get_day(10).head(100)])
    assert update(model_directory, rows, gate=False)["rows_learned"] == 3400
    assert update(model_directory, pl.concat([rows, get_day(10).head(1)]), gate=False)["rows_learned"] == 3401


def test_unfinished_period_stays_pending_until_its_rows_reach_its_end(model_directory):
    for first in (0, 8):
        assert update(model_directory, filter_hours(get_timestamped_day(10), first, first + 8))[
            "learned_through"
        ] == format_day(9)
    update(model_directory, filter_hours(get_timestamped_day(10), 0, 8))
    assert [(period["rows"], period["state"]) for period in gradcast.status(model_directory)["waiting"]] == [
        (200, "unfinished")
    ]
    update(model_directory, filter_hours(get_timestamped_day(10), 12, 24))  # overlaps the stored rows
    assert_learned(model_directory, get_days(10), get_timestamped_day(10))


@pytest.mark.parametrize(
    "arguments", [{"through": format_day(10)}, {"data": filter_hours(get_timestamped_day(11), 0, 1)}]
)
def test_later_row_or_through_option_finishes_a_period(model_directory, arguments):
    update(model_directory, filter_hours(get_timestamped_day(10), 0, 16))
    update(model_directory, **arguments)
    assert_learned(model_directory, get_days(10), filter_hours(get_timestamped_day(10), 0, 16))


def test_period_with_future_end_time_is_unfinished(new_directory):
    tomorrow = datetime.now(UTC).date() + timedelta(1)
    status = update(new_directory, get_day(0).with_columns(time=tomorrow), **OPTIONS)
    assert (status["version"], status["learned_through"], get_pending_states(new_directory)) == (
        0,
        None,
        {str(tomorrow): "unfinished"},
    )
    with pytest.raises(InputError, match="has learned no period yet"):
        gradcast.Learner.load(new_directory)
    assert update(new_directory, through=tomorrow)["version"] == 1


def test_weekly_period_is_finished_by_its_sunday(new_directory):
    for day in range(7):
        status = update(new_directory, get_day(day), period="1w", **OPTIONS)
        assert status["rows_learned"] == (2100 if day == 6 else 0)
    assert_learned(new_directory, get_days(7), period="1w")


def test_hourly_timestamps_finish_a_day_at_hour_23(model_directory):
    rows = get_timestamped_day(10).with_columns(pl.col("time").dt.truncate("1h"))
    assert update(model_directory, filter_hours(rows, 0, 23))["learned_through"] == format_day(9)
    assert update(model_directory, filter_hours(rows, 23, 24))["learned_through"] == format_day(10)


@pytest.mark.parametrize("fix", [{"data": get_day(10)}, {"skip": format_day(10)}, {"allow_gaps": True}])
def test_missing_period_blocks_later_periods(model_directory, fix):
    for data in ([get_day(9), get_day(11)], get_day(12)):
        with pytest.raises(Stopped, match=f"{format_day(10)} was never delivered.*--skip {format_day(10)}"):
            update(model_directory, data)
    assert gradcast.status(model_directory)["missing"] == [format_day(10)]
    assert_learned(model_directory, get_days(10))
    update(model_directory, **fix)
    assert_learned(model_directory, get_days(10), fix.get("data", get_day(10).clear()), get_days(11, 13))


def test_gap_inside_one_file_is_empty_and_can_be_backfilled(model_directory):
    update(model_directory, pl.concat([get_day(10), get_day(12)]))
    assert_learned(model_directory, get_days(11), get_day(12))
    update(model_directory, get_day(11))
    assert_learned(model_directory, get_days(13))


def test_outlier_timestamp_does_not_advance_the_model(model_directory):
    rows = pl.concat([get_day(10), get_day(10).head(1).with_columns(time=date(2024, 6, 1))])
    with pytest.raises(InputError, match="2024-06-01"):
        update(model_directory, rows)
    assert update(model_directory, rows, drop="2024-06-01")["waiting"] == []
    update(model_directory, pl.concat([rows, get_day(11)]))
    with pytest.raises(InputError, match="2024-06-01 are far from"):
        update(model_directory, flip_labels(rows.tail(1)), allow_gaps=True, gate=False)
    assert_learned(model_directory, get_days(12))
    assert get_pending_states(model_directory) == {}


@pytest.mark.parametrize(
    "changed_rows",
    [flip_labels(get_day(7)), pl.concat([get_day(7), get_day(12).head(9).with_columns(time=get_day(7)["time"][0])])],
)
def test_corrected_labels_and_late_rows_are_replayed(model_directory, changed_rows):
    update(model_directory, [changed_rows, get_day(10)])
    assert_learned(model_directory, get_days(7), changed_rows, get_days(8, 11))
    before = read_files(model_directory)
    update(model_directory, changed_rows)
    assert read_files(model_directory) == before
    update(model_directory, get_day(7), again="replace")
    assert_learned(model_directory, get_days(11))


def test_daily_late_rows_keep_the_file_count_bounded(new_directory):
    update(new_directory, get_day(0).head(250), retain=3, **OPTIONS)
    for day in range(1, 15):
        status = update(new_directory, [get_day(day - 1), get_day(day).head(250)])
        assert len(status["versions"]) <= 4
        assert len(list((new_directory / "rows").iterdir())) <= 7
    assert_learned(new_directory, get_days(14), get_day(14).head(250))


@pytest.mark.parametrize("again", ["add", "replace"])
def test_ambiguous_rows_require_the_again_option(model_directory, again):
    rows, before = get_day(12).with_columns(time=get_day(9)["time"][0]).head(200), read_files(model_directory)
    with pytest.raises(InputError, match=f"period {format_day(9)} .* --again add or --again replace"):
        update(model_directory, [rows, get_day(10)])
    assert read_files(model_directory) == before
    for _ in range(2):
        update(model_directory, [rows, get_day(10)], again=again)
        assert_learned(model_directory, get_days(9 + (again == "add")), rows, get_day(10))


def test_file_passed_twice_is_rejected_as_ambiguous(model_directory):
    with pytest.raises(InputError, match="unclear"):
        update(model_directory, [get_day(9), get_day(9)])


def test_change_outside_the_retention_window_is_rejected(model_directory):
    log, before = pl.concat([get_day(0), flip_labels(get_day(1)), get_days(2, 11)]), read_files(model_directory)
    with pytest.raises(InputError, match=f"only from {format_day(3)} on; pass --drop {format_day(1)}"):
        update(model_directory, log)
    with pytest.raises(InputError, match="too long ago"):
        update(model_directory, skip=format_day(1))
    assert read_files(model_directory) == before
    update(model_directory, log, drop="old")
    update(model_directory, pl.concat([log, get_day(11)]))
    assert_learned(model_directory, get_days(12))


def test_file_periods_are_identified_by_their_rows(new_directory):
    files, options = [get_day(day).drop("time") for day in range(6)], {"time": None, "period": "file"}
    update(new_directory, files[:3], **OPTIONS | options)
    for data in (files[2], files[:4], files[4], files[1], [flip_labels(files[4]), files[5]]):
        update(new_directory, data)
    assert_learned(new_directory, *files[:4], flip_labels(files[4]), files[5], **options)


def test_rows_without_features_can_be_stored_and_merged(new_directory):
    rows = get_timestamped_day(0).select("time", "label")
    update(new_directory, filter_hours(rows, 0, 12), **OPTIONS)
    assert update(new_directory, filter_hours(rows, 12, 24))["rows_learned"] == 300


@pytest.mark.parametrize("setting", [{"dim": 4}, {"policy": "iu"}, {"period": "4h"}, {"id": "user"}])
def test_conflicting_setting_is_rejected_by_name(model_directory, setting):
    with pytest.raises(InputError, match=f'setting "{next(iter(setting))}"'):
        update(model_directory, get_day(10), **setting)


def test_new_column_is_added_without_retraining(model_directory):
    def add_columns(rows):
        return rows.with_columns(price=pl.col("site") * 3, clicked=pl.col("label"))

    with pytest.raises(InputError, match="has target leakage"):
        update(model_directory, add_columns(get_day(10)))
    update(model_directory, add_columns(get_day(10)), ignore="clicked", quantity="price")
    update(model_directory, add_columns(get_days(12)))  # the new columns are backfilled into old periods
    fields = gradcast.Learner.load(model_directory).encoder.column_kinds
    assert (fields["price"], "clicked" in fields, gradcast.status(model_directory)["rows_learned"]) == (
        "quantity",
        False,
        3600,
    )


def test_inferred_time_format_is_stored(new_directory):
    def create_day_with_time_text(day, text):
        return get_day(day).with_columns(time=pl.lit(text))

    update(new_directory, create_day_with_time_text(0, "31/01/2024"), **OPTIONS)
    assert update(new_directory, create_day_with_time_text(1, "01/02/2024"))["learned_through"] == "2024-02-01"


def test_period_numbers_are_rejected_after_dates(model_directory):
    with pytest.raises(InputError, match="times read as --period number"):
        update(model_directory, get_day(10).with_columns(time=11))


def test_tuning_starts_at_five_periods_and_replay_uses_the_same_warmup(new_directory, caplog):
    for day in range(7):
        assert update(new_directory, get_day(day), **UNTUNED_OPTIONS)["tuned"] == (day >= 4)
    assert "Too few periods to tune on" in caplog.text
    update(new_directory, flip_labels(get_day(2)))
    assert_learned(new_directory, get_days(2), flip_labels(get_day(2)), get_days(3, 7), lr=None, warmup=5)


def test_long_history_is_tuned_in_full_and_creates_two_versions(new_directory):
    assert len(update(new_directory, get_days(14), **UNTUNED_OPTIONS)["versions"]) == 2
    assert_learned(new_directory, get_days(14), lr=None)
    update(new_directory, flip_labels(get_day(13)))
    assert_learned(new_directory, get_days(13), flip_labels(get_day(13)), lr=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "soon"}, "--skip: .* names no period"),
        ({"skip": "2024-02-02..2024-02-01"}, "in order"),
        ({"skip": "2199-01-01"}, "has not begun"),
        ({"skip": format_day(10), "accept": format_day(10)}, "choose one"),
        ({"again": "twice"}, "add or replace"),
        ({"retain": 1}, "2 or more"),
    ],
)
def test_invalid_options_are_rejected(model_directory, options, message):
    with pytest.raises(InputError, match=message):
        update(model_directory, get_day(10), **options)


def test_mistyped_directory_is_not_created(new_directory):
    with pytest.raises(InputError, match="there is no model in"):
        update(new_directory, get_day(0))
    with pytest.raises(InputError, match="does not exist"):
        gradcast.rollback(new_directory)
    assert not new_directory.exists()


def test_low_cardinality_file_is_not_matched_to_the_previous_period(new_directory):
    for rows in (get_day(0).head(100), get_day(1)):
        status = update(new_directory, rows.select("label", "slot"), **OPTIONS | {"time": None, "period": "file"})
    assert status["rows_learned"] == 400


def test_with_delayed_labels_a_column_can_be_ignored_until_it_is_learned(new_directory):
    update(new_directory, [get_days(3), get_day(3).with_columns(clicked=pl.col("label"))], label_delay=1, **OPTIONS)
    with pytest.raises(InputError, match="has target leakage"):
        update(new_directory, get_day(4))
    update(new_directory, get_day(4), ignore="clicked")
    assert_learned(new_directory, get_days(5), label_delay=1)
