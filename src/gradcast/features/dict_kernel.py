"""The kernel that encodes Python dicts as feature ids, with the tokenizer, bins and vocabulary that tables use.

It accepts only cells that are already in canonical form, and reports any other as UNSUPPORTED.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from gradcast.features.quantiles import BIN_COUNTS, _encode_numbers
from gradcast.features.string_hashing import INTEGER, MISSING, MISSING_TOKEN, _tokenize_bytes, _tokenize_short_string
from gradcast.features.vocabulary import _lookup_ids
from gradcast.logs.limits import MAX_CELL_BYTES, MAX_CELL_VALUES
from gradcast.logs.values.screening import _is_plain_word, _screen_bytes
from gradcast.logs.values.temporal import MIN_SUBSECOND_EPOCH
from gradcast.native import cpython, kernel_helper, kernel_inline, kernel_with_gil
from gradcast.native.simd import as_byte_pointer
from gradcast.native.types import BoolArray, Float32Array, Float64Array, IndexArray, Int64Array, UInt64Array
from gradcast.sparse import BAG_FLAG, Bags

UNSUPPORTED, UNKNOWN_KEY = -1, -2  # statuses
UNUSED_KEY = -1  # in place of a column index
# The entries of a column's row of `columns`. An index is -1 if the column has no such field or number.
MODE, VALUE_FIELD, FIRST_BIN_FIELD, NUMBER_INDEX, FLAG_MASK = range(5)
BOOLEAN_WORD, SUBSECOND_EPOCH = 1 << 8, 1 << 9  # in FLAG_MASK, beside the screening flags
SCALAR_MODE, MULTI_MODE, EMPTY_MODE = range(3)  # in EMPTY_MODE, only None is supported
SALT, OOV_INDEX, MISSING_ID, MODEL_FIELD = range(4)  # the entries of a field's row of `fields`
CELL_COUNT, UNKNOWN_COUNT, MISSING_COUNT = range(3)  # the entries of a field's row of `counts`

# Their addresses differ between processes, so a cached kernel must receive them as an argument.
BUILTIN_ADDRESSES = np.array([*map(id, (dict, list, str, int, float, None, True, False))], np.int64)
_DICT, _LIST, _STR, _INT, _FLOAT, _NONE, _TRUE, _FALSE = range(8)
_POSITION, _KEY, _VALUE, _LENGTH, _OVERFLOW, _SCRATCH_SIZE = range(6)  # output parameters of CPython's functions
_MIN_INTEGER = -(2**63) + 2  # the two below are hashed as text, or are the missing token
_MAX_EXACT_DIGITS = 15
_MAX_CACHED_KEYS = 512


class KeyTables(NamedTuple):
    """What the kernel needs to know about one set of keys."""

    column_by_key: int  # the address of a dict from each key to an index of `columns`, or UNUSED_KEY
    builtins: Int64Array  # BUILTIN_ADDRESSES
    columns: Int64Array  # those in MULTI_MODE must be in the order of their fields
    fields: UInt64Array
    bin_table: tuple[Float64Array, BoolArray, Float64Array]
    bag_count: int  # of the bags that stand for missing values


class Workspace(NamedTuple):
    """The kernel's temporary buffers. It keeps the GIL, so threads may share them."""

    cells: Int64Array  # (column_count, row_count) addresses; 0 if absent
    tokens: UInt64Array  # (field_count, row_count); MISSING_TOKEN in the fields of absent columns
    flat_tokens: UInt64Array
    flat_ids: IndexArray
    numbers: Float64Array  # (numeric column count, row_count); NaN in absent columns
    bin_tokens: UInt64Array
    dense_values: Float32Array
    bag_sizes: Int64Array  # like `tokens`, or with no columns if `member_tokens` is empty
    member_tokens: UInt64Array
    key_cache: Int64Array  # (address, column index) of the keys of the previous row
    scratch: Int64Array

    @classmethod
    def allocate(cls, tables: KeyTables, row_count: int, member_capacity: int) -> Self:
        tokens = np.full((len(tables.fields), row_count), MISSING_TOKEN)
        numbers = np.full((len(tables.bin_table[0]), row_count), np.nan)
        return cls(
            np.empty((len(tables.columns), row_count), np.int64),
            tokens,
            tokens.reshape(-1),
            np.empty(tokens.size, np.uint32),
            numbers,
            np.empty((len(numbers), len(BIN_COUNTS), row_count), np.uint64),
            np.empty(numbers.shape, np.float32),
            np.zeros((len(tokens), row_count if member_capacity else 0), np.int64),
            np.empty(member_capacity, np.uint64),
            np.empty((min(2 * len(tables.columns) + 8, _MAX_CACHED_KEYS), 2), np.int64),
            np.empty(_SCRATCH_SIZE, np.int64),
        )


