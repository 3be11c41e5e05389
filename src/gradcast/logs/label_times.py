"""Parses the --label-time column, and applies the label window to it."""

import numpy as np
import polars as pl

from gradcast.config import LogSettings
from gradcast.config.log import EPOCH_UNITS
from gradcast.errors import InputError
from gradcast.logs.chunk import SourceChunk
from gradcast.logs.period import NO_LABEL_TIME
from gradcast.logs.readers.frames import remove_name
from gradcast.logs.string_views import MISSING_STRINGS
from gradcast.logs.time.calendar import Calendar
from gradcast.logs.time.parsing import TimestampParser
from gradcast.logs.time.timezones import DAY, to_local_time, to_timestamps
from gradcast.native.types import Int64Array

_NO_TIME_STRINGS = (*MISSING_STRINGS, "na", "nat", "none", "-1", "-1.0")
_ZERO_STRINGS = ("0", "0.0")  # a valid period number, and otherwise a placeholder


class LabelTimeParser:
    """Parses the label times of one source, which may have another format than its rows' times."""

    def __init__(self, settings: LogSettings) -> None:
        assert settings.label_time
        self._column_name = settings.label_time
        self._is_numbered = settings.period == "number"
        # Seconds also parse as milliseconds, so a unit is tried last. A pattern gives the order of day and month.
        formats = (None, settings.time_format) if settings.time_format in EPOCH_UNITS else (settings.time_format, None)
        self._parsers = [
            TimestampParser(settings.replace(time_format=name), "label time") for name in dict.fromkeys(formats)
        ]
        for parser in self._parsers:
            parser.is_numbered = self._is_numbered

    def parse(self, chunk: SourceChunk) -> Int64Array:
        """Return timestamps or period numbers, with NO_LABEL_TIME for an empty cell or a placeholder."""
        values = remove_name(chunk.get_scalar_column(self._column_name, "label-time"))
        if values.dtype not in (pl.Date, pl.Datetime):
            placeholders = _NO_TIME_STRINGS if self._is_numbered else _NO_TIME_STRINGS + _ZERO_STRINGS
            values = values.cast(pl.String).str.strip_chars()
            values = values.set(values.str.to_lowercase().is_in(placeholders).fill_null(True), None)
        label_times = np.full(len(values), NO_LABEL_TIME)
        if len(indices := np.flatnonzero(values.is_not_null().to_numpy())):
            # Repeating the previous time in empty cells keeps the row numbers of errors, and is not parsed again.
            first = int(indices[0])
            table = values[first:].fill_null(strategy="forward").to_frame(self._column_name)
            times = self._parse_times(SourceChunk(chunk.source_name, chunk.row_offset + first, table))[indices - first]
            if not self._is_numbered:  # a date up to 1970-01-01 is a placeholder, unlike seconds counted from 0
                is_date = (
                    values.dtype != pl.String
                    or values.gather(indices).cast(pl.Float64, strict=False).is_null().to_numpy()
                )
                times = np.where((times < DAY) & is_date, NO_LABEL_TIME, times)
            label_times[indices] = times
        return label_times

    def _parse_times(self, chunk: SourceChunk) -> Int64Array:
        errors = []
        for parser in self._parsers:
            try:
                return parser.parse(chunk, self._column_name)
            except InputError as error:
                errors.append(error)
        raise errors[0]


def add_label_window(timestamps: Int64Array, settings: LogSettings, sign: int = 1) -> Int64Array:
    """Return the end of the window that starts at each timestamp; with `sign` -1, the start of the one that ends there.

    If both the window and the periods are whole days, the window follows local time, as those periods do.
    """
    length = sign * settings.label_window_length
    if settings.timezone == "UTC" or length % DAY or not Calendar(settings).has_whole_days:
        return timestamps + length
    local_times = pl.Series(to_local_time(timestamps, settings.timezone) + length)
    return to_timestamps(local_times, settings.timezone).to_numpy()


def count_early_labels(timestamps: Int64Array, label_timestamps: Int64Array, settings: LogSettings) -> int:
    """Count the label times that precede their row's time, other than those that are the row's own date."""
    is_early = label_timestamps < timestamps
    if settings.period == "number":
        return int(is_early.sum())
    times, label_times = (to_local_time(part[is_early], settings.timezone) for part in (timestamps, label_timestamps))
    return int((label_times != times - times % DAY).sum())


def apply_label_window(timestamps: Int64Array, label_timestamps: Int64Array, settings: LogSettings) -> Int64Array:
    """Return the label times that count: NO_LABEL_TIME past the window, and the row's own time for an earlier one.

    Args:
        timestamps: (row_count,) time of each row.
        label_timestamps: (row_count,) time of each row's positive label, or NO_LABEL_TIME.
        settings: Has the window. A label time exactly at its end counts.
    """
    is_past_window = label_timestamps > add_label_window(timestamps, settings)
    return np.where(is_past_window, NO_LABEL_TIME, np.maximum(label_timestamps, timestamps))
