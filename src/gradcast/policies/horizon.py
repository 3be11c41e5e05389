"""A row's horizon: how many retrainings were missed between the period that a model forecasts and the row's own."""

from collections.abc import Callable
from datetime import UTC, date, datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradcast.config import Settings, normalize_column_name
from gradcast.config.log import EPOCH_UNITS
from gradcast.errors import InputError
from gradcast.logs import Calendar
from gradcast.logs.chunk import SourceChunk
from gradcast.logs.time.components import select_time_column
from gradcast.logs.time.formats import ISO_FORMAT, PERIOD_NUMBER_FORMAT, mask_out_of_range, parse_times
from gradcast.logs.time.timezones import to_timestamps
from gradcast.native.types import Float64Array, Int64Array
from gradcast.sparse import SparseRows

type Horizons = int | Int64Array  # of all rows, or of each

_MAX_FEW_ROWS = 256  # up to this many times are parsed in Python, which is faster than the calls into Polars
_MAX_FEW_TIMESTAMP = 7e15  # the year 2191
_SECONDS_PER_DAY = 86_400
_EPOCH_NANOSECOND_RANGE = (1e17, 1e20)  # the years 1973 to 5138, in which at most one unit puts a number


def count_elapsed_periods(settings: Settings, published: datetime, now: datetime | None = None) -> int:
    """Return the horizon of a version served at `now`: the whole periods since `published`, or 0 if numbered."""
    calendar = Calendar(settings)
    elapsed_days = ((now or datetime.now(UTC)) - published).total_seconds() / _SECONDS_PER_DAY
    return 0 if calendar.is_numbered else max(int(elapsed_days * calendar.periods_per_day), 0)


def compute_horizons(table: pl.DataFrame, settings: Settings, last_period_number: int, default: int = 0) -> Horizons:
    """Return the horizon of each input row, from its own time alone. No time is an error.

    Args:
        table: The input rows, as they were read.
        settings: The model's settings.
        last_period_number: The last period that the model has learned. Rows up to the next one have horizon 0.
        default: The horizon of a row whose time is absent, empty or invalid.
    """
    values = _get_time_column(table, settings)
    if values is None:
        return default
    calendar = Calendar(settings)
    if (
        len(values) <= _MAX_FEW_ROWS
        and (horizons := compute_few_horizons(values.to_list(), settings, last_period_number)) is not None
    ):
        return horizons
    times = _parse_times(values, settings, calendar.is_numbered)
    period_numbers, _ = calendar.assign_periods(times.fill_null(0).to_numpy())
    return np.where(times.is_null().to_numpy(), default, np.maximum(period_numbers - last_period_number - 1, 0))


def compute_few_horizons(times: list[Any], settings: Settings, last_period_number: int) -> Horizons | None:
    """Return the horizons of ISO 8601 or epoch times without Polars, as one int if equal. None for other times."""
    calendar = Calendar(settings)
    if calendar.is_numbered or settings.time_format not in (None, ISO_FORMAT) or not times:
        return None
    if (timestamps := _parse_few_times(times, settings)) is None:
        return None
    horizons = np.maximum(calendar.assign_periods(timestamps)[0] - (last_period_number + 1), 0)
    return int(horizons[0]) if len(horizons) == 1 or horizons.min() == horizons.max() else horizons


def map_by_horizon(
    function: Callable[[SparseRows, int], NDArray[Any]], rows: SparseRows, horizons: Horizons
) -> NDArray[Any]:
    """Call `function(rows, horizon)` on the rows of each horizon, and return the results in the order of `rows`."""
    if isinstance(horizons, int):
        return function(rows, horizons)
    if not len(rows) or horizons.min() == horizons.max():
        return function(rows, int(horizons.max(initial=0)))
    order = np.argsort(horizons, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(horizons[order])) + 1)
    sorted_results = np.concatenate([function(rows.take(group), int(horizons[group[0]])) for group in groups])
    results = np.empty_like(sorted_results)
    results[order] = sorted_results
    return results


