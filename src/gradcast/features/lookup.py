"""Encode rows for scoring. With few rows the per-call overhead dominates, so columns are processed in groups."""

from collections.abc import Iterable, Sequence, Set
from functools import reduce
from typing import Any

import numpy as np
import polars as pl

from gradcast.config import Settings
from gradcast.features.cell_counter import CellCounter
from gradcast.features.cells import ColumnCells
from gradcast.features.column import Field
from gradcast.features.id_matrix import FeatureIdBuilder
from gradcast.features.imputation import impute_ids
from gradcast.features.quantiles import BIN_COUNTS, BinTable
from gradcast.features.schema import Schema
from gradcast.features.string_hashing import MISSING_TOKEN
from gradcast.features.tokenizer import TokenizedColumn, parse_numbers
from gradcast.features.vocabulary import Vocabulary
from gradcast.logs.dictionary import DictionaryColumn
from gradcast.native.threads import get_core_count, parallel_map
from gradcast.native.types import Float32Array, IndexArray
from gradcast.sparse import SparseRows

_MIN_PARALLEL_ROWS = 20_000
_MAX_SUBSETS = 256
_SCALAR_KINDS = ("id", "quantity")
_CONCATENABLE_DTYPES = {pl.String, pl.Int32, pl.Int64, pl.Float32, pl.Float64}


def get_thread_count(settings: Settings, row_count: int) -> int:
    return get_core_count(settings.threads) if row_count >= _MIN_PARALLEL_ROWS else 1


def lookup_imputed_ids(vocabulary: Vocabulary, field: Field) -> tuple[IndexArray, Float32Array]:
    """Return the ids and weights that replace a missing value of a field that has an imputer."""
    assert field.imputer
    tokens, weights = field.imputer.get_bag()
    return vocabulary.lookup_tokens(tokens, [(field.salt, field.oov_index)]), weights


