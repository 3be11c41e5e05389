"""What `update` logs, and that the advice in its errors works."""

import logging

import polars as pl
import pytest

from gradcast import update
from gradcast.errors import Stopped
from tests.daily.simulated_days import get_day


@pytest.mark.parametrize("copy_count", [2, 3, 5])
def test_corrected_rows_replace_a_duplicated_period(model_directory, copy_count, caplog):
    caplog.set_level(logging.INFO, "gradcast")
    with pytest.raises(Stopped, match="Pass corrected rows, or"):
        update(model_directory, pl.concat([get_day(10).with_columns(extra=pl.lit("a"))] * copy_count))
    assert "Columns:" not in caplog.text
    status = update(model_directory, get_day(10).with_columns(extra=pl.lit("a")))
    assert (status["waiting"], status["periods"][-1]["rows"]) == ([], len(get_day(10)))
    assert "Columns: extra (categorical)." in caplog.text


def test_absent_ignored_column_is_named_only_when_it_is_first_ignored(model_directory, caplog):
    update(model_directory, get_day(10).with_columns(tip=1), ignore="tip")
    update(model_directory, get_day(11))
    update(model_directory, get_day(12), ignore=["tip", "typo"])
    assert caplog.messages == ['There is no column "typo" to ignore']
