from datetime import UTC, date, datetime

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from gradcast.persistence.state_file import read_state, write_state

PLAIN_TABLE = pl.DataFrame({"text": ["é", None], "real": [0.5, None], "flag": [True, None], "bytes": [b"\xff", None]})


@pytest.mark.parametrize(
    "table",
    [
        PLAIN_TABLE,
        PLAIN_TABLE.clear(),
        pl.DataFrame(),
        pl.DataFrame(height=3),
        *(pl.DataFrame({"a": [1, None]}, {"a": dtype}) for dtype in (pl.UInt64, pl.Int8, pl.Int128, pl.Float32)),
        pl.DataFrame({"day": [date(2024, 1, 1), None], "time": [datetime(2024, 1, 1, tzinfo=UTC), None]}),
        pl.DataFrame({"ids": [[1, None], [], None], "weights": [[{"id": "a", "value": 0.5}, None], [], None]}),
        *(pl.DataFrame({"a": ["b"]}, {"a": dtype}) for dtype in (pl.Categorical, pl.Enum(["a", "b"]))),
    ],
)
def test_table_round_trips_with_its_dtypes(table, tmp_path):
    write_state({"table": table}, tmp_path / "state")
    assert_frame_equal(read_state(tmp_path / "state")["table"], table)
