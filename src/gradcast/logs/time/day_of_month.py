"""Detects a --time column that is the day of the month, which would sort March 1 before February 28."""

from itertools import pairwise

import polars as pl

from gradcast.config import LogSettings
from gradcast.errors import InputError
from gradcast.logs.chunk import SourceChunk
from gradcast.logs.time.components import parse_months
from gradcast.native.types import Int64Array

_MAX_DAY, _MONTH_COUNT = 31, 12


class DayOfMonthCheck:
    """Compares a log's period numbers with its month column. Call `add_chunk` for every chunk, then `check_order`."""

    def __init__(self, settings: LogSettings) -> None:
        self._time_column = settings.time or ""
        self._month_column = "month"
        self._may_be_day = "day" in self._time_column and settings.period != "number"
        self._month_days: set[tuple[int, float]] = set()  # (day, month)

    def add_chunk(self, chunk: SourceChunk, period_numbers: Int64Array) -> None:
        self._may_be_day &= bool(period_numbers.min() >= 1 and period_numbers.max() <= _MAX_DAY)
        if not self._may_be_day:
            return
        if (name := self._time_column.replace("day", "month")) in chunk.table:  # order_month, beside order_day
            self._month_column = name
        if self._month_column in chunk.table and not chunk.table.schema[self._month_column].is_nested():
            pairs = pl.DataFrame({"day": period_numbers, "month": parse_months(chunk.table[self._month_column])})
            self._month_days.update(pairs.filter(pl.col("month").is_between(1, _MONTH_COUNT)).unique().rows())

    def check_order(self) -> None:
        """Raise an InputError if one day number has two months, or if a larger one has an earlier month."""
        for (day, month), (next_day, next_month) in pairwise(sorted(self._month_days) if self._may_be_day else ()):
            goes_back = (next_month - month) % _MONTH_COUNT > _MONTH_COUNT // 2
            if day == next_day or goes_back:
                time_name, month_name = self._time_column, self._month_column
                raise InputError(
                    f'--time "{time_name}" is a day of the month, so the rows would be learned out of order: day {day} '
                    f"of month {month:g} {'with' if day == next_day else 'before'} day {next_day} of month "
                    f"{next_month:g}; pass --time {month_name.replace('month', 'year')},{month_name},{time_name} "
                    f'(add a year column if there is none), or --period number if "{time_name}" does count the periods'
                )
