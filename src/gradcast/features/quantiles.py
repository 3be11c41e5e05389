"""Quantile bins of numeric columns, with edges that come from earlier periods and follow the distribution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gradcast.features.string_hashing import MISSING_TOKEN
from gradcast.features.tokenizer import FIRST_BUCKET_TOKEN
from gradcast.native import kernel_no_alloc
from gradcast.native.types import BoolArray, Float32Array, Float64Array, UInt64Array

COARSE_BIN_COUNT, FINE_BIN_COUNT = BIN_COUNTS = 8, 48  # the coarse edges are a subset of the fine ones
_POINT_COUNT = 192
_LEVELS = (np.arange(_POINT_COUNT) + 0.5) / _POINT_COUNT
_DECAY = 0.95  # per period with values
_MAX_MAGNITUDE = 1e38  # of a quantile: finite in float32
_TREND_WINDOW = 32  # periods
_VELOCITY_PERIODS = 4  # time constant of the moving average
_MIN_TREND_PERIODS = 5  # a shorter trend must have moved the values by their interquartile range


def sort_finite(numbers: Float64Array) -> Float64Array:
    return np.sort(numbers[np.isfinite(numbers)]).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def round_to_float32(numbers: Float64Array) -> Float64Array:
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32).astype(np.float64)


def select_quantiles(sorted_numbers: Float64Array) -> Float64Array:
    """Return the (_POINT_COUNT,) quantiles of a sorted array, or zeros if it is empty."""
    if not len(sorted_numbers):
        return np.zeros(_POINT_COUNT)
    return sorted_numbers[(_LEVELS * len(sorted_numbers)).astype(np.int64)]


def fits_float32(sorted_numbers: Float64Array) -> bool:
    """Return False if float32 is too coarse to separate the quantiles, as for epoch times or probabilities near 1.

    Values that were float32 before they were printed always fit, because rounding merges no two of them.
    """
    quantiles = select_quantiles(sorted_numbers)
    gaps = np.diff(quantiles)
    is_unresolved = (gaps > 0) & (gaps < 8 * np.spacing(np.abs(quantiles[1:]).astype(np.float32)))
    if is_unresolved.mean() < 0.02:
        return True
    return bool(np.diff(round_to_float32(sorted_numbers))[np.diff(sorted_numbers) > 0].all())


def choose_offset(sorted_numbers: Float64Array) -> float:
    """Return the median if the values are far from 0 relative to their spread, and otherwise 0."""
    low, median, high = select_quantiles(sorted_numbers)[[_POINT_COUNT // 20, _POINT_COUNT // 2, -_POINT_COUNT // 20]]
    return float(np.float32(median)) if abs(median) > high - low else 0.0


@dataclass
class QuantileSketch:
    """A column's quantiles over recent periods, and their trend."""

    quantiles: Float64Array  # (_POINT_COUNT,) over all periods, decayed
    weight: float  # decayed number of values
    last_quantiles: Float64Array  # (_POINT_COUNT,) of the last period with values
    last_period_index: int
    velocity: Float64Array  # (_POINT_COUNT,) moving average of each quantile's change per period
    shifts: Float64Array  # change of the interquartile mean per period, in the last _TREND_WINDOW periods
    has_trend: bool

    @classmethod
    def from_quantiles(cls, quantiles: Float64Array, period_index: int) -> Self:
        """Start with the quantiles of the column's first period, which are replaced when that period is added."""
        return cls(quantiles, 0.0, quantiles, period_index, np.zeros(_POINT_COUNT), np.zeros(0), False)

    def add_period(self, quantiles: Float64Array, value_count: int, period_index: int) -> None:
        if self.weight:
            self._update_trend(quantiles, value_count, period_index - self.last_period_index)
        points = np.concatenate([self.quantiles, quantiles])
        order = np.argsort(points, kind="stable")
        cumulative = np.cumsum(np.repeat([self.weight * _DECAY, value_count], _POINT_COUNT)[order])
        self.quantiles = points[order][np.searchsorted(cumulative, _LEVELS * cumulative[-1])]
        self.weight = self.weight * _DECAY + value_count
        self.last_quantiles = quantiles
        self.last_period_index = period_index

    def _update_trend(self, quantiles: Float64Array, value_count: int, elapsed_periods: int) -> None:
        """A trend is a typical shift above the sampling noise, with over 90% of all movement in one direction."""
        changes = (quantiles - self.last_quantiles) / elapsed_periods
        self.velocity = self.velocity + (changes - self.velocity) / min(len(self.shifts) + 1, _VELOCITY_PERIODS)
        lower, upper = _POINT_COUNT // 4, 3 * _POINT_COUNT // 4
        self.shifts = np.append(self.shifts, changes[lower:upper].mean())[-_TREND_WINDOW:]
        spread, net_shift = quantiles[upper] - quantiles[lower], abs(self.shifts.sum())
        self.has_trend = bool(
            spread > 0
            and abs(np.median(self.shifts)) > spread * (0.02 + value_count**-0.5)
            and net_shift > 0.8 * np.abs(self.shifts).sum()
            and (len(self.shifts) >= _MIN_TREND_PERIODS or net_shift > spread)
        )

    def forecast_edges(self, period_index: int) -> Float64Array:
        """Return the (FINE_BIN_COUNT - 1,) bin edges for a later period."""
        quantiles = self.quantiles
        if self.has_trend:
            quantiles = np.sort(self.last_quantiles + self.velocity * (period_index - self.last_period_index))
        step = _POINT_COUNT // FINE_BIN_COUNT
        return quantiles[step::step]


