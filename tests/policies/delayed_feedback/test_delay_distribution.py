import numpy as np
import pytest

from gradcast.logs.time.timezones import DAY, HOUR
from gradcast.policies.delayed_feedback.delay_distribution import DelayDistribution, Positives, get_bin_edges

WINDOW = 10 * DAY
AGES = np.array([HOUR // 2, 5 * HOUR, DAY, 3 * DAY, 7 * DAY])


def create_positives(timestamps, delays):
    return Positives(timestamps, timestamps + delays, np.ones(len(delays), np.float32))


def estimate_fractions(positives, now, ages, window=WINDOW):
    edges = get_bin_edges(window)
    distribution = DelayDistribution.from_histogram(edges, positives.compute_histogram(edges, now))
    return np.interp(ages, edges, distribution.known_fractions)


@pytest.mark.parametrize(("day_count", "tolerance"), [(40, 0.01), (11, 0.015), (5, 0.05)])
def test_truncated_delays_give_the_true_distribution(day_count, tolerance):
    rng = np.random.default_rng(0)
    delays = rng.exponential(2 * DAY, 40_000).astype(np.int64)
    delays = delays[delays <= WINDOW]
    positives = create_positives(rng.integers(0, day_count * DAY, len(delays)), delays)
    expected = [np.mean(delays < age) for age in AGES]
    np.testing.assert_allclose(estimate_fractions(positives, day_count * DAY, AGES), expected, atol=tolerance)


@pytest.mark.parametrize("unit", [1, DAY], ids=["numbered", "dates"])
def test_whole_period_delays_are_not_interpolated(unit):
    positives = create_positives(np.zeros(4000, np.int64), np.tile([0, 0, 1, 3], 1000) * unit)
    fractions = estimate_fractions(positives, 9 * unit, np.arange(1, 5) * unit, 3 * unit)
    np.testing.assert_allclose(fractions, [0.5, 0.75, 0.75, 1], atol=1e-3)


def test_every_label_counts_as_known_until_a_positive_is_observed():
    positives = create_positives(np.zeros(5, np.int64), np.full(5, 2 * DAY))
    assert (estimate_fractions(positives, DAY, AGES) == 1).all()
