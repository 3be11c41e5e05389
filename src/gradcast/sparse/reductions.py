"""Scatter-add and gather by feature id, for the per-id statistics that policies keep."""

from typing import Any

import numpy as np

from gradcast.native import kernel_inline, kernel_no_alloc
from gradcast.native.simd import allocate_aligned, prefetch
from gradcast.native.threads import parallel_map
from gradcast.native.types import Float32Array, IndexArray
from gradcast.sparse.rows import BAG_FLAG, Bags, SparseRows

_MIN_IDS_PER_THREAD = 200_000
type RowValues = tuple[Float32Array, Float32Array, Float32Array, Float32Array]  # each (row_count,)


def scatter_add_by_id(rows: SparseRows, table_size: int, row_values: RowValues, thread_count: int) -> Float32Array:
    """Sum each of four `row_values` over the rows that contain an id, times the id's bag weight: (table_size, 4)."""
    sums = allocate_aligned(table_size, 4)
    thread_count = max(1, min(thread_count, rows.field_count, rows.feature_ids.size // _MIN_IDS_PER_THREAD))
    arguments = rows.feature_ids, rows.bags, sums, *row_values
    parallel_map(lambda thread: _scatter_add(thread, thread_count, *arguments), range(thread_count), thread_count)
    return sums


def gather_by_id(rows: SparseRows, table: Float32Array, output: Float32Array) -> None:
    """Write each field's row of `table`, or its bag's weighted sum, to `output` (row_count, ≥ field_count × width)."""
    _gather(rows.feature_ids, rows.bags, table, output)


@kernel_inline
def _add_values(sums: Float32Array, feature_id: Any, weight: Any, values: Any) -> None:
    sums[feature_id, 0] += weight * values[0]
    sums[feature_id, 1] += weight * values[1]
    sums[feature_id, 2] += weight * values[2]
    sums[feature_id, 3] += weight * values[3]


@kernel_no_alloc
def _scatter_add(
    thread: int, thread_count: int, ids: IndexArray, bags: Bags, sums: Float32Array, a: Any, b: Any, c: Any, d: Any
) -> None:
    """Process every `thread_count`-th field. No id is in two fields, so the threads write to disjoint rows."""
    last_row = len(ids) - 1
    for row in range(len(ids)):
        upcoming_ids = ids[min(row + 4, last_row)]
        values = a[row], b[row], c[row], d[row]
        for index in range((ids.shape[1] - thread + thread_count - 1) // thread_count):
            field = np.uint64(thread + index * thread_count)
            prefetch(sums, 4 * (upcoming_ids[field] & ~BAG_FLAG))
            feature_id = ids[row, field]
            if feature_id < BAG_FLAG:
                _add_values(sums, feature_id, np.float32(1), values)
            else:
                for entry in range(bags.offsets[feature_id - BAG_FLAG], bags.offsets[feature_id - BAG_FLAG + 1]):
                    _add_values(sums, bags.indices[entry], bags.per_sample_weights[entry], values)


@kernel_no_alloc
def _gather(ids: IndexArray, bags: Bags, table: Float32Array, output: Float32Array) -> None:
    width = table.shape[1]
    for row in range(len(ids)):
        for field in range(ids.shape[1]):
            feature_id, target = ids[row, field], output[row, field * width :]
            if feature_id < BAG_FLAG:
                for column in range(width):
                    target[column] = table[feature_id, column]
            else:
                for column in range(width):
                    target[column] = 0
                for entry in range(bags.offsets[feature_id - BAG_FLAG], bags.offsets[feature_id - BAG_FLAG + 1]):
                    for column in range(width):
                        target[column] += bags.per_sample_weights[entry] * table[bags.indices[entry], column]