@dataclass(frozen=True)
class BinTable:
    """The parameters of k numeric columns as arrays, so that one kernel call encodes them all."""

    edges: Float64Array  # (k, FINE_BIN_COUNT - 1); NaN for a column without bins
    is_rounded: BoolArray  # (k,) whether values are rounded to float32 first
    offsets: Float64Array  # (k,) subtracted from the dense features

    @classmethod
    def from_columns(cls, columns: Sequence[tuple[QuantileSketch | None, bool, float]], period_index: int) -> Self:
        """Build the table of one period from each column's (sketch, is_rounded, offset)."""
        edges = np.full((len(columns), FINE_BIN_COUNT - 1), np.nan)
        for index, (sketch, is_rounded, _) in enumerate(columns):
            if sketch:
                forecast = sketch.forecast_edges(period_index)
                edges[index] = round_to_float32(forecast) if is_rounded else forecast
        is_rounded_array = np.array([is_rounded for _, is_rounded, _ in columns], np.bool_)
        return cls(edges, is_rounded_array, np.array([offset for *_, offset in columns], np.float64))

    def encode_numbers(self, numbers: Float64Array) -> tuple[UInt64Array, Float32Array]:
        """Return the (k, 2, row_count) coarse and fine bin tokens, and the (k, row_count) dense features."""
        tokens = np.empty((len(numbers), 2, numbers.shape[1]), np.uint64)
        dense_features = np.empty(numbers.shape, np.float32)
        numbers = np.require(numbers, np.float64, ["C", "W"])  # one compiled signature
        _encode_numbers(numbers, self.edges, self.is_rounded, self.offsets, tokens, dense_features)
        return tokens, dense_features


@kernel_no_alloc
def _encode_numbers(
    numbers: Float64Array,
    edges: Float64Array,
    is_rounded: BoolArray,
    offsets: Float64Array,
    tokens: UInt64Array,
    dense_features: Float32Array,
) -> None:
    """A value's bin is its mid-rank among the edges, so a value that spans several quantiles gets its own bin."""
    step = FINE_BIN_COUNT // COARSE_BIN_COUNT
    for column in range(len(numbers)):
        column_edges = edges[column]
        for row in range(numbers.shape[1]):
            value = np.float64(np.float32(numbers[column, row])) if is_rounded[column] else numbers[column, row]
            dense_features[column, row] = value - offsets[column]
            if np.isnan(value) or np.isnan(column_edges[0]):
                tokens[column, 0, row] = tokens[column, 1, row] = MISSING_TOKEN
                continue
            left = right = 0
            for index in range(len(column_edges)):  # vectorized, unlike a binary search
                left += column_edges[index] < value
                right += column_edges[index] <= value
            tokens[column, 0, row] = FIRST_BUCKET_TOKEN + np.uint64((left // step + right // step) // 2)
            tokens[column, 1, row] = FIRST_BUCKET_TOKEN + np.uint64((left + right) // 2)
