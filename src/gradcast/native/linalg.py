"""Linear algebra: matrix products, Gram matrices and a Cholesky solver.

BLAS provides these, but its threads keep spinning after each call and take cores from the kernels, and its
summation order depends on the thread count.
"""

from typing import Any

import numpy as np

from gradcast.native import kernel_fastmath, kernel_helper, kernel_inline, kernel_no_alloc
from gradcast.native.simd import (
    HAS_AVX512,
    LANE_WIDTH,
    Lanes,
    allocate_aligned,
    allocate_stack_buffer,
    compute_nonzero_mask,
    count_trailing_zeros,
    load,
    make_lanes,
    store,
    transpose_tile,
    zeros,
)
from gradcast.native.threads import parallel_map
from gradcast.native.types import Float32Array, Float64Array

COLUMN_MULTIPLE = 16  # `multiply_matrices` needs a column count that is a multiple of this
_WIDE_TILE = 64 if HAS_AVX512 else 24  # columns; four rows of them take 16 of 32 SIMD registers, or 12 of 16
_WIDE_LANES, _NARROW_LANES = make_lanes(_WIDE_TILE), make_lanes(COLUMN_MULTIPLE)
_PANEL_DEPTH = 128  # rows of the right-hand matrix that stay in the L1 cache
_MIN_PACKED_ROWS = 16  # with fewer rows in the left-hand matrix, packing a panel costs more than it saves
SPARSE_PANEL_COLUMNS, _SPARSE_PANEL_DEPTH = 80, 64  # the depth is the number of bits in a mask
_SPARSE_LANES, _MASK_LANES = make_lanes(SPARSE_PANEL_COLUMNS), make_lanes(_SPARSE_PANEL_DEPTH)
_TILE_LANES = make_lanes(LANE_WIDTH)
_BAND_ROWS = 64  # rows of a Gram matrix per job
_MIN_PRODUCTS_PER_THREAD = 50_000_000
_BLOCK_COLUMNS = 1024


@kernel_inline
def _multiply_tile(out: Any, left: Any, right: Any, strides: Any, depth: int, overwrite: bool, lanes: Lanes) -> None:
    """Accumulate a tile of four rows by one vector in registers."""
    out_stride, row_stride, k_stride, right_stride = strides
    if overwrite:
        row0 = row1 = row2 = row3 = zeros(lanes)
    else:
        row0, row1 = load(out, 0, lanes), load(out, out_stride, lanes)
        row2, row3 = load(out, 2 * out_stride, lanes), load(out, 3 * out_stride, lanes)
    for k in range(depth):
        right_row = load(right, k * right_stride, lanes)
        row0 += left[np.uint64(k * k_stride)] * right_row
        row1 += left[np.uint64(k * k_stride + row_stride)] * right_row
        row2 += left[np.uint64(k * k_stride + 2 * row_stride)] * right_row
        row3 += left[np.uint64(k * k_stride + 3 * row_stride)] * right_row
    store(out, 0, row0)
    store(out, out_stride, row1)
    store(out, 2 * out_stride, row2)
    store(out, 3 * out_stride, row3)


@kernel_helper
def multiply_matrices(
    out: Any, out_stride: int, left: Any, row_stride: int, k_stride: int, right: Any, right_stride: int, shape: Any
) -> None:
    """Compute out[i, j] = Σₖ left[i · row_stride + k · k_stride] · right[k, j] on flat arrays, four rows at a time.

    `shape` is the range of (i, j, k). Swapping `row_stride` and `k_stride` transposes `left`.
    """
    row_count, column_count, total_depth = shape
    buffer = allocate_stack_buffer()
    for k in range(0, total_depth, _PANEL_DEPTH):
        depth = min(_PANEL_DEPTH, total_depth - k)
        column = 0
        while column < column_count:
            remainder = column_count - column - _WIDE_TILE
            is_wide = remainder >= 0 and remainder != LANE_WIDTH  # no tile is as narrow as LANE_WIDTH
            width = _WIDE_TILE if is_wide else COLUMN_MULTIPLE
            panel, panel_stride = right[k * right_stride + column :], right_stride
            if row_count >= _MIN_PACKED_ROWS:
                _copy_panel(buffer, width, panel, right_stride, depth, width)
                panel, panel_stride = buffer, width
            for row in range(0, row_count, 4):
                target, source = out[row * out_stride + column :], left[row * row_stride + k * k_stride :]
                strides = out_stride, row_stride, k_stride, panel_stride
                if is_wide:
                    _multiply_tile(target, source, panel, strides, depth, k == 0, _WIDE_LANES)
                else:
                    _multiply_tile(target, source, panel, strides, depth, k == 0, _NARROW_LANES)
            column += width


