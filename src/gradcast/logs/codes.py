"""Kernels that write and read dictionary codes: each row's index into its column's distinct values.

Codes take 1, 2 or 4 bytes. Kernels receive them by address and width, so that one call covers any mix of columns.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numba import types
from numpy.typing import NDArray

from gradcast.logs.string_views import MAX_INLINE_LENGTH, get_bytes, is_null, iter_string_views, read_validity
from gradcast.native import intrinsic, kernel_inline, kernel_no_alloc
from gradcast.native.hashing import GOLDEN_GAMMA, mix64
from gradcast.native.simd import prefetch
from gradcast.native.types import IndexArray, Int64Array, UInt64Array

type Codes = NDArray[np.unsignedinteger]

_MAX_DISTINCT_FRACTION = 0.9  # a column with more distinct values per row gains nothing from a dictionary
_PROBE_ROWS = 8192  # that fraction is first tested after this many rows
_INITIAL_SLOT_BITS = 12
_TILE_ROWS = 64  # their slots are prefetched together
_ONE = np.uint64(1)

_NULL_KEY = np.uint64(2**64 - 1)  # as a key's first word, a string length of 4 GB
_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_NO_ADDRESSES = np.zeros(0, np.uint64)
NO_COUNTS = np.zeros(0, np.uint32)  # passed to a kernel, it means that each value stands for one row


class DistinctValues(NamedTuple):
    """The distinct values are numbered in order of first occurrence. Null is one of them."""

    codes: IndexArray  # (value_count,)
    first_indices: IndexArray  # (distinct_count,) where each first occurs
    counts: IndexArray  # (distinct_count,) rows that have each


def find_distinct_values(values: pl.Series, counts: IndexArray = NO_COUNTS) -> DistinctValues | None:
    """Number the distinct strings or integers of `values`, of which each stands for `counts` rows.

    Returns:
        None if there are no `counts` and nearly all values are distinct.
    """
    if is_string := values.dtype == pl.String:
        chunks = iter_string_views(values.rechunk())  # holds the buffers
        words, validity, addresses, start, _ = next(chunks)
    else:
        array = (values if values.dtype == pl.UInt64 else values.cast(pl.Int64)).to_arrow()
        words, validity = np.frombuffer(array.buffers()[1], np.uint64), read_validity(array.buffers()[0])
        addresses, start = _NO_ADDRESSES, array.offset
    size = len(values)
    output = np.empty((3, size), np.uint32)
    slots = np.empty(1 << max((2 * size).bit_length(), _INITIAL_SLOT_BITS), np.uint32)
    keys = np.empty(3 * size, np.uint64)
    distinct_count = _assign_codes(words, validity, addresses, start, is_string, counts, slots, keys, output)
    if not len(counts) and distinct_count > _MAX_DISTINCT_FRACTION * size:
        return None
    return DistinctValues(output[0], output[1, :distinct_count], output[2, :distinct_count].copy())


def get_code_dtype(distinct_count: int) -> np.dtype:
    return np.min_scalar_type(distinct_count - 1)


def translate_codes(codes: Codes | None, mapping: IndexArray, output: Codes) -> None:
    """Set `output` to `mapping[codes]`. `codes` of None stands for 0, 1, 2, …."""
    _translate_codes(*_locate_codes(codes), mapping, *_locate_codes(output), len(output))


def build_descriptors(tables: Sequence[np.ndarray], codes: Sequence[Codes | None]) -> Int64Array:
    """Return (column_count, 3): the address of each column's table, and the address and width of its codes.

    Row r of column c is `tables[c][codes[c][r]]`. The arrays must be contiguous, and outlive the result.
    """
    rows = [(table.ctypes.data, *_locate_codes(each)) for table, each in zip(tables, codes, strict=True)]
    return np.array(rows, np.int64).reshape(len(rows), 3)


def _locate_codes(codes: Codes | None) -> tuple[int, int]:
    return (0, 0) if codes is None else (codes.ctypes.data, codes.itemsize)


@intrinsic
def as_pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Cast an integer address to an indexable pointer to `dtype`."""
    pointer = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(address, dtype), generate


@kernel_inline
def gather_rows(table: Any, address: int, width: int, start: int, row_count: int, output: Any) -> None:
    """Set `output[i]` to the entry of `table` for row start + i. With `width` 0 there are no codes."""
    if width == 1:
        _gather(table, as_pointer(address + start, np.uint8), row_count, output)
    elif width == 2:
        _gather(table, as_pointer(address + 2 * start, np.uint16), row_count, output)
    elif width == 4:
        _gather(table, as_pointer(address + 4 * start, np.uint32), row_count, output)
    else:
        for row in range(row_count):
            output[row] = table[np.uint64(start + row)]


@kernel_inline
def _gather(table: Any, codes: Any, row_count: int, output: Any) -> None:
    for row in range(row_count):
        output[row] = table[np.uint64(codes[row])]


