"""Learning rates for wide logs.

Adagrad and Adam move every weight by about its learning rate, so one step changes a logit in proportion to the number
of fields, and rates that suit two dozen fields diverge on hundreds. Dividing all rates by the width is stable, but
learns an informative field as slowly as thousands of noisy ones. A χ² test against the label tells them apart.
"""

import numpy as np

from gradcast.config import LearningRates
from gradcast.features import Period
from gradcast.native import kernel_no_alloc
from gradcast.native.types import Float64Array, IndexArray, Int32Array
from gradcast.sparse import BAG_FLAG, Bags, SparseRows, compact_ids

MAX_FULL_RATE_FIELDS = 24
_EVIDENCE_DECAY = 0.95  # per period
_MIN_Z_SCORE, _MAX_Z_SCORE = 2.5, 5.5  # a field's relevance rises from 0 to 1 between these
_SAMPLE_ID_COUNT, _MIN_SAMPLE_ROWS = 500_000, 4096


class FieldScreening:
    """Accumulates each field's association with the label, and derives the learning rates of a wide model from it."""

    def __init__(self) -> None:
        self.sums: Float64Array = np.zeros((0, 2))  # per field: Σ decayᵏ · z over the periods, and its null variance
        self.is_enabled = True  # False in a model whose rates were tuned without scaling

    def is_applicable(self, period: Period) -> bool:
        """Return whether the learning rates must be scaled for the number of fields in `period`."""
        return self.is_enabled and len(period.fields) > MAX_FULL_RATE_FIELDS

    def add_period(self, period: Period) -> None:
        """Test each field of `period` against the label."""
        rows = period.rows.sample_evenly(max(_SAMPLE_ID_COUNT // len(period.fields), _MIN_SAMPLE_ROWS))
        self.sums = np.pad(self.sums, ((0, len(period.fields) - len(self.sums)), (0, 0)))
        if rows.sample_weights.any():
            z_scores = _compute_z_scores(rows.resize_fields(len(period.fields)), period.table_size)
            is_tested = ~np.isnan(z_scores)
            previous = self.sums[is_tested] * [_EVIDENCE_DECAY, _EVIDENCE_DECAY**2]
            self.sums[is_tested] = previous + np.column_stack([z_scores[is_tested], np.ones(is_tested.sum())])

    def compute_relevances(self, field_count: int) -> Float64Array:
        """Return (field_count,): from 0 for no evidence that a field is associated with the label, to 1."""
        z_scores = self.sums[:, 0] / np.sqrt(np.maximum(self.sums[:, 1], 1))
        relevances = np.clip((z_scores - _MIN_Z_SCORE) / (_MAX_Z_SCORE - _MIN_Z_SCORE), 0, 1)
        return np.pad(relevances, (0, field_count - len(relevances)))

    def scale_rates(self, rates: LearningRates, fields: tuple[str, ...]) -> LearningRates:
        """Return the effective rates. The relevant fields share the step size of MAX_FULL_RATE_FIELDS fields."""
        width_scale = _compute_width_scale(len(fields))
        relevances = self.compute_relevances(len(fields))
        scales = np.maximum(relevances * _compute_width_scale(relevances.sum()), width_scale**1.5)
        field_rates = {name: rates.get_field_rate(name) * x for name, x in zip(fields, scales.tolist(), strict=True)}
        shared_rates = {"factors": rates.factors * width_scale**1.5, "tower": rates.tower * width_scale**0.5}
        return rates.model_copy(update=shared_rates | {"fields": field_rates})


def _compute_width_scale(field_count: float) -> float:
    return MAX_FULL_RATE_FIELDS / float(max(field_count, MAX_FULL_RATE_FIELDS))


def _compute_z_scores(rows: SparseRows, table_size: int) -> Float64Array:
    """Return each field's χ² statistic as a standard normal variate (Wilson-Hilferty), or NaN if it has none."""
    field_count = rows.field_count
    ids, (rows,) = compact_ids([rows], table_size)
    weights = rows.sample_weights.astype(np.float64)
    positive_rate = np.average(rows.labels, weights=weights)
    residuals = weights * (rows.labels - positive_rate)
    sums, id_fields = np.zeros((len(ids), 2)), np.zeros(len(ids), np.int32)
    # The variance is pooled over the classes, so that weights that depend on the label do not distort it.
    _sum_residuals(rows.feature_ids, rows.bags, residuals, sums, id_fields)
    variances = sums[:, 1] * np.square(residuals).mean()
    is_present = variances > 0
    statistics = np.bincount(id_fields[is_present], sums[is_present, 0] ** 2 / variances[is_present], field_count)
    id_counts = np.bincount(id_fields[is_present], minlength=field_count)
    degrees = np.maximum(id_counts - 1, 1)
    z_scores = (np.cbrt(statistics / degrees) - 1 + 2 / (9 * degrees)) / np.sqrt(2 / (9 * degrees))
    return np.where(statistics > 1e-9, z_scores, np.nan)


@kernel_no_alloc
def _sum_residuals(
    feature_ids: IndexArray, bags: Bags, residuals: Float64Array, sums: Float64Array, id_fields: Int32Array
) -> None:
    """For each id with the bag weight x, add x · residual to `sums[id, 0]` and x² to `sums[id, 1]`; store its field."""
    for row in range(len(feature_ids)):
        for field in range(feature_ids.shape[1]):
            feature_id = feature_ids[row, field]
            if feature_id < BAG_FLAG:
                sums[feature_id, 0] += residuals[row]
                sums[feature_id, 1] += 1
                id_fields[feature_id] = field
                continue
            for entry in range(bags.offsets[feature_id - BAG_FLAG], bags.offsets[feature_id - BAG_FLAG + 1]):
                member_id, member_weight = bags.indices[entry], bags.per_sample_weights[entry]
                sums[member_id, 0] += member_weight * residuals[row]
                sums[member_id, 1] += member_weight * member_weight
                id_fields[member_id] = field
