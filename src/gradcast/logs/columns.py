"""Normalizes column names, selects and derives the feature columns, and checks their dtypes and cell sizes."""

import re
from collections.abc import Set
from functools import lru_cache

import polars as pl

from gradcast.config import LogSettings, normalize_column_name
from gradcast.errors import InputError
from gradcast.logs.chunk import SourceChunk, check_column_count, format_value
from gradcast.logs.limits import MAX_CELL_BYTES, MAX_CELL_VALUES
from gradcast.logs.readers.frames import create_frame, remove_name
from gradcast.logs.readers.sparse_text import VW_IMPORTANCE, VW_TAG
from gradcast.logs.time.timezones import to_local_time
from gradcast.native.types import Int64Array

SUPPORTED_SCALAR_DTYPES = {pl.String, pl.Boolean, pl.Categorical, pl.Enum, pl.Date, pl.Datetime, pl.Float32, pl.Float64}
SUPPORTED_SCALAR_DTYPES |= {pl.Time, pl.Int8, pl.Int16, pl.Int32, pl.Int64}
_PANDAS_INDEX_NAME = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__")


def normalize_columns(chunk: SourceChunk) -> SourceChunk:
    """Return the chunk with its structs flattened into columns and its column names normalized."""
    table = chunk.table
    while pl.Struct in map(type, table.dtypes):
        table = create_frame([member for column in table for member in _flatten_struct(column)], table.height)
    names = table.columns
    check_column_count(chunk.source_name, len(names))
    normalized_names = _normalize_names(tuple(names), chunk.source_name)
    if normalized_names != names:
        table = table.clone()
        table.columns = normalized_names
    return SourceChunk(chunk.source_name, chunk.row_offset, table)


def _flatten_struct(column: pl.Series) -> list[pl.Series]:
    if type(column.dtype) is not pl.Struct:
        return [column]
    return [member.alias(f"{column.name}.{member.name}") for member in remove_name(column).struct.unnest()]


def select_features(
    chunk: SourceChunk, settings: LogSettings, timestamps: Int64Array | None, feature_names: Set[str] | None = None
) -> pl.DataFrame:
    """Return the feature columns of a normalized chunk, followed by the derived time features.

    Args:
        timestamps: (row_count,) time of each row. Required only with --time-feature.
        feature_names: If given, other columns are dropped without validation.
    """
    table = chunk.table
    excluded = (settings.time, settings.label, settings.weight, settings.baseline, *settings.ignore)
    excluded += (*settings.time_columns, settings.label_time, settings.row_id, settings.impressions)
    names = _list_feature_names(tuple(table.columns), excluded)
    names = names if feature_names is None else [name for name in names if name in feature_names]
    if names and not settings.time_feature and SUPPORTED_SCALAR_DTYPES.issuperset(map(type, table.dtypes)):
        return table if len(names) == table.width else table[names]  # fast path for small prediction requests
    columns = [normalize_dtype(table.get_column(name), chunk.source_name) for name in names]
    if settings.time_feature:
        if timestamps is None:
            raise InputError(f"{chunk.source_name}: --time-feature needs a --time column of dates or times")
        local_times = pl.Series(to_local_time(timestamps, settings.timezone)).cast(pl.Datetime("us"))
        derived = {f"time.{part}": getattr(local_times.dt, part)() for part in settings.time_feature}
        columns = [column for column in columns if column.name not in derived]
        columns += [values.alias(name) for name, values in derived.items()]
    return create_frame(columns, table.height)


def normalize_dtype(column: pl.Series, source_name: str) -> pl.Series:
    """Return the column as a supported scalar dtype, a list of one, or a list of (id, value) structs."""
    dtype = column.dtype
    if type(dtype) in SUPPORTED_SCALAR_DTYPES or dtype.is_integer():
        return column
    try:
        converted = _convert_dtype(remove_name(column))
    except pl.exceptions.InvalidOperationError:
        raise InputError(f'{source_name}: column "{column.name}" has an id whose "value" is not a number') from None
    if converted is None:
        problem = f'column "{column.name}" has unsupported type {dtype}'
        raise InputError(f"{source_name}: {problem}; flatten it, or --ignore it")
    return converted.alias(column.name)


