"""A few rows with a wrong date never advance the model."""

from datetime import date

import polars as pl
import pytest

from gradcast import InputError, Learner, update
from tests.daily.simulated_days import OPTIONS, assert_learned, format_day, get_day, get_days, read_files


def redate_rows(wrong_date, row_count=3):
    return get_day(9).head(row_count).with_columns(time=date.fromisoformat(wrong_date))


@pytest.mark.parametrize("wrong_date", ["2025-01-04", "2023-01-04"])
def test_outlier_rows_are_refused_until_dropped(new_directory, wrong_date):
    update(new_directory, get_days(3), **OPTIONS)
    before, outliers = read_files(new_directory), redate_rows(wrong_date)
    for data in (outliers, [get_day(3), outliers], pl.concat([get_day(3).head(3), outliers])):
        with pytest.raises(InputError, match=wrong_date):
            update(new_directory, data, allow_gaps=True, gate=False, drop="old")
        with pytest.raises(InputError, match=wrong_date):
            Learner.load(new_directory).update(data)
    assert read_files(new_directory) == before
    for data in (outliers, pl.concat([get_day(3), outliers])):
        assert update(new_directory, data, outlier_times="drop", allow_gaps=True)["waiting"] == []
    assert_learned(new_directory, get_days(4))


def test_full_period_after_an_outage_is_learned(new_directory):
    update(new_directory, get_days(3), **OPTIONS)
    assert update(new_directory, get_day(15), allow_gaps=True)["learned_through"] == format_day(15)
