"""Encode raw periods and prediction requests as feature ids, with the same results in training and serving."""

from functools import partial
from typing import Any, TypedDict

import numpy as np
import polars as pl

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.features.background import BackgroundSample
from gradcast.features.cells import ColumnCells
from gradcast.features.column import Column, ColumnKind, Field
from gradcast.features.id_matrix import FeatureIdBuilder, build_row_matrix, hash_row_contents
from gradcast.features.imputation import impute_ids, update_imputer
from gradcast.features.label_times import LabelTimes
from gradcast.features.leakage import LeakageMonitor, LeakageMonitorState
from gradcast.features.lookup import RowLookup, get_thread_count, lookup_imputed_ids
from gradcast.features.period import Period
from gradcast.features.quantiles import BIN_COUNTS, BinTable
from gradcast.features.row_hashing import argsort_hashes
from gradcast.features.schema import Schema, SchemaState, read_column
from gradcast.features.token_strings import TokenStrings, TokenStringsState
from gradcast.features.tokenizer import TokenizedColumn
from gradcast.features.vocabulary import Vocabulary, VocabularyState
from gradcast.logs import dictionary
from gradcast.logs.codes import (
    NO_COUNTS,
    build_descriptors,
    find_distinct_values,
    get_code_dtype,
    translate_codes,
)
from gradcast.logs.period import RawPeriod
from gradcast.native.threads import parallel_map
from gradcast.native.types import Float32Array, IndexArray, Int64Array
from gradcast.sparse import SparseRows
from gradcast.sparse.rows import SparseRowsState

_MIN_NEW_FRACTION = 0.98  # a few sessions span two periods
_MAX_LISTED_COLUMNS = 20


class FeatureEncoderState(TypedDict):
    """The keys are part of the model directory format, so some differ from the attributes' names."""

    schema: SchemaState
    leakage: LeakageMonitorState
    vocabulary: VocabularyState
    spellings: TokenStringsState  # `token_strings`
    periods: int  # `period_count`
    waiting: list[dict[str, Any]]  # `pending_periods`
    background: SparseRowsState | None


