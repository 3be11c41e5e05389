"""Concatenates the parts of a column, whose dtypes may differ."""

from functools import reduce

import polars as pl

from gradcast.logs.chunk import WEIGHTED_IDS
from gradcast.logs.readers.frames import remove_name


def concat_columns(parts: list[pl.Series]) -> pl.Series:
    """Parts whose dtypes differ are cast to strings, which preserves every id. An all-null part has no say."""
    if any(part.dtype != parts[0].dtype for part in parts[1:]):
        dtypes = {part.dtype for part in parts if part.null_count() < len(part)}
        dtype = _find_common_dtype(dtypes) if dtypes else pl.String()
        parts = [_cast_column(remove_name(part), dtype).alias(part.name) for part in parts]
    return reduce(pl.Series.append, parts[1:], parts[0].clone())  # `append` is faster than `pl.concat`


def _find_common_dtype(dtypes: set[pl.DataType]) -> pl.DataType:
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if not any(dtype.is_nested() for dtype in dtypes):
        return pl.String()
    if all(isinstance(dtype, pl.List) and dtype.inner.is_float() for dtype in dtypes):
        return pl.List(pl.Float64)  # dense vectors
    return WEIGHTED_IDS if any(map(_is_weighted, dtypes)) else pl.List(pl.String)


def _cast_column(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cast to `dtype`. A scalar becomes a list of one item, and an id without a value gets the value 1."""
    if column.dtype == dtype:
        return column
    if column.null_count() == len(column):
        return pl.Series(dtype=dtype).clear(len(column))
    if dtype.is_nested() and not column.dtype.is_nested():
        text = pl.lit(column.cast(pl.String))
        column = pl.select(pl.when(text.is_not_null()).then(pl.concat_list(text))).to_series()
    if dtype == WEIGHTED_IDS and not _is_weighted(column.dtype):
        return column.list.eval(pl.struct(id=pl.element().cast(pl.String), value=pl.lit(1.0, pl.Float64)))
    return column.cast(dtype)


def _is_weighted(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct)
