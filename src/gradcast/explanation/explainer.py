"""Explain a policy's served logits: exactly for the linear and FM terms, and by sampling for the rest."""

import numpy as np
import polars as pl

from gradcast.errors import InputError
from gradcast.explanation.fm_shapley import ColumnTerms, compute_column_terms, compute_fm_shapley
from gradcast.explanation.sampled_shapley import ColumnLayout, estimate_shapley
from gradcast.features import FeatureEncoder
from gradcast.native.types import Float32Array, Float64Array
from gradcast.policies import Policy
from gradcast.policies.horizon import Horizons, map_by_horizon
from gradcast.sparse import SparseRows

BASE_COLUMN = "base"
DEFAULT_PERMUTATIONS = 64
_MAX_RESIDUAL = 2e-5  # a smaller difference between a logit and its FM terms is float32 rounding
_MAX_CHUNK_VALUES = 1 << 18  # rows × fields whose embeddings are held at once


class Explainer:
    """Computes contributions for an encoder and a policy, which must not learn while it is in use.

    Args:
        encoder: It has the background rows.
        policy: What scores the rows.
        permutations: The number of column orders to sample, rounded up to an even number.
    """

    def __init__(self, encoder: FeatureEncoder, policy: Policy, permutations: int = DEFAULT_PERMUTATIONS) -> None:
        if not isinstance(permutations, int | np.integer) or permutations < 1:
            raise InputError(f"permutations is {permutations!r}; expected a positive integer")
        self._encoder = encoder
        self._policy = policy
        self._pair_count = (permutations + 1) // 2
        indices = {name: index for index, name in enumerate(encoder.columns)}
        dropped_index = len(indices)  # of all columns that a live model has dropped: their fields remain
        dense_columns = encoder.schema.list_numeric_columns()[: encoder.schema.dense_count]
        self._layout = ColumnLayout(
            len(indices) + any(field.column not in indices for field in encoder.fields),
            np.array([indices.get(field.column, dropped_index) for field in encoder.fields], np.int64),
            np.array([indices.get(column.name, dropped_index) for column in dense_columns], np.int64),
        )
        oov_indices = np.array([field.oov_index for field in encoder.fields], np.uint32)
        self._background = encoder.background.get_rows(oov_indices, len(dense_columns))
        if self._layout.column_count > len(indices):
            self._background = self._fill_dropped_columns(self._background)
        names = [find_unused_name(name, "_column", [*indices]) if name == BASE_COLUMN else name for name in indices]
        self._schema = dict.fromkeys([BASE_COLUMN, *names], pl.Float64)

    def _fill_dropped_columns(self, background: SparseRows) -> SparseRows:
        """Give dropped columns the constant value that they have in every row, so that they contribute 0."""
        rows = SparseRows.concatenate([self._encoder.lookup_rows(pl.DataFrame(), 1), background])
        column_count, field_columns, dense_columns = self._layout
        for values, columns in ((rows.feature_ids, field_columns), (rows.dense_features, dense_columns)):
            values[:, columns == column_count - 1] = values[0, columns == column_count - 1]
        return rows.take(np.arange(1, len(rows)))

    def create_empty_table(self) -> pl.DataFrame:
        return pl.DataFrame(schema=self._schema)

    def explain_batch(self, columns: pl.DataFrame, row_count: int, horizons: Horizons = 0) -> pl.DataFrame:
        """Return `base` and each column's contribution, for the feature columns that `read_rows` returns."""
        if not row_count:
            return self.create_empty_table()
        values = map_by_horizon(self._explain_rows, self._encoder.lookup_rows(columns, row_count), horizons)
        return pl.DataFrame(dict(zip(self._schema, np.ascontiguousarray(values.T), strict=False)))

    def _explain_rows(self, rows: SparseRows, horizon: int) -> Float64Array:
        chunk_size = max(_MAX_CHUNK_VALUES // max(rows.field_count, 1), 1)
        chunks = np.split(np.arange(len(rows)), range(chunk_size, len(rows), chunk_size))
        return np.concatenate([self._explain_chunk(rows.take(chunk), horizon) for chunk in chunks])

    def _explain_chunk(self, rows: SparseRows, horizon: int) -> Float64Array:
        """The residual is the logit minus its linear and FM terms. Only its Shapley values are sampled."""

        def compute_logits(some_rows: SparseRows) -> Float32Array:
            return self._policy.compute_logits_at(some_rows, horizon)

        background = self._background
        terms, background_terms = self._compute_terms(rows, horizon), self._compute_terms(background, horizon)
        values = compute_fm_shapley(terms, background_terms)
        background_residuals = compute_logits(background) - background_terms.compute_logits()
        residuals = compute_logits(rows) - terms.compute_logits()
        max_residuals = np.maximum(np.abs(residuals), np.abs(background_residuals).max())
        if len(indices := np.flatnonzero(max_residuals > _MAX_RESIDUAL)):
            # One background row for each pair of orders, at evenly spaced quantiles of the residual.
            ranks = (2 * np.arange(self._pair_count) + 1) * len(background) // (2 * self._pair_count)
            sample = np.argsort(background_residuals, kind="stable")[ranks]
            values[indices] += estimate_shapley(
                compute_logits, rows.take(indices), background.take(sample), self._layout
            )
            values[indices] -= compute_fm_shapley(terms.take(indices), background_terms.take(sample))
        return values

    def _compute_terms(self, rows: SparseRows, horizon: int) -> ColumnTerms:
        shape = len(rows), self._layout.column_count
        if not isinstance(self._policy, Policy):  # sharded: no rank has all parameters, so every term is sampled
            return ColumnTerms(0.0, 0.0, np.zeros(shape), np.zeros((*shape, 0)))
        return compute_column_terms(*self._policy.served_at(horizon), rows, self._layout.field_columns, shape[1])


def find_unused_name(name: str, suffix: str, used_names: list[str]) -> str:
    """Append `suffix` to `name` until it is not in `used_names`."""
    while name in used_names:
        name += suffix
    return name
