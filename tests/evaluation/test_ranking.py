from itertools import permutations

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from gradcast.evaluation.ranking import compute_ranking_metrics


def compute_metrics(labels, scores, groups, weights=None, cutoff=10):
    weights = np.ones(len(labels)) if weights is None else weights
    arrays = np.array(labels, np.float32), np.array(scores, np.float64), np.array(weights, np.float32)
    return compute_ranking_metrics(*arrays, np.array(groups), cutoff)


def compute_expected_reciprocal_rank(labels, scores):
    orders = (sorted(order, key=lambda index: -scores[index]) for order in permutations(range(len(labels))))
    return np.mean([1 / (1 + np.argmax(labels[order])) for order in orders])


@pytest.mark.parametrize("cutoff", [1, 3, 10])
@pytest.mark.parametrize("distinct_scores", [1, 3, 10**9])
def test_metrics_match_sklearn_and_brute_force_with_ties(cutoff, distinct_scores):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(20), rng.integers(1, 6, 20)))
    labels, scores = rng.integers(0, 2, len(groups)), rng.integers(0, distinct_scores, len(groups))
    lists = [(labels[groups == group], scores[groups == group]) for group in range(20)]
    lists = [pair for pair in lists if 0 < pair[0].mean() < 1]
    ndcg, mrr = compute_metrics(labels, scores, groups, cutoff=cutoff)
    assert ndcg == pytest.approx(np.mean([ndcg_score([y], [p], k=cutoff) for y, p in lists]))
    assert mrr == pytest.approx(np.mean([compute_expected_reciprocal_rank(*pair) for pair in lists]))


def test_rows_of_weight_zero_are_not_ranked():
    assert compute_metrics([0, 0, 1], [3, 2, 1], [1, 1, 1], [0, 5, 1]) == pytest.approx((1 / np.log2(3), 1 / 2))


def test_groups_of_one_class_leave_the_metrics_undefined():
    assert compute_metrics([1, 1, 0], [3, 2, 1], [0, 0, 1]) == (None, None)
