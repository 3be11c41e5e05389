"""Dictionary-encoded tables: the form in which a log's rows are buffered, checked, encoded and stored.

A cell is hashed once, to find its code. Parsing, tokenizing and vocabulary lookups then run once per distinct value.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from gradcast.errors import InputError
from gradcast.logs.codes import Codes, find_distinct_values, get_code_dtype, translate_codes
from gradcast.logs.concat import concat_columns
from gradcast.logs.packed_values import pack_values, unpack_values
from gradcast.logs.readers.frames import create_frame
from gradcast.logs.threads import get_thread_count
from gradcast.native.threads import parallel_map
from gradcast.native.types import IndexArray, Int64Array

MIN_ENCODED_ROWS = 2048  # in a shorter column, a dictionary costs more time than it saves
_ENCODED_DTYPES = {pl.String, pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64}


@dataclass(frozen=True, eq=False)
class DictionaryColumn:
    """Row i is `values[codes[i]]`. A plain column has no codes, and one value per row.

    Floats, lists, short columns and those whose values rarely repeat are plain.
    """

    values: pl.Series  # named as the column; with `counts`, distinct and in order of first occurrence
    codes: Codes | None = None  # (row_count,)
    counts: IndexArray | None = None  # rows of each value; None after `select_rows`, which may leave values unused

    @classmethod
    def encode(cls, series: pl.Series) -> Self:
        is_encodable = len(series) >= MIN_ENCODED_ROWS and type(series.dtype) in _ENCODED_DTYPES
        if not is_encodable or (distinct := find_distinct_values(series := series.rechunk())) is None:
            return cls(series)
        codes = distinct.codes.astype(get_code_dtype(len(distinct.counts)))
        return cls(series[distinct.first_indices], codes, distinct.counts)

    @classmethod
    def create_null(cls, name: str, row_count: int, dtype: pl.DataType | None = None) -> Self:
        return cls(pl.Series(dtype=dtype).clear(row_count).alias(name))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the parts' rows under one dictionary. Only their values are hashed again."""
        if len(parts) == 1 and (parts[0].codes is None) == (parts[0].counts is None):
            return parts[0]
        has_one_dtype = all(part.values.dtype == parts[0].values.dtype for part in parts)
        parts = [part if has_one_dtype and part.counts is not None else cls(part.decode()) for part in parts]
        values = concat_columns([part.values for part in parts])
        if all(part.codes is None for part in parts):
            return cls.encode(values)
        counts = [np.ones(len(part), np.uint32) if part.counts is None else part.counts for part in parts]
        distinct = find_distinct_values(values := values.rechunk(), np.concatenate(counts))
        assert distinct
        codes = np.empty(sum(map(len, parts)), get_code_dtype(len(distinct.counts)))
        row_offset = value_offset = 0
        for part in parts:
            translate_codes(part.codes, distinct.codes[value_offset:], codes[row_offset : row_offset + len(part)])
            row_offset += len(part)
            value_offset += len(part.values)
        return cls(values[distinct.first_indices], codes, distinct.counts)

    def __len__(self) -> int:
        return len(self.values if self.codes is None else self.codes)

    @property
    def byte_count(self) -> int:
        """Memory use. Polars' estimate omits the 16-byte view of each string."""
        view_bytes = 16 * len(self.values) * (self.values.dtype == pl.String)
        arrays = [array for array in (self.codes, self.counts) if array is not None]
        return int(self.values.estimated_size()) + view_bytes + sum(array.nbytes for array in arrays)

    def decode(self) -> pl.Series:
        return self.values if self.codes is None else self.values[self.codes.astype(np.uint32)]

    def expand_to_rows[Array: np.ndarray](self, array: Array) -> Array:
        """Given an entry for each of `values`, return the entry of each row."""
        return array if self.codes is None else array[self.codes]  # type: ignore[return-value]

    def select_rows(self, rows: slice | Int64Array | IndexArray) -> Self:
        """Return those rows, without copying the dictionary."""
        return type(self)(self.values[rows]) if self.codes is None else type(self)(self.values, self.codes[rows])


@dataclass(frozen=True, eq=False)
class DictionaryTable:
    columns: dict[str, DictionaryColumn]  # by name
    row_count: int

    @classmethod
    def encode(cls, frame: pl.DataFrame) -> Self:
        columns = parallel_map(DictionaryColumn.encode, frame.get_columns(), get_thread_count(*frame.shape))
        return cls(dict(zip(frame.columns, columns, strict=True)), len(frame))

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Join the tables' rows, under dictionaries with no unused value. A column that a table lacks is null there."""
        names = list(dict.fromkeys(name for table in tables for name in table.columns))

        def concatenate_column(name: str) -> DictionaryColumn:
            parts = [
                table.columns[name] if name in table.columns else DictionaryColumn.create_null(name, len(table))
                for table in tables
            ]
            return DictionaryColumn.concatenate(parts)

        row_count = sum(map(len, tables))
        columns = parallel_map(concatenate_column, names, get_thread_count(row_count, len(names)))
        return cls(dict(zip(names, columns, strict=True)), row_count)

    def __len__(self) -> int:
        return self.row_count

    @property
    def byte_count(self) -> int:
        return sum(column.byte_count for column in self.columns.values())

    def map_columns[Result](self, function: Callable[[DictionaryColumn], Result]) -> list[Result]:
        """Apply `function` to each column, on several threads if the table is large."""
        return parallel_map(function, self.columns.values(), get_thread_count(self.row_count, len(self.columns)))

    def decode(self) -> pl.DataFrame:
        return create_frame(self.map_columns(DictionaryColumn.decode), self.row_count)

    def select_columns(self, names: Iterable[str]) -> Self:
        return replace(self, columns={name: self.columns[name] for name in names})

    def select_rows(self, rows: slice | Int64Array) -> Self:
        """Return those rows, without copying the dictionaries. `concatenate` removes the unused values."""
        row_count = len(range(self.row_count)[rows] if isinstance(rows, slice) else rows)
        selection = rows if isinstance(rows, slice) else rows.astype(np.uint32)  # Polars' index type
        return type(self)({name: column.select_rows(selection) for name, column in self.columns.items()}, row_count)

    def state_dict(self) -> dict[str, Any]:
        """The keys are part of the model directory format. Format 1 has only "columns", the plain ones."""
        plain = [column.values for column in self.columns.values() if column.codes is None]
        dictionaries = [
            {"index": index, "codes": column.codes, "counts": column.counts} | pack_values(column.values)
            for index, column in enumerate(self.columns.values())
            if column.codes is not None
        ]
        return {"columns": pl.DataFrame(plain)} | ({"dictionaries": dictionaries} if dictionaries else {})

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], row_count: int) -> Self:
        columns = list(map(DictionaryColumn, state["columns"].get_columns()))
        for entry in state.get("dictionaries", ()):
            column = DictionaryColumn(unpack_values(entry), entry["codes"], entry["counts"])
            if len(column) != row_count or not entry["codes"].max() < len(column.values) == len(entry["counts"]):
                raise InputError(f'the stored rows are damaged: column "{column.values.name}" has invalid codes')
            columns.insert(entry["index"], column)
        return cls({column.values.name: column for column in columns}, row_count)
