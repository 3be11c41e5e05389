"""Converts in-memory inputs to Polars: pandas and Arrow tables, and lists of dicts."""

import json
import math
from collections.abc import Mapping, Sequence, Sized
from datetime import datetime
from itertools import chain
from typing import Any

import polars as pl

from gradcast.errors import InputError
from gradcast.logs.chunk import check_column_count, summarize_error
from gradcast.logs.readers.arrow import convert_arrow_table

MAX_OUTLIER_FRACTION = 0.05  # up to this fraction of a column's cells cannot change how the others are read
MAX_EXACT_INTEGER = 2**53  # float64 rounds larger integers, which can merge distinct ids
_LIST_TYPES = (list, tuple, set)


def convert_to_polars(table: Any, source_name: str) -> pl.DataFrame:
    if isinstance(table, pl.DataFrame):
        return table
    try:
        if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
            return _convert_dicts(table)
        if hasattr(table, "iloc") and hasattr(table, "columns"):
            return _convert_pandas(table)
        if hasattr(table, "__arrow_c_stream__"):
            return convert_arrow_table(table)
        if isinstance(table, Mapping):
            _check_not_single_row(table)
            return pl.DataFrame(table)
    except (pl.exceptions.PolarsError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{source_name}: cannot be read ({summarize_error(error)})") from None
    if isinstance(table, list | tuple) and table and isinstance(table[0], Mapping):
        index = next(index for index, row in enumerate(table) if not isinstance(row, Mapping))
        raise InputError(f"{source_name}: expected a dict of values, but item {index} is {type(table[index]).__name__}")
    expected = "a path, dicts, or a Polars, pandas or Arrow table"
    raise InputError(f"{source_name}: expected {expected}, not {type(table).__name__}")


def _check_not_single_row(columns: Mapping[Any, Any]) -> None:
    """Polars would broadcast the scalars of one row over the elements of its list cell."""
    names_by_shape = {
        isinstance(values, Sized) and not isinstance(values, str | bytes | Mapping): name
        for name, values in columns.items()
    }
    if len(names_by_shape) > 1:
        raise ValueError(
            f'in this dict, "{names_by_shape[True]}" is a list and "{names_by_shape[False]}" is one '
            "value; pass one row as [row], or give every column a list with a value for each row"
        )


def is_read_in_batches(table: Any) -> bool:
    """Return whether the table is a query or a stream, whose rows are not in memory."""
    is_materialized = isinstance(table, pl.DataFrame | pl.Series) or any(
        hasattr(type(table), name) for name in ("iloc", "nbytes")
    )
    return isinstance(table, pl.LazyFrame) or (hasattr(table, "__arrow_c_stream__") and not is_materialized)


def create_frame(columns: list[pl.Series], row_count: int) -> pl.DataFrame:
    """Return a table that has `row_count` rows even if it has no columns."""
    return pl.DataFrame(columns) if columns else pl.DataFrame(height=row_count)


def remove_name(column: pl.Series) -> pl.Series:
    """Return the column without its name. Most methods of a Series take a name such as ^a.*$ for a regex."""
    return column.alias("")


def split_into_lists(items: pl.Series, lengths: pl.Series) -> pl.Series:
    """Split `items` into consecutive lists of the given lengths. A null length gives a null list."""
    import pyarrow as pa  # slow to import

    offsets = pl.concat([pl.Series([0]), lengths.fill_null(0).cum_sum()]).to_arrow()
    return pl.Series(pa.LargeListArray.from_arrays(offsets, items.to_arrow(), mask=lengths.is_null().to_arrow()))


def _convert_dicts(rows: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
    names = dict.fromkeys(chain.from_iterable(rows))
    check_column_count("the rows", len(names))
    return create_frame([_create_column(str(name), [row.get(name) for row in rows]) for name in names], len(rows))


def _convert_pandas(table: Any) -> pl.DataFrame:
    if index_names := [name for name in table.index.names if name is not None and name not in table.columns]:
        table = table.reset_index(index_names)
    columns = []
    for name, values in table.items():
        if getattr(values.dtype, "categories", values).dtype.name == "interval":  # from `pandas.cut`
            values = values.astype("string")
        if values.dtype.name == "object":  # may mix numbers and strings
            columns.append(_create_column(str(name), values.where(values.notna(), None).tolist()))
        else:
            if getattr(getattr(values.dtype, "pyarrow_dtype", values.dtype), "tz", None) is not None:
                values = values.dt.tz_convert("UTC")  # Polars rejects a fixed offset such as +05:30
            values = values.dt.start_time if values.dtype.name.startswith("period") else values
            columns.append(pl.Series(str(name), values))
    return create_frame(columns, len(table))


def _create_column(name: str, cells: list[Any]) -> pl.Series:
    """Convert Python values. Mixed types become strings, because a cast to float would merge large ids."""
    types = set(map(type, cells)) - {type(None)}
    if any(hasattr(cell_type, "tolist") for cell_type in types):  # NumPy arrays and scalars
        return _create_column(name, list(map(_convert_from_numpy, cells)))
    if not types.isdisjoint(_LIST_TYPES):
        return _create_list_column(name, cells)
    if any(issubclass(cell_type, datetime) for cell_type in types):
        cells = [None if cell != cell else cell for cell in cells]  # pandas' NaT
        if len({getattr(cell, "tzinfo", None) is None for cell in cells if cell is not None}) > 1:
            types = set()  # Polars would read the naive ones as UTC
    if types == {dict}:
        members = _convert_dicts([cell or {} for cell in cells])
        return members.to_struct(name) if members.width else pl.Series(name, [None] * len(cells))
    if len(types) == 1 and (types != {int} or max(map(abs, filter(None, cells)), default=0) < 2**63):
        column = pl.Series(name, cells)
        if column.dtype != pl.Object:
            return column
    return pl.Series(name, [_convert_to_string(cell) for cell in cells], pl.String)


def _create_list_column(name: str, cells: list[Any]) -> pl.Series:
    """A scalar becomes a list of one. If lists are outliers, they are joined with | instead, which scores the same."""
    cells = [None if _is_missing(cell) else cell for cell in cells]
    lists = [_convert_to_list(cell) for cell in cells]
    items = [item for cell in lists for item in cell or ()]
    if (
        set(map(type, items)) - {type(None)} == {int, float}
        and max(map(abs, filter(None, items)), default=0) < MAX_EXACT_INTEGER
    ):
        items = [None if item is None else float(item) for item in items]  # JSON may write 1.0 as 1
    lengths = pl.Series([None if cell is None else len(cell) for cell in lists], dtype=pl.Int64)
    column = split_into_lists(_create_column("item", items), lengths)
    list_count = sum(isinstance(cell, _LIST_TYPES) for cell in cells)
    if list_count > MAX_OUTLIER_FRACTION * lengths.count() or column.explode().dtype.is_nested():
        return column.alias(name)
    joined = ("|".join(filter(None, map(_convert_to_string, cell))) if cell else None for cell in lists)
    return pl.Series(name, joined, pl.String)


def _is_missing(cell: Any) -> bool:
    return math.isnan(cell) if isinstance(cell, float) else isinstance(cell, str) and not cell


def _convert_from_numpy(cell: Any) -> Any:
    if not hasattr(cell, "tolist"):
        return cell
    if (kind := getattr(getattr(cell, "dtype", None), "kind", None)) in ("M", "m"):
        cell = cell.astype(f"{kind}8[us]")  # `tolist` returns nanoseconds as integers
    return cell.tolist()


def _convert_to_list(cell: Any) -> Sequence[Any] | None:
    if cell is None or isinstance(cell, list | tuple):
        return cell
    return sorted(cell, key=str) if isinstance(cell, set) else [cell]


def _convert_to_string(cell: Any) -> str | None:
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, float) and "e" in str(cell):  # match a float column, in which 1e16 is an integer id
        return str(int(cell)) if 1 < abs(cell) < 2**63 else pl.Series([cell]).cast(pl.String).item()
    return json.dumps(cell, default=str) if isinstance(cell, bool | dict) else str(cell)
