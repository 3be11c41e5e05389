"""Exact Shapley values of a model's linear and FM terms."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gradcast.engine import LogitAdjustment, Model
from gradcast.native.types import Float64Array, Int64Array
from gradcast.sparse import BAG_FLAG, BIAS_ID, SparseRows, compact_ids


class ColumnTerms(NamedTuple):
    """logit = bias + Σ_c main_effects[c] + scale · Σ_{c<d} embeddings[c] · embeddings[d], over the columns c and d."""

    bias: float
    scale: float
    main_effects: Float64Array  # (row_count, column_count): linear weights, and the pairs among the column's fields
    embeddings: Float64Array  # (row_count, column_count, dim): summed over the column's fields

    def take(self, indices: Int64Array) -> "ColumnTerms":
        return self._replace(main_effects=self.main_effects[indices], embeddings=self.embeddings[indices])

    def split_logits(self) -> Float64Array:
        """Return (row_count, column_count): each column's main effect, plus half of each pair that it is in."""
        others = self.embeddings.sum(axis=1, keepdims=True) - self.embeddings
        return self.main_effects + self.scale / 2 * np.einsum("rcd,rcd->rc", self.embeddings, others)

    def compute_logits(self) -> Float64Array:
        return self.bias + self.split_logits().sum(axis=1)


def compute_column_terms(
    model: Model, adjustment: LogitAdjustment | None, rows: SparseRows, field_columns: Int64Array, column_count: int
) -> ColumnTerms:
    """Look up the parameters of `rows`. `field_columns` holds the index of each field's column."""
    rows = rows.resize_fields(len(model.fields)).take(np.arange(len(rows)))  # `take` drops the other fields' bags
    ids, (rows,) = compact_ids([rows], model.table_size)
    parameters = model.get_parameters(ids)
    linear_weights = adjustment.linear_weights[ids] if adjustment else parameters.linear_weights
    scale = float(adjustment.scale) if adjustment else 1.0
    table = np.column_stack([linear_weights, parameters.embeddings]).astype(np.float64)
    bags = rows.bags
    bag_matrix = csr_array((bags.per_sample_weights, bags.indices, bags.offsets), (len(bags.offsets) - 1, len(ids)))
    table = np.vstack([table, bag_matrix @ table])  # bag k is row len(ids) + k

    sums = np.zeros((len(rows), column_count, table.shape[1]))
    square_sums = np.zeros((len(rows), column_count))
    for feature_ids, column in zip(rows.feature_ids.T.astype(np.int64), field_columns, strict=False):
        values = table[np.where(feature_ids < BAG_FLAG, feature_ids, feature_ids - int(BAG_FLAG) + len(ids))]
        sums[:, column] += values
        square_sums[:, column] += np.square(values[:, 1:]).sum(axis=1)
    embeddings = sums[:, :, 1:]
    main_effects = sums[:, :, 0] + scale / 2 * (np.square(embeddings).sum(axis=2) - square_sums)
    return ColumnTerms(float(linear_weights[BIAS_ID]), scale, main_effects, embeddings)


def compute_fm_shapley(terms: ColumnTerms, background: ColumnTerms) -> Float64Array:
    """Return (row_count, 1 + column_count): the background's mean logit, then each column's Shapley value.

    With x a row's embeddings, b a background row's and m their mean, the pair (c, d) gives column c
    ½ (x_c · x_d − E[b_c · b_d] + x_c · m_d − m_c · x_d). The last two terms cancel for d = c, so they sum over all d.
    """
    means = background.embeddings.mean(axis=0)
    cross_terms = np.einsum("rcd,d->rc", terms.embeddings, means.sum(axis=0))
    cross_terms -= np.einsum("cd,rd->rc", means, terms.embeddings.sum(axis=1))
    values = terms.split_logits() - background.split_logits().mean(axis=0) + terms.scale / 2 * cross_terms
    return np.column_stack([np.full(len(values), background.compute_logits().mean()), values])
