"""Statistical tests of whether an integer column acts on the label as a quantity, as an id, or as both."""

import numpy as np

from gradcast.features.quantiles import FINE_BIN_COUNT
from gradcast.native.types import Float32Array, Float64Array, Int64Array

MAX_SAMPLE_ROWS = 4096  # per class
_MIN_SAMPLE_ROWS = 20  # per class
_COSINE_COUNT = 6
_MIN_ORDER_STATISTIC = 14  # the 97th percentile of χ² with _COSINE_COUNT degrees of freedom
_MIN_CERTAIN_ORDER_STATISTIC = 35  # exceeded by chance 4 times in a million
_MIN_ID_VARIANCE = 0.02  # relative to the label's variance
MAX_LOW_NOISE_IDS = 256  # so few ids have enough rows each to add little noise
_MAX_TEST_INTERVAL = 32  # periods


def is_test_due(period_count: int) -> bool:
    """Return whether a column is tested in its `period_count`-th period: 1, 2, 4, …, then at a fixed interval."""
    return period_count.bit_count() == 1 or period_count % _MAX_TEST_INTERVAL == 0


def select_balanced_rows(labels: Float32Array, order: Int64Array) -> Int64Array:
    """Return (2, n) row indices: the first negatives and the first positives in `order`.

    Every period gives both classes equally many rows, so a column that only drifts shows no relation to the label.
    """
    is_positive = labels[order] > 0.5
    negatives, positives = order[~is_positive], order[is_positive]
    row_count = min(len(negatives), len(positives), MAX_SAMPLE_ROWS // 2)
    return np.stack([negatives[:row_count], positives[:row_count]])


def has_order_effect(sample: Float64Array, must_be_certain: bool = False) -> bool:
    """Return whether the label rate varies smoothly with the value, given (2, n) values by class.

    The values' residuals are projected on low-frequency cosines of their rank. Each projection is normalized by its
    empirical variance, so the statistic is χ² however large the independent effects of single ids are.
    """
    values, residuals = _flatten_sample(sample)
    if not len(values):
        return False
    _, value_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    scales = np.sqrt(counts)
    effects = np.bincount(value_indices, residuals) / scales
    ranks = (np.cumsum(scales) - scales / 2) / scales.sum()
    terms = np.cos(np.pi * np.arange(1, _COSINE_COUNT + 1)[:, None] * ranks) * (effects - effects.mean())
    statistic = (terms.sum(axis=1) ** 2 / (terms**2).sum(axis=1).clip(1e-12)).sum()
    must_be_certain |= len(values) < MAX_SAMPLE_ROWS  # so small a sample could not show that the values are ids
    return bool(statistic > (_MIN_CERTAIN_ORDER_STATISTIC if must_be_certain else _MIN_ORDER_STATISTIC))


def may_have_id_effect(sample: Float64Array) -> bool:
    """Return False if the (2, n) values by class show that a value says no more about the label than its bin does."""
    if len(np.unique(sample)) <= MAX_LOW_NOISE_IDS:
        return True
    variance, standard_error = _estimate_id_variance(sample)
    return max(variance, 0) + standard_error >= _MIN_ID_VARIANCE


def has_strong_id_effect(sample: Float64Array) -> bool:
    """Return whether the values clearly act as ids. Bins would then only add noise to what the ids learn."""
    variance, standard_error = _estimate_id_variance(sample)
    return variance - 2 * standard_error >= 2 * _MIN_ID_VARIANCE


def _estimate_id_variance(sample: Float64Array) -> tuple[float, float]:
    """Return the covariance between the within-bin residuals of rows with equal values, and its standard error."""
    values, residuals = _flatten_sample(sample)
    if not len(values):
        return 0, np.inf
    edges = np.quantile(values, np.arange(1, FINE_BIN_COUNT) / FINE_BIN_COUNT)
    bins = (np.searchsorted(edges, values) + np.searchsorted(edges, values, "right")) // 2
    bin_counts = np.bincount(bins)
    residuals = (residuals - (np.bincount(bins, residuals) / bin_counts.clip(1))[bins]) / residuals.std()
    _, first_rows, value_indices, counts = np.unique(values, True, True, True)
    sums, squares = np.bincount(value_indices, residuals), np.bincount(value_indices, residuals**2)
    shares = counts / bin_counts[bins[first_rows]]  # subtracting a bin's mean removes this fraction of an effect
    weights = (1 - shares) / (counts + 6.0)
    pair_counts = counts * (counts - 1.0) * (1 - shares) ** 2
    pair_products = sums**2 - squares + squares * (counts - 1) / counts * shares
    normalizer = max((weights * pair_counts).sum(), 1e-9)
    covariance = (weights * pair_products).sum() / normalizer
    standard_error = np.sqrt(2 * (weights**2 * pair_counts).sum()) / normalizer
    return float(covariance), float(standard_error)


def _flatten_sample(sample: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the finite values and their centered labels, or empty arrays if a class has too few."""
    is_finite = np.isfinite(sample)
    class_counts = is_finite.sum(axis=1)
    if class_counts.min() < _MIN_SAMPLE_ROWS:
        return np.zeros(0), np.zeros(0)
    labels = np.repeat([0.0, 1.0], class_counts)
    return sample[is_finite], labels - labels.mean()
