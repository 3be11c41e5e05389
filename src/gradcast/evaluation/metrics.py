"""Metrics of one period's predictions. Every metric applies the sample weights.

The loss itself and its derivatives are defined in `engine.objective`.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradcast.engine.objective import compute_logloss, compute_probabilities
from gradcast.native import kernel_no_alloc
from gradcast.native.types import Float32Array, Float64Array, Int64Array

type Metrics = dict[str, float | None]

# Columns of a group's AUC accumulator. The last three describe the current run of tied probabilities.
_AREA, _NEGATIVES, _POSITIVES, _TIED_PROBABILITY, _TIED_NEGATIVES, _TIED_POSITIVES = range(6)


def compute_weighted_mean(values: NDArray[Any], weights: Float32Array) -> float:
    return float((values * weights).sum(dtype=np.float64) / weights.sum(dtype=np.float64))


def average_defined(values: Iterable[Any]) -> Any:
    """Return the mean of the numbers, or equally long lists, that are not None; None if there are none."""
    defined = [value for value in values if value is not None]
    return np.mean(defined, axis=0).tolist() if defined else None


def compute_mean_logloss(labels: Float32Array, logits: Float32Array, weights: Float32Array) -> float:
    return compute_weighted_mean(compute_logloss(labels, compute_probabilities(logits)), weights)


def compute_aucs(
    labels: Float32Array, probabilities: Float64Array, weights: Float32Array, groups: NDArray[Any] | None = None
) -> Float64Array:
    """Return the AUC within each group 0, 1, …, or of all rows. NaN for a group of one class. Ties count half."""
    groups = np.zeros(len(labels), np.int64) if groups is None else groups.astype(np.int64)
    order = np.argsort(probabilities)
    totals = np.zeros((groups.max() + 1, 6))
    _accumulate_auc(labels[order], probabilities[order], weights[order], groups[order], totals)
    with np.errstate(invalid="ignore"):
        return totals[:, _AREA] / (totals[:, _NEGATIVES] * totals[:, _POSITIVES])


@kernel_no_alloc
def _accumulate_auc(
    labels: Float32Array, probabilities: Float64Array, weights: Float32Array, groups: Int64Array, totals: Float64Array
) -> None:
    """Add rows in ascending order of probability to `totals`, of shape (group_count, 6)."""
    for row in range(len(labels)):
        total, weight = totals[groups[row]], np.float64(weights[row])
        if total[_TIED_PROBABILITY] != probabilities[row]:
            total[_TIED_PROBABILITY], total[_TIED_NEGATIVES], total[_TIED_POSITIVES] = probabilities[row], 0, 0
        if labels[row]:
            total[_AREA] += weight * (total[_NEGATIVES] - total[_TIED_NEGATIVES] / 2)
            total[_POSITIVES] += weight
            total[_TIED_POSITIVES] += weight
        else:
            total[_AREA] += weight * total[_TIED_POSITIVES] / 2
            total[_NEGATIVES] += weight
            total[_TIED_NEGATIVES] += weight


def compute_group_auc(
    labels: Float32Array, probabilities: Float64Array, weights: Float32Array, groups: NDArray[Any]
) -> float | None:
    """Return the mean AUC of the groups that have both classes, weighted by each group's total sample weight."""
    aucs = compute_aucs(labels, probabilities, weights, groups)
    has_auc = ~np.isnan(aucs)
    return float(np.average(aucs[has_auc], weights=np.bincount(groups, weights)[has_auc])) if has_auc.any() else None


def compute_metrics(labels: Float32Array, probabilities: Float64Array, weights: Float32Array) -> Metrics:
    """Return one period's metrics. A metric is None where a missing class or all-zero weights leave it undefined.

    Normalized entropy is the logloss divided by the entropy of the period's label rate. Calibration is the mean
    prediction divided by that rate.
    """
    if not weights.any():
        return dict.fromkeys(("logloss", "auc", "normalized_entropy", "calibration", "label_rate"))
    logloss = compute_weighted_mean(compute_logloss(labels, probabilities), weights)
    rate = compute_weighted_mean(labels, weights)
    auc = compute_aucs(labels, probabilities, weights)[0]
    has_both_classes = 0 < rate < 1 and not np.isnan(auc)
    entropy = -float(rate * np.log(rate) + (1 - rate) * np.log1p(-rate)) if has_both_classes else None
    return {
        "logloss": logloss,
        "auc": float(auc) if has_both_classes else None,
        "normalized_entropy": logloss / entropy if entropy else None,
        "calibration": compute_weighted_mean(probabilities, weights) / rate if rate else None,
        "label_rate": rate,
    }
