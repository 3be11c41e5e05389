"""Gives kernels access to the bytes of a string column, in Arrow's string views, without a copy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from gradcast.native import kernel_inline
from gradcast.native.simd import as_byte_pointer
from gradcast.native.types import UInt64Array

MISSING_STRINGS = ("", "nan", "null", "n/a", "#n/a", "\\n", "<na>")  # not "NA", which is also Namibia
MAX_INLINE_LENGTH = 12  # Arrow stores a string of up to this many bytes inside its view
_MIN_CHUNK_ROWS = 1000  # shorter chunks are faster to concatenate than to scan one by one


class StringViews(NamedTuple):
    """A view is four 32-bit words: the length, then the bytes or (prefix, buffer index, offset in the buffer)."""

    views: UInt64Array  # two words per row
    validity: Any  # Arrow's null bitmap, or empty if there are no nulls
    addresses: UInt64Array  # of the buffers that hold the longer strings
    start: int  # index of the first row in `views`
    stop: int


def iter_string_views(strings: pl.Series) -> Iterator[StringViews]:
    """Yield the views of each non-empty chunk. They are valid until the next one is requested."""
    import pyarrow as pa  # slow to import

    if 1 < strings.n_chunks() <= len(strings) // _MIN_CHUNK_ROWS:
        arrays = pa.chunked_array(strings).chunks  # one export for all chunks, in Polars' own layout
    else:
        arrays = [strings.to_arrow(compat_level=pl.CompatLevel.newest())]
    for array in filter(len, arrays):
        if not pa.types.is_string_view(array.type):  # a kernel would read any other layout as addresses
            raise TypeError(f'column "{strings.name}" has the Arrow type {array.type}, expected string_view')
        validity, views, *buffers = array.buffers()
        validity = read_validity(validity)
        addresses = np.array([buffer.address if buffer else 0 for buffer in buffers], np.uint64)
        yield StringViews(np.frombuffer(views, np.uint64), validity, addresses, array.offset, array.offset + len(array))


def read_validity(buffer: Any) -> Any:
    """Return an Arrow array's null bitmap, given its first buffer."""
    return np.frombuffer(b"" if buffer is None else buffer, np.uint8).copy()


@kernel_inline
def is_null(validity: Any, row: int) -> Any:
    return len(validity) > 0 and not validity[row >> 3] >> (row & 7) & 1


@kernel_inline
def get_length(views: UInt64Array, validity: Any, row: int) -> Any:
    """Return the length of a string in bytes, or 0 for a null."""
    return 0 if is_null(validity, row) else np.int64(views[2 * row] & np.uint64(0xFFFFFFFF))


@kernel_inline
def get_short_string(views: UInt64Array, row: int) -> Any:
    """Return a string of at most 8 bytes as a little-endian word."""
    return views[2 * row] >> np.uint64(32) | views[2 * row + 1] << np.uint64(32)


@kernel_inline
def get_bytes(views: UInt64Array, addresses: UInt64Array, row: int, length: int) -> Any:
    """Return a pointer to the `length` bytes of a string."""
    if length <= MAX_INLINE_LENGTH:
        return as_byte_pointer(np.uint64(views.ctypes.data + np.uint64(16 * row + 4)))
    tail = views[2 * row + 1]
    return as_byte_pointer(addresses[tail & np.uint64(0xFFFFFFFF)] + (tail >> np.uint64(32)))
