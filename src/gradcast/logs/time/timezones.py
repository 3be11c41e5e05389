"""Converts between timestamps and local wall-clock times. Both count microseconds since 1970.

Every UTC offset comes from `zoneinfo`. Polars has its own copy of the time zone database, which may be of another
version, so it must not convert times.
"""

from bisect import bisect_left
from datetime import datetime, timedelta
from functools import cache, lru_cache
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from gradcast.native.types import Int64Array

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
_BLOCK = 512 * DAY  # transitions are searched and cached one block of time at a time
_BLOCK_RANGE = (-51, 165)  # covers the years 1900 to 2199; the offset is constant outside it


def to_local_time(timestamps: Int64Array, timezone: str) -> Int64Array:
    if timezone == "UTC" or not len(timestamps):
        return timestamps
    transitions, offsets = _get_offset_table(timezone, int(timestamps.min()), int(timestamps.max()))
    return timestamps + offsets[np.searchsorted(transitions, timestamps, side="right")]


def to_timestamps(local_times: pl.Series, timezone: str) -> pl.Series:
    """An ambiguous or skipped time has the offset from before the transition, like a `datetime` with `fold=0`."""
    if timezone == "UTC" or local_times.null_count() == len(local_times):
        return local_times
    times = local_times.fill_null(strategy="min").to_numpy()
    transitions, offsets = _get_offset_table(timezone, int(times.min()) - DAY, int(times.max()) + DAY)
    local_transitions = transitions + np.maximum(offsets[:-1], offsets[1:])
    return local_times - pl.Series(offsets[np.searchsorted(local_transitions, times, side="right")])


def _get_offset_table(timezone: str, first_timestamp: int, last_timestamp: int) -> tuple[Int64Array, Int64Array]:
    """Return n transition timestamps that cover the range, and the n + 1 UTC offsets before, between and after them."""
    first_block, last_block = np.clip([first_timestamp // _BLOCK, last_timestamp // _BLOCK], *_BLOCK_RANGE).tolist()
    return _build_offset_table(timezone, first_block, last_block)


@lru_cache(maxsize=64)
def _build_offset_table(timezone: str, first_block: int, last_block: int) -> tuple[Int64Array, Int64Array]:
    transitions = [time for block in range(first_block, last_block + 1) for time in _find_transitions(timezone, block)]
    offsets = [_get_offset(timezone, time) for time in (first_block * _BLOCK, *transitions)]
    return np.array(transitions, np.int64), np.array(offsets, np.int64)


@cache
def _find_transitions(timezone: str, block: int) -> list[int]:
    """`zoneinfo` does not expose its transitions, so compare the offsets of consecutive days and bisect."""
    days = range(block * _BLOCK, (block + 1) * _BLOCK + 1, DAY)
    offsets = np.array([_get_offset(timezone, day) for day in days])
    return [_find_next_transition(timezone, days[index]) for index in np.flatnonzero(np.diff(offsets))]


def _find_next_transition(timezone: str, start: int) -> int:
    seconds = range(start, start + DAY + 1, SECOND)
    start_offset = _get_offset(timezone, start)
    return seconds[bisect_left(seconds, True, key=lambda time: _get_offset(timezone, time) != start_offset)]


def _get_offset(timezone: str, timestamp: int) -> int:
    zone = ZoneInfo(timezone)
    local_time = zone.fromutc(datetime(1970, 1, 1, tzinfo=zone) + timedelta(microseconds=timestamp))
    return (local_time.utcoffset() or timedelta()) // timedelta(microseconds=1)
