"""Finds the strings that may not be in canonical form, so that no regex runs on plain ids, words and numbers."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradcast.logs.string_views import get_bytes, get_length, get_short_string, iter_string_views
from gradcast.native import kernel_inline, kernel_no_alloc
from gradcast.native.types import UInt64Array

type Flags = NDArray[np.uint8]

# One bit for each syntax that a string may have. A false positive costs only time.
BOOLEAN_LETTER, TEMPORAL, FORMATTED_NUMBER, EXPONENT, LIST = (1 << bit for bit in range(5))

_MAX_NUMBER_BYTES = 40
_MAX_NUMBER_LETTERS = 3  # a currency code
_EACH_BYTE = 0x0101010101010101
_ASCII_ZEROS = np.uint64(ord("0") * _EACH_BYTE)
_HIGH_BITS = np.uint64(0x80 * _EACH_BYTE)


def screen_strings(strings: pl.Series) -> Flags:
    """Return the flags of each string. Nulls have none."""
    flags = np.zeros(len(strings), np.uint8)
    offset = 0
    for chunk in iter_string_views(strings):
        if _count_suspect_views(chunk.views[2 * chunk.start : 2 * chunk.stop]):
            _screen_views(*chunk, flags[offset:])
        offset += chunk.stop - chunk.start
    return flags


@kernel_no_alloc
def _count_suspect_views(views: UInt64Array) -> Any:
    """Count the strings that are not plain words, perhaps including nulls. The loop has no branch, so it vectorizes."""
    count: Any = 0
    for row in range(len(views) // 2):
        length = np.int64(views[2 * row] & np.uint64(0xFFFFFFFF))
        is_plain = _is_plain_word(get_short_string(views, row), min(max(length, 1), 8))
        count += (length > 8) | ((length > 0) & (not is_plain))
    return count


@kernel_no_alloc
def _screen_views(views: UInt64Array, validity: Any, addresses: UInt64Array, start: int, stop: int, flags: Any) -> None:
    for row in range(start, stop):
        length = get_length(views, validity, row)
        if length and not (length <= 8 and _is_plain_word(get_short_string(views, row), length)):
            flags[row - start] = _screen_bytes(get_bytes(views, addresses, row, length), length)


@kernel_inline
def _is_plain_word(word: Any, length: int) -> Any:
    """Test 8 bytes at once: all but t, f, [a], P1D and h:mm:ss have a byte below "0" or outside ASCII."""
    unused_bits = np.uint64(64 - 8 * length)
    padded = ((word ^ _ASCII_ZEROS) << unused_bits) ^ _ASCII_ZEROS
    first = word & np.uint64(0xFF)
    is_special = (first == ord("[")) | (first == ord("{")) | (first == ord("P")) | ((length == 1) & (first > ord("9")))
    is_special |= (word >> np.uint64(8) & np.uint64(0xFF) == ord(":")) | (
        word >> np.uint64(16) & np.uint64(0xFF) == ord(":")
    )
    return not (is_special | ((padded - _ASCII_ZEROS | padded) & _HIGH_BITS != 0))


@kernel_inline
def _screen_bytes(data: Any, stop: int) -> Any:
    start = 0
    while start < stop and data[start] <= ord(" "):
        start += 1
    while start < stop and data[stop - 1] <= ord(" "):
        stop -= 1
    length = stop - start
    if length == 0:
        return 0
    first, last = data[start], data[stop - 1]
    if length == 1:
        return BOOLEAN_LETTER if first | 0x20 == ord("t") or first | 0x20 == ord("f") else 0
    if (first == ord("[") or first == ord("{")) and last == first + 2:  # "]" and "}"
        return LIST
    if first == ord("(") and last == ord(")"):
        return LIST | FORMATTED_NUMBER
    has_duration_unit = last == ord("S") or last == ord("M") or last == ord("H") or last == ord("D")
    if has_duration_unit and data[start + (first == ord("-"))] == ord("P"):
        return TEMPORAL
    flags = _screen_number(data, start, stop) if length <= _MAX_NUMBER_BYTES else 0
    if length >= 7 and (_is_temporal(data, start, stop) if first <= ord("9") else _has_month_name(data, start)):
        flags |= TEMPORAL
    return flags


@kernel_inline
def _is_temporal(data: Any, start: int, stop: int) -> Any:
    """Test 7 or more bytes for a leading date, or for a leading or trailing h:mm:ss."""
    if data[start + 1] == ord(":") or data[start + 2] == ord(":") or data[stop - 3] == ord(":"):
        return True
    first_separator = start + 1 + (data[start + 1] >= ord("0"))
    if data[first_separator] < ord("0"):
        for index in range(first_separator + 2, min(first_separator + 5, stop - 4)):
            if data[index] == data[first_separator] and min(data[index + 3], data[index + 4]) >= ord("0"):
                return True  # a date whose year comes last
    if stop - start < 10:
        return False
    separator = data[start + 4]
    has_date = (separator == ord("-") or separator == ord("/")) and data[start + 7] == separator
    return has_date or data[stop - 10] == ord(":")  # before the seconds and six decimals


@kernel_inline
def _has_month_name(data: Any, start: int) -> Any:
    """Test 7 or more bytes for a start such as "Jan 1"."""
    return data[start + 3] == ord(" ") and ord("0") <= data[start + 4] <= ord("9")


@kernel_inline
def _screen_number(data: Any, start: int, stop: int) -> Any:
    flags, letter_count, has_digit, has_punctuation, has_e = 0, 0, False, False, False
    for index in range(start, stop):
        byte = data[index]
        if ord("0") <= byte <= ord("9"):
            has_digit = True
        elif byte == ord(".") or byte == ord("-") or byte == ord("+"):
            has_punctuation = True
        elif ord("a") <= byte | 0x20 <= ord("z"):
            has_e = byte | 0x20 == ord("e")
            letter_count += 1
            if letter_count > _MAX_NUMBER_LETTERS:
                return 0
        elif byte <= ord(",") or byte >= 0x80:  # a space, $, %, an apostrophe, a comma or another currency symbol
            flags = FORMATTED_NUMBER
        else:
            return 0
    if has_e and letter_count == 1 and has_punctuation:
        flags |= EXPONENT
    return flags if has_digit else 0
