"""Converts dates and datetimes to whole seconds since 1970, and durations to seconds, from dtypes and from text."""

import polars as pl

from gradcast.logs.number_text import format_floats
from gradcast.logs.time.timezones import to_timestamps

DATETIME_DTYPES = (pl.Date, pl.Datetime, pl.Time)
MIN_SUBSECOND_EPOCH = 10**10  # as seconds this is the year 2286, and as milliseconds April 1970
_SENTINEL_DAYS = (-719_162, 2_932_896)  # 0001-01-01 and 9999-12-31, since 1970
_MICROSECONDS = 10**6  # per second
_DATETIME_PATTERN = (
    r"^\s*(?<date>\d{4}[-/]\d\d[-/]\d\d)(?:[T ](?<hours>\d\d?):(?<minutes>\d\d)(?::(?<seconds>\d\d)(?:[.,]\d+)?)?)?"
    r" ?(?<meridiem>[AP]M)?(?<zone>Z|UTC|(?<sign>[-+])(?<zone_hours>\d\d):?(?<zone_minutes>\d\d)?)?"
    r"(?:\[[\w/+-]+\]| UTC)?\s*$"
)
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_REGIONAL_PATTERN = (  # 13/01/2024, 1/13/2024, 13.01.2024, 13 Jan 2024 or Jan 13, 2024
    r"^\s*(?<first>\d\d?|[A-Za-z]{3})(?<separator>[-/. ])(?<second>\d\d?|[A-Za-z]{3})"
    r",?[-/. ](?<year>\d{4}),?(?<rest> .*)?$"
)
_DURATION_PATTERNS = (  # ISO 8601, and as pandas and Python print one. A time of day is the duration since midnight.
    r"^(?<sign>-)?P(?:(?<days>\d+)D)?(?:T(?:(?<hours>\d+)H)?(?:(?<minutes>\d+)M)?(?:(?<seconds>[\d.]+)S)?)?$",
    r"^(?<sign>)(?:(?<days>-?\d+) days?,? \+?)?(?<hours>\d\d?):(?<minutes>\d\d):(?<seconds>\d\d(?:\.\d+)?)$",
)
_SECONDS_BY_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}


def convert_datetimes(column: pl.Series, timezone: str) -> pl.Series:
    """Convert a column of DATETIME_DTYPES. Values without a zone are in `timezone`, and a date is its midnight."""
    if column.dtype == pl.Time:
        return (column.to_physical() / 1e9).round(6)
    seconds = column.dt.epoch("us") // _MICROSECONDS
    return seconds if getattr(column.dtype, "time_zone", None) else _localize_seconds(seconds, timezone)


