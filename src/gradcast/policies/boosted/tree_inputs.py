"""The trees' input matrix.

Its columns are the period's index, look-ahead's logit, STATISTIC_COUNT statistics for each selected field, and the
dense features. All are as they were when the row was served.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gradcast.engine.partial_rows import PartialRows
from gradcast.features import is_bin_field
from gradcast.native import kernel_no_alloc
from gradcast.native.types import Float32Array, Int64Array
from gradcast.policies.lookahead.id_statistics import NEGATIVES, POSITIVES
from gradcast.policies.lookahead.offset_features import compute_positive_rates
from gradcast.sparse import SparseRows, TableShard, gather_by_id

PERIOD_COLUMN, LOGIT_COLUMN, FIRST_STATISTIC_COLUMN = range(3)
STATISTIC_COUNT = 8
LATEST_PERIOD = np.float32(1e9)  # above every split on the period's index
MAX_VALUE = np.float32(1e30)
MISSING_VALUE = -MAX_VALUE  # a split treats a missing value as the lowest one
_MAX_FIELDS = 48


class InputLayout(NamedTuple):
    """How many selected fields and dense features a matrix has. Both lists only grow at their ends."""

    field_count: int
    dense_count: int

    @property
    def first_dense_column(self) -> int:
        return FIRST_STATISTIC_COLUMN + STATISTIC_COUNT * self.field_count

    @property
    def column_count(self) -> int:
        return self.first_dense_column + self.dense_count


def select_fields(fields: Sequence[str]) -> list[int]:
    """Return the indices of the fields whose id statistics the trees read. Of a binned column they read the values."""
    return [index for index, name in enumerate(fields) if not is_bin_field(name)][:_MAX_FIELDS]


def list_statistic_columns(fields: list[int], subset: Sequence[int]) -> Int64Array:
    """Return the matrix columns of those selected `fields` that are in `subset`."""
    return FIRST_STATISTIC_COLUMN + np.flatnonzero(np.isin(fields, subset).repeat(STATISTIC_COUNT))


def build_id_table(statistics: Float32Array) -> Float32Array:
    """Return (id_count, STATISTIC_COUNT): each id's smoothed log odds ratio and log row count, in four windows.

    Args:
        statistics: `IdStatistics.values`.
    """
    rates = compute_positive_rates(statistics)
    positives, negatives = np.abs(statistics[POSITIVES]), np.abs(statistics[NEGATIVES])
    counts = positives + negatives
    odds_ratios = (positives + 1) * (counts * (1 - rates) + 1) / ((negatives + 1) * (counts * rates + 1))
    return np.ascontiguousarray(np.log(np.vstack([odds_ratios, counts + 1])).T)


def build_columns(
    rows: SparseRows,
    logits: Float32Array,
    id_table: Float32Array,
    shard: TableShard,
    fields: list[int],
    fill_values: Float32Array,
) -> Float32Array:
    """Return the transposed matrix (column_count, row_count) of `rows`, as rows of the latest period.

    Args:
        rows: The encoded rows.
        logits: Look-ahead's, for those rows.
        id_table: The result of `build_id_table`, for the ids of `shard`.
        shard: This process's table rows.
        fields: The ascending indices of the fields to look up in `id_table`.
        fill_values: For each dense feature to include, the value that replaces a missing one.
    """
    layout = InputLayout(len(fields), len(fill_values))
    columns = np.empty((layout.column_count, len(rows)), np.float32)
    columns[PERIOD_COLUMN] = LATEST_PERIOD
    columns[LOGIT_COLUMN] = logits
    feature_ids = rows.resize_fields(max(rows.field_count, fields[-1] + 1 if fields else 0)).feature_ids
    selected_rows = SparseRows(feature_ids.take(fields, axis=1), rows.labels, rows.sample_weights, rows.bags)
    statistics = columns[FIRST_STATISTIC_COLUMN : layout.first_dense_column]
    gather_by_id(shard.localize_rows(selected_rows), id_table, statistics.T)
    shard.sum_shards(statistics)
    if layout.dense_count:
        dense_features = np.ascontiguousarray(rows.resize_dense_features(layout.dense_count).dense_features)
        _fill_dense_columns(dense_features, fill_values, columns[layout.first_dense_column :])
    return columns


def build_candidate_columns(
    context: PartialRows,
    candidates: PartialRows,
    logits: Float32Array,
    id_table: Float32Array,
    fields: list[int],
    fill_values: Float32Array,
) -> tuple[Float32Array, Int64Array, Float32Array]:
    """Return the arguments of `TreeEnsemble.predict`, with the context's columns as shared values."""
    layout, shard = InputLayout(len(fields), len(fill_values)), TableShard()
    parts = []
    for part, part_logits in ((context, logits[:1]), (candidates, logits)):
        selection = _select_columns(tuple(fields), layout, part.field_indices.tobytes(), part.dense_indices.tobytes())
        part_fill_values = fill_values[selection.dense_indices]
        parts.append(
            (selection, build_columns(part.rows, part_logits, id_table, shard, selection.fields, part_fill_values))
        )
    (shared, context_columns), (own, columns) = parts
    return columns, own.column_indices, context_columns[:, 0][shared.column_indices]


class _ColumnSelection(NamedTuple):
    """The columns of the matrix that `PartialRows` have."""

    fields: list[int]  # indices into the partial rows' fields
    dense_indices: Int64Array  # of their dense features among the matrix's
    column_indices: Int64Array  # of each column of the matrix in the partial rows' own matrix, or -1


@lru_cache(maxsize=256)
def _select_columns(
    fields: tuple[int, ...], layout: InputLayout, field_index_bytes: bytes, dense_index_bytes: bytes
) -> _ColumnSelection:
    """The last two arguments are the indices of a `PartialRows`, in a hashable form."""
    field_indices, dense_indices = (np.frombuffer(data, np.int64) for data in (field_index_bytes, dense_index_bytes))
    is_present = np.ones(layout.column_count, np.bool_)
    is_present[FIRST_STATISTIC_COLUMN : layout.first_dense_column] = np.isin(fields, field_indices).repeat(
        STATISTIC_COUNT
    )
    is_present[layout.first_dense_column :] = np.isin(np.arange(layout.dense_count), dense_indices)
    return _ColumnSelection(
        np.flatnonzero(np.isin(field_indices, fields)).tolist(),
        dense_indices[dense_indices < layout.dense_count],
        np.where(is_present, is_present.cumsum() - 1, -1),
    )


@kernel_no_alloc
def _fill_dense_columns(dense_features: Float32Array, fill_values: Float32Array, columns: Float32Array) -> None:
    for column in range(len(columns)):
        for row in range(len(dense_features)):
            value = dense_features[row, column]
            columns[column, row] = fill_values[column] if np.isnan(value) else min(max(value, -MAX_VALUE), MAX_VALUE)
