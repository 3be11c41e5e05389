"""Encode rows that are Python dicts without building a table, whose overhead dominates a small request."""

from collections.abc import Set
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gradcast.config import Settings, normalize_column_name
from gradcast.errors import InputError
from gradcast.features import dict_kernel
from gradcast.features.column import Column
from gradcast.features.dict_vectors import VectorField
from gradcast.features.encoder import FeatureEncoder
from gradcast.features.lookup import RowLookup
from gradcast.features.quantiles import BIN_COUNTS
from gradcast.features.vocabulary import Vocabulary
from gradcast.logs import read_rows
from gradcast.logs.limits import MAX_CELL_VALUES
from gradcast.logs.values import screening
from gradcast.native import cpython
from gradcast.native.compilation import call_unchecked
from gradcast.native.types import Float32Array
from gradcast.sparse import Bags, SparseRows

type DictRows = list[dict[str, Any]] | dict[str, list[Any]]  # by row, or by column

MAX_ROWS = 20_000  # a larger input is encoded as a table, on several threads
_MAX_LAYOUTS = 256
_MAX_KEY_CHARACTERS = 100_000  # of one layout
_MEMBERS_PER_CELL = 64  # capacity for the mean multi-valued cell
_NO_COUNTS = np.zeros((0, 3), np.int64)
_ZEROS, _ONES = np.zeros(MAX_ROWS, np.float32), np.ones(MAX_ROWS, np.float32)  # labels and sample weights


class EncodedColumns(NamedTuple):
    """Some or all of the model's columns, as feature ids."""

    rows: SparseRows  # has the fields and dense features of `lookup`
    lookup: RowLookup
    column_names: frozenset[str]  # of the model's columns that the input has
    time_keys: tuple[Any, ...]  # the input's names for the time columns


class DictEncoder:
    """Encodes dicts exactly as `read_rows` and `RowLookup.encode_rows` do, or returns None to leave them to those.

    It is valid for as long as `encoder.row_lookup` and `settings` are.
    """

    def __init__(self, encoder: FeatureEncoder, settings: Settings) -> None:
        self.lookup = encoder.row_lookup
        self.vocabulary = vocabulary = encoder.vocabulary
        self.required_names = frozenset(encoder.required_columns)
        self.settings = settings
        self._is_enabled = type(vocabulary) is Vocabulary and cpython.has_gil()  # a sharded one is in other processes
        self._layouts: dict[tuple[tuple[str, ...], frozenset[str] | None], _KeyLayout | None] = {}

    def encode_rows(self, data: DictRows, other_columns: frozenset[str] | None) -> EncodedColumns | None:
        """Encode a non-empty list of dicts or dict of lists.

        Args:
            other_columns: The columns to leave out; any other that `data` lacks is empty. With None, only the
                columns that `data` has are encoded.
        """
        if isinstance(data, dict):
            keys, row_count = tuple(data), len(next(iter(data.values())))
        else:
            keys, row_count = tuple(data[0]), len(data)
        if not (self._is_enabled and row_count <= MAX_ROWS):
            return None
        layout = self._get_layout(keys, other_columns)
        result = layout.encode_rows(data, row_count) if layout else dict_kernel.UNSUPPORTED
        if result == dict_kernel.UNKNOWN_KEY and all(type(row) is dict for row in data):
            layout = self._get_layout(tuple(dict.fromkeys(chain.from_iterable(data))), other_columns)
            result = layout.encode_rows(data, row_count) if layout else dict_kernel.UNSUPPORTED
        return None if isinstance(result, int) else result

    def _get_layout(self, keys: tuple[str, ...], other_columns: frozenset[str] | None) -> "_KeyLayout | None":
        try:
            return self._layouts[keys, other_columns]
        except KeyError:
            pass
        if any(type(key) is not str for key in keys) or sum(map(len, keys)) > _MAX_KEY_CHARACTERS:
            return None
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts = {}
        layout = self._layouts[keys, other_columns] = self._create_layout(keys, other_columns)
        return layout

    def _create_layout(self, keys: tuple[str, ...], other_columns: frozenset[str] | None) -> "_KeyLayout | None":
        """Read one row whose cells are the indices of their keys, so that the reader alone decides what a key means."""
        time_keys = find_time_keys(keys, self.settings)
        if time_keys and self.settings.time_feature:
            return None
        settings, names = exclude_time_features(self.settings, self.lookup.schema.columns.keys())
        try:
            _, features = next(read_rows([{key: index for index, key in enumerate(keys)}], settings, names))
        except InputError:
            return None
        key_by_name = {column.name: keys[column[0]] for column in features}
        lookup = self.lookup.select_given_columns(key_by_name.keys(), other_columns)
        return _KeyLayout(keys, key_by_name, time_keys, lookup, self.vocabulary, self.settings)


