"""A paired t-test over periods that is robust to autocorrelation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

CONFIDENCE = 0.95
type Series = Sequence[float | None] | NDArray[np.floating]


@dataclass(frozen=True)
class PairedTestResult:
    """A mean difference with its 95% confidence interval and two-sided p-value, which need at least two periods."""

    mean: float | None
    low: float | None
    high: float | None
    p_value: float | None
    periods: int

    @property
    def significant(self) -> bool:
        return self.p_value is not None and self.p_value < 1 - CONFIDENCE

    def relative_to(self, reference: float) -> Self:
        """Return the difference and its interval as fractions of `reference`."""
        mean, low, high = (None if x is None else float(x / reference) for x in (self.mean, self.low, self.high))
        return replace(self, mean=mean, low=low, high=high)


def paired(a: Series, b: Series) -> PairedTestResult:
    """Test whether the mean of `a − b` differs from 0.

    Args:
        a: One value per period, in time order.
        b: The values of the same periods. A period where either value is None or NaN is excluded.

    Returns:
        The `mean` difference, the `low` and `high` ends of its 95% confidence interval, and the `p_value`.

    Example:
        >>> from gradcast.evaluation.statistics import paired
        >>> result = paired([0.52, 0.49, 0.51, 0.50], [0.50, 0.48, 0.48, 0.48])
        >>> round(result.mean, 3), result.low > 0
        (0.02, True)
    """
    differences = np.array(a, np.float64) - np.array(b, np.float64)
    differences = differences[np.isfinite(differences)]
    count = len(differences)
    if count < 2:
        return PairedTestResult(float(differences[0]) if count else None, None, None, None, count)
    mean = float(differences.mean())
    if not np.ptp(differences):
        return PairedTestResult(mean, mean, mean, float(mean == 0), count)
    standard_error, degrees_of_freedom = _estimate_standard_error(differences - mean)
    margin = float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2)) * standard_error
    p_value = float(2 * stdtr(degrees_of_freedom, -abs(mean) / standard_error))
    return PairedTestResult(mean, mean - margin, mean + margin, p_value, count)


def compute_relative_gain(losses: NDArray[np.float64], reference_losses: NDArray[np.float64]) -> PairedTestResult:
    """Return the reduction in loss, by period, as a fraction of the reference's mean loss."""
    return paired(reference_losses, losses).relative_to(float(np.nanmean(reference_losses)))


def _estimate_standard_error(centered: NDArray[np.float64]) -> tuple[float, int]:
    """Return the standard error of the series' mean and its degrees of freedom (equal-weighted cosine estimator).

    The mean is the component of frequency 0, so the lowest-frequency cosine components have about its variance
    under any autocorrelation, and each adds one degree of freedom. In a short series even those frequencies are too
    high, so each power is rescaled to frequency 0 along an AR(1) spectrum.
    """
    n = len(centered)
    cosine_count = min(n - 1, max(3, round(0.5 * n ** (2 / 3))))
    frequencies = np.pi * np.arange(1, cosine_count + 1) / n
    powers = np.array([centered @ np.cos(frequency * (np.arange(n) + 0.5)) for frequency in frequencies]) ** 2 * 2 / n
    sample_rho = centered[1:] @ centered[:-1] / (centered @ centered)
    rho = np.clip(sample_rho + (1 + 3 * sample_rho) / n, 0, 1 - 2 / n)  # corrects the downward small-sample bias
    scales = (1 + rho**2 - 2 * rho * np.cos(frequencies)) / (1 - rho) ** 2
    return max(float(np.sqrt(np.mean(powers * scales) / n)), np.finfo(np.float64).eps), cosine_count
