"""Hash each row of many columns, and sort rows by their hashes."""

from collections.abc import Iterable
from functools import partial
from itertools import batched

import numpy as np

from gradcast.logs.codes import Codes, as_pointer, build_descriptors, gather_rows
from gradcast.logs.threads import get_thread_count
from gradcast.native import kernel, kernel_no_alloc
from gradcast.native.hashing import mix64
from gradcast.native.threads import parallel_for_ranges, parallel_map
from gradcast.native.types import Int64Array, UInt64Array

COLUMNS_PER_PASS = 64  # bounds the memory of the columns' words
_TILE_ROWS = 8192  # their hashes stay in the L2 cache
_BUCKET_BITS = 6
_MIN_BUCKETED_ROWS = 100_000


def hash_rows(columns: Iterable[tuple[UInt64Array, Codes | None]], row_count: int, is_chained: bool) -> UInt64Array:
    """Combine the columns' (words, codes) into one hash per row: by chained mixing, or else by a sum."""
    hashes = np.zeros(row_count, np.uint64)
    for batch in batched(columns, COLUMNS_PER_PASS):
        tables = [np.ascontiguousarray(words) for words, _ in batch]
        update_range = partial(
            _update_hashes, build_descriptors(tables, [codes for _, codes in batch]), is_chained, hashes
        )
        parallel_for_ranges(update_range, row_count, get_thread_count(row_count, len(batch)), _TILE_ROWS)
    return hashes


def argsort_hashes(hashes: UInt64Array) -> Int64Array:
    """Return the indices that sort `hashes`. Many are first split by their top bits, and sorted on several threads."""
    if len(hashes) < _MIN_BUCKETED_ROWS:
        return np.argsort(hashes)
    order, offsets = np.empty(len(hashes), np.int64), np.zeros((1 << _BUCKET_BITS) + 2, np.int64)
    _split_into_buckets(hashes, offsets, order)

    def sort_bucket(bucket: int) -> None:
        indices = order[offsets[bucket] : offsets[bucket + 1]]
        indices[:] = indices[np.argsort(hashes[indices])]

    parallel_map(sort_bucket, range(1 << _BUCKET_BITS), get_thread_count(len(hashes), 2))
    return order


@kernel_no_alloc
def _split_into_buckets(hashes: UInt64Array, offsets: Int64Array, order: Int64Array) -> None:
    """Counting sort. Afterwards bucket b is `order[offsets[b] : offsets[b + 1]]`."""
    for index in range(len(hashes)):
        offsets[np.int64(hashes[index] >> np.uint64(64 - _BUCKET_BITS)) + 2] += 1
    for bucket in range(1, len(offsets)):
        offsets[bucket] += offsets[bucket - 1]
    for index in range(len(hashes)):
        cursor = np.int64(hashes[index] >> np.uint64(64 - _BUCKET_BITS)) + 1
        order[offsets[cursor]] = index
        offsets[cursor] += 1


@kernel
def _update_hashes(descriptors: Int64Array, is_chained: bool, hashes: UInt64Array, start: int, stop: int) -> None:
    words = np.empty(_TILE_ROWS, np.uint64)  # gathering is a loop of its own, so that its cache misses overlap
    for tile_start in range(start, stop, _TILE_ROWS):
        tile = hashes[tile_start : min(tile_start + _TILE_ROWS, stop)]
        for column in range(len(descriptors)):
            table = as_pointer(descriptors[column, 0], np.uint64)
            gather_rows(table, descriptors[column, 1], descriptors[column, 2], tile_start, len(tile), words)
            for row in range(len(tile)):
                tile[row] = mix64(tile[row] ^ words[row]) if is_chained else tile[row] + words[row]