class FeatureEncoder:
    """The schema and the vocabulary. `add_period` updates them; `lookup_rows` only reads them.

    Args:
        settings: The run's settings.
        vocabulary: An empty vocabulary, such as a sharded one. A local one by default.
        token_strings: An empty store for the ids' strings. A local one by default.
    """

    def __init__(
        self, settings: Settings, vocabulary: Vocabulary | None = None, token_strings: TokenStrings | None = None
    ) -> None:
        self.settings = settings
        self.vocabulary = Vocabulary(settings.min_count) if vocabulary is None else vocabulary
        self.schema = Schema(self.vocabulary)
        self.leakage_monitor = LeakageMonitor()
        self.token_strings = TokenStrings() if token_strings is None else token_strings
        self.background = BackgroundSample()
        self.period_count = 0  # periods encoded so far
        self.pending_periods: list[RawPeriod] = []  # added, but held back by `label_delay`
        self._row_lookup: RowLookup | None = None

    @property
    def fields(self) -> list[Field]:
        """The model's inputs. A column may have several."""
        return self.schema.fields

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the model uses."""
        return [name for name in self.schema.columns if name not in self.settings.ignore]

    @property
    def required_columns(self) -> list[str]:
        """The columns that rows to score must have. After the first period with rows, none is ever added."""
        return [name for name in self.columns if self.schema.columns[name].is_required]

    @property
    def column_kinds(self) -> dict[str, ColumnKind]:
        """How each column's cells are parsed. A column of integers or dates is "id", even if it has bins."""
        return {name: self.schema.columns[name].kind for name in self.columns}

    @property
    def reader_kinds(self) -> dict[str, str]:
        """The readers' `learned_kinds`: `column_kinds`, with "integer" for a categorical column of numbers."""
        columns = self.schema.columns
        return {name: columns[name].kind if columns[name].sample is None else "integer" for name in self.columns}

    @property
    def row_lookup(self) -> RowLookup:
        """The encoding of the period that is being served."""
        if self._row_lookup is None:
            self._row_lookup = RowLookup(self.schema, self.period_count + len(self.pending_periods))
        return self._row_lookup

    def require_columns(self, column_names: list[str]) -> None:
        """Raise InputError if one of `required_columns` is not in `column_names`."""
        if missing_names := [f'"{name}"' for name in self.required_columns if name not in column_names]:
            listing = " or ".join(missing_names[:_MAX_LISTED_COLUMNS])
            listing += " or others" * (len(missing_names) > _MAX_LISTED_COLUMNS)
            advice = "add it" if len(missing_names) == 1 else "add them"
            raise InputError(f"the rows have no column {listing}, which the model uses; {advice}, even if empty")

    def lookup_rows(self, columns: pl.DataFrame, row_count: int) -> SparseRows:
        """Encode rows with the current vocabulary, for scoring. Their labels are 0 and their sample weights 1."""
        return self.row_lookup.encode_rows(columns, row_count, self.vocabulary, self.settings)

    def add_period(self, raw_period: RawPeriod) -> Period | None:
        """Add a period that has ended, and encode the one whose labels are now known.

        That is the period added `label_delay` calls earlier, or None if there is none yet. If a column is
        rejected with InputError, the encoder is unchanged.
        """
        pending = [*self.pending_periods, raw_period]
        period = self._encode_period(pending.pop(0)) if len(pending) > self.settings.label_delay else None
        self.pending_periods = pending
        self._row_lookup = None
        return period

    def _encode_period(self, raw_period: RawPeriod) -> Period:
        row_count, period_index = len(raw_period), self.period_count
        leakage_monitor = self.leakage_monitor.with_period(raw_period, self.settings.keep)
        columns = self._read_columns(raw_period)
        self.leakage_monitor = leakage_monitor  # nothing below raises InputError
        columns = self.schema.add_columns(columns, period_index) if row_count else []
        weights = np.ones(row_count, np.float32) if raw_period.sample_weights is None else raw_period.sample_weights
        order, known_labels, label_times = self._sort_rows(raw_period, columns, weights)
        retirements = self.schema.test_columns(columns, known_labels, order, period_index)
        builder = FeatureIdBuilder(len(self.fields), row_count)
        new_ids_by_field, dense_features = self._encode_columns(columns, builder, order)
        self.schema.finish_period(columns, retirements, order, period_index)
        del columns  # free the tokens before the id matrix is allocated
        feature_ids, bags = builder.build_matrix(get_thread_count(self.settings, row_count), order)
        new_ids = np.concatenate([np.zeros(0, np.uint32), *new_ids_by_field])
        period = Period(
            index=period_index,
            rows=SparseRows(feature_ids, raw_period.labels[order], weights[order], bags, dense_features),
            order=order,
            period_fraction=raw_period.period_fraction[order],
            fields=tuple(field.name for field in self.fields),
            oov_indices=np.array([field.oov_index for field in self.fields], np.uint32),
            table_size=self.vocabulary.table_size,
            new_ids=new_ids,
            keys=self.vocabulary.get_keys(new_ids),
            field_indices=np.repeat(np.arange(len(self.fields), dtype=np.int32), list(map(len, new_ids_by_field))),
            evicted=self.vocabulary.evict(period_index, self.settings.max_ids, self.settings.max_age),
            retired_fields=tuple(index for index, field in enumerate(self.fields) if field.is_retired),
            label_times=label_times,
        )
        if len(period.evicted):
            self.token_strings.evict(period.evicted)
        self.background.add_period(period)
        self.period_count += 1
        return period

    def _sort_rows(
        self, raw_period: RawPeriod, columns: list[ColumnCells], weights: Float32Array
    ) -> tuple[Int64Array, Float32Array, LabelTimes | None]:
        """Order the rows by a hash of their content, so that training does not depend on the log's order.

        Returns:
            The order, the labels known at the end of the period (in input order), and the ordered label times.
        """
        contents = (values.compute_content_tokens() for values in columns)
        if not self.settings.label_time:
            hashes = hash_row_contents(contents, [raw_period.labels, weights, raw_period.period_fraction])
            return argsort_hashes(hashes), raw_period.labels, None
        label_times, order = LabelTimes.from_raw_period(raw_period, contents, weights, self.settings)
        known_labels = np.empty_like(raw_period.labels)
        known_labels[order] = label_times.get_known_labels(label_times.end_timestamp)
        return order, known_labels, label_times

    def _read_columns(self, raw_period: RawPeriod) -> list[ColumnCells]:
        """Parse the cells of every column that the model uses or might use. This does not change the encoder."""
        row_count, cells_by_name = len(raw_period), raw_period.features.columns

        def read_candidate(column: Column) -> ColumnCells:
            return read_column(column, cells_by_name.get(column.name), row_count, self.settings)

        candidates = self.schema.list_candidate_columns(list(cells_by_name), self.settings) if row_count else []
        return parallel_map(read_candidate, candidates, get_thread_count(self.settings, row_count))

    def _encode_columns(
        self, columns: list[ColumnCells], builder: FeatureIdBuilder, order: Int64Array
    ) -> tuple[list[IndexArray], Float32Array]:
        """Fill `builder`. Return the new ids of each field, and the dense features of the rows in `order`."""
        thread_count = get_thread_count(self.settings, builder.row_count)
        numeric_columns = [values for values in columns if values.column.has_numbers]
        encoded = parallel_map(partial(_encode_numbers, period_index=self.period_count), numeric_columns, thread_count)
        bins_by_name, dense_columns = {}, {}
        for values, (bins, dense_values) in zip(numeric_columns, encoded, strict=True):
            bins_by_name[values.column.name] = bins
            if values.column.dense_index is not None:
                dense_columns[values.column.dense_index] = dense_values, values.codes
        dense_parts = [dense_columns[index] for index in range(len(dense_columns))]
        descriptors = build_descriptors([table for table, _ in dense_parts], [codes for _, codes in dense_parts])
        dense_features = build_row_matrix(descriptors, builder.row_count, thread_count, order)

        new_ids_by_field = [np.zeros(0, np.uint32)] * len(self.fields)
        field_indices: dict[str, list[int]] = {}
        for index, field in enumerate(self.fields):
            field_indices.setdefault(field.column, []).append(index)
        for values in columns:
            for index in field_indices[values.column.name]:
                field = self.fields[index]
                if field.is_retired:
                    builder.ids_by_field[index] = field.oov_index
                    field.imputer = None
                else:
                    tokenized = bins_by_name[field.column][field.bin_count] if field.bin_count else values.tokenized
                    new_ids_by_field[index] = self._add_tokens(index, tokenized, builder)
        return new_ids_by_field, dense_features.view(np.float32)

    def _add_tokens(self, field_index: int, column: TokenizedColumn, builder: FeatureIdBuilder) -> IndexArray:
        """Add one field's tokens to the vocabulary and their ids to `builder`, and return the new ids."""
        field = self.fields[field_index]
        imputed_bag = lookup_imputed_ids(self.vocabulary, field) if field.imputer else None  # as it was served
        counts = NO_COUNTS if column.counts is None else column.counts
        ids, admitted = self.vocabulary.add_tokens(
            column.tokens, field.salt, field.oov_index, self.period_count, counts
        )
        new_ids = ids[admitted]
        if column.strings is not None and len(admitted):
            self.token_strings.add_strings(new_ids, column.strings[admitted])
        if field.source.may_become_optional and _are_values_new(
            column, ids, np.append(new_ids, np.uint32(field.oov_index))
        ):
            field.source.is_required = False
        is_optional = not field.source.is_required and field.kind != "vector"
        if (imputed_bag or is_optional) and column.codes is not None:
            column, ids = column.expand_to_rows(), ids[column.codes]
        builder.set_ids([field_index], *(impute_ids(column, ids, *imputed_bag) if imputed_bag else (column, ids)))
        if is_optional:
            field.imputer = update_imputer(field.imputer, column, builder.row_count)
        return new_ids

    def state_dict(self) -> FeatureEncoderState:
        return {
            "schema": self.schema.state_dict(),
            "leakage": self.leakage_monitor.state_dict(),
            "vocabulary": self.vocabulary.state_dict(),
            "spellings": self.token_strings.state_dict(),
            "periods": self.period_count,
            "waiting": [raw_period.state_dict() for raw_period in self.pending_periods],
            "background": self.background.state_dict(),
        }

    def load_state_dict(self, state: FeatureEncoderState) -> None:
        self.schema.load_state_dict(state["schema"])
        self.leakage_monitor = LeakageMonitor.from_state_dict(state["leakage"])
        self.vocabulary.load_state_dict(state["vocabulary"])
        self.token_strings.load_state_dict(state["spellings"])
        self.period_count = state["periods"]
        self.pending_periods = list(map(RawPeriod.from_state_dict, state["waiting"]))
        self.background = BackgroundSample.from_state_dict(state["background"])
        self._row_lookup = None


