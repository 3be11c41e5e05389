"""Times in separate year, month, day and hour columns."""

import polars as pl
import pytest

from gradcast.config import Settings
from gradcast.logs import read_rows
from tests.logs.log_fixtures import get_error_message, read_snapshot, write_text

TABLE = pl.DataFrame(
    {"Year": 2024, "month": ["Feb", "03"], "day": [29.0, 1.0], "hour": [23, 0], "user": "u", "click": [0, 1]}
)


@pytest.mark.parametrize("time", ["year, month, day, hour", ["Year", "month", "day", "hour"]])
def test_components_give_the_local_time(time):
    options = {"timezone": "Asia/Tokyo", "period": "4h", "time_feature": "weekday"}
    expected = TABLE.select("user", "click", time=pl.Series(["2024-02-29T23:00", "2024-03-01T00:00"]))
    assert read_snapshot(TABLE, time=time, **options) == read_snapshot(expected, **options)
    ((_, features),) = read_rows(TABLE, Settings(time=time, label="click", **options))
    assert features.rows() == [("u", 4), ("u", 5)]


def test_components_may_be_partitions(tmp_path):
    write_text(tmp_path / "year=2024/month=03/day=01/rows.csv", "user,click\nu,1\n")
    expected = read_snapshot([{"time": "2024-03-01", "user": "u", "click": 1}])
    assert read_snapshot(tmp_path, time="year,month,day") == expected


def test_column_name_may_have_commas():
    assert read_snapshot([{"y,m,d": "2024-03-01", "click": 1}], time="y,m,d")[0]["labels"] == [1]


@pytest.mark.parametrize(
    ("time", "changes", "expected"),
    [
        ("year,month,day", {"Year": 2023}, 'row 1: day "day" is "29.0"; that month has fewer days'),
        ("day,month,year", {}, 'row 1: year "day" is "29.0"; expected an integer from 1900 to 2199'),
        ("year,month,day,hour", {"hour": None}, 'row 1: hour "hour" is empty'),
        ("year,month,dy", {}, 'there is no column "dy" for --time'),
    ],
)
def test_bad_component_is_named(time, changes, expected):
    assert expected in get_error_message(TABLE.with_columns(**changes), time=time)
