"""Convert a column to one 64-bit token per value. A value has the same token whatever the column's dtype."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from gradcast.config.values import DEFAULT_SEPARATORS
from gradcast.errors import InputError
from gradcast.features.string_hashing import (
    DECIMAL,
    INTEGER,
    MISSING_TOKEN,
    PIPE_SEPARATED,
    TEXT,
    has_padding_or_boolean,
    tokenize_strings,
)
from gradcast.logs.codes import Codes
from gradcast.logs.limits import MAX_CELL_VALUES
from gradcast.logs.readers.frames import remove_name
from gradcast.native.types import Float32Array, Float64Array, IndexArray, Int64Array, UInt64Array

FeatureKind = Literal["id", "quantity", "multi"]  # categorical, numeric, multi-valued; stored in model directories

FIRST_BUCKET_TOKEN = MISSING_TOKEN + np.uint64(1)  # a numeric value's token is this plus its bucket
BUCKET_SHIFT = 21  # keeps a float32's sign, exponent and two mantissa bits: four buckets per octave
FIRST_PAPER_BUCKET = 1 << (32 - BUCKET_SHIFT)  # the paper's buckets are numbered after those
_INT64_COMPATIBLE_DTYPES = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.Boolean)
_MISSING_INT64 = int(MISSING_TOKEN.view(np.int64))


@dataclass(frozen=True)
class TokenizedColumn:
    """One token per row or, if `lengths` is set, `lengths[i]` consecutive tokens for row i.

    If `codes` is set, there is instead one token per value of a `DictionaryColumn`, and row i has `tokens[codes[i]]`.
    """

    tokens: UInt64Array
    inferred_kind: FeatureKind  # the kind that the values suggest
    strings: pl.Series | None = None  # the string of each token, if the tokens came from strings
    lengths: Int64Array | None = None
    per_sample_weights: Float32Array | None = None  # one per token; set together with `lengths`
    is_weighted: bool = False  # whether the log provided the weights
    codes: Codes | None = None
    counts: IndexArray | None = None  # the rows of each token; set together with `codes`

    @property
    def has_values(self) -> bool:
        """Whether any token is not missing. Testing the first one usually avoids the scan."""
        return bool(self.tokens[0] != MISSING_TOKEN or (self.tokens != MISSING_TOKEN).any())

    def expand_to_rows(self) -> "TokenizedColumn":
        """Return the column without `codes`. An expanded one has no `strings`."""
        return self if self.codes is None else TokenizedColumn(self.tokens[self.codes], self.inferred_kind)

    def get_first_tokens(self, rows: Int64Array | slice = slice(None)) -> UInt64Array:
        """Return the first token of each of these rows."""
        if self.codes is not None:
            return self.tokens[self.codes[rows]]
        return self.tokens[rows if self.lengths is None else (np.cumsum(self.lengths) - self.lengths)[rows]]


def tokenize_column(
    column: pl.Series,
    kind: FeatureKind,
    use_paper_buckets: bool,
    separators: str = DEFAULT_SEPARATORS,
    counts: IndexArray | None = None,
) -> TokenizedColumn:
    """Tokenize a column as a field of this kind. A list column is multi-valued whatever the kind.

    For a dictionary's values, `counts` has the rows of each, from which the kind is inferred.
    """
    name, column, dtype = column.name, remove_name(column), column.dtype
    value_pattern = f"[^{separators}]+"  # one value of a multi-valued cell
    if isinstance(dtype, pl.List):
        if kind == "multi" and dtype.inner == pl.String and column.list.join("").str.contains(f"[{separators}]").any():
            # A string cell among list cells arrives as a list of one, and must be split as it would be alone.
            column = column.list.eval(pl.element().str.extract_all(value_pattern).explode(empty_as_null=True))
        tokenized = _tokenize_multi_valued(column, name)
        if kind == "quantity" and not tokenized.is_weighted:
            return _bucketize_single_elements(tokenized, column, use_paper_buckets)
        return tokenized
    if kind == "quantity":
        return _tokenize_numeric(column, use_paper_buckets)
    if kind == "multi" and not dtype.is_numeric():
        return _tokenize_multi_valued(column.cast(pl.String).str.extract_all(value_pattern), name)
    return _tokenize_categorical(column, counts)


def parse_numbers(column: pl.Series) -> Float64Array:
    """Return each cell's numeric value, or NaN. A list has one only if it has one element; a date is epoch seconds."""
    column = remove_name(column)
    if isinstance(column.dtype, pl.List):
        if column.dtype.inner.is_nested():
            return np.full(len(column), np.nan)
        return np.where(column.list.len().to_numpy() == 1, parse_numbers(column.list.first()), np.nan)
    if column.dtype in (pl.Date, pl.Datetime):
        column = column.dt.epoch("s")
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64).to_numpy()
    strings = column if column.dtype == pl.String else column.cast(pl.String)
    numbers = strings.cast(pl.Float64, strict=False)
    if numbers.null_count() > strings.null_count() and has_padding_or_boolean(strings):
        words = strings.str.strip_chars().str.to_lowercase()
        numbers = words.replace({"true": "1", "false": "0"}).cast(pl.Float64, strict=False)
    return numbers.to_numpy()


