"""Assigns each row to a period: by its time, by its file's name, or by its index in the input."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from gradcast.config import Settings, normalize_column_name
from gradcast.logs.chunk import SourceChunk, create_value_error
from gradcast.logs.file_periods import infer_file_periods
from gradcast.logs.sources import Source, parse_partitions
from gradcast.logs.time.calendar import Calendar
from gradcast.logs.time.components import select_time_column
from gradcast.logs.time.day_of_month import DayOfMonthCheck
from gradcast.logs.time.parsing import TimestampParser
from gradcast.logs.time.timezones import DAY, to_local_time
from gradcast.native.types import Float32Array, Int64Array

_MAX_PARTITION_DISTANCE = 32 * DAY  # a date further than this from every row of its file is a feature, such as a cohort


@dataclass(frozen=True)
class PeriodAssignment:
    """The periods of one chunk's rows. Every array has shape (row_count,)."""

    period_numbers: Int64Array
    period_fraction: Float32Array
    raw_times: pl.Series  # unparsed, for error messages
    timestamps: Int64Array | None = None  # None without a --time column of dates or times
    times: Int64Array | None = None  # timestamps or period numbers, also from paths; None with `period="file"`


class PeriodAssigner:
    """Assigns periods to the chunks of one log. Updates `settings` with the `time`, `period` and format it infers."""

    def __init__(self, sources: list[Source], settings: Settings, first_period_number: int) -> None:
        self.settings, self._time_by_source = (settings, {}) if settings.time else infer_file_periods(sources, settings)
        self.latest_timestamp: int | None = None
        self.day_of_month_check = DayOfMonthCheck(settings)
        self._latest_by_period: dict[int, int] = {}  # timestamps; kept only if outlier periods may be dropped
        self._is_all_midnight = True
        self._parser = TimestampParser(self.settings)
        stride = settings.split or 1
        self._first_periods = {source.name: first_period_number + i * stride for i, source in enumerate(sources)}
        self._row_count_by_source: dict[str, int] = {}

    @property
    def is_date_only(self) -> bool:
        """Whether the times so far are dates without a time of day."""
        has_hour = "%H" in (self._parser.format or "") or len(self.settings.time_columns) == 4
        return self.latest_timestamp is not None and self._is_all_midnight and not has_hour

    def assign_periods(self, chunk: SourceChunk, source: Source) -> PeriodAssignment:
        if self.settings.period == "file":
            return self._assign_by_row_index(chunk, source)
        if time_column := self.settings.time:
            raw_times = select_time_column(chunk, self.settings)
            raw_times = self._complete_partition_times(raw_times, source)
        else:
            raw_times = pl.repeat(self._time_by_source[source.name], len(chunk.table), eager=True)
        times = self._parser.parse(SourceChunk(source.name, chunk.row_offset, raw_times.to_frame()), raw_times.name)
        if self._parser.is_numbered and self.settings.period not in ("1d", "number"):
            advice = f"that is a period number: omit --period {self.settings.period}, or set --time-format s"
            raise create_value_error(source.name, chunk.row_offset, f'time "{time_column}"', raw_times[0], advice)
        period = "number" if self._parser.is_numbered else self.settings.period
        self.settings = self.settings.replace(period=period, time_format=self._parser.format)
        period_numbers, period_fraction = Calendar(self.settings).assign_periods(times)
        if self._parser.is_numbered:
            self.day_of_month_check.add_chunk(chunk, times)
            return PeriodAssignment(period_numbers, period_fraction, raw_times, times=times)
        previous_latest = times[0] if self.latest_timestamp is None else self.latest_timestamp
        self.latest_timestamp = int(times.max(initial=previous_latest))
        if self.settings.outlier_times == "drop":
            self._update_latest_by_period(period_numbers, times)
        if self._is_all_midnight:
            local_times = to_local_time(times, self.settings.timezone)
            self._is_all_midnight = bool((local_times // DAY * DAY == local_times).all())
        return PeriodAssignment(period_numbers, period_fraction, raw_times, times if time_column else None, times)

    def drop_periods(self, period_numbers: Collection[int]) -> None:
        """Exclude the rows of these periods from `latest_timestamp`."""
        timestamps = (time for number, time in self._latest_by_period.items() if number not in period_numbers)
        self.latest_timestamp = max(timestamps, default=None)

    def drop_time_partitions(self, chunk: SourceChunk, source: Source, assignment: PeriodAssignment) -> SourceChunk:
        """Drop the partition columns that only repeat the rows' time, such as dt or year, month and day."""
        if not (time := source.directory_time) or not time.keys:
            return chunk
        if assignment.timestamps is not None:
            distances = assignment.timestamps - np.datetime64(time.to_datetime(), "us").astype(np.int64)
            if np.abs(distances).min() > _MAX_PARTITION_DISTANCE:
                return chunk
        names = set(time.keys) - self.settings.list_referenced_columns()
        return replace(chunk, table=chunk.table.drop(names, strict=False))

    def _complete_partition_times(self, raw_times: pl.Series, source: Source) -> pl.Series:
        """If --time names one level of a nested partition, such as day in month=03/day=01, return the whole time."""
        time = source.directory_time
        if not time or len(time.keys) < 2 or raw_times.name not in time.keys or self.settings.period == "number":
            return raw_times
        values = {normalize_column_name(key): value for key, value in parse_partitions(source.directories).items()}
        if raw_times.dtype != pl.String or not (raw_times == values[raw_times.name]).all():
            return raw_times  # the file has a column of that name
        return pl.repeat(time.to_datetime(self.settings.period), len(raw_times), eager=True).alias(raw_times.name)

    def _update_latest_by_period(self, period_numbers: Int64Array, timestamps: Int64Array) -> None:
        latest = pl.DataFrame({"number": period_numbers, "time": timestamps}).group_by("number").max()
        for number, timestamp in latest.iter_rows():
            self._latest_by_period[number] = max(timestamp, self._latest_by_period.get(number, timestamp))

    def _assign_by_row_index(self, chunk: SourceChunk, source: Source) -> PeriodAssignment:
        """Treat each source as one period, or as --split periods of equal size."""
        period_numbers = np.full(len(chunk.table), self._first_periods[source.name])
        if split := self.settings.split:
            row_counts = self._row_count_by_source
            if source.name not in row_counts:  # equal parts require the row count, so the source is read twice
                row_counts[source.name] = sum(len(other.table) for other in source.read_chunks(self.settings))
            period_numbers += (chunk.row_offset + np.arange(len(chunk.table))) * split // row_counts[source.name]
        return PeriodAssignment(period_numbers, np.zeros(len(chunk.table), np.float32), pl.Series(period_numbers))
