"""The labels and weights with which rows are learned or evaluated before their label window has closed."""

from dataclasses import replace

import numpy as np

from gradcast.engine.objective import compute_probabilities
from gradcast.features.label_times import LabelTimes
from gradcast.native.types import Float32Array
from gradcast.policies.delayed_feedback.known_fractions import KnownFractions
from gradcast.sparse import SparseRows

_MAX_BASE_RATE = 0.99


def censor_rows(
    rows: SparseRows, label_times: LabelTimes, now: int, delays: KnownFractions, logits: Float32Array | None = None
) -> SparseRows:
    """Return `rows` with the labels known at `now`, and the weight of each negative multiplied by F(1 − p) / (1 − pF).

    A row with the final probability p is a known positive with probability pF. With these weights, positives and
    negatives have the expected weights F · p and F · (1 − p), so the weighted logloss is minimal at p.

    Args:
        rows: The rows of one period.
        label_times: Their label times.
        now: The timestamp before which labels are known.
        delays: Gives F at each row's age.
        logits: The logit of each row's p. By default, p is the period's estimated final label rate.
    """
    labels = label_times.get_known_labels(now)
    if label_times.is_closed(now) or not rows.sample_weights.any():
        return replace(rows, labels=labels)
    fractions = delays.compute_known_fractions(label_times.timestamps, now)
    if logits is None:
        base_rate = np.average(labels, weights=rows.sample_weights) / np.average(fractions, weights=rows.sample_weights)
        probabilities = np.full(len(rows), min(base_rate, _MAX_BASE_RATE))
    else:
        probabilities = compute_probabilities(np.nan_to_num(logits))
    factors = np.where(labels > 0, 1, fractions * (1 - probabilities) / (1 - probabilities * fractions))
    return replace(rows, labels=labels, sample_weights=rows.sample_weights * factors.astype(np.float32))


def compute_completeness(censored_rows: SparseRows, rows: SparseRows) -> float:
    """Return the ratio of the total weights, which is about the mean F after `censor_rows`; 1 if either is 0."""
    censored_total, total = (part.sample_weights.sum(dtype=np.float64) for part in (censored_rows, rows))
    return float(censored_total / total) if censored_total else 1.0


def discount_rows(censored_rows: SparseRows, rows: SparseRows, dispersion: float) -> SparseRows:
    """Scale down all weights of an incomplete period if positives arrive in clusters, as the lines of a return do.

    Its early labels are then noisier than their count implies. The factor is completeness^(1 − 1 / dispersion): 1 for
    independent delays, whose dispersion is 1, and nearly the completeness for large clusters.
    """
    factor = compute_completeness(censored_rows, rows) ** (1 - 1 / max(dispersion, 1))
    return replace(censored_rows, sample_weights=censored_rows.sample_weights * np.float32(factor))
