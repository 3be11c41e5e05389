"""Label times, row ids and feeds of conversions."""

import uuid
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pytest

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.logs import NO_LABEL_TIME, RawPeriod, read_rows
from gradcast.logs.label_feed import read_label_feed
from tests.logs.log_fixtures import get_error_message, open_log, read_periods, write_text

OPTIONS = {"label_time": "paid", "label_window": "7d"}
FEED_SETTINGS = Settings(time="time", label="click", row_id="id", **OPTIONS)
PAID_TIME = datetime(2024, 3, 4, 12, tzinfo=UTC)
PAID_TIMESTAMP = int(PAID_TIME.timestamp()) * 10**6


def create_log(**columns):
    row_count = len(next(iter(columns.values())))
    return pl.DataFrame({"time": ["2024-03-01T10:00"] * row_count, "user": ["u"] * row_count, **columns})


def hash_ids(ids):
    (period,) = read_periods(create_log(id=ids), row_id="id", **OPTIONS)
    return period.row_ids.tolist()


@pytest.mark.parametrize(
    "cells",
    [
        [None, PAID_TIME],
        [None, PAID_TIME.replace(tzinfo=None)],
        [datetime(1970, 1, 1), PAID_TIME.replace(tzinfo=None)],
        ["", "2024-03-04T14:00:00+02:00"],
        ["NaT", "4 Mar 2024 12:00"],
        ["1970-01-01 00:00:00", "2024-03-04 12:00:00"],
        ["\\N", "2024030412"],
        [-1, PAID_TIMESTAMP // 10**6],
        [0, PAID_TIMESTAMP // 10**3],
        [float("nan"), PAID_TIMESTAMP / 10**6],
    ],
)
def test_label_time_spellings_agree(cells):
    (period,) = read_periods(create_log(paid=cells, click=[0, 1]), **OPTIONS)
    assert period.label_timestamps.tolist() == [NO_LABEL_TIME, PAID_TIMESTAMP]
    assert period.timestamps.tolist() == [PAID_TIMESTAMP - 74 * 3600 * 10**6] * 2
    assert period.columns.columns == ["user"]


def test_label_time_follows_date_order_but_not_epoch_unit_of_time():
    (period,) = read_periods(create_log(paid=["04/03/2024 12:00"]).with_columns(time=pl.lit("28/02/2024")), **OPTIONS)
    assert period.label_timestamps.tolist() == [PAID_TIMESTAMP]
    table = create_log(paid=[PAID_TIMESTAMP // 10**6]).with_columns(time=PAID_TIMESTAMP // 10**3 - 5)
    assert read_periods(table, time_format="ms", **OPTIONS)[0].label_timestamps.tolist() == [PAID_TIMESTAMP]


def test_seconds_may_count_from_zero():
    (period,) = read_periods(pl.DataFrame({"time": [0, 5], "paid": [-1, 60]}), time_format="s", **OPTIONS)
    assert period.label_timestamps.tolist() == [NO_LABEL_TIME, 60 * 10**6]


def test_window_and_row_time_bound_label_times(caplog):
    table = pl.DataFrame({"time": [5] * 5, "paid": [4, 8, 9, 9, None], "click": [1, None, 1, 0, None]})
    (period,) = read_periods(table, label_time="paid", label_window=3)
    assert period.label_timestamps.tolist() == [5, 8, *[NO_LABEL_TIME] * 3]
    assert period.labels.tolist() == [1, 1, 0, 0, 0]
    assert caplog.text.count("is earlier than the row's own time") == 1


def test_label_and_label_time_may_be_absent_with_row_id():
    (period,) = read_periods(create_log(id=[1]), row_id="id", **OPTIONS)
    restored = RawPeriod.from_state_dict(period.state_dict())
    assert restored.label_timestamps.tolist() == [NO_LABEL_TIME]
    assert restored.row_ids.tolist() == period.row_ids.tolist()
    assert period.labels.tolist() == [0]


def test_label_time_and_row_id_are_not_read_for_prediction():
    ((_, features),) = read_rows(create_log(id=[None], paid=["soon"]), FEED_SETTINGS)
    assert features.columns == ["user"]


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"paid": [None, "2024-03-02", None, "soon"]}, {}, 'row 4: label time "paid" is "soon"'),
        ({"paid": [None, None], "click": [None, 1]}, {}, 'row 2: label "click" is "1"; a positive needs'),
        ({"paid": [None, "2024-03-02"], "click": [0, 0]}, {}, "must be empty for a negative"),
        ({"paid": [None, None], "click": ["", "maybe"]}, {}, 'row 2: label "click" is "maybe"'),
        ({"payd": [None]}, {}, 'there is no column "paid" for --label-time. Did you mean "payd"?'),
        ({"paid": [None]}, {"label_window": "7"}, "expected a unit, as in 7d"),
        ({"id": ["a", " "]}, {"row_id": "id"}, 'row 2: row id "id"'),
        ({"id": [1.0, 2.0**60]}, {"row_id": "id"}, "may have lost digits"),
        ({"id": ["1", "1.23457E+15"]}, {"row_id": "id"}, "may have lost digits"),
    ],
)
def test_bad_input_is_named(columns, options, expected):
    assert expected in get_error_message(create_log(**columns), **OPTIONS | options)


def test_row_id_hash_is_independent_of_dtype():
    expected = hash_ids([17, 100_000])
    assert expected[0] == 3709440334831056513  # model directories store these hashes
    for ids in (
        [17.0, 1e5],
        [" 17", "1e+05"],
        ["17.0", "100000"],
        [Decimal("17.00"), Decimal(100_000)],
        [b"17", b"100000"],
    ):
        assert hash_ids(ids) == expected
    assert hash_ids(pl.Series(["17", "100000"], dtype=pl.Categorical)) == expected
    assert hash_ids(pl.Series([2**64 - 1], dtype=pl.UInt64)) == hash_ids([str(2**64 - 1)])
    key = uuid.UUID(int=2**127 + 0xABC)
    assert hash_ids([key.bytes]) == hash_ids([str(key)]) == hash_ids([str(key).upper()])


def test_distinct_row_ids_have_distinct_hashes():
    ids = ["7", "007", "a", "A", "12e45678", "12e45679", *("x" * size + end for size in range(30) for end in "yz")]
    assert len(set(hash_ids(ids))) == len(ids)


def test_feed_has_the_hashes_and_times_of_the_log(tmp_path):
    path = write_text(
        tmp_path / "feed.csv", "Report\nPaid;value;ID\n04/03/2024 12:00;1,5;17\n;0;18\n" + "04/03/2024 12:00;2;17\n"
    )
    empty_path = write_text(tmp_path / "empty.csv", "id,paid\n")
    table = create_log(id=[17]).with_columns(time=pl.lit("28/02/2024"))
    with open_log(table, row_id="id", **OPTIONS) as log:
        feed = read_label_feed([path, empty_path], log.settings.replace(header=("a", "b"), format="vw"))
    assert feed.row_ids.tolist() == hash_ids([17, 17])
    assert feed.label_times.tolist() == [PAID_TIMESTAMP] * 2


def test_feed_needs_both_columns():
    with pytest.raises(InputError, match='no column "id" for --row-id'):
        read_label_feed([{"paid": "2024-03-02"}], FEED_SETTINGS)
    with pytest.raises(InputError, match="--labels requires a model with --row-id"):
        read_label_feed([{"paid": "2024-03-02"}], Settings())