class RowLookup:
    """The schema as of one period, arranged for scoring. It must be rebuilt when the schema changes."""

    def __init__(self, schema: Schema, period_index: int, column_names: Set[str] | None = None) -> None:
        """With `column_names`, the encoded rows have only the fields and dense features of those columns."""
        names = schema.columns.keys() if column_names is None else column_names
        self.schema = schema
        self.period_index = period_index
        self.field_indices = np.flatnonzero([field.column in names for field in schema.fields])
        self.fields = fields = [schema.fields[index] for index in self.field_indices]
        self.numeric_columns = [column for column in schema.list_numeric_columns() if column.name in names]
        dense_indices = [column.dense_index for column in self.numeric_columns if column.dense_index is not None]
        self.dense_indices = np.array(dense_indices, np.int64)
        self.dense_count = len(dense_indices)
        self.bin_table = BinTable.from_columns([column.bin_parameters for column in self.numeric_columns], period_index)
        self.retired_indices = [index for index, field in enumerate(fields) if field.is_retired]
        self.value_indices = [index for index, field in enumerate(fields) if not (field.bin_count or field.is_retired)]
        # A column's bin fields are adjacent, so in this order they match the bin table's output.
        self.binned_indices = [index for index, column in enumerate(self.numeric_columns) if column.sketch]
        first_fields = {field.column: index for index, field in enumerate(fields) if field.bin_count == BIN_COUNTS[0]}
        starts = [first_fields[self.numeric_columns[index].name] for index in self.binned_indices]
        self.bin_field_indices = [start + offset for start in starts for offset in range(len(BIN_COUNTS))]
        self.field_lookups = [(field.salt, field.oov_index) for field in fields]
        self.imputed_indices = {index for index, field in enumerate(fields) if field.imputer}
        self.cell_counter = CellCounter(schema.fields)
        self._subsets: dict[frozenset[str], RowLookup] = {}
        self._empty_row: SparseRows | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cache, which other threads may fill while this object is copied."""
        return vars(self) | {"_subsets": {}}

    def select_given_columns(self, given_names: Set[str], other_names: Set[str] | None) -> "RowLookup":
        """Return the lookup of all columns but `other_names` or, if that is None, of `given_names`."""
        names = frozenset(given_names if other_names is None else self.schema.columns.keys() - other_names)
        if len(names) == len(self.schema.columns):
            return self
        if (subset := self._subsets.get(names)) is None:
            if len(self._subsets) >= _MAX_SUBSETS:
                self._subsets = {}
            subset = RowLookup(self.schema, self.period_index, names)
            subset.cell_counter = self.cell_counter
            self._subsets[names] = subset
        return subset

    def get_empty_row(self, vocabulary: Vocabulary, settings: Settings) -> SparseRows:
        """Return the encoding of one row whose cells are all missing."""
        if self._empty_row is None:
            self._empty_row = self.encode_rows(pl.DataFrame(), 1, vocabulary, settings, is_counted=False)
        return self._empty_row

    def encode_rows(
        self, table: pl.DataFrame, row_count: int, vocabulary: Vocabulary, settings: Settings, is_counted: bool = True
    ) -> SparseRows:
        series_by_name = dict(zip(table.columns, table.get_columns(), strict=True))
        thread_count = get_thread_count(settings, row_count)
        builder = FeatureIdBuilder(len(self.fields), row_count)
        is_counted = is_counted and self.cell_counter.counts is not None
        dictionaries: dict[str, DictionaryColumn] = {}  # of a long table's columns, so that each value is parsed once

        def lookup_tokens(indices: list[int], column: TokenizedColumn) -> tuple[list[int], TokenizedColumn, IndexArray]:
            return indices, column, vocabulary.lookup_tokens(column.tokens, [self.field_lookups[i] for i in indices])

        def lookup_values(indices: list[int]) -> tuple[list[int], TokenizedColumn, IndexArray]:
            field = self.fields[indices[0]]
            series = _concatenate_series([series_by_name.get(self.fields[index].column) for index in indices])
            is_per_row = is_counted or field.imputer or field.source.kind not in _SCALAR_KINDS
            if series is not None and row_count >= _MIN_PARALLEL_ROWS and not is_per_row:
                dictionaries[field.column] = DictionaryColumn.encode(series)
            values = ColumnCells(field.source, dictionaries.get(field.column, series), row_count, settings)
            return lookup_tokens(indices, values.tokenized)

        value_series = ((index, self.fields[index].source) for index in self.value_indices)
        keyed_series = ((index, series_by_name.get(column.name), column.kind) for index, column in value_series)
        results = list(parallel_map(lookup_values, _group_by_dtype(keyed_series, row_count), thread_count))
        dense_features = np.zeros((row_count, 0), np.float32)
        if self.numeric_columns:
            bins, dense_features = self._encode_numbers(series_by_name, dictionaries, row_count, settings)
            if self.bin_field_indices:
                results.append(lookup_tokens(self.bin_field_indices, bins))
        for indices, column, ids in results:
            self._set_ids(builder, vocabulary, indices, column, ids)
            if is_counted:
                self.cell_counter.add_cells(self.field_indices[indices], column, ids)
        for index in self.retired_indices:
            builder.ids_by_field[index] = self.fields[index].oov_index
        feature_ids, bags = builder.build_matrix(thread_count)
        labels, sample_weights = np.zeros(row_count, np.float32), np.ones(row_count, np.float32)
        return SparseRows(feature_ids, labels, sample_weights, bags, dense_features)

    def _encode_numbers(
        self,
        series_by_name: dict[str, pl.Series],
        dictionaries: dict[str, DictionaryColumn],
        row_count: int,
        settings: Settings,
    ) -> tuple[TokenizedColumn, Float32Array]:
        """Return the tokens of the bin fields, concatenated, and the dense features."""
        series = [series_by_name.get(column.name) for column in self.numeric_columns]
        numbers = np.full((len(series), row_count), np.nan)

        def parse_group(indices: list[int]) -> None:
            if dictionary := dictionaries.get(self.numeric_columns[indices[0]].name):
                numbers[indices] = dictionary.expand_to_rows(parse_numbers(dictionary.values))
            elif row_count and (values := _concatenate_series([series[index] for index in indices])) is not None:
                numbers[indices] = parse_numbers(values).reshape(len(indices), row_count)

        groups = _group_by_dtype(((index, values, "quantity") for index, values in enumerate(series)), row_count)
        parallel_map(parse_group, groups, get_thread_count(settings, row_count))
        tokens, dense_features = self.bin_table.encode_numbers(numbers)
        for index in np.flatnonzero(np.isnan(numbers).any(axis=1)).tolist():
            if self.numeric_columns[index].sketch:
                values = ColumnCells(self.numeric_columns[index], series[index], row_count, settings)
                tokens[index] = values.add_words(tokens[index]).tokens
        bins = TokenizedColumn(tokens[self.binned_indices].ravel(), "quantity")
        return bins, np.ascontiguousarray(dense_features[: self.dense_count].T)

    def _set_ids(
        self,
        builder: FeatureIdBuilder,
        vocabulary: Vocabulary,
        indices: list[int],
        column: TokenizedColumn,
        ids: IndexArray,
    ) -> None:
        """Store the `ids` of the fields at `indices`, with the missing values of optional columns imputed."""
        if self.imputed_indices.isdisjoint(indices) or not (column.tokens == MISSING_TOKEN).any():
            builder.set_ids(indices, column, ids)
        elif len(indices) == 1:
            builder.set_ids(indices, *impute_ids(column, ids, *lookup_imputed_ids(vocabulary, self.fields[indices[0]])))
        else:
            builder.set_ids(indices, column, ids)
            tokens, ids = column.tokens.reshape(len(indices), -1), ids.reshape(len(indices), -1)
            for part, index in enumerate(indices):
                if index in self.imputed_indices:
                    self._set_ids(builder, vocabulary, [index], TokenizedColumn(tokens[part], "id"), ids[part])


def _group_by_dtype(columns: Iterable[tuple[int, pl.Series | None, str]], row_count: int) -> list[list[int]]:
    """Group the indices of (index, series, kind) triples whose series can be parsed as one."""
    groups: dict[Any, list[int]] = {}
    for index, series, kind in columns:
        dtype = None if series is None else type(series.dtype)
        is_scalar = dtype in _CONCATENABLE_DTYPES and kind in _SCALAR_KINDS
        groups.setdefault((dtype, kind) if is_scalar and row_count < _MIN_PARALLEL_ROWS else index, []).append(index)
    return list(groups.values())


def _concatenate_series(parts: Sequence[Any]) -> pl.Series | None:
    if len(parts) == 1:
        return parts[0]
    return reduce(pl.Series.append, parts[1:], parts[0].clone())  # `append` is faster than `pl.concat`
