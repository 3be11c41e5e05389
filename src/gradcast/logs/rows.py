"""Reads the features of rows to predict, which need no label and no period."""

from collections.abc import Iterator, Set
from functools import partial

import polars as pl

from gradcast.config import Settings, normalize_column_name
from gradcast.logs.chunk import SourceChunk
from gradcast.logs.columns import check_cell_sizes, normalize_columns, select_features
from gradcast.logs.discovery import find_sources
from gradcast.logs.readers.frames import remove_name
from gradcast.logs.sources import Data
from gradcast.logs.threads import get_thread_count
from gradcast.logs.time.components import select_time_column
from gradcast.logs.time.parsing import TimestampParser
from gradcast.logs.values import canonicalize_table
from gradcast.native.threads import parallel_map


def read_rows(
    data: Data, settings: Settings, feature_names: Set[str] | None = None
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yield (input rows, feature columns) for each chunk, in input order. `feature_names` limits the features."""
    settings = settings.fork_column_formats()  # what a reader infers from these rows is discarded
    parser = TimestampParser(settings)
    for source in find_sources(data, settings):
        for chunk in source.read_chunks(settings, feature_names or ()):
            _check_numeric_cells(chunk, settings)
            normalized = normalize_columns(chunk)
            timestamps = None
            if settings.time_feature and settings.time:
                times = select_time_column(normalized, settings).to_frame()
                timestamps = parser.parse(SourceChunk(source.name, chunk.row_offset, times), settings.time)
            features = select_features(normalized, settings, None if parser.is_numbered else timestamps, feature_names)
            check_cell_sizes(chunk, features)
            yield chunk.table, canonicalize_table(features, settings, period_numbers=None)


def _check_numeric_cells(chunk: SourceChunk, settings: Settings) -> None:
    """Reject an object in a learned numeric column, and a list that the reader has joined because few cells are lists.

    An object is a struct, or JSON text if other cells are not objects.
    """
    if not settings.canonical_values:
        return
    columns = []
    for key, dtype in chunk.table.schema.items():
        if not (isinstance(dtype, pl.Struct) or dtype == pl.String):
            continue
        name = normalize_column_name(key)
        is_numeric = settings.learned_kinds.get(name) in ("quantity", "integer")
        if is_numeric and not any(other_name.startswith(f"{name}.") for other_name in settings.learned_kinds):
            columns.append(chunk.table.get_column(key).alias(name))
    thread_count = get_thread_count(len(chunk.table), len(columns))
    masks = parallel_map(partial(_find_non_scalar_cells, settings=settings), columns, thread_count)
    for column, is_invalid in zip(columns, masks, strict=True):
        chunk.raise_on_invalid_row(is_invalid, column, "column", "expected one number")


def _find_non_scalar_cells(column: pl.Series, settings: Settings) -> pl.Series:
    name, cells = column.name, remove_name(column)
    if isinstance(cells.dtype, pl.Struct):
        return cells.is_not_null()
    is_invalid = cells.str.starts_with('{"')
    is_scalar = settings.learned_kinds[name] == "quantity" and name not in settings.quantity
    if is_scalar and cells.str.contains("|", literal=True).any():
        is_invalid |= cells.str.contains(r"^-?[\d.]+\|")
    return is_invalid
