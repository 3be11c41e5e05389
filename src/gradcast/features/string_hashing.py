"""Convert strings to 64-bit tokens, in a kernel that reads Arrow's buffers directly."""

from typing import Any

import numpy as np
import polars as pl

from gradcast.logs.codes import NO_COUNTS
from gradcast.logs.string_views import MISSING_STRINGS, get_bytes, get_length, get_short_string, iter_string_views
from gradcast.native import kernel_inline, kernel_no_alloc
from gradcast.native.hashing import mix64
from gradcast.native.simd import swap_bytes
from gradcast.native.types import IndexArray, Int64Array, UInt64Array

# An integer's token is the integer itself. Other tokens are 64-bit hashes, or reserved values just above the
# smallest int64, a range that real ids do not use.
MISSING_TOKEN = np.uint64(1 << 63) + np.uint64(1)
INTEGER, DECIMAL, TEXT, PIPE_SEPARATED, MISSING = range(5)  # the type of value that a string represents

_KEYWORDS = dict.fromkeys(MISSING_STRINGS, MISSING_TOKEN) | {"false": 0, "true": 1}  # matched in any letter case
_LOWERCASE_BIT = np.uint64(0x20)
_PACKED_KEYWORDS = np.array([int.from_bytes(bytes(c | 0x20 for c in word.encode())) for word in _KEYWORDS], np.uint64)
_KEYWORD_TOKENS = np.array(list(_KEYWORDS.values()), np.uint64)
_MAX_KEYWORD_LENGTH = max(map(len, _KEYWORDS))

# Constants for testing 8 bytes at once (SWAR). Adding _ABOVE_X sets a byte's high bit if the byte exceeds X.
_EACH_BYTE = 0x0101010101010101
_ASCII_ZEROS = np.uint64(ord("0") * _EACH_BYTE)
_HIGH_BITS = np.uint64(0x80 * _EACH_BYTE)
_ABOVE_NINE = np.uint64((0x7F - 9) * _EACH_BYTE)
_ABOVE_Z = np.uint64((0x7F - ord("z")) * _EACH_BYTE)


def tokenize_strings(strings: pl.Series, counts: IndexArray | None = None) -> tuple[UInt64Array, Int64Array]:
    """Return each string's token, and the number of rows of each type (INTEGER, …), not counting zeros.

    Each string stands for one row, or for `counts` rows.
    """
    tokens = np.empty(len(strings), np.uint64)
    type_counts = np.zeros(5, np.int64)
    offset = 0
    for chunk in iter_string_views(strings):
        _tokenize_views(*chunk, NO_COUNTS if counts is None else counts[offset:], tokens[offset:], type_counts)
        offset += chunk.stop - chunk.start
    return tokens, type_counts


def has_padding_or_boolean(strings: pl.Series) -> bool:
    """Return False if no string starts or ends with whitespace or spells a boolean. True may be a false positive."""
    return any(_find_padding_or_boolean(*chunk) for chunk in iter_string_views(strings))


@kernel_no_alloc
def _find_padding_or_boolean(views: UInt64Array, validity: Any, addresses: UInt64Array, start: int, stop: int) -> bool:
    for row in range(start, stop):
        length = get_length(views, validity, row)
        if length:
            data = get_bytes(views, addresses, row, length)
            first, last = data[0], data[length - 1]
            if min(first, last) <= ord(" ") or max(first, last) >= 0x80:
                return True
            if 4 <= length <= 5 and last | 0x20 == ord("e") and first | 0x20 == (ord("t") if length == 4 else ord("f")):
                return True
    return False


