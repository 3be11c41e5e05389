"""Rows to predict get the same features as the log's periods."""

from datetime import time, timedelta
from decimal import Decimal

import polars as pl
import pytest

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.logs import read_rows
from tests.logs.log_fixtures import LOG_OPTIONS, read_periods, write_text

TABLE = pl.DataFrame(
    {"Time": ["2024-01-01 10:00", "2024-01-01 09:00"], "click": [1, 0], " User  ID": [7, 8], "w": 2.0, "note": "x"}
)
OPTIONS = {"weight": "w", "ignore": "note"}


@pytest.mark.parametrize(
    "convert_table",
    [pl.DataFrame.clone, pl.DataFrame.lazy, pl.DataFrame.to_pandas, pl.DataFrame.to_arrow, pl.DataFrame.to_dicts],
)
def test_prediction_features_match_training_features(convert_table):
    settings = Settings.resolve(**LOG_OPTIONS, **OPTIONS, time_feature="hour")
    (period,) = read_periods(TABLE, **OPTIONS, time_feature="hour")
    assert period.columns.to_dict(as_series=False) == {"user id": [7, 8], "time.hour": [10, 9]}
    ((input_rows, features),) = read_rows(convert_table(TABLE), settings)
    assert input_rows.equals(TABLE)
    assert features.equals(period.columns)


def test_time_column_is_required_only_for_time_features(tmp_path):
    path = write_text(tmp_path / "a.csv", "Candidates for today\n\nuser,item\n007,x\n")
    ((_, features),) = read_rows(path, Settings.resolve(**LOG_OPTIONS))
    assert features.rows(named=True) == [{"user": "007", "item": "x"}]
    with pytest.raises(InputError, match='no column "time"'):
        list(read_rows(path, Settings.resolve(**LOG_OPTIONS, time_feature="hour")))


def test_headerless_file_may_omit_the_label(tmp_path):
    ((_, features),) = read_rows(write_text(tmp_path / "a.tsv", "1\t2\n"), Settings(label="y", header="y,a,b"))
    assert features.rows(named=True) == [{"a": "1", "b": "2"}]


def test_row_count_is_preserved_without_features():
    ((_, features),) = read_rows([{}, {}], Settings())
    assert features.height == 2


def test_dtypes_are_normalized():
    row = {
        "a": Decimal("12345678901234567890"),
        "b": b"\xff",
        "c": timedelta(seconds=1.5),
        "d": time(9),
        "e": [{"key": 1, "value": 2}],
    }
    table = pl.DataFrame([row]).with_columns(f=pl.Series([[1, 2]], dtype=pl.Array(pl.Int8, 2)), g=None)
    expected = ("12345678901234567890", "ff", 1.5, 32_400, [{"id": 1, "value": 2.0}], [1, 2], None)
    ((_, features),) = read_rows(table, Settings())
    assert features.row(0) == expected
