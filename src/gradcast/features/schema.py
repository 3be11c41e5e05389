"""Decide which columns the model uses, of which kind and as which fields, from the periods seen so far."""

import logging
from typing import Any, TypedDict

import numpy as np
import polars as pl

from gradcast.config import FeatureSettings, Settings
from gradcast.features import leakage, ordinality
from gradcast.features.cells import ColumnCells
from gradcast.features.column import Column, ColumnKind, Field
from gradcast.features.quantiles import (
    BIN_COUNTS,
    QuantileSketch,
    choose_offset,
    fits_float32,
    round_to_float32,
    select_quantiles,
)
from gradcast.features.string_hashing import MISSING_TOKEN
from gradcast.features.tokenizer import FeatureKind
from gradcast.features.vectors import VectorScaler, detect_dimension
from gradcast.features.vocabulary import Vocabulary
from gradcast.logs.dictionary import DictionaryColumn
from gradcast.logs.readers.frames import remove_name
from gradcast.native.types import Float32Array, Float64Array, Int64Array, UInt64Array

logger = logging.getLogger("gradcast.schema")  # the daily job defers its messages

DECLARABLE_KINDS: tuple[FeatureKind, ...] = ("id", "quantity", "multi")  # each is also the name of a setting
KIND_LABELS: dict[ColumnKind, str] = {
    "id": "categorical",
    "quantity": "numeric",
    "multi": "multi-valued",
    "vector": "vector",
}
_INTEGER_LABEL = "integer: categorical, and numeric too if the order matters"
MAX_DENSE_COLUMNS = 256
_MAX_UNBINNED_VALUES = 16  # an integer column with no more distinct values than this gets no bins
_MAX_LOW_CARDINALITY = 64  # and with no more than this, it always keeps its ids
_MIN_NUMBER_FRACTION = 0.9
_MIN_HASH_RANGE = 2.0**60


class SchemaState(TypedDict):
    columns: list[dict[str, Any]]
    fields: list[dict[str, Any]]
    unique: list[list[Any]]  # [column name, sketch] pairs
    has_rows: bool


def read_column(column: Column, cells: DictionaryColumn | None, row_count: int, settings: Settings) -> ColumnCells:
    """Parse a period's cells. A new column was never served, so the kind that they show is applied at once."""
    values = ColumnCells(column, cells, row_count, settings)
    if cells and values.series is not None and not column.period_count:
        is_inferred = _get_declared_kind(column.name, settings) is None
        is_list = isinstance(values.series.dtype, pl.List)
        if is_inferred:
            column.kind = "multi" if is_list else values.tokenized.inferred_kind
        has_pipes = values.series.dtype == pl.String and not is_inferred and values.series.str.contains(r"\|").any()
        may_be_vector = column.kind == "multi" if is_inferred else column.kind == "quantity" and (is_list or has_pipes)
        if may_be_vector and (
            dimension := detect_dimension(remove_name(cells.decode()), is_declared_numeric=not is_inferred)
        ):
            column.kind, column.scaler = "vector", VectorScaler.from_dimension(dimension)
        column.uses_log_buckets |= is_list
        if column.kind != "id":
            values = ColumnCells(column, cells, row_count, settings)
    values.has_values  # noqa: B018  (parses and caches the cells, on the caller's thread)
    if column.sketch:
        values.sorted_numbers  # noqa: B018
    return values


