"""Selects the time column of a chunk, or assembles it from year, month, day and hour columns."""

import numpy as np
import polars as pl

from gradcast.config import LogSettings
from gradcast.logs.chunk import SourceChunk
from gradcast.logs.readers.frames import remove_name
from gradcast.logs.time.timezones import DAY, HOUR
from gradcast.native.types import Int64Array

_RANGE_BY_COMPONENT = {"year": (1900, 2199), "month": (1, 12), "day": (1, 31), "hour": (0, 23)}
_MONTH_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
_NUMBER_BY_MONTH_NAME = {key: str(number) for number, name in enumerate(_MONTH_NAMES, 1) for key in (name, name[:3])}


def select_time_column(chunk: SourceChunk, settings: LogSettings) -> pl.Series:
    """Return the unparsed times, or local datetimes if `time` lists several columns, under the name `time`."""
    assert settings.time
    names = settings.time_columns
    if len(names) == 1 or settings.time in chunk.table:  # a column's own name may have commas
        return chunk.get_scalar_column(settings.time, "time")
    years, months, days, *hours = (
        _parse_component(chunk, *pair) for pair in zip(names, _RANGE_BY_COMPONENT, strict=False)
    )
    month_numbers = (years - 1970) * 12 + months - 1
    first_days, end_days = ((month_numbers + offset).view("M8[M]").astype("M8[D]").view(np.int64) for offset in (0, 1))
    day_numbers = first_days + days - 1
    is_past_end = pl.Series(day_numbers >= end_days)
    chunk.raise_on_invalid_row(is_past_end, chunk.table.get_column(names[2]), "day", "that month has fewer days")
    local_times = day_numbers * DAY + (hours[0] * HOUR if hours else 0)
    return pl.Series(settings.time, local_times).cast(pl.Datetime("us"))


def parse_months(values: pl.Series) -> pl.Series:
    """Return the numbers of months that are written as numbers or English names, and null for other cells."""
    if values.dtype.is_numeric():
        return _parse_numbers(values)
    names = remove_name(values).cast(pl.String, strict=False).str.strip_chars().str.to_lowercase()
    return _parse_numbers(names.replace(_NUMBER_BY_MONTH_NAME))


def _parse_numbers(values: pl.Series) -> pl.Series:
    cells = remove_name(values)
    if not cells.dtype.is_numeric():
        cells = cells.cast(pl.String).str.strip_chars()
    return cells.cast(pl.Float64, strict=False)


def _parse_component(chunk: SourceChunk, column_name: str, component: str) -> Int64Array:
    values = chunk.get_scalar_column(column_name, "time")
    numbers = parse_months(values) if component == "month" else _parse_numbers(values)
    low, high = _RANGE_BY_COMPONENT[component]
    is_valid = (numbers.is_between(low, high) & (numbers == numbers.floor())).fill_null(False)
    advice = f"expected an integer from {low} to {high}, as --time lists the year, month, day and hour in that order"
    chunk.raise_on_invalid_row(~is_valid, values, component, advice)
    return numbers.cast(pl.Int64).to_numpy()
