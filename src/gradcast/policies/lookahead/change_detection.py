"""Detect anomalous periods and change points, which must not train the offset's regression."""

import numpy as np

from gradcast.engine.objective import compute_logit_grad, compute_logit_hessian
from gradcast.native.types import Float32Array
from gradcast.sparse import SparseRows

_MAX_LOG_ODDS_RATIO = 3  # observed odds of 20 times, or 1/20 of, the predicted odds
_MIN_CALIBRATION_SLOPE = 0.4  # of the labels on the logits: 1 is calibrated, and 0 is no better than chance
_MIN_Z_SCORE = 8


def _compute_odds_ratio(rows: SparseRows, probabilities: Float32Array) -> float:
    """Return observed odds / predicted odds. Add-one smoothing discounts a count of 0 where few were expected."""
    total, observed, expected = (float((rows.sample_weights * term).sum()) for term in (1, rows.labels, probabilities))
    return (observed + 1) * (max(total - expected, 0) + 1) / ((total - observed + 1) * (expected + 1))


def has_label_rate_anomaly(rows: SparseRows, probabilities: Float32Array) -> bool:
    """Return whether the positive rate is far from the predicted rate, as when a period's positives are missing."""
    return abs(np.log(_compute_odds_ratio(rows, probabilities))) > _MAX_LOG_ODDS_RATIO


def has_ranking_failure(rows: SparseRows, probabilities: Float32Array) -> bool:
    """Return whether the calibration slope is both low and significantly below 1, as after an abrupt change."""
    odds_ratio = _compute_odds_ratio(rows, probabilities)  # removed first: a uniform shift keeps the ranking
    shifted = np.clip(odds_ratio * probabilities / (odds_ratio * probabilities + (1 - probabilities)), 1e-6, 1 - 1e-6)
    hessians = compute_logit_hessian(shifted, rows.sample_weights)
    logits = np.log(shifted / (1 - shifted))
    logits -= np.average(logits, weights=hessians)
    information = (hessians * logits**2).sum()
    slope_grad = (compute_logit_grad(shifted, rows.labels, rows.sample_weights) * logits).sum()
    return bool(slope_grad > max((1 - _MIN_CALIBRATION_SLOPE) * information, _MIN_Z_SCORE * information**0.5))
