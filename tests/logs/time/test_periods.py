"""Time parsing and period assignment."""

from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

import polars as pl
import pytest

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.logs import Calendar, Log
from tests.logs.log_fixtures import get_error_message, open_log, read_column, read_periods, write_text


def create_log_table(*times):
    return pl.DataFrame({"time": list(times), "click": 1})


@pytest.mark.parametrize(
    ("raw_time", "expected"),
    [
        ("2024-03-14", "2024-03-14"),
        (" 2024-3-14 9:05 ", "2024-03-14T09:05"),
        ("2024-03-14T09:05:07.25Z", "2024-03-14T09:05:07.25"),
        ("2024-03-14 09:05:07 +0530", "2024-03-14T03:35:07"),
        ("2024-03-14 09:05:07 UTC", "2024-03-14T09:05:07"),
        ("20240314T090507Z", "2024-03-14T09:05:07"),
        ("2024/03/14 09:05", "2024-03-14T09:05"),
        ("14/03/2024", "2024-03-14"),
        ("3/14/2024 9:05 PM", "2024-03-14T21:05"),
        ("Mar 14, 2024", "2024-03-14"),
        ("14-Mar-24", "2024-03-14"),
        (20240314, "2024-03-14"),
        (20240314.0, "2024-03-14"),
        (14102109, "2014-10-21T09:00"),
        (2024031409, "2024-03-14T09:00"),
        (1710407107.5, "2024-03-14T09:05:07.5"),
        (1710407107000, "2024-03-14T09:05:07"),
    ],
)
def test_time_format_is_inferred(raw_time, expected):
    assert open_log(create_log_table(raw_time)).latest_time == datetime.fromisoformat(expected).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("raw_time", "time_format", "start"),
    [("03/04/2024", "%d/%m/%Y", "2024-04-03"), (20120305, "%y%m%d%H", "2020-12-03"), (240314, "%y%m%d", "2024-03-14")],
)
def test_ambiguous_time_error_suggests_time_format(raw_time, time_format, start):
    assert f"--time-format {time_format}" in get_error_message(create_log_table(raw_time))
    log = open_log(create_log_table(raw_time), time_format=time_format)
    assert log.calendar.format_period(log.first_period_number) == start


def test_inferred_day_month_order_applies_to_later_files():
    log = open_log(create_log_table("03/04/2024", "13/04/2024"))
    later = Log(create_log_table("01/05/2024"), log.settings)
    assert later.calendar.format_period(later.first_period_number) == "2024-05-01"
    assert '"04/14/2024"' in get_error_message([create_log_table("13/04/2024"), create_log_table("04/14/2024")])


def test_small_integers_are_period_numbers():
    log = open_log(create_log_table(7, 3))
    assert (log.first_period_number, len(log), log.latest_time, log.settings.period) == (3, 5, None, "number")
    calendar = Calendar(log.settings)
    assert (calendar.parse_period("5"), calendar.format_period(5), calendar.get_end_time(5)) == (5, "5", None)
    assert Log(create_log_table("8.0"), log.settings).first_period_number == 8
    assert "period number" in get_error_message(create_log_table(7), period="4h")


def test_date_only_times_differ_from_midnight_timestamps():
    assert open_log(create_log_table(date(2024, 1, 1)), timezone="Asia/Tokyo").is_date_only
    assert open_log(create_log_table(datetime(2024, 1, 1))).is_date_only
    assert not open_log(create_log_table(14102100)).is_date_only
    assert not open_log(create_log_table("2024-01-01", "2024-01-02 00:01")).is_date_only


def test_timezone_determines_day_boundaries_and_time_features():
    log = create_log_table("2024-01-01T04:00:00Z", "2024-01-01 18:00")
    options = {"timezone": "America/New_York", "time_feature": ["hour", "weekday"]}
    assert [period.period_fraction.tolist() for period in read_periods(log, **options)] == [
        [pytest.approx(23 / 24)],
        [0.75],
    ]
    assert read_column(log, "time.hour", **options) == [23, 18]
    assert read_column(log, "time.weekday", **options) == [7, 1]


@pytest.mark.parametrize("timezone", ["UTC", "America/New_York", "Europe/Berlin", "Asia/Kolkata", "America/Sao_Paulo"])
@pytest.mark.parametrize("period", ["30m", "1h", "2h", "4h", "1d", "1w", "1mo"])
def test_periods_are_contiguous_across_daylight_saving(timezone, period):
    start = datetime(2017, 1, 1, tzinfo=UTC)
    times = pl.datetime_range(start, start + timedelta(days=365), "30m", eager=True)
    calendar = Calendar(Settings(period=period, timezone=timezone))
    numbers, fractions = calendar.assign_periods(times.to_physical().to_numpy())
    assert {after - before for before, after in pairwise(numbers.tolist())} <= {0, 1}
    assert 0 <= fractions.min() <= fractions.max() < 1
    for index in range(0, len(times), 7):
        number = int(numbers[index])
        assert (
            calendar.get_end_time(number - 1).astimezone(UTC)
            <= times[index]
            < calendar.get_end_time(number).astimezone(UTC)
        )
    for number in numbers[::5000].tolist():
        assert calendar.parse_period(calendar.format_period(number)) == number


def test_period_names_and_season_lengths():
    def create_calendar(period):
        return Calendar(Settings(period=period))

    starts = {
        period: create_calendar(period).format_period(create_calendar(period).parse_period(date(2024, 3, 17)))
        for period in ("4h", "1w", "3mo")
    }
    assert starts == {"4h": "2024-03-17T00:00:00+00:00", "1w": "2024-03-11", "3mo": "2024-01-01"}
    assert [create_calendar(period).season for period in ("30m", "4h", "1d", "1w", "1mo")] == [48, 6, 7, 1, 12]
    with pytest.raises(InputError, match='"soon" names no period'):
        create_calendar("1d").parse_period("soon")


@pytest.mark.parametrize(
    ("names", "starts"),
    [
        (["day_10.csv", "day_9.csv"], ["10", "9"]),
        (["clicks-2024-03-02.csv", "clicks_20240301.csv"], ["2024-03-02", "2024-03-01"]),
        (["day=2024-03-01/part-0.csv", "day=2024-03-01/part-1.csv"], ["2024-03-01", "2024-03-01"]),
        (["2024-03-01/part-0.csv", "2024-03-03/clicks.csv"], ["2024-03-01", "2024-03-03"]),
        (["2024-03-01/day_1.csv", "2024-03-01/day_2.csv"], ["1", "2"]),
        (["monday.csv", "friday.csv"], ["0", "1"]),
    ],
)
def test_with_no_time_column_each_file_is_a_period(names, starts, tmp_path):
    log = open_log([write_text(tmp_path / name, "click,a\n1,x\n") for name in names], time=None)
    assert [log.calendar.format_period(*source.row_counts) for source in log.sources] == starts
    assert next(log.iter_periods()).columns.columns == ["a"]
    reopened = Log(tmp_path / names[1], log.settings, first_period_number=1)
    assert reopened.calendar.format_period(reopened.first_period_number) == starts[1]


def test_split_divides_a_file_into_equal_periods():
    table = pl.DataFrame({"click": [0, 1] * 5})
    assert [period.row_indices.tolist() for period in read_periods(table, time=None, split=3)] == [
        [0, 1, 2, 3],
        [4, 5, 6],
        [7, 8, 9],
    ]
    assert "--time" in get_error_message(table, time=None)