@kernel_inline
def _copy_panel(target: Any, target_stride: int, source: Any, source_stride: int, row_count: int, width: int) -> None:
    """Copy a strided panel. Packed contiguously, it fits the L1 cache whatever sets its stride would map it to."""
    for row in range(row_count):
        for column in range(0, width, LANE_WIDTH):
            store(target, row * target_stride + column, load(source, row * source_stride + column, _TILE_LANES))


@kernel_helper
def multiply_sparse_matrix(
    out: Any, out_stride: int, left: Any, left_stride: int, right: Any, right_stride: int, shape: Any
) -> None:
    """Compute out[i, j] = Σₖ left[i, k] · right[k, j] on flat arrays, in a time proportional to the nonzeros of `left`.

    `shape` is the range of (i, j, k). `left` is stored densely, and is read up to 63 elements beyond a row's end.
    """
    row_count, column_count, total_depth = shape
    panel = allocate_stack_buffer()  # then one more row for `_multiply_sparse_row`, then the masks
    masks = panel[(_SPARSE_PANEL_DEPTH + 1) * SPARSE_PANEL_COLUMNS :].view(np.uint64)
    if column_count % SPARSE_PANEL_COLUMNS:  # a narrow panel's unused columns must not hold denormals, which are slow
        for k in range(_SPARSE_PANEL_DEPTH):
            store(panel, k * SPARSE_PANEL_COLUMNS, zeros(_SPARSE_LANES))
    for start in range(0, row_count, len(masks)):
        stop = min(start + len(masks), row_count)
        for k in range(0, total_depth, _SPARSE_PANEL_DEPTH):
            depth = min(_SPARSE_PANEL_DEPTH, total_depth - k)
            depth_mask = ~np.uint64(0) >> np.uint64(_SPARSE_PANEL_DEPTH - depth)
            for row in range(start, stop):
                values = load(left, row * left_stride + k, _MASK_LANES)
                masks[np.uint64(row - start)] = compute_nonzero_mask(values) & depth_mask
            for column in range(0, column_count, SPARSE_PANEL_COLUMNS):
                width = min(SPARSE_PANEL_COLUMNS, column_count - column)
                _copy_panel(panel, SPARSE_PANEL_COLUMNS, right[k * right_stride + column :], right_stride, depth, width)
                for row in range(start, stop):
                    offsets = row * out_stride + column, row * left_stride + k
                    _multiply_sparse_row(out, left, offsets, masks[np.uint64(row - start)], panel, width, k == 0)


@kernel_inline
def _multiply_sparse_row(out: Any, left: Any, offsets: Any, mask: Any, panel: Any, width: int, overwrite: bool) -> None:
    """Sum the rows of `panel` that `mask` selects in registers, each times its element of `left`."""
    out_offset, left_offset = offsets
    sums = zeros(_SPARSE_LANES)
    while mask:
        k = count_trailing_zeros(mask)
        mask &= mask - np.uint64(1)
        sums += left[np.uint64(left_offset + k)] * load(panel, k * SPARSE_PANEL_COLUMNS, _SPARSE_LANES)
    if width == SPARSE_PANEL_COLUMNS:
        store(out, out_offset, sums if overwrite else sums + load(out, out_offset, _SPARSE_LANES))
        return
    spare_offset = _SPARSE_PANEL_DEPTH * SPARSE_PANEL_COLUMNS
    store(panel, spare_offset, sums)
    for column in range(0, width, COLUMN_MULTIPLE):
        part = load(panel, spare_offset + column, _NARROW_LANES)
        store(out, out_offset + column, part if overwrite else part + load(out, out_offset + column, _NARROW_LANES))


