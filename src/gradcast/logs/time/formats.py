"""The supported time formats: parsing text in one, and listing those that match some text."""

from datetime import UTC, datetime

import polars as pl

from gradcast.config.log import EPOCH_UNITS
from gradcast.logs.time.timezones import to_timestamps

ISO_FORMAT = "%Y-%m-%d"
PERIOD_NUMBER_FORMAT = "number"
DIGIT_FORMATS = {  # format → number of digits
    **{"%y%m%d": 6, "%Y%m": 6, "%Y%m%d": 8},
    **{"%y%m%d%H": 8, "%Y%m%d%H": 10, "%Y%m%d%H%M": 12, "%Y%m%d%H%M%S": 14},
}
SHORT_YEAR_FIRST_FORMATS = ("%y/%m/%d", "%y.%m.%d", "%y-%m-%d")
DATE_FORMATS = (
    *("%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%Y-%m", "%d.%m.%Y", "%d.%m.%y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %B %Y", "%B %d, %Y", "%B %d %Y", "%d-%b-%Y", "%d-%b-%y"),
    *("%d-%m-%y", "%m-%d-%y", *SHORT_YEAR_FIRST_FORMATS),
)
_TIME_OF_DAY_FORMATS = (
    *(" %H:%M:%S%.f", " %H:%M:%S%.f%#z", " %H:%M", " %H:%M%#z"),
    *(" %I:%M:%S %p", " %I:%M %p", " %H", " %H%M%S", " %H%M%S%#z"),
)
_MIN_TIMESTAMP, _MAX_TIMESTAMP = (int(datetime(year, 1, 1, tzinfo=UTC).timestamp()) * 10**6 for year in (1900, 2200))
_PLAUSIBLE_YEARS = (1980, 2060)  # a digit string is inferred to be a date only within these years
_MAX_PERIOD_NUMBER = 10**7  # smaller integers are period numbers, larger ones are epoch times


def parse_times(text: pl.Series, time_format: str, timezone: str) -> pl.Series:
    """Return timestamps, or period numbers for PERIOD_NUMBER_FORMAT. A value that does not match becomes null."""
    if time_format in EPOCH_UNITS:
        microseconds = text.cast(pl.Float64, strict=False) * (EPOCH_UNITS[time_format] / 1000)
        return mask_out_of_range(microseconds.round().cast(pl.Int64, strict=False))
    integer_text = text.str.replace(r"\.0*$", "")  # pandas converts integers to floats
    if time_format == PERIOD_NUMBER_FORMAT:
        return mask_out_of_range(integer_text.cast(pl.Int64, strict=False))
    if time_format in DIGIT_FORMATS:  # require the exact length, or Polars parses 2024015 as 5 January
        text = integer_text.str.extract(rf"^(\d{{{DIGIT_FORMATS[time_format]}}}(?:[ T].*)?)$")
    if "%H" in time_format or "%I" in time_format or "%T" in time_format:
        return _parse_exact_format(text, time_format, timezone)
    text = text.str.replace(r"(\d)(?:[Tt]|, )(\d{1,2}:|\d\d$|\d{6})", "$1 $2").str.replace(r" ?(UTC|GMT)$", "Z")
    times = _parse_exact_format(text, time_format, timezone)
    has_time_of_day = text.str.contains(r"\d\s+\d").fill_null(False)
    for suffix in _TIME_OF_DAY_FORMATS:
        is_unparsed = times.is_null() & has_time_of_day
        if not is_unparsed.any():
            break
        times = times.fill_null(_parse_exact_format(text.set(~is_unparsed, None), time_format + suffix, timezone))
    return times


def mask_out_of_range(timestamps: pl.Series) -> pl.Series:
    """Set timestamps outside the years 1900 to 2199 to null, such as the year 24 from a two-digit year."""
    return timestamps.set(~timestamps.is_between(_MIN_TIMESTAMP, _MAX_TIMESTAMP).fill_null(True), None)


def find_candidate_formats(text: pl.Series) -> list[str]:
    """Return the formats that match most of a sample of the values."""
    sample = text.drop_nulls().gather_every(len(text) // 50 + 1)
    numbers = sample.cast(pl.Float64, strict=False).drop_nulls().drop_nans().sort()
    if len(numbers) * 2 <= len(sample):
        if parse_times(sample, ISO_FORMAT, "UTC").count() * 2 >= len(sample):
            return [ISO_FORMAT]
        characters = {"%", *sample.str.join().item()}
        patterns = [pattern for pattern in DATE_FORMATS if pattern[2] in characters]  # the first separator occurs
        return [pattern for pattern in patterns if parse_times(sample, pattern, "UTC").count() * 2 > len(sample)]

    def is_plausible(time_format: str) -> bool:
        years = parse_times(sample, time_format, "UTC").cast(pl.Datetime("us")).dt.year()
        return years.is_between(*_PLAUSIBLE_YEARS).sum() >= 0.7 * len(sample)

    median = numbers[len(numbers) // 2]
    digit_count = len(f"{median:.0f}")
    formats = [pattern for pattern, length in DIGIT_FORMATS.items() if length == digit_count and is_plausible(pattern)]
    if median < _MAX_PERIOD_NUMBER:
        return [*formats, PERIOD_NUMBER_FORMAT]
    # In nanoseconds, the bounds are the years 1973 and 5138. Their ratio is 1000, so at most one unit matches.
    return formats or [unit for unit, nanoseconds in EPOCH_UNITS.items() if 1e17 <= median * nanoseconds < 1e20]


def _parse_exact_format(text: pl.Series, time_format: str, timezone: str) -> pl.Series:
    if "%H" in time_format and "%M" not in time_format:  # Polars rejects an hour without a minute
        text, time_format = text + ":00", time_format + ":%M"
    times = text.str.to_datetime(time_format, time_unit="us", strict=False)
    microseconds = mask_out_of_range(times.to_physical())
    return microseconds if getattr(times.dtype, "time_zone", None) else to_timestamps(microseconds, timezone)