def convert_epoch_units(column: pl.Series) -> pl.Series:
    """Convert each epoch time in milli-, micro- or nanoseconds to whole seconds. The column holds numbers or text."""
    text = column.str.strip_chars() if column.dtype == pl.String else column
    numbers = text.cast(pl.Int64, strict=False).fill_null(
        text.cast(pl.Float64, strict=False).cast(pl.Int64, strict=False)
    )
    magnitudes = numbers.cast(pl.Float64).abs()
    days = numbers // _SECONDS_BY_UNIT["days"]
    is_sentinel = days.is_in([day + offset for day in _SENTINEL_DAYS for offset in (-1, 0, 1)])
    is_subsecond = ((magnitudes >= MIN_SUBSECOND_EPOCH) & ~is_sentinel).fill_null(False)
    if not is_subsecond.any():
        return column
    seconds = numbers
    for divisor in (10**3, 10**6, 10**9):
        seconds = (numbers // divisor).zip_with(magnitudes >= MIN_SUBSECOND_EPOCH * divisor / 1000, seconds)
    return seconds.cast(column.dtype).zip_with(is_subsecond, column)


def convert_temporal_text(cells: pl.Series, timezone: str, date_order: str | None) -> pl.Series:
    """Return the canonical text of each date, datetime, duration or time of day, and null for other cells."""
    converted = _parse_datetimes(cells, timezone).cast(pl.String)
    if converted.has_nulls():
        if date_order != "none":
            converted = converted.fill_null(_parse_datetimes(_to_iso(cells, date_order), timezone).cast(pl.String))
        for pattern in _DURATION_PATTERNS:
            converted = converted.fill_null(format_floats(_parse_durations(cells, pattern)))
    return converted


def has_datetimes(cells: pl.Series) -> bool:
    """Return whether any cell is a date, a datetime or a time of day."""
    return cells.str.contains(rf"{_DATETIME_PATTERN}|^\d\d?:\d\d:\d\d").any() or find_regional_dates(cells).any()


def find_dates(cells: pl.Series) -> pl.Series:
    """Return whether each cell is a date or a datetime."""
    return cells.str.contains(_DATETIME_PATTERN).fill_null(False) | find_regional_dates(cells)


def find_regional_dates(cells: pl.Series) -> pl.Series:
    """Return whether each cell is a date whose year comes last."""
    return cells.str.contains(_REGIONAL_PATTERN).fill_null(False)


def infer_date_order(cells: pl.Series, time_format: str | None) -> str:
    """Return the part that comes first in `cells`, or else in `time_format`: "day", "month" or "none"."""
    is_day_first = _extract_regional_dates(cells)["is_day_first"]
    if is_day_first.count():
        return "day" if 2 * is_day_first.sum() >= is_day_first.count() else "month"
    return {"%d": "day", "%m": "month"}.get((time_format or "")[:2], "none")


def _extract_regional_dates(cells: pl.Series) -> pl.DataFrame:
    """Return the groups of _REGIONAL_PATTERN, and `is_day_first`, which is null if the cell is ambiguous."""
    numbers = {name: str(number) for number, name in enumerate(_MONTH_NAMES, 1)}
    first, second = (pl.col(name).cast(pl.Int64, strict=False) for name in ("first", "second"))
    is_day_first = (
        pl.when(pl.col("year").is_null())
        .then(None)
        .when(first.is_null() | (second > len(_MONTH_NAMES)))
        .then(False)
        .when(second.is_null() | (first > len(_MONTH_NAMES)) | (pl.col("separator") == "."))
        .then(True)
    )
    parts = cells.str.extract_groups(_REGIONAL_PATTERN).struct.unnest()
    digits = pl.col("first", "second").str.to_lowercase().replace(numbers).str.zfill(2)
    return parts.with_columns(digits, is_day_first=is_day_first)


def _to_iso(cells: pl.Series, date_order: str | None) -> pl.Series:
    is_day_first = pl.col("is_day_first").fill_null(pl.lit(date_order and date_order == "day", pl.Boolean))
    month_and_day = (
        pl.when(is_day_first)
        .then(pl.format("{}-{}", "second", "first"))
        .when(~is_day_first)
        .then(pl.format("{}-{}", "first", "second"))
    )
    iso = pl.format("{}-{}{}", "year", month_and_day, pl.col("rest").fill_null(""))
    return _extract_regional_dates(cells).select(iso).to_series()


def _parse_datetimes(cells: pl.Series, timezone: str) -> pl.Series:
    date = pl.col("date").str.replace_all("/", "-", literal=True).str.to_date("%Y-%m-%d", strict=False)
    offset = _get_sign() * _sum_seconds(hours="zone_hours", minutes="zone_minutes")
    clock = _sum_seconds(hours="hours", minutes="minutes", seconds="seconds")
    half_day = 12 * _SECONDS_BY_UNIT["hours"]
    twelve_hour_clock = clock % half_day + (pl.col("meridiem") == "PM") * half_day  # null without AM or PM
    clock = twelve_hour_clock.fill_null(clock)
    parts = cells.str.extract_groups(_DATETIME_PATTERN).struct.unnest()
    seconds = parts.select(date.dt.epoch("s") + (clock - offset).cast(pl.Int64)).to_series()
    return seconds.zip_with(parts["zone"].is_not_null(), _localize_seconds(seconds, timezone))


def _parse_durations(cells: pl.Series, pattern: str) -> pl.Series:
    seconds = (_get_sign() * _sum_seconds(**{unit: unit for unit in _SECONDS_BY_UNIT})).round(6)
    parts = cells.str.extract_groups(pattern).struct.unnest()
    return parts.select(pl.when(pl.any_horizontal(pl.all().is_not_null())).then(seconds)).to_series()


def _get_sign() -> pl.Expr:
    return pl.when(pl.col("sign") == "-").then(-1).otherwise(1)


def _sum_seconds(**column_by_unit: str) -> pl.Expr:
    counts = {unit: pl.col(name).cast(pl.Float64, strict=False) for unit, name in column_by_unit.items()}
    return pl.sum_horizontal(count * _SECONDS_BY_UNIT[unit] for unit, count in counts.items())


def _localize_seconds(local_seconds: pl.Series, timezone: str) -> pl.Series:
    if timezone == "UTC":
        return local_seconds
    timestamps = to_timestamps(local_seconds.fill_null(0) * _MICROSECONDS, timezone)
    return (timestamps // _MICROSECONDS).set(local_seconds.is_null(), None)