_dict_encoders: WeakKeyDictionary[FeatureEncoder, DictEncoder] = WeakKeyDictionary()


def get_dict_encoder(encoder: FeatureEncoder, settings: Settings) -> DictEncoder:
    dict_encoder = _dict_encoders.get(encoder)
    if dict_encoder is None or dict_encoder.lookup is not encoder.row_lookup or dict_encoder.settings is not settings:
        dict_encoder = _dict_encoders[encoder] = DictEncoder(encoder, settings)
    return dict_encoder


def find_time_keys(keys: tuple[Any, ...], settings: Settings) -> tuple[Any, ...]:
    return tuple(key for key in keys if normalize_column_name(str(key)) in settings.time_columns)


def exclude_time_features(settings: Settings, column_names: Set[str]) -> tuple[Settings, Set[str]]:
    """Return the arguments of `read_rows` for rows that have no time."""
    return settings.replace(time_feature=()), column_names - {f"time.{part}" for part in settings.time_feature}


class _KeyLayout:
    """The kernel's arguments for rows that have these keys, or some of them."""

    def __init__(
        self,
        keys: tuple[str, ...],
        key_by_name: dict[str, str],
        time_keys: tuple[str, ...],
        lookup: RowLookup,
        vocabulary: Vocabulary,
        settings: Settings,
    ) -> None:
        self.lookup = lookup
        self.vocabulary = vocabulary
        self.column_names = frozenset(key_by_name)
        self.time_keys = time_keys
        columns = _describe_columns(lookup, settings)
        self.vector_fields = []
        for index in lookup.value_indices:
            if (field := lookup.fields[index]).source.scaler and field.column in key_by_name:
                self.vector_fields.append(VectorField(key_by_name[field.column], index, lookup, vocabulary))
                del columns[field.column]
        names = sorted(columns.keys() & key_by_name.keys(), key=lambda name: columns[name][dict_kernel.VALUE_FIELD])
        self.column_by_key = dict.fromkeys(keys, dict_kernel.UNUSED_KEY)
        self.column_by_key.update((key_by_name[name], index) for index, name in enumerate(names))
        column_table = np.array([columns[name] for name in names], np.int64).reshape(-1, 5)
        self.multi_count = int((column_table[:, dict_kernel.MODE] == dict_kernel.MULTI_MODE).sum())
        empty_row = lookup.get_empty_row(vocabulary, settings)
        self.bags = empty_row.bags  # those of missing values
        fields = zip(lookup.field_lookups, empty_row.feature_ids[0], lookup.field_indices, strict=True)
        entries = [(int(salt), oov_index, int(empty_id), int(index)) for (salt, oov_index), empty_id, index in fields]
        self.tables = dict_kernel.KeyTables(
            id(self.column_by_key),
            dict_kernel.BUILTIN_ADDRESSES,
            column_table,
            np.array(entries, np.uint64).reshape(-1, 4),
            (lookup.bin_table.edges, lookup.bin_table.is_rounded, lookup.bin_table.offsets),
            len(self.bags.offsets) - 1,
        )
        self.single_row_workspace = self._allocate_workspace(1)

    def encode_rows(self, data: DictRows, row_count: int) -> EncodedColumns | int:
        """Return the rows, or the kernel's status."""
        vector_weights = self._read_vectors(data) if self.vector_fields else []
        if vector_weights is None:
            return dict_kernel.UNSUPPORTED
        lookup, vocabulary = self.lookup, self.vocabulary
        feature_ids = np.empty((row_count, len(lookup.fields)), np.uint32)
        dense_features = np.empty((row_count, lookup.dense_count), np.float32)
        workspace = self.single_row_workspace if row_count == 1 else self._allocate_workspace(row_count)
        bags = self._allocate_bags(row_count, len(workspace.member_tokens)) if self.multi_count else self.bags
        counts = lookup.cell_counter.counts
        bag_count: int = call_unchecked(
            dict_kernel.encode_cells,
            None,
            id(data),
            self.tables,
            (vocabulary.slots, vocabulary.usage, vocabulary.min_count),
            workspace,
            bags,
            feature_ids,
            dense_features,
            _NO_COUNTS if counts is None else counts,
        )
        if bag_count < 0:
            return bag_count
        if self.multi_count:
            offsets, ids, weights = bags
            bags = Bags(offsets[: bag_count + 1], ids[: offsets[bag_count]], weights[: offsets[bag_count]])
        for field, weights in vector_weights:
            bags = field.append_bags(feature_ids, bags, weights)
        rows = SparseRows(feature_ids, _ZEROS[:row_count], _ONES[:row_count], bags, dense_features)
        return EncodedColumns(rows, lookup, self.column_names, self.time_keys)

    def _read_vectors(self, data: DictRows) -> list[tuple[VectorField, Float32Array]] | None:
        """Return the weights of each vector field, or None if a cell needs the reader."""
        if isinstance(data, list) and any(type(row) is not dict for row in data):
            return None
        results = []
        for field in self.vector_fields:
            cells = data[field.key] if isinstance(data, dict) else [row.get(field.key) for row in data]
            if (weights := field.read_weights(cells)) is None:
                return None
            results.append((field, weights))
        return results

    def _allocate_workspace(self, row_count: int) -> dict_kernel.Workspace:
        member_capacity = max(row_count * self.multi_count * _MEMBERS_PER_CELL, MAX_CELL_VALUES)
        return dict_kernel.Workspace.allocate(self.tables, row_count, member_capacity if self.multi_count else 0)

    def _allocate_bags(self, row_count: int, member_count: int) -> Bags:
        cell_count = row_count * self.multi_count
        arrays: list[Any] = []
        sources: tuple[Any, ...] = self.bags
        for source, capacity in zip(sources, (cell_count, member_count, member_count), strict=True):
            arrays.append(np.empty(len(source) + capacity, source.dtype))
            arrays[-1][: len(source)] = source
        return Bags(*arrays)


