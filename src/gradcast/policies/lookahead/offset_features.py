"""The offset features: per-id values that predict the next change of the id's linear weight."""

from typing import Any, NamedTuple

import numpy as np

from gradcast.native import kernel_inline, kernel_no_alloc
from gradcast.native.linalg import transpose_matrix
from gradcast.native.simd import (
    LANE_WIDTH,
    allocate_stack_buffer,
    load,
    log,
    make_lanes,
    maximum,
    round_up,
    store,
    zeros,
)
from gradcast.native.types import Float32Array
from gradcast.policies.lookahead import id_statistics as stats
from gradcast.sparse import BIAS_ID

SEASON_LAG = -1  # an `OffsetFeature.lag` that stands for the length of the season


class OffsetFeature(NamedTuple):
    label: str  # shown in results.json and the report
    lag: int | None = None  # the past period that the feature mostly depends on, counted from the newest labels

    def get_lag(self, season: int, label_delay: int) -> int | None:
        """Return the lag counted from the period that is served."""
        return self.lag and (season if self.lag == SEASON_LAG else self.lag + label_delay)


OFFSET_FEATURES = (
    OffsetFeature("gradient, end of last period", 1),
    OffsetFeature("gradient, last period", 1),
    OffsetFeature("gradient, last period, frequent ids", 1),
    OffsetFeature("gradient, last few periods", 2),
    OffsetFeature("gradient, earlier seasons", SEASON_LAG),
    OffsetFeature("label rate, end of last period", 1),
    OffsetFeature("label rate, last period", 1),
    OffsetFeature("label rate, recent", 2),
    OffsetFeature("label rate, all periods"),
    OffsetFeature("row count, end of last period"),
    OffsetFeature("row count, last period"),
    OffsetFeature("row count, recent"),
    OffsetFeature("row count, all periods"),
    OffsetFeature("unseen id"),
    OffsetFeature("age"),
    OffsetFeature("linear weight"),
    OffsetFeature("linear weight, if recently frequent"),
    OffsetFeature("linear weight, if frequent overall"),
    OffsetFeature("linear weight, if recently rare"),
    OffsetFeature("linear weight trend"),
)
FEATURE_GROUPS = (slice(0, 5), slice(5, 9), slice(9, 15), slice(15, 20))
GRADIENT_FEATURES, LABEL_RATE_FEATURES, FREQUENCY_FEATURES, WEIGHT_FEATURES = FEATURE_GROUPS
_FREQUENCY_SCALE = np.float32(0.3)  # scales log counts to the size of the other features, as all share one ridge
PADDED_FEATURE_COUNT = round_up(len(OFFSET_FEATURES))
_LANES = make_lanes(LANE_WIDTH)
_TILE_IDS = 32  # ids whose features are computed feature by feature, and then transposed
_POSITIVES, _NEGATIVES = stats.POSITIVES.start, stats.NEGATIVES.start  # kernels cannot read a slice constant
_RESIDUAL, _HESSIAN = stats.RESIDUAL.start, stats.HESSIAN.start
_LABEL_RATES, _FREQUENCIES, _WEIGHTS = (group.start for group in FEATURE_GROUPS[1:])
_NEWTON_STEPS = ((0, 1), (1, 1), (1, 20), (2, 5))  # the window and the damping λ of each step −g / (h + λ)
CHUNK_SIZE = 8192  # ids per task, so that their features fit in the CPU cache

# The four bias features are a constant, and the bias's Newton steps on the last period before and after the trunk
# trained on it, and on earlier seasons. The step after training is small, so it is scaled up to share the same ridge.
CONSTANT_FEATURE, STEP_BEFORE, STEP_AFTER, STEP_SEASONAL = range(4)
BIAS_FEATURE_SCALES = np.array([0.3, 1, 5, 1], np.float32)


def compute_positive_rates(statistics: Float32Array) -> Float32Array:
    """Return (4, 1): the positive rate of the whole log in each window. The bias's column holds the totals."""
    positives, negatives = statistics[stats.POSITIVES, BIAS_ID, None], statistics[stats.NEGATIVES, BIAS_ID, None]
    return positives / np.maximum(positives + negatives, np.float32(1e-9))


