"""The gate's checks on a period's profile: duplicated rows, rescaled weights, and columns whose values are broken.

Each compares with the extreme of the history, so what a log has done before passes.
"""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from statistics import median

import numpy as np

from gradcast.daily.gate_statistics import MIN_EVIDENCE, GateFailure, compute_binomial_kl
from gradcast.store.journal import PeriodRecord
from gradcast.store.profile import REFERENCE_PERIOD_COUNT, PeriodProfile
from gradcast.store.sketch import MAX_SAMPLE_ROWS

MIN_PROFILE_COUNT = 3  # earlier periods that must have a profile
MAX_SINGLETON_RATIO = 0.75  # duplicating 15% of the rows leaves 74% of all rows without a copy
MAX_NOVELTY_RATIO = 0.65  # of the share of distinct rows that are not repeated from an earlier period
MAX_OVERLAP_RATIO = 0.25
MAX_VARIETY_RATIO = 0.1  # of the share of rows that differ from the most frequent value
MIN_UNIT_FACTOR = 3  # prices may halve or double, but units of time, money and size differ by 7 or more
MIN_WEIGHT_FACTOR = 1.5
ROWS_PER_OBSERVATION = 5  # rows of one user or session are correlated, so they count as less evidence
SCALE_REFERENCE_COUNT = 14  # periods whose range of magnitudes is normal


def check_profile(
    record: PeriodRecord, history: Sequence[PeriodRecord], column_names: Collection[str], has_new_rate: bool = False
) -> GateFailure | None:
    """Return the first check that `record` fails against `history`, the earlier non-empty periods, if any.

    `has_new_rate` means that `negative_rate` changes with this period, which rescales the weights.
    """
    profiled = [past for past in history if past.profile]
    if not record.profile or len(profiled) < MIN_PROFILE_COUNT:
        return None
    checks = _ProfileChecks(record, record.profile, profiled, column_names)
    return (
        checks.check_duplicates()
        or checks.check_repetition()
        or (None if has_new_rate else checks.check_weights())
        or checks.check_constant_columns()
        or checks.check_units()
        or checks.check_overlaps()
    )


def _has_dropped(share: float, usual_share: float, max_ratio: float, observation_count: float) -> bool:
    """Return whether `share` is below `max_ratio * usual_share`, and significantly below `usual_share`."""
    if not share < max_ratio * usual_share:
        return False
    return compute_binomial_kl(share * observation_count, observation_count, 0.9 * usual_share) > MIN_EVIDENCE


def _has_history(statistics: np.ndarray) -> np.ndarray:
    """Return whether each column has had a statistic often enough. The first period has no comparisons."""
    return np.isfinite(statistics).sum(axis=0) >= MIN_PROFILE_COUNT - 1


