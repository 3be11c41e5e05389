"""Estimate F, the fraction of a row's eventual positives that are known at the end of each later period.

It uses only the period in which a positive became known, never its exact delay. Label times are often dates, or the
times of a nightly batch, and the delay then depends on the row's time of day. Rows are stratified by that time instead.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gradcast.config import LogSettings
from gradcast.features.label_times import count_open_periods
from gradcast.logs import Calendar
from gradcast.native.types import Float64Array, Int64Array
from gradcast.policies.delayed_feedback.delay_distribution import COUNT_AT_RISK, DelayDistribution, Positives

_MAX_PHASE_COUNT = 16  # strata within a period
_MAX_CELLS_PER_SLOT = 512  # phases × lags; the time within a period matters less as the window grows
_MAX_CELLS = 50_000  # slots × lags
_PRIOR_COUNT = 20  # positives; the weight of the enclosing stratum's hazard
# The counts decay with a time constant of this many positives, or of a few periods if that is longer.
_MIN_DELAY_SAMPLE = 1000
_MIN_DELAY_DECAY = 0.85  # per period


@dataclass(frozen=True)
class KnownFractions:
    """F by stratum and lag. A lag counts periods after the row's own; a slot is a sub-daily period's index in a day."""

    calendar: Calendar
    table: Float64Array  # (slot_count, phase_count, lag_count): F at the end of the period with that lag

    def compute_known_fractions(self, timestamps: Int64Array, now: int) -> Float64Array:
        """Return the probability that a positive of a row at each of `timestamps` is known before the time `now`.

        If `now` is within a period, a row takes the F of a row that has the same age at the end of a period.
        """
        slot_count, phase_count, lag_count = self.table.shape
        numbers, phases = self.calendar.assign_periods(timestamps)
        now_numbers, now_phases = self.calendar.assign_periods(np.array([now]))
        carries, phases = np.divmod(phases.astype(np.float64) - now_phases, 1)
        lags = np.clip(now_numbers - numbers - carries.astype(np.int64) - 1, 0, lag_count - 1)
        return self.table[numbers % slot_count, (phases * phase_count).astype(np.intp) % phase_count, lags]

    def compute_pearson_residual(self, positives: Positives, now: int) -> float | None:
        """Return the z-score of the weight that is known at `now`, were the delays independent; None if undefined."""
        fractions = self.compute_known_fractions(positives.timestamps, now)
        variance = np.sum(fractions * (1 - fractions) * positives.weights**2)
        residual = np.sum(((positives.label_timestamps < now) - fractions) * positives.weights)
        return float(residual / np.sqrt(variance)) if variance > 0 else None


@dataclass
class LagHistogram:
    """The sums of `Positives.compute_histogram` by stratum and lag, in which recent periods count for more."""

    calendar: Calendar
    sums: Float64Array  # (3, slot_count, phase_count, lag_count)

    @classmethod
    def from_settings(cls, settings: LogSettings) -> Self:
        """Return an empty histogram."""
        calendar, lag_count = Calendar(settings), count_open_periods(settings) + 1
        has_slots = calendar.periods_per_day > 1 and calendar.season * lag_count <= _MAX_CELLS
        phase_count = min(max(_MAX_CELLS_PER_SLOT // lag_count, 1), _MAX_PHASE_COUNT)
        return cls(calendar, np.zeros((3, calendar.season if has_slots else 1, phase_count, lag_count)))

    def add_period(self, positives: Positives, now: int) -> None:
        """Add the positives of one period that are known at `now`, the end of that period or of a later one."""
        is_known = positives.label_timestamps < now
        positives = Positives._make(values[is_known] for values in positives)
        if not len(positives.weights):
            return
        _, slot_count, phase_count, lag_count = self.sums.shape
        numbers, phases = self.calendar.assign_periods(positives.timestamps)
        lags = self.calendar.assign_periods(np.append(positives.label_timestamps, now))[0] - numbers[0]
        lags, observable_count = np.minimum(lags[:-1], lag_count - 1), lags[-1]
        cells = (phases.astype(np.float64) * phase_count).astype(np.intp) * lag_count + lags
        events, counts = (
            np.bincount(cells, weights, phase_count * lag_count).reshape(phase_count, lag_count)
            for weights in (positives.weights, positives.weights > 0)
        )
        added = np.array([events, events.cumsum(axis=1), counts.cumsum(axis=1)])
        added[..., observable_count:] = 0
        # Each lag decays only as new positives observe it, so long delays are estimated from older periods.
        decay = np.maximum(np.exp(-added[COUNT_AT_RISK].sum(axis=0) / _MIN_DELAY_SAMPLE), _MIN_DELAY_DECAY)
        slot = numbers[0] % slot_count
        self.sums[:, slot] = self.sums[:, slot] * decay + added

    def estimate_fractions(self) -> KnownFractions:
        """Shrink each phase's hazards to its slot's, and those to the pooled ones, which extrapolate unseen lags."""
        edges = np.arange(self.sums.shape[-1] + 1)
        pooled = DelayDistribution.from_histogram(edges, self.sums.sum(axis=(1, 2))).known_fractions
        hazards = 1 - pooled[:-1] / pooled[1:]
        for events, weight_at_risk, count_at_risk in (self.sums.sum(axis=2, keepdims=True), self.sums):
            shares = np.divide(events, weight_at_risk, np.zeros_like(events), where=count_at_risk > 0)
            hazards = (shares * count_at_risk + _PRIOR_COUNT * hazards) / (count_at_risk + _PRIOR_COUNT)
        table = np.ones_like(hazards)
        table[..., :-1] = np.cumprod(1 - hazards[..., :0:-1], axis=-1)[..., ::-1]
        return KnownFractions(self.calendar, table)