class Schema:
    """The columns and their fields, each in the order in which they were added.

    A non-empty period goes through `list_candidate_columns`, `read_column`, `add_columns` and `test_columns`, is
    encoded, and then goes through `finish_period`. The earlier steps only add fields, which the served model lacks;
    `finish_period` makes the changes that affect existing fields. Training thus encodes a row as serving did.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.columns: dict[str, Column] = {}
        self.fields: list[Field] = []
        self.unique_sketches: dict[str, UInt64Array] = {}  # columns that get no ids → sketch of their values
        self.has_rows = False  # whether a non-empty period has been added

    def list_numeric_columns(self) -> list[Column]:
        """Return the columns of the dense features in order, followed by any others that have bins."""
        columns = [column for column in self.columns.values() if column.has_numbers]
        return sorted(columns, key=lambda c: MAX_DENSE_COLUMNS if c.dense_index is None else c.dense_index)

    @property
    def dense_count(self) -> int:
        return sum(column.dense_index is not None for column in self.columns.values())

    def list_candidate_columns(self, column_names: list[str], settings: Settings) -> list[Column]:
        """Return the existing columns, followed by a new Column for each other name in sorted order."""
        uses_log_buckets = settings.protocol_options.use_paper_buckets
        new_columns = [
            Column(name, _get_declared_kind(name, settings) or "id", uses_log_buckets=uses_log_buckets)
            for name in sorted(set(column_names) - set(self.columns))
        ]
        return [*self.columns.values(), *new_columns]

    def add_columns(self, candidates: list[ColumnCells], period_index: int) -> list[ColumnCells]:
        """Add the new columns that have usable values, and return those of `candidates` that the model uses."""
        for values in candidates:
            column = values.column
            if column.name in self.columns:
                column.is_required &= values.has_values
                was_unique = values.has_values and column.name in self.unique_sketches
                if was_unique and not self._track_uniqueness(values) and not column.has_only_bins:
                    self._add_field(column)
            elif values.has_values:
                self._add_column(values, period_index)
        self.has_rows = True
        return [values for values in candidates if values.column.name in self.columns]

    def _add_column(self, values: ColumnCells, period_index: int) -> None:
        column = values.column
        is_first_occurrence = column.name not in self.unique_sketches
        is_unique = self._track_uniqueness(values)
        if is_unique and not (is_first_occurrence and not column.uses_log_buckets and _is_measurement(values)):
            if is_first_occurrence:
                message = 'Column "%s" is unique to each row, so it is excluded until its values repeat.'
                logger.info(message, column.name)
            return
        self.columns[column.name] = column
        column.is_required = not self.has_rows and not is_unique
        if column.has_only_bins or is_unique:
            column.is_rounded = column.has_only_bins and fits_float32(values.sorted_numbers)
            self._add_bins(values, period_index)
        else:
            self._add_field(column)

    def _track_uniqueness(self, values: ColumnCells) -> bool:
        """Update a column's sketch, and return whether its values are still unique per row."""
        name, settings = values.column.name, values.settings
        sketch = self.unique_sketches.pop(name, None)
        if values.column.kind != "id" or name in settings.keep or name in settings.id:
            return False
        if sketch is None and values.codes is not None and 2 * len(values.tokenized.tokens) < values.row_count:
            return False
        tokens = values.tokenized.expand_to_rows().tokens
        if sketch is None and not leakage.is_unique_per_row(tokens):
            return False
        sketch = leakage.update_unique_sketch(np.zeros(0, np.uint64) if sketch is None else sketch, tokens)
        if sketch is not None:
            self.unique_sketches[name] = sketch
        return sketch is not None

    def _add_field(self, column: Column, bin_count: int = 0) -> None:
        name = f"{column.name}:{bin_count}" if bin_count else column.name
        while any(field.name == name for field in self.fields):  # another column may be named "price:8"
            name += ":"
        self.fields.append(Field(name, column, self.vocabulary.allocate_oov_index(), bin_count))

    def _add_bins(self, values: ColumnCells, period_index: int) -> None:
        values.column.sketch = QuantileSketch.from_quantiles(_compute_quantiles(values), period_index)
        for bin_count in BIN_COUNTS:
            self._add_field(values.column, bin_count)
        self._add_dense_feature(values)

    def _add_dense_feature(self, values: ColumnCells) -> None:
        if values.column.dense_index is None and (dense_count := self.dense_count) < MAX_DENSE_COLUMNS:
            values.column.dense_index = dense_count
            values.column.dense_offset = choose_offset(values.sorted_numbers)

    def test_columns(
        self, columns: list[ColumnCells], labels: Float32Array, order: Int64Array, period_index: int
    ) -> dict[str, bool]:
        """Give bins to the categorical columns that turn out to be numeric, and fit new vectors' statistics.

        Args:
            order: A permutation of the rows that does not depend on their order in the log.

        Returns:
            For each binned column that was tested, whether its ids are to be retired by `finish_period`.
        """
        balanced_rows = ordinality.select_balanced_rows(labels, order)
        retirements: dict[str, bool] = {}
        for values in columns:
            column = values.column
            if column.scaler and not column.period_count:
                column.scaler.add_vectors(values.vectors[order])
            is_inferred = column.kind == "id" and column.name not in values.settings.id
            if not is_inferred or column.uses_log_buckets or not values.has_values:
                continue
            if column.suggested_kind == "quantity" == values.tokenized.inferred_kind and not column.sketch:
                self._add_bins(values, period_index)  # trained for one period before they replace the ids
            recent_numbers = _update_sample(values, balanced_rows, order[: ordinality.MAX_SAMPLE_ROWS])
            if recent_numbers is not None and self._test_numbers(values, recent_numbers, period_index):
                retirements[column.name] = len(recent_numbers) > _MAX_LOW_CARDINALITY and self._are_ids_redundant(
                    column
                )
        for field in self.fields:
            if not field.source.period_count and not field.bin_count:  # never served, so it applies at once
                field.is_retired = retirements.get(field.column, False)
        return retirements

    def _are_ids_redundant(self, column: Column) -> bool:
        """The sample cannot show weak effects of ids, so a column that gained bins by chance must keep its ids."""
        assert column.sample is not None
        is_retired = any(field.is_retired for field in self.fields if field.source is column)
        is_quantity = is_retired or ordinality.has_order_effect(column.sample, must_be_certain=True)
        return is_quantity and not ordinality.may_have_id_effect(column.sample)

    def _test_numbers(self, values: ColumnCells, distinct_numbers: Float64Array, period_index: int) -> bool:
        """Add the dense feature and the bins that a categorical column qualifies for. Return whether it has bins."""
        column = values.column
        assert column.sample is not None
        # Values that do not act as ids may matter only in interactions, which the test of their order cannot see.
        if len(distinct_numbers) <= ordinality.MAX_LOW_NOISE_IDS or not ordinality.may_have_id_effect(column.sample):
            self._add_dense_feature(values)
        may_gain_bins = not column.sketch and len(distinct_numbers) > _MAX_UNBINNED_VALUES
        if may_gain_bins and ordinality.has_order_effect(column.sample):
            self._add_dense_feature(values)
            if not ordinality.has_strong_id_effect(column.sample):
                self._add_bins(values, period_index)
                if column.period_count:
                    logger.info('Column "%s" is numeric from now on, since its order matters.', column.name)
        return column.sketch is not None

    def finish_period(
        self, columns: list[ColumnCells], retirements: dict[str, bool], order: Int64Array, period_index: int
    ) -> None:
        """Update the columns' statistics and kinds from a period that has been encoded."""
        if new_columns := [values.column for values in columns if not values.column.period_count]:
            logger.info("Columns: %s.", _format_by_kind(new_columns))
        for values in columns:
            column = values.column
            if not values.has_values:
                continue
            if column.scaler:
                if column.period_count:
                    column.scaler.add_vectors(values.vectors[order])
            elif not column.has_only_bins:
                column.is_weighted = values.tokenized.is_weighted
                _update_kind(values)
            if column.sketch and len(values.sorted_numbers):
                column.is_rounded = column.is_rounded and fits_float32(values.sorted_numbers)
                column.sketch.add_period(_compute_quantiles(values), len(values.sorted_numbers), period_index)
            column.period_count += 1
        for field in self.fields:
            if not field.bin_count:
                is_retired = field.source.kind == "id" and retirements.get(field.column, field.is_retired)
                field.is_retired = is_retired or field.source.has_only_bins

    def state_dict(self) -> SchemaState:
        return {
            "columns": [column.state_dict() for column in self.columns.values()],
            "fields": [field.state_dict() for field in self.fields],
            "unique": [[name, sketch] for name, sketch in self.unique_sketches.items()],
            "has_rows": self.has_rows,
        }

    def load_state_dict(self, state: SchemaState) -> None:
        self.columns = {column["name"]: Column.from_state_dict(column) for column in state["columns"]}
        self.fields = [Field.from_state_dict(field, self.columns) for field in state["fields"]]
        self.unique_sketches = dict(state["unique"])
        self.has_rows = state["has_rows"]


