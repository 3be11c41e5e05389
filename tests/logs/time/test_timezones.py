"""Offsets agree with zoneinfo, and timestamps that are instants stay the same instants."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from gradcast.logs.time.timezones import MINUTE, to_local_time, to_timestamps
from tests.logs.log_fixtures import get_error_message, open_log

INSTANT = datetime(2024, 3, 1, 22, 45, tzinfo=UTC)


@pytest.mark.parametrize(
    ("zone_name", "year"),
    [("America/Vancouver", 2026), ("Africa/Casablanca", 2026), ("Australia/Lord_Howe", 2150), ("Pacific/Apia", 2011)],
)
def test_conversions_agree_with_zoneinfo(zone_name, year):
    zone = ZoneInfo(zone_name)
    times = np.arange(f"{year}-01", f"{year + 1}-02", 30 * MINUTE, dtype="M8[us]")
    naive_times = times.tolist()
    expected = [time.replace(tzinfo=UTC).astimezone(zone).replace(tzinfo=None) for time in naive_times]
    assert to_local_time(times.view(np.int64), zone_name).view("M8[us]").tolist() == expected
    expected = [time.replace(tzinfo=zone).astimezone(UTC).replace(tzinfo=None) for time in naive_times]
    timestamps = to_timestamps(pl.Series([*times.view(np.int64).tolist(), None]), zone_name)
    assert timestamps.cast(pl.Datetime("us")).to_list() == [*expected, None]


@pytest.mark.parametrize("offset", ["+05:45", "-03:30", "+02:00"])
def test_fixed_offset_columns_are_read(offset, tmp_path):
    table = pa.table({"time": pa.array([INSTANT], pa.timestamp("us", offset)), "click": [1]})
    pq.write_table(table, tmp_path / "log.parquet")
    feather.write_feather(table, tmp_path / "log.feather")
    for data in (tmp_path / "log.parquet", tmp_path / "log.feather", table, table.to_pandas()):
        assert open_log(data, timezone="Asia/Tokyo").latest_time == INSTANT


@pytest.mark.parametrize("is_int96", [True, False])
def test_int96_is_utc_but_a_naive_timestamp_is_local(is_int96, tmp_path):
    path = tmp_path / "log.parquet"
    table = pa.table({"time": pa.array([INSTANT.replace(tzinfo=None)], pa.timestamp("ns")), "click": [1]})
    pq.write_table(table, path, use_deprecated_int96_timestamps=is_int96, store_schema=not is_int96)
    for data in (path, path.as_uri()):
        assert open_log(data, timezone="Asia/Tokyo").latest_time == INSTANT - timedelta(hours=0 if is_int96 else 9)


@pytest.mark.parametrize("separator", "/.-")
def test_two_digit_year_is_ambiguous_unless_the_span_decides(separator):
    def create_log_table(*times):
        return pl.DataFrame({"time": [time.replace("/", separator) for time in times], "click": 1})

    for times in (["24/03/01"], ["24/03/01", "24/03/02", "24/03/03"], ["24/03/01 10:00"]):
        assert f"--time-format %y{separator}%m{separator}%d" in get_error_message(create_log_table(*times))
    assert open_log(create_log_table("13/03/24", "14/03/24")).latest_time == datetime(2024, 3, 14, tzinfo=UTC)
