"""Hashes the --row-id column. Model directories store these hashes: never change them."""

from typing import Any

import numpy as np
import polars as pl

from gradcast.logs.chunk import SourceChunk
from gradcast.logs.number_text import convert_exponents, format_floats
from gradcast.logs.readers.frames import MAX_EXACT_INTEGER, remove_name
from gradcast.logs.string_views import MISSING_STRINGS, get_bytes, get_length, iter_string_views
from gradcast.native import kernel_no_alloc
from gradcast.native.hashing import mix64
from gradcast.native.types import UInt64Array

_MAX_EXACT_FLOAT32 = 2**24
_MIN_ROUNDED_IN_SPREADSHEET = 1e11  # Excel writes larger integers with six digits, as 1.23457E+11
_MAX_MISSING_BYTES = max(map(len, MISSING_STRINGS))
_UUID_PATTERN = r"^[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}$"


def hash_row_ids(chunk: SourceChunk, column_name: str) -> UInt64Array:
    """Return the hash of each row's id. 17, 17.0 and "17" are one id, as are a UUID's bytes and its text."""
    if chunk.table.schema.get(column_name) == pl.Binary:
        values = _decode_binary(remove_name(chunk.table.get_column(column_name)))
    else:
        values = remove_name(chunk.get_scalar_column(column_name, "row-id"))
    text, is_rounded = _convert_to_text(values)
    values = values.alias(column_name)
    chunk.raise_on_invalid_row(text.is_null(), values, "row id", "every row needs an id")
    advice = "as a float, it may have lost digits; write the ids as integers or text"
    chunk.raise_on_invalid_row(is_rounded, values, "row id", advice)
    hashes = np.empty(len(text), np.uint64)
    offset = 0
    for views in iter_string_views(text):
        _hash_views(*views, hashes[offset:])
        offset += views.stop - views.start
    return hashes


def _convert_to_text(values: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the canonical text of each id, null if it is missing, and whether the id may have been rounded."""
    if values.dtype.is_integer():
        return values.cast(pl.String), pl.Series([False])
    if values.dtype.is_float():
        numbers = values.cast(pl.Float64).fill_nan(None)
        limit = MAX_EXACT_INTEGER if values.dtype == pl.Float64 else _MAX_EXACT_FLOAT32
        return format_floats(numbers), numbers.abs() >= limit
    text = values.cast(pl.String).str.strip_chars()
    is_rounded = pl.Series([False])
    if text.str.contains(r"[.+]").any():
        is_large = text.cast(pl.Float64, strict=False).abs() >= _MIN_ROUNDED_IN_SPREADSHEET
        numbers = convert_exponents(text)
        is_rounded = is_large & numbers.is_not_null()
        text = numbers.fill_null(text.str.replace(r"^(-?\d+)\.0*$", "$1"))
    if text.str.contains("[A-F]").any():
        text = text.str.to_lowercase().zip_with(text.str.contains(_UUID_PATTERN).fill_null(False), text)
    if (text.str.len_bytes() <= _MAX_MISSING_BYTES).any():
        text = text.set(text.str.to_lowercase().is_in(MISSING_STRINGS).fill_null(True), None)
    return text, is_rounded


def _decode_binary(values: pl.Series) -> pl.Series:
    """Return printable ASCII as text, 16 other bytes as a UUID, and the rest in hexadecimal."""
    digits = values.bin.encode("hex")
    is_printable = digits.str.contains(r"^([2-7].)*$").fill_null(False)
    uuids = digits.str.replace(r"^(.{8})(.{4})(.{4})(.{4})(.{12})$", "$1-$2-$3-$4-$5")
    return values.set(~is_printable, None).cast(pl.String).fill_null(uuids)


@kernel_no_alloc
def _hash_views(views: UInt64Array, validity: Any, addresses: UInt64Array, start: int, stop: int, hashes: Any) -> None:
    for row in range(start, stop):
        length = get_length(views, validity, row)
        data = get_bytes(views, addresses, row, length)
        state, word = mix64(length), np.uint64(0)
        for index in range(length):
            word = word << np.uint64(8) | np.uint64(data[index])
            if index & 7 == 7:
                state = mix64(state ^ word)
        hashes[row - start] = mix64(state ^ word)
