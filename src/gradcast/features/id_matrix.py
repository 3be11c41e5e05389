"""Assemble per-field ids into the row-major id matrix of SparseRows."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np

from gradcast.features.row_hashing import hash_rows
from gradcast.features.tokenizer import TokenizedColumn
from gradcast.logs.codes import Codes, as_pointer, build_descriptors, gather_rows
from gradcast.native import kernel
from gradcast.native.simd import prefetch
from gradcast.native.threads import parallel_for_ranges
from gradcast.native.types import Float32Array, IndexArray, Int64Array, UInt64Array
from gradcast.sparse import BAG_FLAG, NO_BAGS, Bags

_TILE_IDS = 1 << 16  # transposed together, in the L2 cache
_PREFETCH_ROWS = 12
_MIN_ROWS_PER_THREAD = 64
_IDS_PER_CACHE_LINE = 16


class FeatureIdBuilder:
    """Collects ids field by field, and transposes them to (row_count, field_count)."""

    def __init__(self, field_count: int, row_count: int) -> None:
        # The padding avoids a power-of-two stride, which would map every field to the same cache set.
        self.ids_by_field = np.empty((field_count, row_count + _IDS_PER_CACHE_LINE), np.uint32)
        self.row_count = row_count
        self.coded_fields: dict[int, tuple[IndexArray, Codes]] = {}  # these fields' `ids_by_field` is never touched
        self.bag_parts: list[tuple[Int64Array, IndexArray, Float32Array]] = []  # lengths, ids, per-sample weights

    def set_ids(self, field_indices: list[int], column: TokenizedColumn, ids: IndexArray) -> None:
        """Store the id of each token of `column`, which holds these fields' values concatenated.

        A cell becomes a bag unless it holds exactly one id of weight 1.
        """
        if column.codes is not None:
            self.coded_fields[field_indices[0]] = ids, column.codes
            return
        lengths, weights = column.lengths, column.per_sample_weights
        if lengths is None or weights is None:
            self.ids_by_field[field_indices, : self.row_count] = ids.reshape(len(field_indices), self.row_count)
            return
        offsets = np.cumsum(lengths) - lengths
        is_bag = (lengths > 1) | (weights[offsets] != 1)
        bag_numbers = sum(len(part[0]) for part in self.bag_parts) + np.cumsum(is_bag)  # 0 is the empty bag
        self.ids_by_field[field_indices, : self.row_count] = np.where(is_bag, BAG_FLAG + bag_numbers, ids[offsets])
        is_in_bag = np.repeat(is_bag, lengths)
        self.bag_parts.append((lengths[is_bag], ids[is_in_bag], weights[is_in_bag]))

    def build_matrix(self, thread_count: int, order: Int64Array | None = None) -> tuple[IndexArray, Bags]:
        """Return the id matrix and its bags. With `order`, output row i is input row `order[i]`."""
        descriptors = np.zeros((len(self.ids_by_field), 3), np.int64)
        descriptors[:, 0] = self.ids_by_field.ctypes.data + self.ids_by_field.strides[0] * np.arange(len(descriptors))
        if self.coded_fields:
            descriptors[list(self.coded_fields)] = build_descriptors(*zip(*self.coded_fields.values(), strict=True))
        feature_ids = build_row_matrix(descriptors, self.row_count, thread_count, order)
        if not self.bag_parts:
            return feature_ids, NO_BAGS
        return feature_ids, Bags.from_sizes(*map(np.concatenate, zip(*self.bag_parts, strict=True)))


def build_row_matrix(
    descriptors: Int64Array, row_count: int, thread_count: int, order: Int64Array | None
) -> IndexArray:
    """Return the (row_count, column_count) matrix of columns of 32-bit values. Its row i is input row `order[i]`."""
    matrix = np.empty((row_count, len(descriptors)), np.uint32)
    if matrix.size:
        output_rows = np.arange(row_count)
        if order is not None:
            output_rows[order] = output_rows.copy()
        parallel_for_ranges(
            partial(_transpose, descriptors, output_rows, matrix), row_count, thread_count, _MIN_ROWS_PER_THREAD
        )
    return matrix


@kernel
def _transpose(descriptors: Int64Array, output_rows: Int64Array, output: IndexArray, start: int, stop: int) -> None:
    """Gather input rows start..stop a tile at a time, column by column, then write out the tile's rows."""
    field_count = len(descriptors)
    tile_size = max(_TILE_IDS // field_count // _IDS_PER_CACHE_LINE, 4) * _IDS_PER_CACHE_LINE
    tile = np.empty((field_count, tile_size + _IDS_PER_CACHE_LINE), np.uint32)
    for tile_start in range(start, stop, tile_size):
        row_count = min(tile_size, stop - tile_start)
        for field in range(field_count):
            table = as_pointer(descriptors[field, 0], np.uint32)
            gather_rows(table, descriptors[field, 1], descriptors[field, 2], tile_start, row_count, tile[field])
        for row in range(row_count):
            next_row = output_rows[min(tile_start + row + _PREFETCH_ROWS, stop - 1)]
            for offset in range(0, field_count + _IDS_PER_CACHE_LINE - 1, _IDS_PER_CACHE_LINE):
                prefetch(output, next_row * field_count + offset)
            output_row = np.uint64(output_rows[tile_start + row])
            for field in range(field_count):
                output[output_row, field] = tile[field, row]


def hash_row_contents(columns: Iterable[TokenizedColumn], arrays: Sequence[Float32Array | IndexArray]) -> UInt64Array:
    """Return a hash of each row's tokens in `columns`, and of its 32-bit values in `arrays`."""
    words = ((values.view(np.uint32).astype(np.uint64), None) for values in arrays)
    return hash_rows(chain(words, _iter_row_words(columns)), len(arrays[0]), is_chained=True)


def _iter_row_words(columns: Iterable[TokenizedColumn]) -> Iterator[tuple[UInt64Array, Codes | None]]:
    for column in columns:
        tokens = column.tokens
        if column.lengths is not None and column.per_sample_weights is not None and len(tokens):
            tokens = tokens * (column.per_sample_weights.view(np.uint32) ^ np.uint32(0x3F800001))  # 1 for weight 1.0
            tokens = np.add.reduceat(tokens, np.cumsum(column.lengths) - column.lengths)
        yield tokens, column.codes
