"""The stored form of a RawPeriod."""

import numpy as np
import polars as pl

from gradcast.logs import RawPeriod
from tests.logs.log_fixtures import read_periods


def test_state_dict_round_trips_under_format_1_keys():
    table = pl.DataFrame(
        {"time": "1970-01-04 06:00", "click": [1, 0], "w": [2, 3], "p": [0.1, 0.2], "user": ["a", "b"]}
    )
    (period,) = read_periods(table, weight="w", baseline="p", group="user")
    expected = {
        "number": 3,
        "columns": [["a"], ["b"]],
        "labels": [1, 0],
        "weights": [2, 3],
        "phase": [0.25, 0.25],
        "positions": [0, 1],
        "baseline": [0.1, 0.2],
        "segments": [["a"], ["b"]],
    }
    for state in (period.state_dict(), RawPeriod.from_state_dict(period.state_dict()).state_dict()):
        assert {key: np.asarray(value).tolist() for key, value in state.items()} == expected
