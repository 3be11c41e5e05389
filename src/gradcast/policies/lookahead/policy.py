"""The look-ahead policy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from gradcast.config import Settings
from gradcast.engine import LogitAdjustment, Model
from gradcast.engine.objective import compute_logit_grad, compute_logit_hessian, sigmoid
from gradcast.features import Period
from gradcast.native.threads import get_core_count, parallel_map
from gradcast.native.types import Float32Array
from gradcast.persistence.state_file import StateDict
from gradcast.policies.base import Policy, PolicyExplanation
from gradcast.policies.lookahead.change_detection import has_label_rate_anomaly, has_ranking_failure
from gradcast.policies.lookahead.coefficient_sharing import extend_alpha_indices
from gradcast.policies.lookahead.expiry import ExpiredForecast
from gradcast.policies.lookahead.forecast import GLOBAL_COUNT, Forecast, ForecastDerivatives
from gradcast.policies.lookahead.id_statistics import SEASONAL_STEP, WEIGHT, IdStatistics, SeasonalResiduals
from gradcast.policies.lookahead.offset_features import (
    BIAS_FEATURE_SCALES,
    CHUNK_SIZE,
    CONSTANT_FEATURE,
    FEATURE_GROUPS,
    OFFSET_FEATURES,
    STEP_AFTER,
    STEP_BEFORE,
    STEP_SEASONAL,
    compute_positive_rates,
)
from gradcast.policies.lookahead.regression import OnlineNewtonRegression
from gradcast.sparse import BIAS_ID, BY_ID, SparseRows, scatter_add_by_id, select_evenly_spaced

_BIAS_DAMPING = 10
_IGNORED_WEIGHT = np.float32(1e-6)  # ignores a period's labels, but marks its ids as seen
_SAMPLE_ID_COUNT = 1_200_000  # rows × fields above which a period is subsampled
_MIN_STABLE_PERIODS = 5  # a ranking failure after at least this many stable periods is a change point
_RECENCY_RATE = 4  # "the end of the period" weights a row by exp(−4 × the fraction of the period after it)


class LookAhead(Policy):
    """Serve an IU trunk plus an offset that forecasts the update that the next period will require.

    The offset is one number per id: a linear combination of offset features, such as Newton steps on the gradients of
    past periods. When a period's labels arrive, and before the trunk trains on them, the coefficients are refitted on
    the features that were served. The offset is rebuilt every period and never added to the trunk's parameters, so a
    wrong forecast does not persist.
    """

    tuned_as = "iu"
    can_expire = True
    feature_groups: ClassVar[tuple[slice, ...]] = FEATURE_GROUPS  # a subclass selects fewer for an ablation

    def __init__(self, settings: Settings, season: int) -> None:
        super().__init__(settings, season)
        self.statistics = IdStatistics()
        self.regression = OnlineNewtonRegression()
        self.seasonal_residuals = [SeasonalResiduals()] * season  # by period index modulo `season`
        self.bias_features = np.zeros_like(BIAS_FEATURE_SCALES)
        self.feature_means = self.feature_stds = np.zeros((0, len(OFFSET_FEATURES)), np.float32)  # one row per field
        self.alpha_indices = np.zeros(0, np.int32)  # one per field
        self.adjustment: LogitAdjustment | None = None
        self.stable_period_count = 0  # periods since the trunk's last ranking failure
        # Periods with index <= last_anomalous_period are excluded from the regression: they were served by a trunk
        # that had just trained on a label-rate anomaly.
        self.last_anomalous_period = -1
        self.ignores_recovery = True  # whether their residuals are excluded from the features too; False in format 1
        self.pending_forecasts: list[Forecast] = []  # served for periods whose labels are delayed, oldest first
        self._set_season_index(None)

    def _set_season_index(self, season_index: int | None) -> None:
        """Record the position in the season of the period that is forecast. Format 1 did not store it."""
        self.season_index = season_index
        self._expired_forecast: ExpiredForecast | None = None  # built on first use

    def served(self) -> tuple[Model, LogitAdjustment | None]:
        return self.model, self.adjustment

    def served_at(self, horizon: int) -> tuple[Model, LogitAdjustment | None]:
        if not (horizon and self.feature_means.size) or self.season_index is None:
            return self.served()
        if self._expired_forecast is None:
            self._expired_forecast = ExpiredForecast(self._get_forecast(), self.regression, self.seasonal_residuals)
        return self.model, self._expired_forecast.get_adjustment((self.season_index + horizon) % self.season)

    def learn(self, period: Period) -> None:
        rows = period.rows
        # A period whose label window is still open counts for less.
        mean_weight = rows.sample_weights.mean() / period.completeness if len(rows) else 1
        rows = replace(rows, sample_weights=rows.sample_weights / mean_weight) if mean_weight not in (0, 1) else rows
        indices = select_evenly_spaced(len(rows), max(_SAMPLE_ID_COUNT // max(rows.field_count, 1), len(rows) // 32))
        sample = rows.take(indices) if len(indices) < len(rows) else rows

        for statistics in self._list_statistics():
            statistics.admit_ids(period, self.model)
        forecast = self._pop_served_forecast()
        self.bias_features = np.eye(len(BIAS_FEATURE_SCALES), dtype=np.float32)[CONSTANT_FEATURE]
        is_anomalous = forecast is not None and self._fit_regression(forecast, period, sample)
        self.train(self.model, self.batches(period.index, [period.rows]))

        scale = _IGNORED_WEIGHT if is_anomalous else np.float32(1)
        # While the trunk recovers, its residuals are far larger than any that the coefficients were fitted on.
        is_recovering = self.ignores_recovery and period.index <= self.last_anomalous_period
        row_weights = rows.sample_weights * scale
        sample_weights = sample.sample_weights * (_IGNORED_WEIGHT if is_recovering else scale)
        recency = np.exp(_RECENCY_RATE * (period.period_fraction - 1))
        counts = self._sum_by_id(rows, (rows.labels * row_weights, (1 - rows.labels) * row_weights), recency)
        probabilities = sigmoid(self.model.compute_logits(sample))
        residuals = -compute_logit_grad(probabilities, sample.labels, sample_weights)
        hessians = compute_logit_hessian(probabilities) * sample_weights
        self._build_adjustment(period, counts, self._sum_by_id(sample, (residuals, hessians), recency[indices]))

    def _list_statistics(self) -> list[IdStatistics]:
        return [self.statistics, *(forecast.statistics for forecast in self.pending_forecasts)]

    def _get_forecast(self) -> Forecast:
        arrays = self.bias_features, self.feature_means, self.regression.coefficients
        return Forecast(self.model, self.statistics, *arrays, self.feature_groups, self.alpha_indices)

    def _pop_served_forecast(self) -> Forecast | None:
        """Return the forecast that served the period being learned: the current one, unless labels are delayed."""
        forecast = self._get_forecast()
        if not self.settings.label_delay:
            return forecast
        self.pending_forecasts.append(replace(forecast, trunk=self.model.copy(), statistics=self.statistics.copy()))
        return self.pending_forecasts.pop(0) if len(self.pending_forecasts) > self.settings.label_delay else None

    def _fit_regression(self, forecast: Forecast, period: Period, sample: SparseRows) -> bool:
        """Refit the coefficients on a sample of `period`, unless it is anomalous or a change point.

        Returns:
            Whether the period is a label-rate anomaly.
        """
        if not (forecast.feature_means.size and sample.sample_weights.any()):
            return False
        result = forecast.compute_derivatives(sample, period.oov_indices, get_core_count(self.settings.threads))
        if all(has_label_rate_anomaly(sample, p) for p in (result.trunk_probabilities, result.served_probabilities)):
            self.last_anomalous_period = period.index + 1 + self.settings.label_delay
            return True
        if period.index <= self.last_anomalous_period:
            return False
        # Frequent ranking failures are a pattern to fit. One after a stable run means that the statistics are obsolete.
        has_failed = has_ranking_failure(sample, result.trunk_probabilities)
        is_change_point = has_failed and self.stable_period_count >= _MIN_STABLE_PERIODS
        self.stable_period_count = 0 if has_failed else self.stable_period_count + 1
        if is_change_point:
            self.regression.reset_shrinkage()
            return False

        self.regression.add_period(result.hessian, result.gradient, forecast.coefficients)
        self.feature_means = np.concatenate([result.feature_means, self.feature_means[len(result.feature_means) :]])
        self.feature_stds = np.concatenate([result.feature_stds, self.feature_stds[len(result.feature_stds) :]])
        sums = result.residual_sums
        self.bias_features[STEP_BEFORE] = bias_step = sums[BIAS_ID, 0] / (sums[BIAS_ID, 1] + _BIAS_DAMPING)
        sums[1:, 0] -= bias_step * sums[1:, 1]  # the residual that all ids have in common belongs to the bias
        season_index = period.index % self.season
        self.seasonal_residuals[season_index] = self.seasonal_residuals[season_index].add_period(result.ids, sums)
        self.on_forecast_scored(forecast, period, sample, result)
        return False

    def on_forecast_scored(
        self, forecast: Forecast, period: Period, sample: SparseRows, result: ForecastDerivatives
    ) -> None:
        """Hook for subclasses: called after the regression was refitted on `period`, and before the trunk trains.

        Args:
            forecast: The forecast that served `period`.
            period: The period being learned. It is neither anomalous nor a change point.
            sample: The rows of `period` that were scored.
            result: The predictions and derivatives of `forecast` on `sample`.
        """

    def _sum_by_id(self, rows: SparseRows, row_values: Sequence[Float32Array], recency: Float32Array) -> Float32Array:
        """Return (local id_count, 4): the sums of two row values, each weighted by `recency` and then unweighted."""
        columns = row_values[0] * recency, row_values[0], row_values[1] * recency, row_values[1]
        id_count, thread_count = len(self.statistics.field_indices), get_core_count(self.settings.threads)
        sums = scatter_add_by_id(self.model.shard.localize_rows(rows), id_count, columns, thread_count)
        sums[BIAS_ID] = [column.sum() for column in columns]
        return sums

    def _build_adjustment(self, period: Period, counts: Float32Array, residuals: Float32Array) -> None:
        """Add the sums of `period` to the id statistics, and compute the offset for the next period to be served."""
        padding = ((0, len(period.fields) - len(self.feature_means)), (0, 0))
        self.feature_means, self.feature_stds = np.pad(self.feature_means, padding), np.pad(self.feature_stds, padding)
        relevances = self._field_screening.compute_relevances(len(period.fields))
        known_indices = self.alpha_indices
        self.alpha_indices = extend_alpha_indices(known_indices, period, relevances)
        new_fields = np.arange(len(known_indices), len(period.fields))
        sharing_fields = new_fields[self.alpha_indices[new_fields] <= known_indices.max(initial=-1)]
        alpha_count = int(self.alpha_indices.max(initial=-1)) + 1
        self.regression.pad_coefficients(GLOBAL_COUNT + alpha_count * len(OFFSET_FEATURES))
        season_index = (period.index + 1 + self.settings.label_delay) % self.season
        self._set_season_index(season_index)
        seasonal = self.seasonal_residuals[season_index]
        local_indices, local_steps = self.model.shard.select_local(seasonal.ids, seasonal.compute_newton_steps())
        seasonal_steps = self.statistics.values[SEASONAL_STEP]
        seasonal_steps[:] = 0
        seasonal_steps[local_indices] = local_steps
        self.bias_features[STEP_AFTER] = residuals[BIAS_ID, 1] / (residuals[BIAS_ID, 3] + _BIAS_DAMPING)
        self.bias_features[STEP_SEASONAL] = seasonal_steps[BIAS_ID]
        self.bias_features *= BIAS_FEATURE_SCALES

        weights = self.model.get_linear_weights()
        forecast = self._get_forecast()
        served_weights = np.empty(len(self.statistics.field_indices), np.float32)  # filled by `process_chunk`
        self.adjustment = adjustment = LogitAdjustment(1 + forecast.coefficients[0], served_weights)
        self.statistics.add_period(slice(BIAS_ID, BIAS_ID + 1), counts, residuals, weights)  # every chunk needs totals
        positive_rates = compute_positive_rates(self.statistics.values)

        def process_chunk(start: int) -> None:
            stop = min(start + CHUNK_SIZE, len(weights))
            self.statistics.add_period(slice(max(start, BIAS_ID + 1), stop), counts, residuals, weights)
            forecast.fill_adjustment(adjustment, slice(start, stop), positive_rates)

        starts = range(0, len(weights), CHUNK_SIZE)
        parallel_map(process_chunk, starts, max(1, min(get_core_count(self.settings.threads), len(starts) // 8)))
        self._center_changed_fields(period, sharing_fields, adjustment)

    def _center_changed_fields(self, period: Period, sharing_fields: np.ndarray, adjustment: LogitAdjustment) -> None:
        """Correct `adjustment` for the fields whose last rows do not give the means of their next rows' features.

        Uncentered features would shift every logit. A retired field has one id from now on, and `sharing_fields` are
        new, but have an α that is already fitted.
        """
        forecast, retired_fields = self._get_forecast(), list(period.retired_fields)
        if len(sharing_fields):
            self.feature_means[sharing_fields] = forecast.compute_feature_means(period.rows)[sharing_fields]
            rates = compute_positive_rates(self.statistics.values)
            for start in range(0, len(adjustment.linear_weights), CHUNK_SIZE):
                forecast.fill_adjustment(adjustment, slice(start, start + CHUNK_SIZE), rates)
        if retired_fields:
            oov_indices = period.oov_indices[retired_fields]
            self.feature_means[retired_fields] = forecast.compute_features(oov_indices)
            (indices,) = self.model.shard.select_local(oov_indices)
            adjustment.linear_weights[indices] = self.statistics.values[WEIGHT, indices] * np.float32(adjustment.scale)

    def models(self) -> list[Model]:
        return [self.model, *(forecast.trunk for forecast in self.pending_forecasts)]

    def forget(self, period: Period) -> None:
        super().forget(period)
        (local_indices,) = self.model.shard.select_local(period.evicted)
        for statistics in self._list_statistics():
            statistics.clear_ids(local_indices.astype(np.intp))
        self.seasonal_residuals = [seasonal.remove_ids(period.evicted) for seasonal in self.seasonal_residuals]

    def get_explanation(self) -> PolicyExplanation:
        effects = (self._get_forecast().alphas * self.feature_stds).tolist()
        labels = [feature.label for feature in OFFSET_FEATURES]
        lags = [feature.get_lag(self.season, self.settings.label_delay) for feature in OFFSET_FEATURES]
        return {"reliance": {"directions": labels, "lags": lags, "fields": list(self.model.fields), "effects": effects}}

    def state(self) -> StateDict:
        return super().state() | {
            "ledger": self.statistics.state_dict(),
            "regression": self.regression.state_dict(),
            "alpha_indices": self.alpha_indices,
            "slots": [[seasonal.ids, seasonal.sums] for seasonal in self.seasonal_residuals],
            "shocks": [self.last_anomalous_period, self.stable_period_count],
            "forecast": [self.bias_features, self.feature_means, self.feature_stds],
            "offset": self.adjustment and {"scale": self.adjustment.scale, BY_ID: self.adjustment.linear_weights},
            "ignores_recovery": self.ignores_recovery,
            "expiry": self.season_index,
            "earlier": [forecast.state_dict() for forecast in self.pending_forecasts],
        }

    def restore(self, state: StateDict) -> None:
        super().restore(state)
        self.statistics = IdStatistics.from_state_dict(state["ledger"], get_core_count(self.settings.threads))
        self.regression.load_state_dict(state["regression"])
        self.seasonal_residuals = [SeasonalResiduals(ids=ids, sums=sums) for ids, sums in state["slots"]]
        self.last_anomalous_period, self.stable_period_count = state["shocks"]
        self.bias_features, self.feature_means, self.feature_stds = state["forecast"]
        self.adjustment = state["offset"] and LogitAdjustment(state["offset"]["scale"], state["offset"][BY_ID])
        self.alpha_indices = state["alpha_indices"]
        self.ignores_recovery = state["ignores_recovery"]
        self._set_season_index(state["expiry"])
        arguments = self.settings, self.feature_groups, self.alpha_indices
        self.pending_forecasts = [Forecast.from_state_dict(saved, *arguments) for saved in state["earlier"]]
