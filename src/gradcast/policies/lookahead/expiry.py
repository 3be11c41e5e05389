"""What look-ahead serves when retrainings were missed, and the period that its forecast was made for has passed."""

from dataclasses import replace

import numpy as np

from gradcast.engine import LogitAdjustment
from gradcast.policies.lookahead.forecast import GLOBAL_COUNT, Forecast
from gradcast.policies.lookahead.id_statistics import SEASONAL_STEP, SeasonalResiduals
from gradcast.policies.lookahead.offset_features import (
    BIAS_FEATURE_SCALES,
    CHUNK_SIZE,
    OFFSET_FEATURES,
    SEASON_LAG,
    STEP_AFTER,
    STEP_BEFORE,
    STEP_SEASONAL,
    compute_positive_rates,
)
from gradcast.policies.lookahead.regression import OnlineNewtonRegression
from gradcast.sparse import BIAS_ID

_IS_LONG_LIVED = np.array([feature.lag in (None, SEASON_LAG) for feature in OFFSET_FEATURES])
_SEASONAL_FEATURE = [feature.lag for feature in OFFSET_FEATURES].index(SEASON_LAG)
_MAX_CACHED_ADJUSTMENTS = 8  # each has one float per id


class ExpiredForecast:
    """The offset without its short-lived features, which are the gradients and label rates of the last few periods.

    The other coefficients are solved for again. They are correlated with those that are removed, so keeping their
    values would leave corrections for terms that are no longer there. Thread-safe.

    Args:
        forecast: The forecast for the next period.
        regression: What its coefficients came from.
        seasonal_residuals: One for each position of the season.
    """

    def __init__(
        self, forecast: Forecast, regression: OnlineNewtonRegression, seasonal_residuals: list[SeasonalResiduals]
    ) -> None:
        is_kept = np.ones(len(forecast.coefficients), np.bool_)
        is_kept[[1 + STEP_BEFORE, 1 + STEP_AFTER]] = False
        is_kept[GLOBAL_COUNT:].reshape(-1, len(OFFSET_FEATURES))[:] = _IS_LONG_LIVED
        self._forecast = forecast = replace(forecast, coefficients=regression.solve_subset(is_kept))
        self._seasonal_residuals = seasonal_residuals
        self._adjustments: dict[int, LogitAdjustment] = {}  # by position of the season, oldest first

        statistics = forecast.statistics.values
        weights = np.empty(statistics.shape[1], np.float32)
        self._nonseasonal = LogitAdjustment(1 + forecast.coefficients[0], weights)
        positive_rates = compute_positive_rates(statistics)
        for start in range(0, len(weights), CHUNK_SIZE):
            forecast.fill_adjustment(self._nonseasonal, slice(start, start + CHUNK_SIZE), positive_rates)
        indices = np.flatnonzero(statistics[SEASONAL_STEP])
        weights[indices] -= self._get_seasonal_coefficients(indices) * statistics[SEASONAL_STEP, indices]

    def get_adjustment(self, season_index: int) -> LogitAdjustment:
        """Return the offset with the seasonal step of one position of the season."""
        if (adjustment := self._adjustments.get(season_index)) is None:
            seasonal = self._seasonal_residuals[season_index]
            indices, steps = self._forecast.trunk.shard.select_local(seasonal.ids, seasonal.compute_newton_steps())
            adjustment = replace(self._nonseasonal, linear_weights=self._nonseasonal.linear_weights.copy())
            adjustment.linear_weights[indices] += self._get_seasonal_coefficients(indices) * steps
            # Replaced, not modified: another thread may be copying it.
            self._adjustments = dict(
                [*self._adjustments.items(), (season_index, adjustment)][-_MAX_CACHED_ADJUSTMENTS:]
            )
        return adjustment

    def _get_seasonal_coefficients(self, local_indices: np.ndarray) -> np.ndarray:
        forecast = self._forecast
        bias_coefficient = forecast.coefficients[1 + STEP_SEASONAL] * BIAS_FEATURE_SCALES[STEP_SEASONAL]
        alphas = forecast.alphas[forecast.statistics.field_indices[local_indices], _SEASONAL_FEATURE]
        return np.where(local_indices == BIAS_ID, np.float32(bias_coefficient), alphas)
