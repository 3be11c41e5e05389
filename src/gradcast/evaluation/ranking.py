"""Ranking metrics within groups: NDCG@k and mean reciprocal rank."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from gradcast.native.types import Float32Array, Float64Array


def compute_ranking_metrics(
    labels: Float32Array, probabilities: Float64Array, weights: Float32Array, groups: NDArray[Any], cutoff: int
) -> tuple[float | None, float | None]:
    """Return NDCG@`cutoff` and MRR, as means over the groups that have both classes; None if there are none.

    Each group counts once, and rows of weight 0 are excluded. Tied rows give the expected value over their orders.
    """
    groups = groups.astype(np.int64)
    is_weighted = weights > 0
    row_counts, positive_counts = np.bincount(groups, is_weighted), np.bincount(groups, is_weighted * labels)
    has_both_classes = (positive_counts > 0) & (positive_counts < row_counts)
    indices = np.flatnonzero(is_weighted & has_both_classes[groups])
    if not len(indices):
        return None, None
    indices = indices[np.lexsort((-probabilities[indices], groups[indices]))]
    labels, probabilities, groups = labels[indices], probabilities[indices], groups[indices]

    is_group_start = np.append(True, groups[1:] != groups[:-1])
    is_tie_start = is_group_start | np.append(True, probabilities[1:] != probabilities[:-1])
    ranks, ranks_in_tie = _compute_ranks(is_group_start), _compute_ranks(is_tie_start)
    tie_indices = np.cumsum(is_tie_start) - 1
    tie_sizes, tie_positives = np.bincount(tie_indices)[tie_indices], np.bincount(tie_indices, labels)[tie_indices]

    discounts = (ranks <= cutoff) / np.log2(ranks + 1)
    gains = np.bincount(groups, discounts * tie_positives / tie_sizes)
    ideal_gains = np.bincount(groups, discounts * (ranks <= positive_counts[groups]))
    group_ids = groups[is_group_start]
    ndcg = float(np.mean(gains[group_ids] / ideal_gains[group_ids]))

    # In the first tie that has a positive, with n rows and m positives, P(first at j) = C(n − j, m − 1) / C(n, m).
    earlier_positives = np.cumsum(labels, dtype=np.int64) - labels
    row_indices = np.arange(len(labels))
    is_first_tie = earlier_positives[row_indices - ranks_in_tie + 1] == earlier_positives[row_indices - ranks + 1]
    may_be_first = is_first_tie & (tie_positives > 0) & (ranks_in_tie <= tie_sizes - tie_positives + 1)
    n, m, j = tie_sizes[may_be_first], tie_positives[may_be_first], ranks_in_tie[may_be_first]
    first_probabilities = np.exp(_compute_log_binomial(n - j, m - 1) - _compute_log_binomial(n, m))
    return ndcg, float((first_probabilities / ranks[may_be_first]).sum() / len(group_ids))


def _compute_ranks(is_start: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return each element's rank, from 1, within its run. A run begins wherever `is_start` is true."""
    indices = np.arange(len(is_start))
    return indices - np.maximum.accumulate(indices * is_start) + 1


def _compute_log_binomial(n: NDArray[Any], k: NDArray[Any]) -> Float64Array:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
