"""Shapley values of any scoring function, estimated from permutations of the columns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradcast.native.types import Float32Array, Float64Array, Int64Array
from gradcast.sparse import SparseRows

_MAX_CALL_VALUES = 1 << 21  # rows × fields in one call of the scoring function


class ColumnLayout(NamedTuple):
    """Which column each input of the model comes from."""

    column_count: int
    field_columns: Int64Array  # (field_count,)
    dense_columns: Int64Array  # (dense_count,)


def estimate_shapley(
    compute_logits: Callable[[SparseRows], Float32Array], rows: SparseRows, background: SparseRows, layout: ColumnLayout
) -> Float64Array:
    """Return (row_count, 1 + column_count): the background's mean logit, then each column's Shapley value.

    Each background row is turned into the explained row one column at a time, in one random order and in its reverse.
    The steps sum to the difference of the logits, and such a pair of orders is exact for pairwise interactions. The
    orders are the same for every row, so a row's result does not depend on the others.
    """
    column_count = layout.column_count
    all_rows = SparseRows.concatenate([rows, background])  # one set of bags, to which a mixed row can refer
    logits = compute_logits(all_rows).astype(np.float64)
    values = np.zeros((len(rows), column_count))
    chunk_size = max(_MAX_CALL_VALUES // max(column_count * rows.field_count, 1), 1)
    rng = np.random.default_rng(0)
    for background_index in range(len(rows), len(all_rows)):
        forward_ranks = rng.permutation(column_count)
        for ranks in (forward_ranks, column_count - 1 - forward_ranks):
            is_replaced = ranks < np.arange(1, column_count)[:, None]  # (column_count - 1, column_count)
            for start in range(0, len(rows), chunk_size):
                chunk = slice(start, min(start + chunk_size, len(rows)))
                path = np.full((chunk.stop - start, column_count + 1), logits[background_index])
                path[:, -1] = logits[chunk]
                if column_count > 1:
                    mixed_rows = _mix_rows(all_rows, chunk, background_index, is_replaced, layout)
                    path[:, 1:-1] = compute_logits(mixed_rows).reshape(len(path), -1)
                values[chunk] += np.diff(path)[:, ranks]
    return np.column_stack([np.full(len(rows), logits[len(rows) :].mean()), values / (2 * len(background))])


def _mix_rows(
    rows: SparseRows, chunk: slice, background_index: int, is_replaced: np.ndarray, layout: ColumnLayout
) -> SparseRows:
    """For each row of `chunk` and of `is_replaced`, return the background row with those columns replaced."""
    row_count = (chunk.stop - chunk.start) * len(is_replaced)

    def mix_values(values: np.ndarray, columns: Int64Array) -> np.ndarray:
        mixed = np.where(is_replaced.take(columns, axis=1), values[chunk, None], values[background_index])
        return np.ascontiguousarray(mixed.reshape(row_count, len(columns)))

    feature_ids = mix_values(rows.feature_ids, layout.field_columns)
    dense_features = mix_values(rows.dense_features, layout.dense_columns)
    labels, weights = np.zeros(row_count, np.float32), np.ones(row_count, np.float32)
    return SparseRows(feature_ids, labels, weights, rows.bags, dense_features)