def _are_values_new(column: TokenizedColumn, ids: IndexArray, unseen_ids: IndexArray) -> bool:
    """Return whether nearly every row was out of vocabulary when it was served, as with a session id."""
    return bool(np.average(np.isin(ids, unseen_ids), weights=column.counts) >= _MIN_NEW_FRACTION)


def _encode_numbers(values: ColumnCells, period_index: int) -> tuple[dict[int, TokenizedColumn], Float32Array]:
    """Return a column's bin tokens by bin count, and the dense feature of each of its `numbers`."""
    bin_table = BinTable.from_columns([values.column.bin_parameters], period_index)
    (bin_tokens,), (dense_values,) = bin_table.encode_numbers(values.numbers[None])
    if not values.column.sketch:
        return {}, dense_values
    bins = [_deduplicate_tokens(values.add_words(tokens)) for tokens in bin_tokens]
    return dict(zip(BIN_COUNTS, bins, strict=True)), dense_values


def _deduplicate_tokens(column: TokenizedColumn) -> TokenizedColumn:
    """Return a column with one token per distinct value, so that the vocabulary, which is serial, has little to do."""
    if len(column.tokens) < dictionary.MIN_ENCODED_ROWS:
        return column
    if not (
        distinct := find_distinct_values(
            pl.Series(column.tokens), NO_COUNTS if column.counts is None else column.counts
        )
    ):
        return column
    codes = np.empty(len(column.tokens if column.codes is None else column.codes), get_code_dtype(len(distinct.counts)))
    translate_codes(column.codes, distinct.codes, codes)
    strings = None if column.strings is None else column.strings[distinct.first_indices]
    tokens = column.tokens[distinct.first_indices]
    return TokenizedColumn(tokens, column.inferred_kind, strings, codes=codes, counts=distinct.counts)
