"""Parses a time column to timestamps or period numbers, and infers its format."""

import logging

import numpy as np
import polars as pl

from gradcast.config import LogSettings
from gradcast.config.log import EPOCH_UNITS, NUMBERED_PERIODS
from gradcast.errors import InputError
from gradcast.logs.chunk import SourceChunk, create_value_error, summarize_error
from gradcast.logs.readers.frames import remove_name
from gradcast.logs.time import formats
from gradcast.logs.time.formats import ISO_FORMAT, PERIOD_NUMBER_FORMAT, parse_times
from gradcast.logs.time.timezones import DAY, to_timestamps
from gradcast.native.types import Int64Array

_MIN_SPAN_RATIO = 10  # between two readings of the same dates, for the longer one to be implausible
logger = logging.getLogger("gradcast")


class TimestampParser:
    """Parses the times of one log. The format inferred from the first chunk applies to the later chunks."""

    def __init__(self, settings: LogSettings, role: str = "time") -> None:
        self._role = role  # of the column, for messages
        self._timezone = settings.timezone
        self.format = settings.time_format
        self.is_numbered: bool | None = True if settings.period in NUMBERED_PERIODS else None  # None: not yet known

    def parse(self, chunk: SourceChunk, column_name: str) -> Int64Array:
        """Return timestamps, or period numbers if `is_numbered` is true after the call."""
        values = remove_name(chunk.get_scalar_column(column_name, "time"))
        if values.dtype in (pl.Date, pl.Datetime) and not self.is_numbered:
            timezone = getattr(values.dtype, "time_zone", None)
            times = formats.mask_out_of_range(values.cast(pl.Datetime("us", timezone), strict=False).to_physical())
            times = times if timezone else to_timestamps(times, self._timezone)
        else:
            run_ids = values.rle_id()  # consecutive rows often share a time, so each run is parsed once
            text = values.filter(run_ids.diff().fill_null(1) > 0).cast(pl.String).str.strip_chars()
            try:
                times = self._parse_text(text, chunk, column_name).gather(run_ids)
            except pl.exceptions.PolarsError as error:
                raise InputError(f'--time-format "{self.format}" cannot be used: {summarize_error(error)}') from None
        self.is_numbered = bool(self.is_numbered)
        if times.has_nulls():
            example = f"in the format {self.format}" if self.format else "such as 2024-03-31 or 2024-03-31T14:05:00Z"
            advice = f"expected a time {example}, in the years 1900 to 2199; fix the value, or set --time-format"
            advice = "expected an integer period number, or dates in every row" if self.is_numbered else advice
            chunk.raise_on_invalid_row(times.is_null(), values.alias(column_name), self._role, advice)
        return times.to_numpy()

    def _parse_text(self, text: pl.Series, chunk: SourceChunk, column_name: str) -> pl.Series:
        if self.is_numbered:
            return parse_times(text, PERIOD_NUMBER_FORMAT, self._timezone)
        time_format = self.format
        if not time_format or parse_times(text[:1], time_format, self._timezone).has_nulls():
            time_format = self._infer_format(text, chunk, column_name)
        times = parse_times(text, time_format, self._timezone)
        if times.has_nulls() and time_format not in (ISO_FORMAT, PERIOD_NUMBER_FORMAT):
            times = times.fill_null(parse_times(text, ISO_FORMAT, self._timezone))  # unambiguous, so always accepted
        return times

    def _infer_format(self, text: pl.Series, chunk: SourceChunk, column_name: str) -> str:
        candidates = formats.find_candidate_formats(text)
        if self.format and self.format not in EPOCH_UNITS and self.format not in formats.DIGIT_FORMATS:
            # The order of day and month must not change within a log.
            candidates = [pattern for pattern in candidates if pattern not in formats.DATE_FORMATS]
        if self.is_numbered is False:
            candidates = [pattern for pattern in candidates if pattern != PERIOD_NUMBER_FORMAT]
        if len(candidates) > 1:
            distinct = text.unique()
            candidates = _select_best_formats(
                {pattern: parse_times(distinct, pattern, "UTC") for pattern in candidates}
            )
        if len(candidates) > 1:
            options = (f"--{'period' if name == PERIOD_NUMBER_FORMAT else 'time-format'} {name}" for name in candidates)
            advice = f"the format is ambiguous, and no other row resolves it: set {' or '.join(options)}"
            subject = f'{self._role} "{column_name}"'
            raise create_value_error(chunk.source_name, chunk.row_offset, subject, text[0], advice)
        time_format = candidates[0] if candidates else self.format or ISO_FORMAT
        if time_format == PERIOD_NUMBER_FORMAT:
            logger.info('The times in "%s" are read as period numbers', column_name)
            self.is_numbered = True
        elif time_format != ISO_FORMAT and time_format not in EPOCH_UNITS:  # those can be inferred from any file
            self.format = time_format
        return time_format


def _select_best_formats(times_by_format: dict[str, pl.Series]) -> list[str]:
    """Return the formats that parse the most values.

    A two-digit year in front is rare, so it is ruled out if it spreads the dates over far more time than another
    format does: 13/03/24 to 19/03/24 are days of one week, not of seven years.
    """
    max_count = max(times.count() for times in times_by_format.values())
    spans = {
        pattern: int(np.ptp(times.drop_nulls().to_numpy()))
        for pattern, times in times_by_format.items()
        if times.count() == max_count
    }
    max_span = _MIN_SPAN_RATIO * max(min(spans.values()), DAY)
    return [name for name, span in spans.items() if span <= max_span or name not in formats.SHORT_YEAR_FIRST_FORMATS]