@kernel_inline
def _get_address(scratch: Int64Array, index: int) -> Any:
    return np.int64(scratch.ctypes.data) + 8 * index


@kernel_inline
def _read_next_entry(mapping: int, scratch: Int64Array) -> Any:
    position, key, value = _get_address(scratch, _POSITION), _get_address(scratch, _KEY), _get_address(scratch, _VALUE)
    return cpython.get_next_dict_entry(mapping, position, key, value) != 0


@kernel_inline
def _find_column(column_by_key: int, key: int, builtins: Int64Array, scratch: Int64Array) -> Any:
    """Return the key's column index, UNUSED_KEY or UNKNOWN_KEY. Hashing another type could run Python code."""
    entry = cpython.get_dict_item(column_by_key, key) if cpython.get_type(key) == builtins[_STR] else 0
    return cpython.read_integer(entry, _get_address(scratch, _OVERFLOW)) if entry else UNKNOWN_KEY


@kernel_inline
def _gather_rows(rows: int, column_by_key: int, builtins: Any, scratch: Any, key_cache: Any, cells: Any) -> int:
    """Fill the (column_count, row_count) `cells` from a list of dicts. Rows usually share their key objects."""
    if cpython.get_list_size(rows) != cells.shape[1]:
        return UNSUPPORTED
    for entry in range(len(key_cache)):  # an address from an earlier call may now belong to another key
        key_cache[entry, 0] = 0
    for row in range(cells.shape[1]):
        mapping = cpython.get_list_item(rows, row)
        if cpython.get_type(mapping) != builtins[_DICT]:
            return UNSUPPORTED
        scratch[_POSITION], entry = 0, 0
        while _read_next_entry(mapping, scratch):
            if key_cache[entry, 0] != scratch[_KEY]:
                key_cache[entry, 0] = scratch[_KEY]
                key_cache[entry, 1] = _find_column(column_by_key, scratch[_KEY], builtins, scratch)
            column = key_cache[entry, 1]
            if column >= 0:
                cells[column, row] = scratch[_VALUE]
            elif column == UNKNOWN_KEY:
                return UNKNOWN_KEY
            elif cpython.get_type(scratch[_VALUE]) == builtins[_DICT]:  # its members may be columns
                return UNSUPPORTED
            entry = min(entry + 1, len(key_cache) - 1)
    return 0


@kernel_inline
def _gather_columns(mapping: int, column_by_key: int, builtins: Any, scratch: Any, cells: Any) -> int:
    """Fill the (column_count, row_count) `cells` from a dict of lists."""
    scratch[_POSITION] = 0
    while _read_next_entry(mapping, scratch):
        column, values = _find_column(column_by_key, scratch[_KEY], builtins, scratch), scratch[_VALUE]
        is_list = cpython.get_type(values) == builtins[_LIST]
        if column == UNKNOWN_KEY or not is_list or cpython.get_list_size(values) != cells.shape[1]:
            return UNSUPPORTED
        for row in range(cells.shape[1]):
            cell = cpython.get_list_item(values, row)
            if column >= 0:
                cells[column, row] = cell
            elif cpython.get_type(cell) == builtins[_DICT]:
                return UNSUPPORTED
    return 0


@kernel_inline
def _read_text(cell: int, flag_mask: int, scratch: Int64Array) -> Any:
    """Return (whether it is canonical, its bytes, their count, its first 8 bytes as a little-endian word)."""
    address = cpython.read_utf8(cell, _get_address(scratch, _LENGTH))
    data, length, word = as_byte_pointer(address), scratch[_LENGTH], np.uint64(0)
    if not address:
        cpython.clear_error()
    if not address or length > MAX_CELL_BYTES:
        return False, data, length, word
    for index in range(min(length, 8)):
        word |= np.uint64(data[index]) << np.uint64(8 * index)
    is_plain = length == 0 or (length <= 8 and _is_plain_word(word, length))
    return is_plain or not _screen_bytes(data, length) & flag_mask, data, length, word


@kernel_inline
def _is_separator(byte: Any) -> Any:
    return byte == ord("|") or byte == ord(",") or byte == ord(";")


@kernel_inline
def _is_extra_separator(byte: Any) -> Any:
    return byte == ord("^") or byte <= 2