@kernel_no_alloc
def _translate_codes(
    address: int, width: int, mapping: IndexArray, output_address: int, output_width: int, row_count: int
) -> None:
    if output_width == 1:
        gather_rows(mapping, address, width, 0, row_count, as_pointer(output_address, np.uint8))
    elif output_width == 2:
        gather_rows(mapping, address, width, 0, row_count, as_pointer(output_address, np.uint16))
    else:
        gather_rows(mapping, address, width, 0, row_count, as_pointer(output_address, np.uint32))


@kernel_inline
def _read_key(words: UInt64Array, validity: Any, addresses: UInt64Array, is_string: bool, row: Any) -> Any:
    """Return a value as two words: an integer, a short string's view, or a long string's length, prefix and hash."""
    if is_null(validity, row):
        return _NULL_KEY, _NULL_KEY
    if not is_string:
        return np.uint64(0), words[np.uint64(row)]
    head = words[np.uint64(2 * row)]
    length: Any = np.int64(head & np.uint64(0xFFFFFFFF))
    if length <= MAX_INLINE_LENGTH:  # Arrow pads the view with zeros
        return head, words[np.uint64(2 * row + 1)]
    data, hash_value = get_bytes(words, addresses, row, length), head
    for block_start in range(0, length, 8):
        offset, block = min(block_start, length - 8), np.uint64(0)
        for index in range(8):  # compiles to one unaligned load
            block |= np.uint64(data[offset + index]) << np.uint64(8 * index)
        hash_value = mix64(hash_value ^ block)
    return head, hash_value


@kernel_inline
def _hash_key(head: Any, tail: Any) -> Any:
    """Only the top bits of the result are well mixed."""
    mixed = head * GOLDEN_GAMMA + tail
    return (mixed ^ mixed >> np.uint64(32)) * _MULTIPLIER


@kernel_no_alloc
def _assign_codes(
    words: UInt64Array,
    validity: Any,
    addresses: UInt64Array,
    start: int,
    is_string: bool,
    counts: IndexArray,
    slots: IndexArray,
    keys: UInt64Array,
    output: IndexArray,
) -> int:
    """Fill the rows of `output` with the fields of `DistinctValues`, and return the number of distinct values.

    `slots` is a linear-probing table of code + 1, which stays sparse, so that the first probe almost always decides.
    `keys` has three words for each distinct value: its key and hash. Those of the next tile follow them.
    """
    codes, first_indices, totals = output[0], output[1], output[2]
    slot_bits, distinct_count = 0, 0
    for tile_start in range(0, len(codes), _TILE_ROWS):
        if tile_start >= _PROBE_ROWS and distinct_count > _MAX_DISTINCT_FRACTION * tile_start and not len(counts):
            return len(codes)
        if 8 * distinct_count + 1 >= 1 << slot_bits and 1 << slot_bits < len(slots):
            slot_bits = max(slot_bits + 3, _INITIAL_SLOT_BITS) + (len(counts) > 0) * 32  # a merge needs them all
            while 1 << slot_bits > len(slots):
                slot_bits -= 1
            _rebuild_slots(slots[: 1 << slot_bits], np.uint64(64 - slot_bits), keys, distinct_count)
        shift, mask = np.uint64(64 - slot_bits), np.uint64((1 << slot_bits) - 1)
        tile_size = min(_TILE_ROWS, len(codes) - tile_start)
        tile = keys[3 * distinct_count :]
        for offset in range(tile_size):
            head, tail = _read_key(words, validity, addresses, is_string, start + tile_start + offset)
            tile[3 * offset], tile[3 * offset + 1], tile[3 * offset + 2] = head, tail, _hash_key(head, tail)
            prefetch(slots, np.int64(_hash_key(head, tail) >> shift))
        for offset in range(tile_size):
            head, tail, hash_value = tile[3 * offset], tile[3 * offset + 1], tile[3 * offset + 2]
            index, slot = np.uint64(tile_start + offset), hash_value >> shift
            code = np.uint64(slots[slot] - 1)
            while slots[slot] and (keys[np.uint64(3) * code] ^ head) | (keys[np.uint64(3) * code + _ONE] ^ tail):
                slot = (slot + _ONE) & mask
                code = np.uint64(slots[slot] - 1)
            if not slots[slot]:
                code = np.uint64(distinct_count)
                keys[3 * distinct_count], keys[3 * distinct_count + 1] = head, tail
                keys[3 * distinct_count + 2] = hash_value
                distinct_count += 1
                slots[slot], first_indices[code], totals[code] = distinct_count, index, 0
            codes[index] = code
            totals[code] += counts[index] if len(counts) else np.uint32(1)
    return distinct_count


@kernel_inline
def _rebuild_slots(slots: IndexArray, shift: Any, keys: UInt64Array, distinct_count: int) -> None:
    for index in range(len(slots)):
        slots[index] = 0
    for code in range(distinct_count):
        slot = keys[3 * code + 2] >> shift
        while slots[slot]:
            slot = (slot + _ONE) & np.uint64(len(slots) - 1)
        slots[slot] = code + 1
