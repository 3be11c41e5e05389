import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from gradcast.evaluation import metrics

rng = np.random.default_rng(0)
PROBABILITIES = rng.integers(1, 20, 500) / 20  # many ties
LABELS = (rng.random(500) < PROBABILITIES).astype(np.float32)
WEIGHTS = rng.uniform(0, 3, 500).astype(np.float32)


def test_metrics_match_scikit_learn():
    rate, logloss = np.average(LABELS, weights=WEIGHTS), log_loss(LABELS, PROBABILITIES, sample_weight=WEIGHTS)
    expected = {
        "logloss": logloss,
        "auc": roc_auc_score(LABELS, PROBABILITIES, sample_weight=WEIGHTS),
        "normalized_entropy": logloss / log_loss(LABELS, np.full(500, rate), sample_weight=WEIGHTS),
        "calibration": np.average(PROBABILITIES, weights=WEIGHTS) / rate,
        "label_rate": rate,
    }
    assert metrics.compute_metrics(LABELS, PROBABILITIES, WEIGHTS) == pytest.approx(expected, rel=1e-6)


def test_group_auc_is_the_weighted_mean_over_groups_with_both_classes():
    groups = np.arange(500) % 90
    two_class_masks = [groups == group for group in range(90) if 0 < LABELS[groups == group].mean() < 1]
    assert len(two_class_masks) < 90
    aucs = [roc_auc_score(LABELS[mask], PROBABILITIES[mask], sample_weight=WEIGHTS[mask]) for mask in two_class_masks]
    expected = np.average(aucs, weights=[WEIGHTS[mask].sum() for mask in two_class_masks])
    assert metrics.compute_group_auc(LABELS, PROBABILITIES, WEIGHTS, groups) == pytest.approx(expected, rel=1e-6)


def test_a_period_of_one_class_has_a_logloss_and_no_auc():
    actual = metrics.compute_metrics(np.zeros(500, np.float32), PROBABILITIES, WEIGHTS)
    assert actual["logloss"] > 0
    assert actual["auc"] is actual["normalized_entropy"] is actual["calibration"] is None