@kernel_inline
def _tokenize_bytes(data: Any, start: int, stop: int) -> Any:
    """Return (token, type). "2", " 2" and "2.0" are the integer 2; "007" and integers beyond int64 are hashed."""
    while start < stop and data[start] <= ord(" "):
        start += 1
    while start < stop and data[stop - 1] <= ord(" "):
        stop -= 1
    digits_start = start + (start < stop and data[start] == ord("-"))
    digits_end, number = digits_start, np.uint64(0)
    while digits_end < stop and ord("0") <= data[digits_end] <= ord("9"):
        number = number * np.uint64(10) + np.uint64(data[digits_end] - ord("0"))
        digits_end += 1
    value_type, zeros_end = TEXT, digits_end
    if digits_end < stop and data[digits_end] == ord("."):
        zeros_end += 1
        while zeros_end < stop and data[zeros_end] == ord("0"):
            zeros_end += 1
        fraction_end = zeros_end
        while fraction_end < stop and ord("0") <= data[fraction_end] <= ord("9"):
            fraction_end += 1
        if fraction_end > digits_end + 1 and (fraction_end == stop or data[fraction_end] | 0x20 == ord("e")):
            value_type = DECIMAL
    digit_count = digits_end - digits_start
    if zeros_end == stop and digit_count > 0:
        value_type, stop = INTEGER, digits_end
        if (data[digits_start] != ord("0") or digit_count == 1) and digit_count < 20 and number < np.uint64(1 << 63):
            return (np.uint64(0) - number if digits_start > start else number), value_type
    if stop - start <= _MAX_KEYWORD_LENGTH and value_type == TEXT:
        packed = np.uint64(0)
        for index in range(start, stop):
            packed = packed << np.uint64(8) | np.uint64(data[index]) | _LOWERCASE_BIT
        for keyword in range(len(_PACKED_KEYWORDS)):
            if packed == _PACKED_KEYWORDS[keyword]:
                return _KEYWORD_TOKENS[keyword], MISSING if _KEYWORD_TOKENS[keyword] == MISSING_TOKEN else INTEGER
    hash_value, has_pipe = mix64(stop - start), False
    for block_start in range(start, stop, 8):
        block = np.uint64(0)
        for index in range(block_start, min(block_start + 8, stop)):
            block = block << np.uint64(8) | np.uint64(data[np.uint64(index)])
            has_pipe |= data[np.uint64(index)] == ord("|")
        hash_value = mix64(hash_value ^ block)
    return hash_value, PIPE_SEPARATED if has_pipe else value_type


@kernel_inline
def _tokenize_short_string(word: Any, length: int) -> Any:
    """Fast path of `_tokenize_bytes` for 1 to 8 bytes in a little-endian `word`, with no per-byte branch.

    It handles plain integers, and non-keywords with bytes in "0".."z". For anything else the type is MISSING.
    """
    unused_bits = np.uint64(64 - 8 * length)
    digits = (word ^ _ASCII_ZEROS) << unused_bits
    if not (digits + _ABOVE_NINE | digits) & _HIGH_BITS:
        if word & np.uint64(0xFF) == ord("0") and length > 1:
            return MISSING_TOKEN, MISSING
        pairs = (digits * np.uint64(10 << 8 | 1) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
        quads = (pairs * np.uint64(100 << 16 | 1) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
        return quads * np.uint64(10_000 << 32 | 1) >> np.uint64(32), INTEGER
    padded = digits ^ _ASCII_ZEROS
    if length <= _MAX_KEYWORD_LENGTH or (padded - _ASCII_ZEROS | padded + _ABOVE_Z | padded) & _HIGH_BITS:
        return MISSING_TOKEN, MISSING
    return mix64(mix64(length) ^ swap_bytes(word << unused_bits)), TEXT


@kernel_no_alloc
def _tokenize_views(
    views: UInt64Array,
    validity: Any,
    addresses: UInt64Array,
    start: int,
    stop: int,
    counts: IndexArray,
    tokens: UInt64Array,
    type_counts: Int64Array,
) -> None:
    """Fill `tokens` and add to `type_counts`. The first five arguments are the fields of a `StringViews`."""
    for row in range(start, stop):
        length = get_length(views, validity, row)
        token, value_type = MISSING_TOKEN, MISSING
        if 0 < length <= 8:
            token, value_type = _tokenize_short_string(get_short_string(views, row), length)
        if value_type == MISSING and length:
            token, value_type = _tokenize_bytes(get_bytes(views, addresses, row, length), np.int64(0), length)
        tokens[row - start] = token
        type_counts[value_type] += (token != 0) * (counts[row - start] if len(counts) else np.uint32(1))
