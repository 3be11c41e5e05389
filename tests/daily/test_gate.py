from pathlib import Path

import polars as pl
import pytest

import gradcast
from gradcast import Stopped, update
from gradcast.daily.gate import check_period
from gradcast.logs import Calendar
from gradcast.store.journal import PeriodRecord
from tests.daily.simulated_days import (
    OPTIONS,
    assert_learned,
    flip_labels,
    format_day,
    get_day,
    get_days,
    get_pending_states,
)

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
ROWS = 3000
CORRUPTIONS = {
    "rows lost": ("rows", lambda rows: rows.head(len(rows) // 10)),
    "labels 0": ("label_rate", lambda rows: rows.with_columns(label=0)),
    "labels 1": ("label_rate", lambda rows: rows.with_columns(label=1)),
    "positives lost": (
        "label_rate",
        lambda rows: rows.with_columns(pl.col("label") * (pl.int_range(pl.len()) % 5 == 0)),
    ),
    "column missing": ("column", lambda rows: rows.drop("site")),
    "column empty": ("column", lambda rows: rows.with_columns(site=pl.lit(""))),
    "labels swapped": ("model", lambda rows: rows.with_columns(label=1 - pl.col("label"))),
    "labels shuffled": ("model", lambda rows: rows.with_columns(pl.col("label").shuffle(0))),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupted_period_is_stopped_and_can_be_replaced(new_directory, corruption):
    check, corrupt = CORRUPTIONS[corruption]
    update(new_directory, get_days(9, row_count=ROWS), **OPTIONS)
    with pytest.raises(Stopped, match=f'stopped {format_day(10)} at its check "{check}"') as stopped:
        update(new_directory, [get_day(9, ROWS), corrupt(get_day(10, ROWS)), get_day(11, ROWS)])
    assert (stopped.value.check, stopped.value.period) == (check, format_day(10))
    assert get_pending_states(new_directory) == {format_day(10): "stopped", format_day(11): "queued"}
    assert_learned(new_directory, get_days(10, row_count=ROWS))
    update(new_directory, get_day(10, ROWS))
    assert_learned(new_directory, get_days(12, row_count=ROWS))


@pytest.mark.parametrize("override", [{"skip": format_day(10)}, {"accept": format_day(10)}, {"gate": False}])
def test_override_persists_when_the_period_is_passed_again(model_directory, override):
    bad_rows = get_day(10).with_columns(label=pl.lit(0, pl.Int8))
    log = pl.concat([get_days(10), bad_rows, get_day(11)])
    for _ in range(2):
        with pytest.raises(Stopped):
            update(model_directory, log)
    update(model_directory, **override)
    update(model_directory, pl.concat([log, get_day(12)]))
    assert_learned(
        model_directory, get_days(10), bad_rows.clear() if "skip" in override else bad_rows, get_days(11, 13)
    )


def test_corrupted_correction_does_not_reach_the_served_version(model_directory):
    with pytest.raises(Stopped, match=format_day(8)):
        update(model_directory, [flip_labels(get_day(7)), get_day(8).with_columns(label=0), get_day(10)])
    assert_learned(model_directory, get_days(7), flip_labels(get_day(7)), get_days(8, 10))
    update(model_directory, get_day(8))
    assert_learned(model_directory, get_days(7), flip_labels(get_day(7)), get_days(8, 11))


def test_early_failure_in_a_long_history_stores_the_later_periods(new_directory):
    with pytest.raises(Stopped, match=format_day(3)):
        update(new_directory, [get_days(3), get_day(3).head(20), get_days(4, 15)], **OPTIONS)
    update(new_directory, skip=format_day(3))
    assert_learned(new_directory, get_days(3), get_days(4, 15))


@pytest.mark.parametrize("change", [lambda rows: rows.head(30), lambda rows: rows.drop("site")])
def test_permanent_change_needs_one_accept(model_directory, change):
    assert (
        update(model_directory, [change(get_day(day)) for day in range(10, 16)], accept=format_day(10))["waiting"] == []
    )


def test_divergent_training_is_stopped(new_directory):
    with pytest.raises(Stopped, match='"model": training diverged'):
        update(new_directory, get_days(3, row_count=ROWS), **OPTIONS | {"lr": 30})


def test_non_finite_model_is_never_published(new_directory):
    with pytest.raises(Stopped, match='"finite"'):
        update(
            new_directory,
            get_days(3, row_count=ROWS),
            gate=False,
            accept=f"{format_day(0)}..{format_day(2)}",
            **OPTIONS | {"lr": 1e38},
        )
    assert gradcast.status(new_directory)["version"] == 0


@pytest.mark.parametrize("rows", [3, 30, 3000])
@pytest.mark.parametrize("drift", ["gradual", "weekly", "abrupt", "churn"])
def test_drift_and_tiny_periods_pass(new_directory, drift, rows):
    assert (
        update(new_directory, gradcast.simulate(drift=drift, periods=20, rows=rows), **OPTIONS)["rows_learned"]
        == 20 * rows
    )


def test_seasonal_low_traffic_passes_after_the_first_week():
    calendar = Calendar(gradcast.Settings(period="6h"))
    journal, stops = [], []
    for day in range(84):
        rows = (100, 3000, 9000, 5000)[day % 4] // (10 if day // 4 % 7 == 5 else 1)
        record = PeriodRecord(day, rows, rows // 4)
        stops += [day] if check_period(record, journal, calendar, (), None) else []
        journal.append(record)
    assert [day for day in stops if day > 28] == []
    assert check_period(PeriodRecord(84, 10, 2), journal, calendar, (), None).check == "rows"


def get_log_path(log):
    if not (DATA_DIRECTORY / f"{log}.parquet").exists():
        pytest.skip(f"{log}.parquet is not in {DATA_DIRECTORY}")
    return DATA_DIRECTORY / f"{log}.parquet"


@pytest.mark.parametrize(
    ("log", "options", "outages"),
    [
        ("flights", {"time": "date", "label": "late"}, []),
        ("kuairand", {"time": "date", "label": "click"}, []),
        ("movietweetings", {"time": "time", "label": "liked"}, ["2013-06-12"]),
        ("globo", {"time": "time", "label": "click", "period": "4h"}, []),  # its outage is an empty period
    ],
)
def test_real_logs_pass_except_for_outages(new_directory, log, options, outages):
    stops = []
    data = get_log_path(log)
    for _ in range(3):
        try:
            update(new_directory, data, accept=stops, **OPTIONS | options | {"policy": "iu"})
            break
        except Stopped as stopped:
            stops.append(stopped.period)
    assert stops == outages


def test_zeroing_half_of_the_positives_is_stopped_on_kuairand(new_directory):
    *before, last = pl.read_parquet(get_log_path("kuairand")).sort("date").partition_by("date")[:7]
    update(new_directory, before, **OPTIONS | {"time": "date", "label": "click"})
    with pytest.raises(Stopped, match="label_rate"):
        update(new_directory, last.with_columns(pl.col("click") * (pl.int_range(pl.len()) % 2)))


@pytest.mark.parametrize("override", [{"drop": 5}, {"skip": 5}])
def test_dropped_or_skipped_file_period_is_ignored_when_passed_again(new_directory, override):
    files, options = [get_day(day).drop("time") for day in range(7)], {"time": None, "period": "file"}
    files[5] = files[5].head(20)
    with pytest.raises(Stopped, match=r"stopped 5 .* --again replace"):
        update(new_directory, files[:6], **OPTIONS | options)
    update(new_directory, **override)
    for _ in range(2):
        assert update(new_directory, files)["rows_learned"] == 1800


@pytest.mark.parametrize(
    ("row_counts", "is_stopped"), [([5000, 5200, 4900, 5100, 5000], True), ([5000, 900, 6000, 1200, 5000], False)]
)
def test_row_loss_is_judged_against_the_variation_of_the_log(row_counts, is_stopped):
    journal = [PeriodRecord(week, count, count // 4) for week, count in enumerate(row_counts)]
    failure = check_period(PeriodRecord(5, 200, 50), journal, Calendar(gradcast.Settings(period="1w")), (), None)
    assert bool(failure) == is_stopped


def test_backtest_lists_the_stop_that_update_makes(new_directory):
    log = pl.concat([get_days(8), get_day(8).with_columns(site=-1 - pl.col("site")), get_day(9)])
    with pytest.raises(Stopped, match=rf'{format_day(8)} .* "site" .* reformatted') as stopped:
        update(new_directory, log, **OPTIONS)
    options = {name: value for name, value in OPTIONS.items() if name != "policy"}
    (stop,) = gradcast.backtest(log, policies=["iu"], jobs=1, **options).summary["gate"]
    assert stop["start"] == format_day(8) and stop["message"] in str(stopped.value)


def test_leak_that_starts_later_leaves_the_earlier_periods_served(new_directory):
    days = [get_day(day).with_columns(dwell=pl.col("label") * 7.5 * (day == 4)) for day in range(5)]
    update(new_directory, days[:2], **OPTIONS)
    with pytest.raises(gradcast.InputError, match='"dwell" has target leakage'):
        update(new_directory, days)
    assert gradcast.status(new_directory)["learned_through"] == format_day(3)
    assert update(new_directory, keep="dwell")["learned_through"] == format_day(4)
