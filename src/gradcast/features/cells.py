"""One column's cells in a period or a request, parsed on demand as tokens, numbers or vectors."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from gradcast.config import Settings
from gradcast.features.column import Column
from gradcast.features.quantiles import round_to_float32, sort_finite
from gradcast.features.string_hashing import MISSING_TOKEN
from gradcast.features.tokenizer import TokenizedColumn, parse_numbers, tokenize_column
from gradcast.features.vectors import read_vectors
from gradcast.logs.codes import Codes
from gradcast.logs.dictionary import MIN_ENCODED_ROWS, DictionaryColumn
from gradcast.logs.readers.frames import remove_name
from gradcast.native.types import Float32Array, Float64Array, IndexArray, Int64Array, UInt64Array


class ColumnCells:
    """The `cells` of `column`. If `cells` is None, all `row_count` cells are missing.

    Dictionary-encoded cells are parsed once per distinct value: `series`, `numbers` and the tokens then have one
    entry per value, and `codes` maps the rows to those.
    """

    def __init__(
        self, column: Column, cells: pl.Series | DictionaryColumn | None, row_count: int, settings: Settings
    ) -> None:
        self.codes: Codes | None = None
        self.counts: IndexArray | None = None
        if isinstance(cells, DictionaryColumn):
            if column.kind in ("id", "quantity"):
                self.codes, self.counts, cells = cells.codes, cells.counts, cells.values
            else:
                cells = cells.decode()
        self.column = column
        self.series = remove_name(cells) if cells is not None and row_count else None
        self.row_count = row_count
        self.settings = settings

    @cached_property
    def tokenized(self) -> TokenizedColumn:
        """The tokens of the column's value field."""
        if scaler := self.column.scaler:
            return scaler.tokenize_vectors(self.vectors)
        kind = self.column.kind
        assert kind != "vector"
        if self.series is None:
            return TokenizedColumn(np.full(self.row_count, MISSING_TOKEN), kind)
        separators = self.settings.get_separators(self.column.name)
        use_paper_buckets = self.settings.protocol_options.use_paper_buckets
        return self._attach_codes(tokenize_column(self.series, kind, use_paper_buckets, separators, self.counts))

    @cached_property
    def numbers(self) -> Float64Array:
        return np.full(self.row_count, np.nan) if self.series is None else parse_numbers(self.series)

    @cached_property
    def sorted_numbers(self) -> Float64Array:
        """The finite numbers of all rows."""
        if self.counts is None:
            return sort_finite(self.numbers)
        order = np.argsort(self.numbers)
        order = order[np.isfinite(self.numbers[order])]
        return np.repeat(sort_finite(self.numbers[order]), self.counts[order])

    def parse_rows(self, rows: Int64Array) -> Float64Array:
        """Return the numbers of a few rows. Of a long column, only those are parsed."""
        assert self.series is not None
        indices = (rows if self.codes is None else self.codes[rows]).astype(np.uint32)
        return self.numbers[indices] if len(self.series) < MIN_ENCODED_ROWS else parse_numbers(self.series[indices])

    @cached_property
    def vectors(self) -> Float32Array:
        assert self.column.scaler
        return read_vectors(self.series, self.column.name, self.column.scaler.dimension, self.row_count)

    @cached_property
    def words(self) -> TokenizedColumn | None:
        """The cells as categorical tokens, if some may be text that is not a number."""
        series = self.series
        if series is None or series.dtype.is_numeric() or series.dtype.is_nested():
            return None
        return tokenize_column(series, "id", False) if np.isnan(self.numbers).sum() > series.null_count() else None

    @cached_property
    def has_values(self) -> bool:
        if self.column.scaler:
            return not np.isnan(self.vectors).all()
        if self.column.has_only_bins:
            return not np.isnan(self.numbers).all() or (self.words is not None and self.words.has_values)
        return self.tokenized.has_values

    def add_words(self, tokens: UInt64Array) -> TokenizedColumn:
        """Given one token per number, give each word among the numbers its categorical token."""
        if self.words is None:
            return self._attach_codes(TokenizedColumn(tokens, "quantity"))
        tokens = np.where(np.isnan(self.numbers), self.words.tokens, tokens)
        return self._attach_codes(TokenizedColumn(tokens, "quantity", self.words.strings))

    def _attach_codes(self, tokenized: TokenizedColumn) -> TokenizedColumn:
        return tokenized if self.codes is None else replace(tokenized, codes=self.codes, counts=self.counts)

    def compute_content_tokens(self) -> TokenizedColumn:
        """Return tokens that identify each cell, and depend on neither its notation nor the column's statistics."""
        if self.column.scaler:
            multipliers = np.arange(1, 2 * self.column.scaler.dimension, 2, dtype=np.uint64)
            bits = np.nan_to_num(self.vectors + np.float32(0)).view(np.uint32)
            return TokenizedColumn((bits * multipliers).sum(axis=1), "multi")
        if self.column.has_only_bins:
            numbers = round_to_float32(self.numbers) if self.column.is_rounded else self.numbers
            return self.add_words(np.where(np.isnan(numbers), MISSING_TOKEN, (numbers + 0.0).view(np.uint64)))
        return self.tokenized