class _ProfileChecks:
    def __init__(
        self, record: PeriodRecord, profile: PeriodProfile, history: list[PeriodRecord], column_names: Collection[str]
    ) -> None:
        self.record = record
        self.profile = profile
        self.history = history
        self.past_profiles = [past.profile for past in history if past.profile]
        # Accepted duplicates are normal only while they continue.
        self.row_history = [
            (past.row_count, past.profile)
            for past in history
            if past.profile and (past.override is None or past is history[-1])
        ]
        self.is_used = np.isin(record.columns, list(column_names))  # (column_count,)

    @cached_property
    def past_column_indices(self) -> np.ndarray:
        """(period_count, column_count): the index of each of the record's columns among those of all earlier periods.

        It is -1 where a column was absent.
        """
        indices_by_columns = {}
        for columns in {past.columns for past in self.history}:
            indices = {name: index for index, name in enumerate(columns)}
            indices_by_columns[columns] = np.array([indices.get(name, -1) for name in self.record.columns], np.int64)
        own_indices = np.array([indices_by_columns[past.columns] for past in self.history])
        offsets = np.cumsum([0, *(len(past.columns) for past in self.history[:-1])])
        return np.where(own_indices < 0, -1, own_indices + offsets[:, None])

    def stack_history(self, attribute: str) -> np.ndarray:
        """Return a per-column statistic as (period_count, column_count, …), with NaN where a column was absent."""
        parts = [getattr(past.profile, attribute)[: len(past.columns)] for past in self.history]
        return np.concatenate([*parts, np.full((1, *parts[0].shape[1:]), np.nan)])[self.past_column_indices]

    def check_duplicates(self) -> GateFailure | None:
        """Fail if too few rows are without an exact copy, or if every row's multiplicity has a common divisor."""
        singleton_count, distinct_count, divisor = self.profile.duplication.tolist()
        row_count = self.record.row_count
        has_usual_divisor = any(profile.duplication[2] > 1 for _, profile in self.row_history)
        if distinct_count * math.log(divisor) > MIN_EVIDENCE and not has_usual_divisor:
            return GateFailure("duplicates", f"each of its rows occurs {divisor} times, or a multiple of that")
        # Chance copies grow with traffic: with k times the rows, a singleton share s becomes at least sᵏ.
        usual_count = median(count for count, _ in self.row_history)
        usual_share = min(
            (max(profile.duplication[0] - 1, 0) / past_count) ** max(row_count / past_count, 1)
            for past_count, profile in self.row_history
            if past_count >= usual_count
        )
        share = singleton_count / row_count
        if _has_dropped(share, usual_share, MAX_SINGLETON_RATIO, distinct_count / ROWS_PER_OBSERVATION):
            observed = f"{1 - share:.0%} of its rows have an exact copy"
            return GateFailure("duplicates", f"{observed}; expected at most {1 - usual_share:.0%} from earlier periods")
        return None

    def check_repetition(self) -> GateFailure | None:
        """Fail if too many rows are those of a recent period with a new time."""
        share, sample_size = self.profile.repetition.tolist()
        usual_share = float(np.fmax.reduce([profile.repetition[0] for _, profile in self.row_history]))
        if _has_dropped(1 - share, 1 - usual_share, MAX_NOVELTY_RATIO, sample_size):
            observed = f"{share:.0%} of its distinct rows repeat those of an earlier period, apart from their time"
            return GateFailure("duplicates", f"{observed}; expected at most {usual_share:.0%}")
        return None

    def check_weights(self) -> GateFailure | None:
        past_magnitudes = np.array([profile.magnitudes[-1:] for profile in self.past_profiles])
        if factor := self.compute_scale_factors(self.profile.magnitudes[-1:], past_magnitudes, MIN_WEIGHT_FACTOR)[0]:
            return GateFailure("weights", f"its sample weights are {factor:.3g} times those of recent periods")
        return None

    def check_constant_columns(self) -> GateFailure | None:
        past_shares = self.stack_history("top_shares")
        usual_shares = np.fmax.reduce(past_shares)
        shares = self.profile.top_shares
        for index in np.flatnonzero(self.is_used & (shares > usual_shares) & _has_history(past_shares)):
            sample_size = self.record.non_null_counts[index] * min(MAX_SAMPLE_ROWS / self.record.row_count, 1)
            observation_count = sample_size / ROWS_PER_OBSERVATION
            if _has_dropped(1 - shares[index], 1 - usual_shares[index], MAX_VARIETY_RATIO, observation_count):
                observed = f'column "{self.record.columns[index]}" has one value in {shares[index]:.0%} of its rows'
                usual = f"in earlier periods, no value had more than {usual_shares[index]:.0%}"
                return GateFailure("column", f"{observed}; {usual}")
        return None

    def check_units(self) -> GateFailure | None:
        magnitudes = self.profile.magnitudes[:-1]
        factors = self.compute_scale_factors(magnitudes, self.stack_history("magnitudes"), MIN_UNIT_FACTOR)
        # A column with one value per period, such as the day of the month, is a single observation.
        for index in np.flatnonzero(self.is_used & (factors > 0) & (self.profile.top_shares < 0.9)):
            observed = f'the values of column "{self.record.columns[index]}" are {factors[index]:.3g} times'
            return GateFailure("column", f"{observed} those of recent periods, as if their unit had changed")
        return None

    def check_overlaps(self) -> GateFailure | None:
        """Fail if a column shares far fewer values with recent periods than it ever did."""
        # Churn compounds over empty periods.
        elapsed_count = self.record.period_number - self.history[-1].period_number
        past_overlaps = self.stack_history("overlaps")
        has_history = _has_history(past_overlaps)
        if len(past_overlaps) >= 2 * REFERENCE_PERIOD_COUNT:  # a log's first periods have few references to overlap
            past_overlaps = past_overlaps[REFERENCE_PERIOD_COUNT:]
        past_sizes = self.stack_history("overlap_sizes")[-len(past_overlaps) :]
        # A tiny period may have no overlap by chance, which must not disable the check.
        is_comparable = 4 * past_sizes >= self.profile.overlap_sizes
        min_overlaps = np.fmin.reduce(np.where(is_comparable, past_overlaps, np.nan)) ** elapsed_count
        overlaps = self.profile.overlaps
        is_low = overlaps < MAX_OVERLAP_RATIO * min_overlaps
        for index in np.flatnonzero(self.is_used & is_low & has_history):
            usual_overlap = float(np.nanmedian(past_overlaps[:, index])) ** elapsed_count
            observation_count = float(self.profile.overlap_sizes[index])
            if min_overlaps[index] == 1:  # a fixed set of values: two that both vanish are significant
                observation_count *= 4
            if _has_dropped(overlaps[index], usual_overlap, MAX_OVERLAP_RATIO, observation_count):
                observed = f'column "{self.record.columns[index]}" shares {overlaps[index]:.0%} of its values'
                usual = f"with recent periods, against a usual {usual_overlap:.0%}"
                return GateFailure("column", f"{observed} {usual}, as if its ids had been reformatted")
        return None

    def compute_scale_factors(self, magnitudes: np.ndarray, past: np.ndarray, min_factor: float) -> np.ndarray:
        """Return the factor by which each column was rescaled, or 0.

        All three percentiles must lie on one side of their recent range, and be farther from their last value than
        `min_factor` and than twice the largest step between earlier periods.

        Args:
            magnitudes: (column_count, 3) log percentiles.
            past: (period_count, column_count, 3) those of the history.
            min_factor: The smallest change that fails.
        """
        is_overridden = np.array([record.override is not None for record in self.history[1:]])
        steps = np.abs(np.diff(past, axis=0))[~is_overridden]
        margins = np.fmax.reduce(2 * steps, initial=math.log(min_factor))
        recent = past[-SCALE_REFERENCE_COUNT:]
        shifts = magnitudes - past[-1]
        half_margins = margins / 2
        is_above = (shifts > margins) & (magnitudes > np.fmax.reduce(recent) + half_margins)
        is_below = (shifts < -margins) & (magnitudes < np.fmin.reduce(recent) - half_margins)
        is_uniform = 3 * np.abs(shifts).min(axis=1) > np.abs(shifts).max(axis=1)  # unlike a burst of new integer ids
        is_rescaled = (
            (is_above.all(axis=1) | is_below.all(axis=1)) & is_uniform & np.isfinite(steps[..., 0]).any(axis=0)
        )
        return np.where(is_rescaled, np.exp(shifts[:, 1].clip(-80, 80)), 0)