@kernel_inline
def _read_scalar(cell: int, flag_mask: int, builtins: Int64Array, scratch: Int64Array) -> Any:
    """Return (whether the token is valid, token, whether the number is valid, number)."""
    cell_type = cpython.get_type(cell)
    if cell_type == builtins[_INT]:
        scratch[_OVERFLOW] = 0
        integer = cpython.read_integer(cell, _get_address(scratch, _OVERFLOW))
        is_valid = scratch[_OVERFLOW] == 0 and integer >= _MIN_INTEGER
        return is_valid, np.uint64(integer), is_valid, np.float64(integer)
    if cell_type == builtins[_STR]:
        is_valid, data, length, word = _read_text(cell, flag_mask, scratch)
        token, value_type = MISSING_TOKEN, MISSING
        if is_valid and 0 < length <= 8:
            token, value_type = _tokenize_short_string(word, length)
        if is_valid and value_type == MISSING and length:
            token, value_type = _tokenize_bytes(data, np.int64(0), length)
        if value_type == MISSING:
            return is_valid, token, is_valid, np.nan
        is_digits = value_type == INTEGER and length <= _MAX_EXACT_DIGITS and ord("0") <= data[length - 1] <= ord("9")
        return True, token, is_digits and (length == 1 or ord("1") <= data[0] <= ord("9")), np.float64(token)
    if cell_type == builtins[_FLOAT]:
        number = cpython.read_float(cell)
        if np.rint(number) == number and abs(number) < 2.0**63:
            return True, np.uint64(np.int64(number)), True, number
        return np.isnan(number), MISSING_TOKEN, True, number
    if cell == builtins[_TRUE] or cell == builtins[_FALSE]:
        return True, np.uint64(cell == builtins[_TRUE]), True, np.float64(cell == builtins[_TRUE])
    return cell == builtins[_NONE], MISSING_TOKEN, cell == builtins[_NONE], np.nan


@kernel_helper
def _read_members(cell: int, flag_mask: int, builtins: Any, scratch: Any, tokens: UInt64Array) -> int:
    """Write the tokens of a multi-valued cell, and return their count or UNSUPPORTED."""
    is_list = cpython.get_type(cell) == builtins[_LIST]
    count = 0
    for index in range(cpython.get_list_size(cell) if is_list else 1):
        item = cpython.get_list_item(cell, index) if is_list else cell
        if cpython.get_type(item) != builtins[_STR]:
            is_valid, token, _, _ = _read_scalar(item, flag_mask, builtins, scratch)
            if not is_valid or count == len(tokens):
                return UNSUPPORTED
            tokens[count] = token
            count += 1
            continue
        is_valid, data, length, _ = _read_text(item, flag_mask, scratch)
        if not is_valid or (is_list and length == 0):
            return UNSUPPORTED
        start = 0
        for stop in range(length + 1):
            if stop < length and (_is_extra_separator(data[stop]) or (is_list and _is_separator(data[stop]))):
                return UNSUPPORTED
            if stop == length or _is_separator(data[stop]):
                if stop > start:
                    if count == len(tokens):
                        return UNSUPPORTED
                    tokens[count] = _tokenize_bytes(data, np.int64(start), np.int64(stop))[0]
                    count += 1
                start = stop + 1
    for index in range(count if count > 1 else 0):
        if tokens[index] == MISSING_TOKEN:  # it may have to be imputed within the bag
            return UNSUPPORTED
    return count


@kernel_inline
def _read_cells(columns: Int64Array, builtins: Int64Array, workspace: Workspace) -> int:
    """Fill the workspace's tokens, numbers and bags from its cells. Return the number of bag members."""
    cells, tokens, numbers, scratch = workspace.cells, workspace.tokens, workspace.numbers, workspace.scratch
    bag_sizes, member_tokens = workspace.bag_sizes, workspace.member_tokens
    member_count = 0
    for column in range(len(columns)):
        mode, field, flag_mask = columns[column, MODE], columns[column, VALUE_FIELD], columns[column, FLAG_MASK]
        number_index = columns[column, NUMBER_INDEX]
        for row in range(cells.shape[1]):
            cell = cells[column, row] or builtins[_NONE]
            if mode == SCALAR_MODE:
                has_token, token, has_number, number = _read_scalar(cell, flag_mask, builtins, scratch)
                if (field >= 0 and not has_token) or (number_index >= 0 and not has_number):
                    return UNSUPPORTED
                if flag_mask & BOOLEAN_WORD and token > np.uint64(1) and token != MISSING_TOKEN:
                    return UNSUPPORTED
                if flag_mask & SUBSECOND_EPOCH and abs(number) >= MIN_SUBSECOND_EPOCH:
                    return UNSUPPORTED
                if field >= 0:
                    tokens[field, row] = token
                if number_index >= 0:
                    numbers[number_index, row] = number
                continue
            if field >= 0:
                tokens[field, row] = MISSING_TOKEN
            if mode == EMPTY_MODE:
                if cell != builtins[_NONE]:
                    return UNSUPPORTED
                continue
            members = member_tokens[member_count : member_count + MAX_CELL_VALUES]
            size = _read_members(cell, flag_mask, builtins, scratch, members)
            if size == UNSUPPORTED:
                return UNSUPPORTED
            if size:
                tokens[field, row] = members[0]
            bag_sizes[field, row] = size if size > 1 else 0
            member_count += bag_sizes[field, row]
    return member_count