def compute_offset_features(statistics: Float32Array, rates: Float32Array, groups: tuple[slice, ...]) -> Float32Array:
    """Return (id_count, PADDED_FEATURE_COUNT): the offset features of some ids, then zeros.

    Args:
        statistics: The columns of `IdStatistics.values` for those ids.
        rates: The result of `compute_positive_rates`.
        groups: The elements of FEATURE_GROUPS to use. The other features are zero.
    """
    id_count = statistics.shape[1]
    padded_count = round_up(id_count, _TILE_IDS)
    padded = np.empty((len(statistics), padded_count + 16), np.float32)  # an odd number of cache lines per row
    padded[:, :id_count], padded[:, id_count:] = statistics, 0
    features = np.empty((padded_count, PADDED_FEATURE_COUNT), np.float32)
    _fill_features(padded, rates.ravel(), features)
    for group in FEATURE_GROUPS:
        if group not in groups:
            features[:, group] = 0
    return features[:id_count]


@kernel_no_alloc
def _fill_features(statistics: Float32Array, rates: Float32Array, features: Float32Array) -> None:
    tile = allocate_stack_buffer()  # (PADDED_FEATURE_COUNT, _TILE_IDS)
    for offset in range(0, PADDED_FEATURE_COUNT * _TILE_IDS, LANE_WIDTH):
        store(tile, offset, zeros(_LANES))
    for start in range(0, len(features), _TILE_IDS):
        for column in range(0, _TILE_IDS, LANE_WIDTH):
            _compute_feature_vectors(statistics, start + column, rates, tile[column:])
        transpose_matrix(
            features[start], features.shape[1], tile, np.int64(_TILE_IDS), features.shape[1], np.int64(_TILE_IDS)
        )


@kernel_inline
def _load_statistic(statistics: Float32Array, row: int, start: int) -> Any:
    return load(statistics, row * statistics.shape[1] + start, _LANES)


@kernel_inline
def _load_magnitude(statistics: Float32Array, row: int, start: int) -> Any:
    """A count or a Hessian is negative if the id's per-sample weights are."""
    values = _load_statistic(statistics, np.int64(row), start)
    return maximum(values, 0.0 - values)


@kernel_inline
def _compute_feature_vectors(statistics: Float32Array, start: int, rates: Float32Array, tile: Float32Array) -> None:
    """Store each feature of LANE_WIDTH ids from `start` at `tile[feature * _TILE_IDS]`."""
    for index in range(len(_NEWTON_STEPS)):
        window, damping = _NEWTON_STEPS[index]
        hessian = _load_magnitude(statistics, _HESSIAN + window, start)
        store(tile, index * _TILE_IDS, _load_statistic(statistics, _RESIDUAL + window, start) / (hessian + damping))
    store(tile, len(_NEWTON_STEPS) * _TILE_IDS, _load_statistic(statistics, np.int64(stats.SEASONAL_STEP), start))

    weight = _load_statistic(statistics, np.int64(stats.WEIGHT), start)
    for window in range(4):
        positives = _load_magnitude(statistics, _POSITIVES + window, start)
        negatives = _load_magnitude(statistics, _NEGATIVES + window, start)
        count = positives + negatives
        expected = count * rates[window]  # positives
        odds_ratio = (positives + 1) * (count - expected + 1) / ((negatives + 1) * (expected + 1))
        store(tile, (_LABEL_RATES + window) * _TILE_IDS, log(odds_ratio))
        frequency = log(count + 1) * _FREQUENCY_SCALE
        store(tile, (_FREQUENCIES + window) * _TILE_IDS, frequency)
        if window == 1:  # the last period
            store(tile, (_WEIGHTS + 1) * _TILE_IDS, weight * frequency)
            store(tile, (_WEIGHTS + 3) * _TILE_IDS, weight / (count + 1))
        elif window == 3:  # all periods
            store(tile, (_WEIGHTS + 2) * _TILE_IDS, weight * frequency)

    age = _load_statistic(statistics, np.int64(stats.AGE), start)  # a whole number
    store(tile, (_FREQUENCIES + 4) * _TILE_IDS, maximum(1 - age, 0) * _FREQUENCY_SCALE)
    store(tile, (_FREQUENCIES + 5) * _TILE_IDS, log(maximum(age, 1)) * _FREQUENCY_SCALE)
    store(tile, _WEIGHTS * _TILE_IDS, weight)
    store(tile, (_WEIGHTS + 4) * _TILE_IDS, weight - _load_statistic(statistics, np.int64(stats.MEAN_WEIGHT), start))
