import polars as pl
import pytest

from gradcast import InputError, Settings
from gradcast.logs import Log


def count_rows(days, months, **options):
    """Read a log with one table for each row, so that no chunk has two months."""
    rows = pl.DataFrame({"Day": days, "Month": months, "label": 0})
    with Log(list(rows.iter_slices(1)), Settings(time="Day", label="label", **options)) as log:
        return log.row_count


@pytest.mark.parametrize(
    ("days", "months", "cause"),
    [
        ([15, 16, 2, 3], [2, 2, 3, 3], "day 3 of month 3 before day 15 of month 2"),
        ([30, 31, 1, 2], ["Dec", "Dec", "Jan", "Jan"], "day 2 of month 1 before day 30 of month 12"),
        ([1, 2, 1, 2], [2, 2, 3, 3], "day 1 of month 2 with day 1 of month 3"),
    ],
)
def test_day_of_month_is_rejected_unless_the_periods_are_declared_numbered(days, months, cause):
    with pytest.raises(InputError, match=f"{cause}; pass --time year,month,day .* --period number"):
        count_rows(days, months)
    assert count_rows(days, months, period="number") == 4


@pytest.mark.parametrize(
    ("days", "months"),
    [([1, 2, 3, 4], [12, 12, 1, 1]), ([1, 2, 3, 4], [2, 2, 2, None]), ([1, 1, 31, 32], [5, 9, 2, 3])],
)
def test_running_day_number_is_accepted(days, months):
    assert count_rows(days, months) == 4
