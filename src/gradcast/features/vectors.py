"""Dense vectors, such as pretrained embeddings: one id per dimension, weighted by the standardized value."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from gradcast.errors import InputError
from gradcast.features.tokenizer import TokenizedColumn
from gradcast.logs.chunk import format_value
from gradcast.logs.string_views import MISSING_STRINGS
from gradcast.native.types import Float32Array, Float64Array, UInt64Array

MAX_Z_SCORE = 6.0
_SCALE_EXPONENT = -0.25  # of the dimension
_MIN_QUANTIZED_DIMENSION = 4
_MAX_QUANTIZED_VALUE = 2**15  # int16; signed hashes are larger
_MISSING_WORDS = (*MISSING_STRINGS, "na", "n/a", "none", "nil", "unknown", "missing", "-", "?")
_ELEMENT_PATTERN = r"""[^\s|,;"'\[\]{}()]+"""


def detect_dimension(values: pl.Series, is_declared_numeric: bool = False) -> int:
    """Return the length of the cells if they are equal-length lists of numbers that are not ids, and otherwise 0."""
    if isinstance(values.dtype, pl.List) and not (values.dtype.inner.is_numeric() or values.dtype.inner == pl.String):
        return 0
    cells = _split_cells(values)
    cells = cells.filter(cells.list.len() > 0)
    if cells.list.len().n_unique() != 1:
        return 0
    elements = cells.explode(empty_as_null=True).drop_nulls()
    numbers = elements.cast(pl.Float64, strict=False)
    if numbers.null_count() or not len(numbers):
        return 0
    dimension = len(cells[0])
    if 20 * (numbers != numbers.round()).sum() > (numbers != 0).sum() or (is_declared_numeric and dimension > 1):
        return dimension
    return dimension if dimension >= _MIN_QUANTIZED_DIMENSION and _is_quantized(numbers.to_numpy()) else 0


def _is_quantized(integers: Float64Array) -> bool:
    """Return whether integers are a quantized embedding or one-hot flags, unlike ids, which may be padded with -1."""
    distinct, counts = np.unique(integers[np.isfinite(integers)], return_counts=True)
    if not len(distinct) or np.abs(distinct).max() > _MAX_QUANTIZED_VALUE:
        return False
    if np.abs(distinct).max() <= 1 or 4 * (distinct < -1).sum() >= max(len(distinct), 8):
        return True
    # An unsigned byte is centered on 128, with a single smooth mode. Ids are uniform, or have a few frequent values.
    lower, median, upper = np.nanquantile(integers, [0.25, 0.5, 0.75])
    is_bell_shaped = upper - lower < 0.35 * (distinct[-1] - distinct[0]) and 10 * counts.max() < counts.sum()
    return bool(distinct[0] >= 0 and distinct[-1] <= 255 and abs(median - 128) <= 16 and is_bell_shaped)


def read_vectors(values: pl.Series | None, column_name: str, dimension: int, row_count: int) -> Float32Array:
    """Return the (row_count, dimension) values, NaN where missing or infinite."""
    vectors = np.full((row_count, dimension), np.nan, np.float32)
    if values is None or values.null_count() == len(values):
        return vectors
    cells = _split_cells(values)
    lengths = cells.list.len().fill_null(0).to_numpy()
    is_present = lengths == dimension
    if not is_present.all():
        words = cells.list.first().cast(pl.String).str.to_lowercase()
        is_invalid = ~is_present & ((lengths > 1) | (~words.is_in(_MISSING_WORDS)).fill_null(False).to_numpy())
        if is_invalid.any():
            index = int(is_invalid.argmax())
            is_text = lengths[index] == 1 and words[index : index + 1].cast(pl.Float64, strict=False).has_nulls()
            found = f"the text {format_value(words[index])}" if is_text else f"a vector of length {lengths[index]:,}"
            raise InputError(
                f'column "{column_name}" has {found}; expected {dimension:,} '
                "values, as in the rows that the model has learned, or an empty cell"
            )
        cells = cells.filter(is_present)
    if len(cells):
        elements = cells.explode(empty_as_null=True).cast(pl.Float32, strict=False).to_numpy()
        vectors[is_present] = np.where(np.isinf(elements), np.nan, elements).reshape(-1, dimension)
    return vectors


def project_vectors(column: pl.Series) -> Float64Array:
    """Return each list's dot product with a fixed direction, or nothing unless the lists are vectors of one length."""
    cells = column.alias("")
    lengths = cells.list.len()
    dimension = detect_dimension(cells) if lengths.filter(lengths > 0).n_unique() == 1 else 0
    if not dimension:
        return np.zeros(0)
    cells = cells.filter(_split_cells(cells).list.len() == dimension)
    vectors = read_vectors(cells, column.name, dimension, len(cells))
    return np.nansum(vectors * np.cos(np.arange(dimension) ** 2), axis=1)


def _split_cells(values: pl.Series) -> pl.Series:
    """Return a list column. Text may be in JSON, Postgres or NumPy notation, or joined by separators."""
    if values.dtype == pl.List(pl.String):
        values = values.list.eval(pl.element().fill_null("nan")).list.join(",")  # a list may hold one text cell
    return values if isinstance(values.dtype, pl.List) else values.cast(pl.String).str.extract_all(_ELEMENT_PATTERN)


@dataclass
class VectorScaler:
    """The mean and variance of each dimension over the periods so far. Each array has shape (dimension,)."""

    counts: Float64Array
    means: Float64Array
    variances: Float64Array

    @classmethod
    def from_dimension(cls, dimension: int) -> Self:
        return cls(np.zeros(dimension), np.zeros(dimension), np.zeros(dimension))

    @property
    def dimension(self) -> int:
        return len(self.means)

    @property
    def weight_scale(self) -> float:
        return float(self.dimension**_SCALE_EXPONENT)

    def add_vectors(self, vectors: Float32Array) -> None:
        """Merge the statistics of (row_count, dimension) `vectors`. Their rounding depends on the row order."""
        counts = (~np.isnan(vectors)).sum(axis=0)
        means = np.nansum(vectors, axis=0, dtype=np.float64) / counts.clip(1)
        variances = np.nansum((vectors - means) ** 2, axis=0) / counts.clip(1)
        self.counts = self.counts + counts
        shares, shifts = counts / self.counts.clip(1), means - self.means
        self.variances = (1 - shares) * (self.variances + shares * shifts**2) + shares * variances
        self.means = self.means + shares * shifts

    def get_standardization(self) -> tuple[Float32Array, Float32Array]:
        """Return the means, and the inverse standard deviations, which are 0 for a constant dimension."""
        deviations = np.sqrt(self.variances)
        is_varying = deviations > 1e-7 * np.abs(self.means) + 1e-30
        inverses = np.divide(1, deviations, out=np.zeros(self.dimension), where=is_varying)
        return self.means.astype(np.float32), inverses.astype(np.float32)

    def get_tokens(self) -> UInt64Array:
        """Return the token of each dimension."""
        return np.arange(self.dimension, dtype=np.uint64)

    def tokenize_vectors(self, vectors: Float32Array) -> TokenizedColumn:
        """Return one bag per row. A missing value has weight 0, which is the weight of the mean."""
        means, inverse_deviations = self.get_standardization()
        with np.errstate(over="ignore", invalid="ignore"):
            scores = np.nan_to_num((vectors - means) * inverse_deviations).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        tokens = np.tile(self.get_tokens(), len(vectors))
        lengths = np.full(len(vectors), self.dimension, np.int64)
        return TokenizedColumn(tokens, "multi", None, lengths, scores.ravel() * np.float32(self.weight_scale))