def _tokenize_categorical(column: pl.Series, counts: IndexArray | None = None) -> TokenizedColumn:
    if column.dtype in _INT64_COMPATIBLE_DTYPES:
        numbers = column.cast(pl.Int64).fill_null(_MISSING_INT64) if column.has_nulls() else column
        return TokenizedColumn(np.array(numbers.to_numpy(), np.int64).view(np.uint64), "id")
    if column.dtype.is_float():  # pandas converts an integer column to floats if one value is missing
        floats = column.to_numpy()
        is_integer = (np.rint(floats) == floats) & (np.abs(floats) < 2.0**63)
        is_missing = np.isnan(floats)
        integers = np.where(is_integer, floats, 0).astype(np.int64)
        if (is_integer | is_missing).all():
            return TokenizedColumn(np.where(is_missing, _MISSING_INT64, integers).view(np.uint64), "id")
        column = pl.Series(integers).cast(pl.String).zip_with(pl.Series(is_integer), column.cast(pl.String))
    strings = column if column.dtype == pl.String else column.cast(pl.String)
    tokens, type_counts = tokenize_strings(strings, counts)
    return TokenizedColumn(tokens, _infer_kind_from_counts(type_counts), strings)


def _infer_kind_from_counts(type_counts: Int64Array) -> FeatureKind:
    """The 5% thresholds keep an outlier, such as 1.5 among ids or "unknown" among prices, from deciding the kind."""
    integer_count, decimal_count, text_count = type_counts[[INTEGER, DECIMAL, TEXT]].tolist()
    if 20 * type_counts[PIPE_SEPARATED] > integer_count + decimal_count + text_count:
        return "multi"
    return "quantity" if 20 * decimal_count > integer_count and text_count < decimal_count else "id"


def _tokenize_numeric(column: pl.Series, use_paper_buckets: bool) -> TokenizedColumn:
    if column.dtype.is_numeric():
        return TokenizedColumn(bucketize(column.cast(pl.Float32).to_numpy(), use_paper_buckets), "quantity")
    strings = column if column.dtype == pl.String else column.cast(pl.String)
    numbers = strings.cast(pl.Float32, strict=False)
    if numbers.null_count() == strings.null_count():
        return TokenizedColumn(bucketize(numbers.to_numpy(), use_paper_buckets), "quantity")
    tokens = bucketize(strings.str.strip_chars().cast(pl.Float32, strict=False).to_numpy(), use_paper_buckets)
    string_tokens = tokenize_strings(strings)[0]  # a non-numeric string is a category of its own
    return TokenizedColumn(np.where(tokens == MISSING_TOKEN, string_tokens, tokens), "quantity", strings)


def bucketize(numbers: Float32Array, use_paper_buckets: bool) -> UInt64Array:
    """Return the tokens of log-scale buckets. The edges are fixed, not fitted to the data. NaN is missing."""
    buckets = (numbers + np.float32(0)).view(np.uint32) >> BUCKET_SHIFT  # adding 0 turns -0 into 0
    if use_paper_buckets:
        is_large = numbers > 2
        buckets[is_large] = FIRST_PAPER_BUCKET + np.log(np.minimum(numbers[is_large], 1e38), dtype=np.float64) ** 2
    return np.where(np.isnan(numbers), MISSING_TOKEN, FIRST_BUCKET_TOKEN + buckets)


def _bucketize_single_elements(
    tokenized: TokenizedColumn, column: pl.Series, use_paper_buckets: bool
) -> TokenizedColumn:
    """A number among list cells arrives as a list of one, and must have the token that it would have alone."""
    assert tokenized.lengths is not None
    is_single = tokenized.lengths == 1
    tokens = tokenized.tokens.copy()
    elements = column.filter(is_single).list.first()
    tokens[np.repeat(is_single, tokenized.lengths)] = _tokenize_numeric(elements, use_paper_buckets).tokens
    return replace(tokenized, tokens=tokens)


def _tokenize_multi_valued(column: pl.Series, column_name: str) -> TokenizedColumn:
    """An empty list holds the missing token. Each of k plain ids weighs 1/√k; an {id, value} weighs its value."""
    lengths = np.maximum(column.list.len().fill_null(0).to_numpy().astype(np.int64), 1)
    if lengths.max(initial=0) > MAX_CELL_VALUES:
        problem = f'column "{column_name}" has a cell of {lengths.max():,} values, and the limit is {MAX_CELL_VALUES:,}'
        raise InputError(f"{problem}; shorten it or pass --ignore")
    elements = column.explode(empty_as_null=True, keep_nulls=True)
    is_weighted = isinstance(elements.dtype, pl.Struct) and set(elements.struct.fields) == {"id", "value"}
    if is_weighted:
        values = np.nan_to_num(elements.struct.field("value").cast(pl.Float32).to_numpy(), nan=1.0)
        magnitudes = np.abs(values)  # compressed logarithmically above 1, so that outliers cannot cause divergence
        weights = np.sign(values) * (np.minimum(magnitudes, 1) + np.log(np.maximum(magnitudes, 1)))
        elements = elements.struct.field("id")
    else:
        weights = np.repeat(lengths**-0.5, lengths).astype(np.float32)
    flat = _tokenize_categorical(elements)
    return TokenizedColumn(flat.tokens, "multi", flat.strings, lengths, weights, is_weighted)
