"""The result type, significance level and statistical tests that the gate's checks share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import rel_entr, stdtrit

MIN_EVIDENCE = 10  # -log(p-value): chance alone exceeds it less than once in e¹⁰ = 22,000 periods
MIN_Z_SCORE = math.sqrt(2 * MIN_EVIDENCE)  # the same threshold for a normal statistic


class GateFailure(NamedTuple):
    check: str  # "column", "rows", "duplicates", "weights", "label_rate", "model" or "finite"
    message: str


def compute_prediction_margin(values: Sequence[float]) -> float:
    """Return the half-width of Student's prediction interval, with at most 8 degrees of freedom for heavy tails."""
    quantile = -stdtrit(min(len(values) - 1, 8), math.exp(-MIN_EVIDENCE))
    return float(quantile * np.std(values, ddof=1) * math.sqrt(1 + 1 / len(values)))


def compute_binomial_kl(count: float, row_count: float, expected_rate: float) -> float:
    """Return row_count · KL(observed rate ‖ expected_rate). By Chernoff's bound, the p-value is below exp(-result)."""
    complement = rel_entr(row_count - count, row_count * (1 - expected_rate))
    return float(rel_entr(count, row_count * expected_rate) + complement)
