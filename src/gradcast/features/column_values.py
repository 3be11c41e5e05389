"""A raw column as tokens and numbers, for the statistics that do not depend on its feature kind."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from gradcast.features.string_hashing import MISSING_TOKEN
from gradcast.features.tokenizer import parse_numbers, tokenize_column
from gradcast.logs.concat import concat_columns
from gradcast.native.types import Float64Array, UInt64Array

_MAX_BATCH_CELLS = 100_000


class ColumnValues(NamedTuple):
    """Both arrays have one entry per row. A multi-valued cell is represented by its first value."""

    tokens: UInt64Array  # equal for equal values
    numbers: Float64Array  # NaN unless the value is a finite number

    @classmethod
    def from_column(cls, column: pl.Series) -> Self:
        column = column.alias("")  # Polars reads a name such as "^a.*$" as a pattern
        numbers = np.full(len(column), np.nan) if column.dtype.is_nested() else parse_numbers(column)
        is_number = np.isfinite(numbers)
        numbers = np.where(is_number, numbers + 0.0, np.nan)  # adding 0 turns -0 into 0
        if column.dtype.is_numeric() or is_number.all():
            return cls(np.where(is_number, numbers.view(np.uint64), MISSING_TOKEN), numbers)
        text_tokens = tokenize_column(column, "id", use_paper_buckets=False).get_first_tokens()
        return cls(np.where(is_number, numbers.view(np.uint64), text_tokens), numbers)


def read_columns(
    columns: Sequence[pl.Series], read_column: Callable[[pl.Series], ColumnValues] = ColumnValues.from_column
) -> Iterator[ColumnValues]:
    """Yield the values of columns of one length. Short ones of a dtype are read as one, to share the call overhead."""
    row_count = len(columns[0]) if columns else 0
    for batch in batched(columns, _MAX_BATCH_CELLS // max(row_count, 1) + 1):
        indices_by_dtype: dict[pl.DataType | int, list[int]] = {}
        for index, column in enumerate(batch):
            indices_by_dtype.setdefault(index if column.dtype.is_nested() else column.dtype, []).append(index)
        results: dict[int, ColumnValues] = {}
        for indices in indices_by_dtype.values():
            arrays = read_column(concat_columns([batch[index] for index in indices]).rechunk())
            parts = zip(*(array.reshape(len(indices), row_count) for array in arrays), strict=True)
            results.update(zip(indices, map(ColumnValues._make, parts), strict=True))
        yield from map(results.__getitem__, range(len(batch)))


def select_evenly[Array: np.ndarray](values: Array, count: int) -> Array:
    """Return `count` evenly spaced entries of `values`, or all if there are no more than that."""
    if len(values) <= count:
        return values
    return values[(2 * np.arange(count) + 1) * len(values) // max(2 * count, 1)]  # type: ignore[return-value]