def _convert_dtype(column: pl.Series) -> pl.Series | None:
    column = column.map.entries() if isinstance(column.dtype, pl.Map) else column
    dtype = column.dtype
    if type(dtype) in SUPPORTED_SCALAR_DTYPES or dtype.is_integer():
        return column
    if isinstance(dtype, pl.List | pl.Array):
        column = column.cast(pl.List(dtype.inner))
        items = pl.Series(dtype=dtype.inner)
        if not items.dtype.is_nested():
            converted = _convert_dtype(items)
            return None if converted is None else column.cast(pl.List(converted.dtype))
        if isinstance(items.dtype, pl.Struct) and set(items.struct.fields) in ({"id", "value"}, {"key", "value"}):
            id_name = "id" if "id" in items.struct.fields else "key"
            ids = pl.element().struct.field(id_name)
            ids = ids if items.struct.field(id_name).dtype.is_integer() else ids.cast(pl.String)
            values = pl.element().struct.field("value")
            if id_name == "key" and items.struct.field("value").dtype == pl.String:  # a map of strings
                return column.list.eval(ids.cast(pl.String) + "=" + values)
            if not items.struct.field("value").dtype.is_nested():
                return column.list.eval(pl.struct(id=ids, value=values.cast(pl.Float64)))
    elif dtype == pl.Binary:
        return column.bin.encode("hex")
    elif dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    elif dtype.is_float():
        return column.cast(pl.Float32)
    elif dtype in (pl.Decimal, pl.Null):
        return column.cast(pl.String)
    return None


def check_cell_sizes(chunk: SourceChunk, features: pl.DataFrame) -> None:
    """Raise an InputError for a cell of `features` that exceeds MAX_CELL_BYTES or MAX_CELL_VALUES."""
    if features.estimated_size() <= MAX_CELL_BYTES and pl.List not in map(type, features.dtypes):
        return  # fast path: saves a query on a small prediction request
    suspects = [
        column for column in features if column.estimated_size() > MAX_CELL_BYTES or type(column.dtype) is pl.List
    ]
    if not suspects:
        return
    sizes_query = pl.col(pl.String).str.len_bytes().max(), pl.selectors.list().list.len().max()
    for max_size in pl.DataFrame(suspects).select(sizes_query):
        values = features.get_column(max_size.name)
        is_string = values.dtype == pl.String
        limit, unit = (MAX_CELL_BYTES, "bytes") if is_string else (MAX_CELL_VALUES, "values")
        if (max_size.item() or 0) > limit:
            sizes = remove_name(values).str.len_bytes() if is_string else remove_name(values).list.len()
            advice = f"a cell may hold {limit:,} {unit}; shorten it, or --ignore the column"
            chunk.raise_on_invalid_row(sizes > limit, values, "column", advice)


@lru_cache(maxsize=64)
def _normalize_names(names: tuple[str, ...], source_name: str) -> list[str]:
    originals: dict[str, str] = {}  # by normalized name
    for name in names:
        if (earlier_name := originals.setdefault(normalize_column_name(name), name)) != name:
            pair = f"{format_value(earlier_name)} and {format_value(name)}"
            raise InputError(f"{source_name}: columns {pair} differ only in case or spaces; rename one")
    return list(originals)


@lru_cache(maxsize=64)
def _list_feature_names(names: tuple[str, ...], excluded: tuple[str | None, ...]) -> list[str]:
    excluded = (*excluded, VW_IMPORTANCE, VW_TAG)
    return [name for name in names if name not in excluded and not _PANDAS_INDEX_NAME.fullmatch(name)]