def _get_time_column(table: pl.DataFrame, settings: Settings) -> pl.Series | None:
    if not settings.time or settings.period == "file":
        return None
    names = {normalize_column_name(name): name for name in table.columns}
    if settings.time in names:
        values = table.get_column(names[settings.time])
        return None if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Object, pl.Duration) else values
    if not names.keys() >= set(settings.time_columns):
        return None
    components = pl.DataFrame({name: table.get_column(names[name]) for name in settings.time_columns})
    try:
        return select_time_column(SourceChunk("", 0, components), settings)
    except InputError:  # parse each distinct time alone, so that an invalid one does not affect the others
        keys = list(map(repr, components.iter_rows()))
        indices = {key: index for index, key in enumerate(keys)}
        times = {key: _assemble_time(components.slice(index, 1), settings) for key, index in indices.items()}
        return pl.Series([times[key] for key in keys], dtype=pl.Datetime("us"))


def _assemble_time(components: pl.DataFrame, settings: Settings) -> datetime | None:
    try:
        return select_time_column(SourceChunk("", 0, components), settings).item()
    except InputError:
        return None


def _parse_few_times(values: list[Any], settings: Settings) -> Int64Array | None:
    value_types = set(map(type, values))
    if value_types <= {int, float}:
        if not all(0 <= value < _EPOCH_NANOSECOND_RANGE[1] for value in values):
            return None
        timestamps = _scale_epoch_times(np.array(values, np.float64))
    elif value_types <= {str, date, datetime}:
        timezone = UTC if settings.timezone == "UTC" else ZoneInfo(settings.timezone)
        try:  # without the check for a dash, Python would read some epoch times as compact dates
            times = [datetime.fromisoformat(text if text[4:5] == "-" else "") for text in map(str, values)]
        except ValueError:
            return None
        timestamps = 1e6 * np.array([time.replace(tzinfo=time.tzinfo or timezone).timestamp() for time in times])
    else:
        return None
    return timestamps.astype(np.int64) if ((timestamps >= 0) & (timestamps < _MAX_FEW_TIMESTAMP)).all() else None


def _parse_times(values: pl.Series, settings: Settings, is_numbered: bool) -> pl.Series:
    """Return timestamps or period numbers, null where invalid. Unlike in a log, no format is inferred from others."""
    values = values.alias("")
    if values.dtype in (pl.Date, pl.Datetime) and not is_numbered:
        timezone = getattr(values.dtype, "time_zone", None)
        times = mask_out_of_range(values.cast(pl.Datetime("us", timezone), strict=False).to_physical())
        return times if timezone else to_timestamps(times, settings.timezone)
    run_ids = values.rle_id()
    text = values.filter(run_ids.diff().fill_null(1) > 0).cast(pl.String).str.strip_chars()
    if is_numbered:
        return parse_times(text, PERIOD_NUMBER_FORMAT, settings.timezone).gather(run_ids)
    time_format = settings.time_format
    times = parse_times(text, time_format, settings.timezone) if time_format else _parse_epoch_times(text)
    if times.null_count() > text.null_count():  # ISO 8601 is unambiguous, so it is always accepted
        times = times.fill_null(parse_times(text, ISO_FORMAT, settings.timezone))
    return times.gather(run_ids)


def _parse_epoch_times(text: pl.Series) -> pl.Series:
    timestamps = _scale_epoch_times(text.cast(pl.Float64, strict=False).to_numpy())
    return mask_out_of_range(pl.Series(timestamps).cast(pl.Int64, strict=False))


def _scale_epoch_times(numbers: Float64Array) -> Float64Array:
    """Return microseconds, with each number's unit inferred from its magnitude. NaN if no unit is plausible."""
    microseconds = np.full(len(numbers), np.nan)
    lowest, highest = _EPOCH_NANOSECOND_RANGE
    for unit in EPOCH_UNITS.values():
        is_in_range = (numbers >= lowest / unit) & (numbers < highest / unit)
        microseconds[is_in_range] = numbers[is_in_range] * (unit / 1000)
    return np.round(microseconds)