@kernel_helper
def transpose_matrix(out: Any, out_stride: int, matrix: Any, stride: int, row_count: int, column_count: int) -> None:
    """Compute out[j, i] = matrix[i, j] on flat arrays. Both counts are rounded up to a multiple of LANE_WIDTH."""
    for column in range(0, column_count, LANE_WIDTH):
        for row in range(0, row_count, LANE_WIDTH):
            offset = row * stride + column
            rows = (
                load(matrix, offset, _TILE_LANES),
                load(matrix, offset + stride, _TILE_LANES),
                load(matrix, offset + 2 * stride, _TILE_LANES),
                load(matrix, offset + 3 * stride, _TILE_LANES),
                load(matrix, offset + 4 * stride, _TILE_LANES),
                load(matrix, offset + 5 * stride, _TILE_LANES),
                load(matrix, offset + 6 * stride, _TILE_LANES),
                load(matrix, offset + 7 * stride, _TILE_LANES),
            )
            transpose_tile(out, column * out_stride + row, out_stride, rows)


def compute_gram_matrix(matrix: Float32Array, thread_count: int) -> Float64Array:
    """Return matrixᵀ · matrix. The column count must be a multiple of COLUMN_MULTIPLE."""
    row_count, size = matrix.shape
    lower = allocate_aligned(size, size)
    thread_count = max(1, min(thread_count, row_count * size * size // _MIN_PRODUCTS_PER_THREAD))
    starts = range(0, size, _BAND_ROWS)[::-1]  # the widest bands first, to balance the threads
    parallel_map(lambda start: _fill_band(matrix.ravel(), row_count, size, start, lower.ravel()), starts, thread_count)
    gram = np.empty((size, size))
    _mirror_lower_triangle(lower, gram)
    return gram


@kernel_no_alloc
def _fill_band(matrix: Float32Array, row_count: int, size: int, start: int, out: Float32Array) -> None:
    stop = min(start + _BAND_ROWS, size)
    multiply_matrices(out[start * size :], size, matrix[start:], 1, size, matrix, size, (stop - start, stop, row_count))


@kernel_no_alloc
def _mirror_lower_triangle(lower: Float32Array, out: Float64Array) -> None:
    for i in range(len(out)):
        for j in range(i + 1):
            out[i, j] = out[j, i] = lower[i, j]


@kernel_fastmath
def accumulate_inner_products(vectors: Float32Array, scales: Float32Array, products: Float64Array) -> None:
    """Add the inner products of the rows of `vectors` to the lower triangle of `products`, in float64.

    Each row is first multiplied elementwise by `scales`, unless that is empty. Blocking reads `vectors` only once.
    """
    block = np.empty((len(vectors), _BLOCK_COLUMNS), np.float64)
    for start in range(0, vectors.shape[1], _BLOCK_COLUMNS):
        size = min(_BLOCK_COLUMNS, vectors.shape[1] - start)
        block_scales = scales[start:]
        for i in range(len(vectors)):
            source = vectors[i, start:]
            for k in range(size):
                block[i, k] = source[k] * block_scales[k] if len(scales) else source[k]
            for j in range(i + 1):
                product = 0.0
                for k in range(size):
                    product += block[i, k] * block[j, k]
                products[i, j] += product


@kernel_fastmath
def solve_positive_definite(matrix: Float64Array, ridge: Float64Array, rhs: Float64Array) -> Float64Array:
    """Return (matrix + diag(ridge))⁻¹ · rhs by Cholesky factorization.

    `rhs` is factorized as one more row of the matrix, which performs the forward substitution.
    """
    size = len(rhs)
    lower = np.empty((size + 1, size))
    for i in range(size + 1):
        source, row = matrix[i] if i < size else rhs, lower[i]
        for j in range(min(i + 1, size)):
            remainder, pivot_row = source[j], lower[j]
            for k in range(j):
                remainder -= row[k] * pivot_row[k]
            row[j] = remainder / pivot_row[j] if j < i else np.sqrt(max(remainder, 0) + ridge[j])
    solution = lower[size].copy()
    for i in range(size - 1, -1, -1):
        solution[i] /= lower[i, i]
        value, row = solution[i], lower[i]
        for k in range(i):
            solution[k] -= value * row[k]
    return solution
