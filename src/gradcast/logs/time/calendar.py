"""Maps timestamps to period numbers, and period numbers to times and names."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from gradcast.config import LogSettings
from gradcast.config.log import PERIOD_PATTERN
from gradcast.errors import InputError
from gradcast.logs.chunk import SourceChunk, format_value
from gradcast.logs.time.parsing import TimestampParser
from gradcast.logs.time.timezones import DAY, HOUR, MINUTE, to_local_time
from gradcast.native.types import Float32Array, Int64Array

_DURATION_BY_UNIT = {"m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_MAX_PERIOD_FRACTION = np.nextafter(np.float32(1), np.float32(0))


class Calendar:
    """Numbers the periods from 1970, so that period numbers agree across logs and runs.

    Periods of two or more whole hours follow local time: a day has 23 or 25 hours at a daylight saving
    change. Other periods follow elapsed time; otherwise a skipped hour would be an empty period, and
    period numbers would decrease in a repeated hour.
    """

    def __init__(self, settings: LogSettings) -> None:
        self._settings = settings
        self._timezone = UTC if settings.timezone == "UTC" else ZoneInfo(settings.timezone)
        match = PERIOD_PATTERN.fullmatch(settings.period)
        self.is_numbered = match is None  # the log has period numbers instead of times
        count, unit = (int(match[1]), match[2]) if match else (1, "d")
        self._month_count = count if unit == "mo" else 0
        self._duration = count * _DURATION_BY_UNIT.get(unit, DAY)  # microseconds
        self._uses_elapsed_time = self._duration == HOUR or self._duration % HOUR != 0
        self._origin = 4 * DAY if unit == "w" else 0  # 5 January 1970 was a Monday
        if self._uses_elapsed_time:  # align with local hours, which in India start at UTC's half hours
            self._origin = -((self._timezone.utcoffset(datetime(2020, 1, 1)) or timedelta()) // _MICROSECOND)

    @property
    def season(self) -> int:
        """The number of periods until the same time of day, weekday or month recurs."""
        if self._month_count:
            return max(12 // self._month_count, 1)
        if self._duration < DAY:
            return round(DAY / self._duration)
        return 7 if self._duration == DAY else 1

    @property
    def has_whole_days(self) -> bool:
        """Whether every period starts at a local midnight."""
        return not self.is_numbered and self._duration % DAY == 0

    @property
    def periods_per_day(self) -> float:
        """Approximate for months. A numbered period counts as one day."""
        return 12 / 365 / self._month_count if self._month_count else DAY / self._duration

    def parse_period(self, time: str | int | date | datetime) -> int:
        """Return the number of the period that contains `time`, which may have any format that a log may have."""
        parser = TimestampParser(self._settings)
        parser.is_numbered = self.is_numbered
        try:
            timestamps = parser.parse(SourceChunk("", 0, pl.DataFrame({"time": [str(time)]})), "time")
        except InputError:
            expected = "a period number" if self.is_numbered else "a time such as 2024-03-31 or 2024-03-31T14:00"
            raise InputError(f"{format_value(time)} names no period; expected {expected}") from None
        period_numbers, _ = self.assign_periods(timestamps)
        return int(period_numbers[0])

    def format_period(self, period_number: int) -> str:
        """Return the period's name: its start in ISO 8601, or its number. The inverse of `parse_period`."""
        if self.is_numbered:
            return str(period_number)
        start_time = self._get_start_time(period_number)
        return start_time.isoformat() if self._duration % DAY else start_time.date().isoformat()

    def get_end_time(self, period_number: int) -> datetime | None:
        """Return the exclusive end of the period, or None if periods are numbered."""
        return None if self.is_numbered else self._get_start_time(period_number + 1)

    def to_datetime(self, timestamp: int) -> datetime:
        return (_EPOCH + timestamp * _MICROSECOND).replace(tzinfo=UTC).astimezone(self._timezone)

    def assign_periods(self, timestamps: Int64Array) -> tuple[Int64Array, Float32Array]:
        """Return each timestamp's period number, and the elapsed fraction of that period, in [0, 1)."""
        if self.is_numbered:
            return timestamps, np.zeros(len(timestamps), np.float32)
        times = timestamps if self._uses_elapsed_time else to_local_time(timestamps, self._settings.timezone)
        if self._month_count:
            period_numbers = times.view("M8[us]").astype("M8[M]").view(np.int64) // self._month_count
            starts, ends = self._compute_starts(period_numbers), self._compute_starts(period_numbers + 1)
            fractions = (times - starts) / (ends - starts)
        else:
            period_numbers = (times - self._origin) // self._duration
            fractions = (times - self._compute_starts(period_numbers)) / self._duration
        return period_numbers, np.minimum(fractions.astype(np.float32), _MAX_PERIOD_FRACTION)

    def _compute_starts(self, period_numbers: Int64Array) -> Int64Array:
        """Return the start of each period: a timestamp if `_uses_elapsed_time`, otherwise a local time."""
        if self._month_count:
            return (period_numbers * self._month_count).view("M8[M]").astype("M8[us]").view(np.int64)
        return period_numbers * self._duration + self._origin

    def _get_start_time(self, period_number: int) -> datetime:
        start = int(self._compute_starts(np.array([period_number]))[0])
        if self._uses_elapsed_time:
            return self.to_datetime(start)
        local_time = (_EPOCH + start * _MICROSECOND).replace(tzinfo=self._timezone)
        return local_time.astimezone(UTC).astimezone(self._timezone)  # shifts a time that daylight saving skips
