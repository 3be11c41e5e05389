"""The offset that is served for one period, and the derivatives of that period's logloss by its coefficients."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gradcast.config import Settings
from gradcast.engine import LogitAdjustment, Model, create_model
from gradcast.engine.objective import compute_logit_grad, compute_logit_hessian, sigmoid
from gradcast.native import kernel_no_alloc
from gradcast.native.linalg import compute_gram_matrix
from gradcast.native.simd import allocate_aligned, load, make_lanes, reduce_sum, round_up
from gradcast.native.types import Float32Array, Float64Array, IndexArray, Int32Array
from gradcast.policies.lookahead.coefficient_sharing import compute_field_shares
from gradcast.policies.lookahead.id_statistics import AGE, WEIGHT, IdStatistics
from gradcast.policies.lookahead.offset_features import (
    PADDED_FEATURE_COUNT,
    compute_offset_features,
    compute_positive_rates,
)
from gradcast.sparse import (
    BAG_FLAG,
    BIAS_ID,
    Bags,
    SparseRows,
    compact_ids,
    gather_by_id,
    scatter_add_by_id,
    select_evenly_spaced,
)

GLOBAL_COUNT = 5  # coefficients that belong to no field: γ, then β for the four bias features. The α follow
_FEATURE_LANES = make_lanes(PADDED_FEATURE_COUNT)
_MAX_ROW_STEP = 8  # the largest change of the logit that one row may request
_FEATURE_SAMPLE_ROWS = 256  # for the features' means
_MAX_HESSIAN_PRODUCTS = 1 << 29  # sampled rows × entries of the Hessian


class ForecastDerivatives(NamedTuple):
    """The result of evaluating a forecast on the period that it served."""

    hessian: Float64Array  # of the summed logloss, by the coefficients
    gradient: Float64Array
    served_probabilities: Float32Array  # (row_count,)
    trunk_probabilities: Float32Array  # (row_count,) without the offset
    ids: IndexArray  # the ids in the rows, sorted, so the bias is first
    residual_sums: Float32Array  # (len(ids), 2): the trunk's Σ (y − p) and Σ p(1 − p)
    feature_means: Float32Array  # (field_count, feature_count), over the rows
    feature_stds: Float32Array


@dataclass
class Forecast:
    """served logit = (1 + γ) · z + Σ β · bias_feature + Σ_fields Σ_d α[field, d] · (feature_d[id] − mean[field, d]).

    z is the trunk's logit, and `coefficients` is the concatenation of γ, β and α. On a wide log, fields share α.
    """

    trunk: Model
    statistics: IdStatistics
    bias_features: Float32Array
    feature_means: Float32Array  # (field_count, feature_count); centering keeps α from shifting the mean logit
    coefficients: Float64Array
    feature_groups: tuple[slice, ...]
    alpha_indices: Int32Array  # (field_count,): see `extend_alpha_indices`

    @cached_property
    def alphas(self) -> Float32Array:
        """(field_count, feature_count): each field's coefficients."""
        distinct_alphas = self.coefficients[GLOBAL_COUNT:].reshape(-1, self.feature_means.shape[1]).astype(np.float32)
        return distinct_alphas[self.alpha_indices] * compute_field_shares(self.alpha_indices)[:, None]

    @cached_property
    def _field_terms(self) -> tuple[Float32Array, Float32Array]:
        """`alphas`, padded like the features, and each field's intercept."""
        padding = PADDED_FEATURE_COUNT - self.alphas.shape[1]
        return np.pad(self.alphas, ((0, 0), (0, padding))), -(self.alphas * self.feature_means).sum(axis=1)

    def fill_adjustment(self, adjustment: LogitAdjustment, ids: slice, positive_rates: Float32Array) -> None:
        """Compute the served linear weights of a range of local ids."""
        statistics = self.statistics.values[:, ids]
        weights = np.multiply(statistics[WEIGHT], np.float32(adjustment.scale), out=adjustment.linear_weights[ids])
        scaled_bias = weights[0]  # if the range starts at the bias
        if self.feature_means.size:
            features = compute_offset_features(statistics, positive_rates, self.feature_groups)
            _add_offsets(features, *self._field_terms, self.statistics.field_indices[ids], weights)
        if ids.start == BIAS_ID:
            weights[BIAS_ID] = scaled_bias + self.coefficients[1:GLOBAL_COUNT] @ self.bias_features

    def compute_features(self, ids: IndexArray) -> Float32Array:
        """Return (len(ids), feature_count): the offset features of ids of any shard, not centered."""
        statistics, rates = self.statistics.values, compute_positive_rates(self.statistics.values)
        features = compute_offset_features(self.trunk.shard.fetch_values(statistics, ids), rates, self.feature_groups)
        return features[:, : self.feature_means.shape[1]]

    def compute_feature_means(self, rows: SparseRows) -> Float32Array:
        """Return (field_count, feature_count): the mean features of the ids in a sample of `rows`."""
        ids, (sample,) = compact_ids([rows.sample_evenly(_FEATURE_SAMPLE_ROWS)], self.trunk.table_size)
        return _gather_features(sample, self.compute_features(ids).copy()).mean(axis=0)

    def compute_derivatives(self, sample: SparseRows, oov_indices: IndexArray, threads: int) -> ForecastDerivatives:
        """Recompute what was served for `sample`, and differentiate its summed logloss by the coefficients.

        Args:
            sample: Labelled rows of the period that this forecast served.
            oov_indices: The out-of-vocabulary id of each field, which stands in for the ids that were new.
            threads: The maximum number of threads.
        """
        field_count, feature_count = self.feature_means.shape
        ids, (rows,) = compact_ids([sample.resize_fields(field_count)], self.trunk.table_size)
        fetch_values, statistics = self.trunk.shard.fetch_values, self.statistics.values
        fields = fetch_values(self.statistics.field_indices, ids)
        served_ids = np.where((fetch_values(statistics[AGE], ids) > 0) | (ids == BIAS_ID), ids, oov_indices[fields])
        trunk_logits = self.trunk.compute_logits(rows.renumber_ids(served_ids))
        clipped_fields = np.minimum(fields, field_count - 1)
        features = self.compute_features(served_ids) - self.feature_means[clipped_fields]  # (len(ids), feature_count)
        features[BIAS_ID] = 0
        offsets = np.empty(rows.feature_ids.shape, np.float32)
        gather_by_id(rows, np.einsum("id,id->i", features, self.alphas[clipped_fields])[:, None], offsets)
        intercept = np.float32(self.coefficients[1:GLOBAL_COUNT] @ self.bias_features)
        served = sigmoid(np.float32(1 + self.coefficients[0]) * trunk_logits + intercept + np.einsum("rf->r", offsets))

        trunk_probabilities = sigmoid(trunk_logits)
        logit_grad = compute_logit_grad(served, rows.labels, rows.sample_weights)
        trunk_residuals = -compute_logit_grad(trunk_probabilities, rows.labels, rows.sample_weights)
        trunk_hessians = compute_logit_hessian(trunk_probabilities, rows.sample_weights)
        sums = scatter_add_by_id(rows, len(ids), (logit_grad, logit_grad, trunk_residuals, trunk_hessians), threads)
        sums[BIAS_ID, 2:] = trunk_residuals.sum(), trunk_hessians.sum()
        id_alpha_indices = self.alpha_indices[clipped_fields]
        regressors = features * compute_field_shares(self.alpha_indices)[clipped_fields, None]
        alpha_grad = np.zeros((self.alpha_indices.max() + 1, feature_count))
        _sum_by_alpha(regressors, sums, id_alpha_indices, alpha_grad)
        gamma_grad = (logit_grad * trunk_logits).sum(dtype=float)
        beta_grad = logit_grad.sum(dtype=float) * self.bias_features
        gradient = np.concatenate([[gamma_grad], beta_grad, alpha_grad.ravel()])

        # The Hessian is estimated from a subsample, and scaled to the curvature of all rows.
        size = len(gradient)
        indices = select_evenly_spaced(len(rows), min(max(3 * size, _MAX_HESSIAN_PRODUCTS // size**2), 4096))
        design = allocate_aligned(len(indices), round_up(size, 16))
        design[:, 0], design[:, 1:GLOBAL_COUNT] = trunk_logits[indices], self.bias_features
        design_rows = rows.take(indices)
        _add_regressors(design_rows.feature_ids, design_rows.bags, regressors, self.alpha_indices, design)
        feature_sample = _gather_features(rows.take(indices[:: 1 + len(indices) // _FEATURE_SAMPLE_ROWS]), features)
        means, stds = feature_sample.mean(axis=0) + self.feature_means, feature_sample.std(axis=0)
        # A confidently wrong row has a gradient but no curvature, so its Newton step would be unbounded.
        curvature = np.maximum(compute_logit_hessian(served, rows.sample_weights), np.abs(logit_grad) / _MAX_ROW_STEP)
        design *= np.sqrt(curvature[indices] * (curvature.sum() / max(curvature[indices].sum(), 1e-20)))[:, None]
        hessian = compute_gram_matrix(design, threads)[:size, :size]
        return ForecastDerivatives(hessian, gradient, served, trunk_probabilities, ids, sums[:, 2:], means, stds)

    def state_dict(self) -> list[Any]:
        arrays = [self.bias_features, self.feature_means, self.coefficients]
        return [self.trunk.state(), self.statistics.state_dict(), *arrays]

    @classmethod
    def from_state_dict(
        cls, state: list[Any], settings: Settings, feature_groups: tuple[slice, ...], alpha_indices: Int32Array
    ) -> Self:
        """Restore a forecast. `alpha_indices` may include fields that were added after it was made."""
        trunk_state, statistics_state, bias_features, feature_means, coefficients = state
        trunk, statistics = create_model(settings, trunk_state), IdStatistics.from_state_dict(statistics_state)
        alpha_indices = alpha_indices[: len(feature_means)]
        return cls(trunk, statistics, bias_features, feature_means, coefficients, feature_groups, alpha_indices)


def _gather_features(rows: SparseRows, features: Float32Array) -> Any:
    """Return (row_count, field_count, feature_count), given the `features` of each id."""
    gathered = np.empty((len(rows), rows.field_count * features.shape[1]), np.float32)
    gather_by_id(rows, features, gathered)
    return gathered.reshape(len(rows), rows.field_count, -1)


@kernel_no_alloc
def _add_offsets(
    features: Float32Array, alphas: Float32Array, intercepts: Float32Array, fields: Int32Array, weights: Float32Array
) -> None:
    """weights[id] += intercepts[field] + alphas[field] · features[id], where field = fields[id]."""
    for id in range(len(fields)):
        field = np.uint32(fields[id])
        alpha = load(alphas, field * PADDED_FEATURE_COUNT, _FEATURE_LANES)
        weights[id] += intercepts[field] + reduce_sum(alpha * load(features, id * PADDED_FEATURE_COUNT, _FEATURE_LANES))


@kernel_no_alloc
def _sum_by_alpha(regressors: Float32Array, sums: Float32Array, indices: Int32Array, output: Float64Array) -> None:
    """output[indices[id]] += sums[id, 0] · regressors[id]."""
    for id in range(len(indices)):
        for feature in range(regressors.shape[1]):
            output[indices[id], feature] += sums[id, 0] * regressors[id, feature]


@kernel_no_alloc
def _add_regressors(
    feature_ids: IndexArray, bags: Bags, regressors: Float32Array, alpha_indices: Int32Array, design: Float32Array
) -> None:
    """Add each field's row of `regressors`, or its bag's weighted sum, to the columns of its α in `design`."""
    width = regressors.shape[1]
    for row in range(len(feature_ids)):
        for field in range(feature_ids.shape[1]):
            feature_id, target = feature_ids[row, field], design[row, GLOBAL_COUNT + alpha_indices[field] * width :]
            if feature_id < BAG_FLAG:
                for column in range(width):
                    target[column] += regressors[feature_id, column]
                continue
            for entry in range(bags.offsets[feature_id - BAG_FLAG], bags.offsets[feature_id - BAG_FLAG + 1]):
                for column in range(width):
                    target[column] += bags.per_sample_weights[entry] * regressors[bags.indices[entry], column]
