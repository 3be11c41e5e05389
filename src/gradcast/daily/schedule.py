"""Which pending periods are finished and due for training, and what blocks the others."""

from datetime import UTC, datetime, timedelta

import numpy as np

from gradcast.errors import Stopped
from gradcast.logs import Calendar, Log, RawPeriod
from gradcast.logs.time.period_ranges import format_period_options, format_period_ranges
from gradcast.store.catalog import Catalog
from gradcast.store.journal import PeriodRecord

END_TOLERANCE = 0.02  # as a fraction of the period: about half an hour of a day
_HOUR = timedelta(hours=1)


def has_period_ended(period_number: int, calendar: Calendar) -> bool:
    """Return whether the period's end time has passed. A numbered period has no end time, and has always ended."""
    end_time = calendar.get_end_time(period_number)
    return end_time is None or end_time <= datetime.now(UTC)


def covers_period_end(raw: RawPeriod, log: Log) -> bool:
    """Return whether the rows extend to the end of their period.

    The gap after the last row may be as long as END_TOLERANCE, the longest gap between two rows, or the resolution
    of the timestamps.
    """
    start, end = log.calendar.get_end_time(raw.period_number - 1), log.calendar.get_end_time(raw.period_number)
    if start is None or end is None or log.latest_time is None or not (log.settings.time or log.is_date_only):
        return True  # the rows have no time within their period
    fractions = np.unique(raw.period_fraction)
    is_hourly = log.latest_time.minute == log.latest_time.second == 0 and len(fractions) <= (end - start) / _HOUR
    resolution = 25 * _HOUR if log.is_date_only else _HOUR if is_hourly else timedelta()  # a day may have 25 hours
    longest_gap = 0 if log.is_date_only else float(np.diff(fractions).max(initial=0))
    return 1 - float(fractions[-1]) <= max(END_TOLERANCE, longest_gap, resolution / (end - start)) + 1e-6


def find_due_periods(
    catalog: Catalog, calendar: Calendar, through_number: int | None
) -> tuple[list[PeriodRecord], Stopped | None]:
    """Return the pending periods to train on now, in order, and the error if a gap or a rollback blocks the next.

    `through_number` is the number of the last period that the user has declared finished.
    """
    records: list[PeriodRecord] = []
    finished_numbers = find_finished_periods(catalog, calendar)
    last_number = catalog.head_version.last_period_number
    for number, period in sorted(catalog.pending.items()):
        if last_number is not None and number > last_number + 1:
            missing_numbers = [missing for missing in find_missing_periods(catalog, calendar) if missing < number]
            return records, _create_gap_error(missing_numbers, calendar) if missing_numbers else None
        if period.blocked_state == "undone":
            return records, _create_rollback_error(catalog.undone_period_numbers, calendar)
        if number not in finished_numbers and (through_number is None or number > through_number):
            break
        records.append(period.record)
        last_number = number if last_number is None else max(last_number, number)
    return records, None


def find_finished_periods(catalog: Catalog, calendar: Calendar) -> set[int]:
    """Return the pending periods that have an override, or have ended and are complete or followed by later rows."""
    last_learned = catalog.head_version.last_period_number
    nonempty_numbers = [number for number, period in catalog.pending.items() if period.record.row_count]
    latest = max(nonempty_numbers + ([] if last_learned is None else [last_learned]), default=None)
    return {
        number
        for number, period in catalog.pending.items()
        if period.record.override or (has_period_ended(number, calendar) and (period.is_complete or number != latest))
    }


def find_missing_periods(catalog: Catalog, calendar: Calendar) -> list[int]:
    """Return the periods that have ended and were never passed to `update`, although later ones were."""
    pending = catalog.pending
    last_learned = catalog.head_version.last_period_number
    nonempty = [number for number, period in pending.items() if period.record.row_count]
    candidates = range(min(pending) if last_learned is None else last_learned + 1, max(nonempty)) if nonempty else ()
    return [number for number in candidates if number not in pending and has_period_ended(number, calendar)]


def _create_gap_error(missing_numbers: list[int], calendar: Calendar) -> Stopped:
    message = (
        f"{format_period_ranges(missing_numbers, calendar)[0]} was never delivered, so later periods are stored but "
        f"not learned. Pass its rows, or {format_period_options('skip', missing_numbers, calendar)} if there are none"
    )
    return Stopped(message, "gap", calendar.format_period(missing_numbers[0]))


def _create_rollback_error(undone_numbers: list[int], calendar: Calendar) -> Stopped:
    message = (
        f"a rollback undid {', '.join(format_period_ranges(undone_numbers, calendar))}, which blocks all later "
        "periods. For each of those periods pass corrected rows, or --skip it, or --accept it: "
        f"{format_period_options('accept', undone_numbers, calendar)}"
    )
    return Stopped(message, "rollback", calendar.format_period(min(undone_numbers)))