def _get_declared_kind(column_name: str, settings: FeatureSettings) -> FeatureKind | None:
    return next((kind for kind in DECLARABLE_KINDS if column_name in getattr(settings, kind)), None)


def _update_kind(values: ColumnCells) -> None:
    """Change the kind of an undeclared categorical column if two consecutive periods with values show another."""
    column = values.column
    if column.kind != "id" or column.name in values.settings.id:
        return
    kind = values.tokenized.inferred_kind
    if kind != column.suggested_kind:
        column.suggested_kind = None if kind == "id" else kind
        return
    column.kind, column.suggested_kind, column.sample = kind, None, None
    column.is_rounded = column.has_only_bins and fits_float32(values.sorted_numbers)
    logger.info('Column "%s" is %s from now on; --id keeps it categorical.', column.name, KIND_LABELS[kind])


def _update_sample(values: ColumnCells, balanced_rows: Int64Array, uniform_rows: Int64Array) -> Float64Array | None:
    """Add to the sample of a column of numbers. If it is due for testing, return its distinct recent numbers."""
    column = values.column
    is_due = ordinality.is_test_due(column.period_count + 1)
    if is_due:
        numbers = values.parse_rows(uniform_rows)
        value_count = (values.tokenized.get_first_tokens(uniform_rows) != MISSING_TOKEN).sum()
        if np.isfinite(numbers).sum() < _MIN_NUMBER_FRACTION * max(value_count, 1):
            column.sample = None
        elif column.sample is None:
            column.sample = np.zeros((2, 0))
    if column.sample is None:
        return None
    if balanced_rows.size:
        added = values.parse_rows(balanced_rows.ravel()).reshape(2, -1)
        column.sample = np.hstack([added, column.sample])[:, : ordinality.MAX_SAMPLE_ROWS].copy()
    if not is_due:
        return None
    numbers = np.append(numbers, column.sample)
    return np.unique(numbers[np.isfinite(numbers)])


def _is_measurement(values: ColumnCells) -> bool:
    """Return whether a column of unique values holds numbers that are neither consecutive nor 64-bit hashes."""
    numbers = values.sorted_numbers
    if len(numbers) < _MIN_NUMBER_FRACTION * values.row_count:
        return False
    return bool(1.1 * len(numbers) < numbers[-1] - numbers[0] < _MIN_HASH_RANGE)


def _compute_quantiles(values: ColumnCells) -> Float64Array:
    quantiles = select_quantiles(values.sorted_numbers)
    return round_to_float32(quantiles) if values.column.is_rounded else quantiles


def _format_by_kind(columns: list[Column]) -> str:
    groups: dict[str, list[str]] = {label: [] for label in (*KIND_LABELS.values(), _INTEGER_LABEL)}
    for column in columns:
        may_gain_bins = column.sample is not None and len(np.unique(column.sample)) > _MAX_UNBINNED_VALUES
        groups[_INTEGER_LABEL if may_gain_bins and not column.sketch else KIND_LABELS[column.usage]].append(column.name)
    return "; ".join(f"{', '.join(names)} ({label})" for label, names in groups.items() if names)
