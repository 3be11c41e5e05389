"""When each label of a period became known, and when the period's label window closes.

Times are timestamps: microseconds since 1970, or period numbers if periods are numbered.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Self

import numpy as np

from gradcast.config import LogSettings
from gradcast.features.id_matrix import hash_row_contents
from gradcast.features.tokenizer import TokenizedColumn
from gradcast.logs import Calendar, RawPeriod
from gradcast.logs.label_times import add_label_window
from gradcast.logs.time.timezones import DAY
from gradcast.native.types import BoolArray, Float32Array, Int64Array, UInt64Array

WINDOW_SETTINGS = ("period", "timezone", "label_window")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MIN_MONTH_RATIO = 28 / 31  # bounds the ratio of any period's length to the mean length


@dataclass(frozen=True)
class LabelTimes:
    """The label times of an encoded period. Each array has one element per row, in the order of `Period.rows`."""

    end_timestamp: int  # the period's exclusive end
    closing_timestamp: int  # when the last row's window ends
    window_settings: list[str]  # the values of WINDOW_SETTINGS
    timestamps: Int64Array
    label_timestamps: Int64Array  # NO_LABEL_TIME unless the row is a positive; may be later than the current period
    row_keys: UInt64Array  # identify the rows when they are delivered again
    is_duplicate: BoolArray  # whether the row has the same features, time and weight as the previous one

    @classmethod
    def from_raw_period(
        cls, raw_period: RawPeriod, contents: Iterable[TokenizedColumn], weights: Float32Array, settings: LogSettings
    ) -> tuple[Self, Int64Array]:
        """Return the label times, and the row order. Labels affect only the order of identical rows."""
        no_times = np.zeros(0, np.int64)
        timestamps = no_times if raw_period.timestamps is None else raw_period.timestamps
        label_timestamps = no_times if raw_period.label_timestamps is None else raw_period.label_timestamps
        row_keys = np.zeros(len(raw_period), np.uint64) if raw_period.row_ids is None else raw_period.row_ids
        timestamp_halves = timestamps.astype(np.uint32), (timestamps >> 32).astype(np.uint32)
        hashes = hash_row_contents(contents, [weights, *timestamp_halves])
        order = np.lexsort((label_timestamps, hashes))
        is_duplicate = np.zeros(len(order), np.bool_)
        is_duplicate[1:] = np.diff(hashes[order]) == 0
        end_timestamp = get_end_timestamp(Calendar(settings), raw_period.period_number)
        arrays = timestamps[order], label_timestamps[order], row_keys[order], is_duplicate
        closing_timestamp = int(add_label_window(np.array([end_timestamp]), settings)[0])
        window_settings = [getattr(settings, name) for name in WINDOW_SETTINGS]
        return cls(end_timestamp, closing_timestamp, window_settings, *arrays), order

    @property
    def settings(self) -> LogSettings:
        """The settings that define periods and label windows."""
        values: dict[str, Any] = dict(zip(WINDOW_SETTINGS, self.window_settings, strict=True))
        return LogSettings.model_construct(**values)

    def is_closed(self, now: int) -> bool:
        """Return whether every label of the period is final at the timestamp `now`."""
        return self.closing_timestamp <= now

    def get_known_labels(self, now: int) -> Float32Array:
        """Return 1 for each positive that became known before the timestamp `now`, and otherwise 0."""
        return (self.label_timestamps < now).astype(np.float32)

    def with_label_timestamps(self, row_keys: UInt64Array, label_timestamps: Int64Array) -> Self | None:
        """Return a copy with the label times of the same rows in any order, or None if `row_keys` are other rows."""
        stored_order, order = np.argsort(self.row_keys), np.argsort(row_keys)
        if not np.array_equal(self.row_keys[stored_order], row_keys[order]):
            return None
        matched = np.empty_like(label_timestamps)
        matched[stored_order] = label_timestamps[order]
        if not self.is_duplicate.any():
            return replace(self, label_timestamps=matched)
        order = np.lexsort((matched, np.cumsum(~self.is_duplicate)))  # identical rows, as `from_raw_period` sorts them
        return replace(self, label_timestamps=matched[order], row_keys=self.row_keys[order])

    def state_dict(self) -> dict[str, Any]:
        """The keys, which are the field names, are part of the model directory format."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


def get_end_timestamp(calendar: Calendar, period_number: int) -> int:
    """Return the exclusive end of a period as a timestamp."""
    end_time = calendar.get_end_time(period_number)
    return period_number + 1 if end_time is None else (end_time - _EPOCH) // timedelta(microseconds=1)


def find_closing_period(settings: LogSettings, period_number: int) -> int:
    """Return the number of the period at whose end the labels of `period_number` are final."""
    calendar = Calendar(settings)
    closing_timestamps = add_label_window(np.array([get_end_timestamp(calendar, period_number)]), settings)
    return int(calendar.assign_periods(closing_timestamps - 1)[0][0])


def find_last_closed_period(settings: LogSettings, period_number: int) -> int:
    """Return the number of the last period whose labels are final at the end of `period_number`."""
    calendar = Calendar(settings)
    start_timestamps = add_label_window(np.array([get_end_timestamp(calendar, period_number)]), settings, -1)
    return int(calendar.assign_periods(start_timestamps)[0][0]) - 1


def count_open_periods(settings: LogSettings) -> int:
    """Return an upper bound of the number of periods whose windows are open at one time; 0 without `label_window`."""
    calendar = Calendar(settings)
    if calendar.is_numbered or not settings.label_window:
        return settings.label_window_length
    period_count = settings.label_window_length / DAY * calendar.periods_per_day
    if settings.period.endswith("mo"):
        return math.ceil(period_count / _MIN_MONTH_RATIO)
    return math.ceil(period_count - 1e-9) + (settings.timezone != "UTC")  # daylight saving shortens a period
