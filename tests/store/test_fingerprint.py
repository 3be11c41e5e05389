import polars as pl
import pytest

from gradcast import Settings
from gradcast.logs import Log
from gradcast.store.journal import PeriodRecord

ROWS = pl.DataFrame(
    {
        "time": [1, 1, 1, 1],
        "label": [0, 1, 0, 0],
        "user": [7, None, 2**40, 7],
        "price": [12.5, 3.0, None, 0.1],
        "site": ["a", "b", "", "a"],
    }
)


def compute_record(data):
    with Log(data, Settings(time="time", label="label")) as log:
        return PeriodRecord.from_period(next(log.iter_periods()))


def test_record_is_independent_of_order_dtypes_and_null_columns(tmp_path):
    ROWS.write_csv(tmp_path / "rows.csv", float_precision=3)
    narrow = ROWS.cast({"price": pl.Float32, "user": pl.Float64, "site": pl.Categorical})
    for equivalent in (tmp_path / "rows.csv", narrow, ROWS.reverse()[:, ::-1], ROWS.with_columns(more=None)):
        assert compute_record(equivalent) == compute_record(ROWS)
    assert compute_record(ROWS).fill_rates == {"price": 0.75, "site": 0.75, "user": 0.75}


@pytest.mark.parametrize(
    "other",
    [
        ROWS.with_columns(pl.col("label").reverse()),
        ROWS.with_columns(pl.col("price").reverse()),
        ROWS.with_columns(pl.col("price") * 1.001),
        ROWS.rename({"user": "item"}),
        pl.concat([ROWS, ROWS.head(1), ROWS.head(1)]),
    ],
)
def test_any_change_to_the_rows_changes_the_digest(other):
    assert compute_record(other).digest != compute_record(ROWS).digest


def test_multi_valued_cells_are_hashed_by_their_elements():
    def compute_record_with_tags(*tags):
        return compute_record(ROWS.with_columns(tags=pl.Series(tags)))

    first = compute_record_with_tags(["a", "b"], [], None, ["c"])
    assert first.fill_rates["tags"] == 0.5
    assert (
        first
        == compute_record_with_tags(["b", "a"], None, [], ["c"])
        != compute_record_with_tags(["a"], [], None, ["b", "c"])
    )
