"""Warn of a column whose values to score are unlike all those of training, as after a change of unit or spelling."""

import logging
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from gradcast.features.column import Column
from gradcast.features.lookup import RowLookup
from gradcast.logs.chunk import format_value
from gradcast.native.types import Float32Array
from gradcast.sparse import SparseRows

logger = logging.getLogger("gradcast")
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 10, 1000
_MIN_DISTINCT_NUMBERS = 5  # the rows of one user or item repeat its value, which may be extreme
_MIN_UNIT_FACTOR = 5


def check_values(lookup: RowLookup, columns: pl.DataFrame, rows: SparseRows) -> None:
    """Log at most one warning per column and `lookup`. `rows` is the encoding of `columns`."""
    if len(rows) >= _MIN_SAMPLE_ROWS:
        if (checker := _checkers.get(lookup)) is None:
            checker = _checkers[lookup] = _ValueChecker(lookup)
        checker.check_vocabulary(columns, rows.feature_ids[:_MAX_SAMPLE_ROWS])
        checker.check_ranges(rows.dense_features[:_MAX_SAMPLE_ROWS])


def reset_warnings(lookup: RowLookup) -> None:
    """Let `check_values` warn again of the columns that it has named."""
    _checkers.pop(lookup, None)


class _ValueChecker:
    def __init__(self, lookup: RowLookup) -> None:
        self._oov_indices = np.array([field.oov_index for field in lookup.fields], np.uint32)
        self._field_indices: dict[str, list[int]] = {}  # of each column's fields that are in use
        for index, field in enumerate(lookup.fields):
            if not field.is_retired:
                self._field_indices.setdefault(field.column, []).append(index)
        self._column_names = np.array(["" if field.is_retired else field.column for field in lookup.fields], object)
        self._dense_columns = lookup.numeric_columns[: lookup.dense_count]
        # (2, dense_count): the lowest and the highest quantile, relative to the dense feature's offset
        self._bounds = np.array([_get_bounds(column) for column in self._dense_columns], np.float32).reshape(-1, 2).T
        self._reported_names: set[str] = set()

    def check_vocabulary(self, columns: pl.DataFrame, feature_ids: np.ndarray) -> None:
        is_unknown = (feature_ids == self._oov_indices).all(axis=0)
        for name in dict.fromkeys(filter(None, self._column_names[is_unknown])):
            if name in columns and name not in self._reported_names and is_unknown[self._field_indices[name]].all():
                self._reported_names.add(name)
                message = 'Every value of "%s" in the first %d rows is out of vocabulary; the first is %s.'
                logger.warning(message, name, len(feature_ids), format_value(columns.get_column(name)[0]))

    def check_ranges(self, dense_features: Float32Array) -> None:
        is_outside = (dense_features < self._bounds[0]) | (dense_features > self._bounds[1])
        for index in np.flatnonzero(is_outside.sum(axis=0) >= max(len(dense_features) // 20, _MIN_DISTINCT_NUMBERS)):
            column = self._dense_columns[index]
            if column.name not in self._reported_names:
                self._check_unit(column, dense_features[:, index], is_outside[:, index])

    def _check_unit(self, column: Column, dense_values: Float32Array, is_outside: np.ndarray) -> None:
        assert column.sketch
        numbers = dense_values.astype(np.float64) + column.dense_offset
        is_nonzero = np.isfinite(numbers) & (numbers != 0)
        numbers, learned = numbers[is_nonzero], column.sketch.quantiles[column.sketch.quantiles != 0]
        if len(np.unique(numbers)) < _MIN_DISTINCT_NUMBERS or not len(learned):
            return
        median, learned_median = np.median(np.abs(numbers)), np.median(np.abs(learned))
        is_rescaled = max(median / learned_median, learned_median / median) >= _MIN_UNIT_FACTOR
        if is_rescaled and is_outside[is_nonzero].mean() > 0.5:
            self._reported_names.add(column.name)
            message = 'The values of "%s" in the first %d rows are around %.4g, against %.4g in training'
            advice = "; check that their unit has not changed."
            logger.warning(message + advice, column.name, len(dense_values), median, learned_median)


_checkers: WeakKeyDictionary[RowLookup, _ValueChecker] = WeakKeyDictionary()


def _get_bounds(column: Column) -> tuple[float, float]:
    if not column.sketch:
        return -np.inf, np.inf
    quantiles = np.append(column.sketch.quantiles, column.sketch.last_quantiles) - column.dense_offset
    return quantiles.min(), quantiles.max()
