"""Estimate F(age), the fraction of a row's eventual positives that are known when the row is that old.

The delays of an open period are right-truncated: only those shorter than the row's age are observed. The estimator
of Lynden-Bell (1971) corrects for that. With hⱼ = P(delay in bin j | delay in bins 0…j), which is estimated from the
positives that are old enough for all of bin j to be observable, F(start of bin k) = Π_{j ≥ k} (1 − hⱼ).
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from gradcast.features.label_times import LabelTimes
from gradcast.logs.period import NO_LABEL_TIME
from gradcast.logs.time.timezones import DAY, HOUR, MINUTE
from gradcast.native.types import Float32Array, Float64Array, Int64Array

COUNT_AT_RISK = 2  # a row of `Positives.compute_histogram`
_MAX_TAIL_RATIO = 0.6  # bounds the unobserved mass if the density does not decay yet
_MAX_UNIFORM_BINS = 1000
# Bins start at multiples of these, where a log that has only dates, hours or period numbers has all of its delays.
_BIN_WIDTHS = (1, MINUTE // 60, MINUTE, 10 * MINUTE, HOUR, 6 * HOUR, DAY)


@lru_cache(maxsize=16)
def get_bin_edges(window_length: int) -> Int64Array:
    """Return the edges of half-open bins that cover the delays from 0 to `window_length`, inclusive."""
    width = next((width for width in _BIN_WIDTHS if window_length <= _MAX_UNIFORM_BINS * width), DAY)
    width = 1 if window_length < MINUTE else width  # a count of numbered periods
    return np.unique([*range(0, window_length + 1, width), *(width >> np.arange(1, 7)), window_length + 1])


class Positives(NamedTuple):
    """The positive rows of one period, whether or not they are known yet."""

    timestamps: Int64Array
    label_timestamps: Int64Array
    weights: Float32Array

    @classmethod
    def from_label_times(cls, label_times: LabelTimes, weights: Float32Array) -> Self:
        indices = np.flatnonzero(label_times.label_timestamps != NO_LABEL_TIME)
        return cls(label_times.timestamps[indices], label_times.label_timestamps[indices], weights[indices])

    def compute_histogram(self, edges: Int64Array, now: int) -> Float64Array:
        """Return (3, bin_count) sums over the positives whose delay's bin is fully observable at `now`.

        The rows are the weight with a delay in each bin, the weight at risk (the delay is in this bin or an earlier
        one, and this bin is fully observable), and the count at risk.
        """
        bins = np.searchsorted(edges, self.label_timestamps - self.timestamps, "right") - 1
        observable_counts = np.searchsorted(edges, now - self.timestamps, "right") - 1
        is_observed = bins < observable_counts
        bins, stops, weights = bins[is_observed], observable_counts[is_observed], self.weights[is_observed]
        events, counts = np.bincount(bins, weights, len(edges)), np.bincount(bins, weights > 0, len(edges))
        weight_at_risk = np.cumsum(events - np.bincount(stops, weights, len(edges)))
        count_at_risk = np.cumsum(counts - np.bincount(stops, weights > 0, len(edges)))
        return np.array([events, weight_at_risk * (count_at_risk > 0), count_at_risk], np.float64)[:, :-1]


@dataclass(frozen=True)
class DelayDistribution:
    """A piecewise linear F. It is 1 at every age if no positive has been observed."""

    edges: Int64Array
    known_fractions: Float64Array  # F at each of `edges`

    @classmethod
    def from_histogram(cls, edges: Int64Array, histogram: Float64Array) -> Self:
        """Estimate F from a sum of `Positives.compute_histogram`, in which recent periods may count for more."""
        events, weight_at_risk, count_at_risk = histogram
        is_observed = count_at_risk > 0
        if not is_observed.any():
            return cls(edges, np.ones(len(edges)))
        # One more positive at risk keeps a bin with few observations from implying that no delay is shorter.
        hazards = np.zeros(len(events))
        np.divide(events * count_at_risk, weight_at_risk * (count_at_risk + 1), hazards, where=is_observed)
        fractions = np.append(np.cumprod(1 - hazards[::-1])[::-1], 1)
        fractions += _extrapolate_tail(edges, fractions, int(edges[np.flatnonzero(is_observed)[-1] + 1]))
        return cls(edges, fractions / fractions[-1])


def _extrapolate_tail(edges: Int64Array, fractions: Float64Array, max_age: int) -> Float64Array:
    """Return the cumulative mass of the delays that are longer than `max_age`, the age of the oldest positives.

    They are unobservable until the log is as long as the window. The density is assumed to go on decaying
    exponentially, as it does from the first half of the observed range to the second.
    """
    half_index = np.searchsorted(edges, max_age / 2)
    second_mass = 1 - fractions[half_index]
    ratio = min(second_mass / fractions[half_index], _MAX_TAIL_RATIO)
    return second_mass * ratio / (1 - ratio) * (1 - ratio ** (np.maximum(edges - max_age, 0) / (max_age / 2)))
