"""Parses and formats period arguments: one period, or an inclusive range such as 2024-03-01..2024-03-05."""

from collections.abc import Iterable, Sequence
from datetime import date
from itertools import groupby

from gradcast.errors import InputError
from gradcast.logs.limits import MAX_PERIODS
from gradcast.logs.time.calendar import Calendar

type PeriodSpec = str | int | date
type PeriodSpecs = PeriodSpec | Sequence[PeriodSpec] | None


def to_spec_list(specs: PeriodSpecs) -> list[PeriodSpec]:
    return [] if specs is None else [specs] if isinstance(specs, str | int | date) else list(specs)


def parse_period_specs(specs: PeriodSpecs, calendar: Calendar, option_name: str) -> set[int]:
    """Return the period numbers that `specs` select. A date without a time selects all periods of that day."""
    period_numbers: set[int] = set()
    for spec in to_spec_list(specs):
        first, _, last = str(spec).partition("..")
        try:
            selected = range(calendar.parse_period(first), parse_last_period(last or first, calendar) + 1)
        except InputError as error:
            raise InputError(f"--{option_name}: {error}") from None
        if not 0 < len(selected) <= MAX_PERIODS:
            raise InputError(f"--{option_name} {spec}: expected FIRST..LAST in order, up to {MAX_PERIODS:,} periods")
        period_numbers.update(selected)
    return period_numbers


def parse_last_period(spec: PeriodSpec, calendar: Calendar) -> int:
    """Return the number of the period that contains `spec`. For a date without a time, that day's last period."""
    period_number = calendar.parse_period(spec)
    while calendar.format_period(period_number + 1).startswith(f"{spec}T") and "T" not in str(spec):
        period_number += 1
    return period_number


def format_period_ranges(period_numbers: Iterable[int], calendar: Calendar) -> list[str]:
    """Return the names of the periods, with consecutive ones joined as FIRST..LAST."""
    groups = groupby(enumerate(sorted(period_numbers)), lambda pair: pair[1] - pair[0])
    runs = [[period_number for _, period_number in group] for _, group in groups]
    return ["..".join(map(calendar.format_period, dict.fromkeys((run[0], run[-1])))) for run in runs]


def format_period_options(option_name: str, period_numbers: Iterable[int], calendar: Calendar) -> str:
    """Return command-line options that select the periods, such as `--skip 3..5 --skip 9`."""
    return " ".join(f"--{option_name} {spec}" for spec in format_period_ranges(period_numbers, calendar))
