import numpy as np
import pytest
from scipy import signal, stats

from gradcast.evaluation.statistics import PairedTestResult, paired


def simulate_ar1(rho, periods, series_count=1000):
    """AR(1) series with mean 0, after a burn-in of 50 steps."""
    noise = np.random.default_rng(0).normal(size=(series_count, periods + 50))
    return signal.lfilter([1], [1, -rho], noise)[:, 50:]


def compute_rejection_rate(series):
    return np.mean([paired(values, np.zeros(len(values))).significant for values in series])


@pytest.mark.parametrize(
    ("periods", "rho", "min_coverage"),
    [(8, 0, 0.93), (8, 0.3, 0.91), (14, 0.6, 0.9), (72, 0, 0.93), (72, 0.6, 0.925), (305, 0.8, 0.925)],
)
def test_the_interval_covers_the_true_mean_about_95_times_in_100(periods, rho, min_coverage):
    results = [paired(values + 2, np.zeros(periods)) for values in simulate_ar1(rho, periods)]
    assert min_coverage <= np.mean([result.low < 2 < result.high for result in results]) <= 0.975


def test_autocorrelation_inflates_the_false_positive_rate_of_a_plain_t_test_only():
    series = simulate_ar1(0.6, 72)
    assert np.mean(stats.ttest_1samp(series, 0, axis=1).pvalue < 0.05) > 0.25
    assert compute_rejection_rate(series) < 0.075


def test_a_true_difference_is_detected():
    assert compute_rejection_rate(simulate_ar1(0.3, 72, series_count=200) + 0.7) > 0.9


def test_with_two_periods_it_is_the_plain_paired_t_test():
    a, b = [0.50, 0.46], [0.53, 0.47]
    actual, plain = paired(a, b), stats.ttest_rel(a, b)
    assert (actual.p_value, actual.low, actual.high) == pytest.approx((plain.pvalue, *plain.confidence_interval()))


def test_undefined_periods_are_excluded():
    assert paired([1, None, 4, 3, np.nan], [0, 1, 2, None, 1]) == paired([1, 4], [0, 2])
    assert paired([1.5, None], [1, 1]) == PairedTestResult(0.5, None, None, None, 1)
    assert paired([], []) == PairedTestResult(None, None, None, None, 0)


def test_equal_series_do_not_differ():
    assert paired([0.5, 0.6, 0.4], [0.5, 0.6, 0.4]) == PairedTestResult(0, 0, 0, 1, 3)