@kernel_with_gil
def encode_cells(
    data: int,
    tables: KeyTables,
    vocabulary: tuple[Any, Any, int],
    workspace: Workspace,
    bags: Bags,
    feature_ids: IndexArray,
    dense_features: Float32Array,
    counts: Int64Array,
) -> int:
    """Fill `feature_ids` and `dense_features`. Return the new number of bags, or a status.

    Args:
        data: The address of a list of dicts, or of a dict of lists.
        bags: With free capacity after its `tables.bag_count` bags.
        counts: (model field count, 3), to add to, or empty.
    """
    column_by_key, builtins, columns, fields, (edges, is_rounded, dense_offsets), bag_count = tables
    cells, tokens, flat_tokens, flat_ids, numbers, bin_tokens, dense_values, bag_sizes, member_tokens = workspace[:9]
    slots, usage, min_count = vocabulary
    bag_offsets, bag_ids, bag_weights = bags
    row_count, field_count = feature_ids.shape
    for column in range(len(cells)):
        for row in range(row_count):
            cells[column, row] = 0
    status = UNSUPPORTED
    if cpython.get_type(data) == builtins[_LIST]:
        status = _gather_rows(data, column_by_key, builtins, workspace.scratch, workspace.key_cache, cells)
    elif cpython.get_type(data) == builtins[_DICT]:
        status = _gather_columns(data, column_by_key, builtins, workspace.scratch, cells)
    if status == 0:
        status = _read_cells(columns, builtins, workspace)
    if status < 0:
        return status

    _encode_numbers(numbers, edges, is_rounded, dense_offsets, bin_tokens, dense_values)
    _scatter_numbers(columns, bin_tokens, dense_values, tokens, dense_features)
    if field_count:
        _lookup_ids(slots, usage, min_count, flat_tokens, fields, flat_ids)
    first_member = bag_offsets[bag_count]
    for field in range(field_count):
        unknown_count = missing_count = 0
        for row in range(row_count):
            is_missing, feature_id = tokens[field, row] == MISSING_TOKEN, flat_ids[field * row_count + row]
            is_unknown = feature_id == fields[field, OOV_INDEX] and not is_missing
            if len(member_tokens) and bag_sizes[field, row]:
                start = bag_offsets[bag_count]
                stop = bag_offsets[bag_count + 1] = start + bag_sizes[field, row]
                members = member_tokens[start - first_member : stop - first_member]
                _lookup_ids(slots, usage, min_count, members, fields[field : field + 1], bag_ids[start:stop])
                for entry in range(start, stop):
                    bag_weights[entry] = len(members) ** -0.5
                    is_unknown |= bag_ids[entry] == fields[field, OOV_INDEX]
                feature_id = np.uint32(BAG_FLAG + bag_count)
                bag_count += 1
            feature_ids[row, field] = np.uint32(fields[field, MISSING_ID]) if is_missing else feature_id
            unknown_count += is_unknown
            missing_count += is_missing
        if len(counts):
            counts[fields[field, MODEL_FIELD], CELL_COUNT] += row_count
            counts[fields[field, MODEL_FIELD], UNKNOWN_COUNT] += unknown_count
            counts[fields[field, MODEL_FIELD], MISSING_COUNT] += missing_count
    return bag_count


@kernel_inline
def _scatter_numbers(columns: Any, bin_tokens: Any, dense_values: Any, tokens: Any, dense_features: Any) -> None:
    """Copy the outputs of `_encode_numbers` to the bin fields' rows of `tokens`, and to `dense_features`."""
    for column in range(len(columns)):
        field, number_index = columns[column, FIRST_BIN_FIELD], columns[column, NUMBER_INDEX]
        for resolution in range(bin_tokens.shape[1] if field >= 0 else 0):
            for row in range(tokens.shape[1]):
                tokens[field + resolution, row] = bin_tokens[number_index, resolution, row]
    for row in range(len(dense_features)):
        for index in range(dense_features.shape[1]):
            dense_features[row, index] = dense_values[index, row]
