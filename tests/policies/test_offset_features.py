"""The kernel of look-ahead's offset features, compared with their formulas in NumPy."""

import numpy as np

from gradcast.policies.lookahead import id_statistics as stats
from gradcast.policies.lookahead.offset_features import FEATURE_GROUPS, compute_offset_features


def test_offset_features_match_their_formulas():
    generator = np.random.default_rng(0)
    statistics = (generator.normal(size=(18, 101)) * 10.0 ** generator.integers(-3, 7, 101)).astype(np.float32)
    statistics[stats.AGE] = generator.integers(0, 4, 101)
    statistics[:, 0] = 0
    rates = np.array([[0.01], [0.2], [0.3], [0.5]], np.float32)
    values = statistics.astype(np.float64)
    residuals, hessians = values[stats.RESIDUAL], np.abs(values[stats.HESSIAN])
    steps = [residuals[i] / (hessians[i] + damping) for i, damping in ((0, 1), (1, 1), (1, 20), (2, 5))]
    positives, negatives = np.abs(values[stats.POSITIVES]), np.abs(values[stats.NEGATIVES])
    counts, age, weight = positives + negatives, values[stats.AGE], values[stats.WEIGHT]
    log_odds = np.log((positives + 1) / (negatives + 1) * (counts * (1 - rates) + 1) / (counts * rates + 1))
    frequencies = 0.3 * np.vstack([np.log1p(counts), age == 0, np.log(np.maximum(age, 1))])
    weights = [weight * factor for factor in (1, frequencies[1], frequencies[3], 1 / (1 + counts[1]))]
    trend = weight - values[stats.MEAN_WEIGHT]
    expected = np.vstack(
        [*steps, values[stats.SEASONAL_STEP], log_odds, frequencies, *weights, trend, np.zeros((4, 101))]
    )
    actual = compute_offset_features(statistics, rates, FEATURE_GROUPS)
    np.testing.assert_allclose(actual, expected.T, rtol=1e-5, atol=1e-6)