def _describe_columns(lookup: RowLookup, settings: Settings) -> dict[str, list[int]]:
    """Return each column's row of the kernel's `columns`."""
    value_fields = {lookup.fields[index].column: index for index in lookup.value_indices}
    bin_fields = {lookup.fields[index].column: index for index in lookup.bin_field_indices[:: len(BIN_COUNTS)]}
    number_indices = {column.name: index for index, column in enumerate(lookup.numeric_columns)}
    return {
        name: [
            _choose_mode(column, settings),
            *(indices.get(name, -1) for indices in (value_fields, bin_fields, number_indices)),
            _compute_flag_mask(column, settings),
        ]
        for name, column in {field.column: field.source for field in lookup.fields}.items()
    }


def _choose_mode(column: Column, settings: Settings) -> int:
    if column.kind == "id" or column.has_only_bins:
        return dict_kernel.SCALAR_MODE
    has_own_separator = settings.multi_separator or " " in settings.get_extra_separators(column.name)
    has_own_separator = has_own_separator or bool(settings.get_column_format(column.name).has_commas_in_ids)
    if column.kind == "multi" and not column.has_numbers and not has_own_separator:
        return dict_kernel.MULTI_MODE
    return dict_kernel.EMPTY_MODE


def _compute_flag_mask(column: Column, settings: Settings) -> int:
    """Return the screening flags of the strings that `canonicalize_table` may convert in this column."""
    if not settings.canonical_values:
        return 0
    column_format = settings.get_column_format(column.name)
    ignored = 0 if column_format.is_datetime else dict_kernel.SUBSECOND_EPOCH
    ignored |= 0 if column_format.is_boolean else dict_kernel.BOOLEAN_WORD
    if column.name in settings.multi or column_format.is_boolean is False:
        ignored |= screening.BOOLEAN_LETTER
    if column.name in settings.multi or column.name in settings.id:
        ignored |= screening.FORMATTED_NUMBER
    return ~ignored
