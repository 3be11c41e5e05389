"""Finds a few rows that are dated far from the rest of a log, as a wrong clock or a typo in a year leaves them.

An outlier is both far and few. An outage is far but is followed by normal traffic, and the gaps of a sparse log are
not far by its own standard.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from gradcast.native.types import Int64Array

MAX_OUTLIER_FRACTION = 0.1  # of all rows, at either end; the rows between are the core of the log
MIN_DISTANCE_DAYS = 7  # a shorter gap is a weekend or a holiday
MIN_GAP_RATIO = 4  # of an outlier's distance to the log's usual gap; 1 in 10,000 gaps of a Poisson process exceeds it
_MAX_DENSITY_RATIO = 0.1  # of the outliers' rows per day to the core's
_MAX_DISTANT_DENSITY_RATIO = 0.5  # the same, beyond _DISTANT_DAYS or _DISTANT_SPAN_RATIO times the core's span
_DISTANT_DAYS = 180
_DISTANT_SPAN_RATIO = 10
_MAX_ISOLATED_ROWS = 3  # this few are outliers beyond the core's span, even if the core is as sparse
_NEIGHBOR_COUNT = 10  # gaps that give the usual gap where traffic ramps up or fades


@dataclass(frozen=True)
class _Core:
    """The periods that hold all but the first and last MAX_OUTLIER_FRACTION of the rows. Times are in periods."""

    periods_per_day: float
    span: int
    usual_gap: float
    rows_per_day: float  # of a day with rows, or of a period if that is longer


def find_outlier_periods(row_counts: Mapping[int, int], accepted: Collection[int], periods_per_day: float) -> list[int]:
    """Return the numbers of the outlier periods, in ascending order.

    Args:
        row_counts: Period number → row count, for the non-empty periods.
        accepted: Numbers of the periods that are known to be valid. No period between them and the core is an outlier.
        periods_per_day: 6 for 4h, 1/7 for 1w, and 1 for numbered periods.

    Example:
        >>> find_outlier_periods({1: 500, 2: 500, 3: 500, 30: 2}, accepted=(), periods_per_day=1)
        [30]
        >>> find_outlier_periods({1: 500, 2: 500, 3: 500, 30: 400}, accepted=(), periods_per_day=1)
        []
    """
    numbers = np.array(sorted(row_counts), np.int64)
    counts = np.array([row_counts[number] for number in numbers.tolist()], np.int64)
    max_row_count = MAX_OUTLIER_FRACTION * counts.sum()
    first = int(np.searchsorted(np.cumsum(counts), max_row_count, side="right"))
    last = len(counts) - 1 - int(np.searchsorted(np.cumsum(counts[::-1]), max_row_count, side="right"))
    core_numbers = numbers[first : last + 1]
    core = _Core(
        periods_per_day=periods_per_day,
        span=int(core_numbers[-1] - core_numbers[0]) + 1,
        usual_gap=float(np.quantile(np.diff(core_numbers), 0.9, method="lower")) if last > first else 1,
        rows_per_day=counts[first : last + 1].sum() / _count_days(core_numbers, periods_per_day),
    )
    is_accepted = np.isin(numbers, list(accepted))
    accepted_indices = [first, last, *np.flatnonzero(is_accepted).tolist()]
    # A log of a few hours has outliers at less than MIN_DISTANCE_DAYS.
    min_distance = float(np.clip(2 * core.span, periods_per_day, MIN_DISTANCE_DAYS * periods_per_day))
    min_distance = max(min_distance, MIN_DISTANCE_DAYS * min(periods_per_day, 1))
    stop = _find_first_outlier(numbers, counts, max(accepted_indices) + 1, core, min_distance)
    # Early rows only add empty periods, so a long log tolerates more distance. Late ones make real days look old.
    min_distance = max(min_distance, min(core.span / 10, _DISTANT_DAYS * periods_per_day))
    reversed_start = len(numbers) - min(accepted_indices)
    start = len(numbers) - _find_first_outlier(-numbers[::-1], counts[::-1], reversed_start, core, min_distance)
    return [*numbers[:start].tolist(), *numbers[stop:].tolist()]


def _find_first_outlier(numbers: Int64Array, counts: Int64Array, start: int, core: _Core, min_distance: float) -> int:
    """Return the first index at or after `start` from which all periods are outliers, or `len(numbers)`."""
    gaps = np.diff(numbers, prepend=numbers[0])
    for index in start + np.flatnonzero(
        (gaps[start:] >= min_distance) & (gaps[start:] > MIN_GAP_RATIO * core.usual_gap)
    ):
        earlier_gaps, later_gaps = gaps[max(index - _NEIGHBOR_COUNT, 1) : index], gaps[index + 1 :]
        if len(earlier_gaps) and gaps[index] <= MIN_GAP_RATIO * np.quantile(earlier_gaps, 0.75, method="lower"):
            continue
        day_count = _count_days(numbers[index:], core.periods_per_day)
        is_low_traffic_phase = (
            day_count > _NEIGHBOR_COUNT and gaps[index] < later_gaps.sum() and np.median(later_gaps) < min_distance
        )
        row_count = counts[index:].sum()
        density_ratio = row_count / day_count / core.rows_per_day
        is_distant = gaps[index] > min(_DISTANT_SPAN_RATIO * core.span, _DISTANT_DAYS * core.periods_per_day)
        is_few = density_ratio <= (_MAX_DISTANT_DENSITY_RATIO if is_distant else _MAX_DENSITY_RATIO)
        is_isolated = row_count <= _MAX_ISOLATED_ROWS and gaps[index] > core.span
        if (is_few or is_isolated) and not is_low_traffic_phase:
            return int(index)
    return len(numbers)


def _count_days(numbers: Int64Array, periods_per_day: float) -> int:
    """Return the number of distinct days, or of periods if those are longer, counted from the first period."""
    return len(np.unique((numbers - numbers[0]) // max(periods_per_day, 1)))
