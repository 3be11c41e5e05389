"""Streams tables into one CSV, TSV or Parquet file."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import polars as pl

from gradcast.errors import InputError
from gradcast.logs.readers.arrow import read_lazy_frame
from gradcast.logs.readers.frames import remove_name
from gradcast.persistence.state_file import write_atomically

_SEPARATOR_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".parquet": None}
_FORMULA_PREFIX = r"^[-+=@\t\r]"  # a spreadsheet evaluates a cell that starts with one of these
_SIGNED_NUMBERS = r"^[-+]([\d.,|; ]*([eE][-+]?\d+)?|inf)$"  # safe: a sign, a number or a list of numbers
_UNCASTABLE_TO_STRING = (pl.Binary, pl.Duration)
logger = logging.getLogger("gradcast")


def write_tables(tables: Iterable[pl.DataFrame], path: Path, verbatim: bool = False) -> None:
    """Write the tables atomically to one file, which has the union of their columns.

    Args:
        tables: Consumed one at a time.
        path: Its suffix selects the format: .csv, .tsv or .parquet.
        verbatim: If false, a CSV cell that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """
    if path.suffix.lower() not in _SEPARATOR_BY_SUFFIX:
        raise InputError(f"{path}: unknown output format; end the name in .csv, .tsv or .parquet")
    separator = _SEPARATOR_BY_SUFFIX[path.suffix.lower()]
    escaped_columns: set[str] = set()
    if separator:
        tables = (pl.DataFrame([_flatten_column(column) for column in table]) for table in tables)
        tables = tables if verbatim else (_escape_table(table, escaped_columns) for table in tables)
    with write_atomically(path) as temporary_path:
        # The schema is unknown until the last table, so each run of equal schemas is written as one part.
        part_paths: list[Path] = []
        for _, run in groupby(tables, lambda table: table.columns if separator else table.schema):
            part_paths.append(temporary_path.with_name(str(len(part_paths))))
            _write_file(run, part_paths[-1], separator)
        if len(part_paths) == 1:  # the usual case
            part_paths[0].rename(temporary_path)
        else:
            _write_file(_merge_parts(part_paths, separator), temporary_path, separator)
    if escaped_columns:
        names = json.dumps(sorted(escaped_columns), ensure_ascii=False)[1:-1]
        advice = "so they were prefixed with '. Use Parquet or --verbatim to keep them unchanged."
        logger.warning("%s: a spreadsheet would evaluate some cells of %s as formulas, %s", path, names, advice)


def _write_file(tables: Iterator[pl.DataFrame], path: Path, separator: str | None) -> None:
    """Write each table on a background thread while the next one is computed."""
    first_table = next(tables, pl.DataFrame())
    with _open_writer(path, first_table, separator) as write_table, ThreadPoolExecutor(1) as executor:
        pending_write = executor.submit(write_table, first_table)
        for table in tables:
            pending_write.result()
            pending_write = executor.submit(write_table, table)
        pending_write.result()


@contextmanager
def _open_writer(path: Path, template: pl.DataFrame, separator: str | None) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Yield a function that appends a table with the schema of `template`. No `separator` means Parquet."""
    with path.open("wb") as file:
        if separator:
            include_header = iter([True])  # for the first table only
            yield lambda table: table.write_csv(file, include_header=next(include_header, False), separator=separator)
            return
        import pyarrow.parquet as pq  # slow to import

        # Dictionary encoding helps only low-cardinality columns; a small page limit disables it early for the others.
        with pq.ParquetWriter(file, template.clear().to_arrow().schema, dictionary_pagesize_limit=1 << 14) as writer:
            yield lambda table: writer.write_table(table.to_arrow())


def _merge_parts(part_paths: list[Path], separator: str | None) -> Iterator[pl.DataFrame]:
    """Yield the rows of all parts under one schema. The last column of the first part stays last."""
    if separator:
        scans = [pl.scan_csv(path, separator=separator, infer_schema=False, glob=False) for path in part_paths]
    else:
        scans = [pl.scan_parquet(path, glob=False, hive_partitioning=False) for path in part_paths]
    schemas = [scan.collect_schema() for scan in scans]
    last_names = schemas[0].names()[-1:] if schemas else []
    names = sorted(dict.fromkeys(chain(*schemas)), key=last_names.__contains__)
    dtypes = {name: _find_common_dtype({schema[name] for schema in schemas if name in schema}) for name in names}
    for table in chain.from_iterable(map(read_lazy_frame, scans)):
        nulls = pl.Series().clear(len(table))
        yield pl.DataFrame({name: _cast_column(table.get_column(name, default=nulls), dtypes[name]) for name in names})


def _find_common_dtype(dtypes: set[pl.DataType]) -> pl.DataType:
    """Mixed integers and floats become strings, because a float would round large ids."""
    dtypes = dtypes - {pl.Null()} or dtypes
    if len(dtypes) == 1:
        return dtypes.pop()
    if all(dtype.is_integer() and dtype not in (pl.UInt64, pl.Int128, pl.UInt128) for dtype in dtypes):
        return pl.Int64()
    return pl.Float64() if all(dtype.is_float() for dtype in dtypes) else pl.String()


def _cast_column(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    return (_flatten_column(column) if dtype == pl.String else column).cast(dtype)


def _flatten_column(column: pl.Series) -> pl.Series:
    """Convert to a dtype that CSV supports. A list becomes a|b, which reads back as multi-valued; others, JSON."""
    return _convert_to_csv_dtype(remove_name(column)).alias(column.name)


def _convert_to_csv_dtype(column: pl.Series) -> pl.Series:
    dtype: Any = column.dtype
    if dtype == pl.Binary:
        return column.bin.encode("hex")
    if dtype == pl.Duration:
        return column.dt.to_string()
    if isinstance(dtype, pl.List | pl.Array) and not (dtype.inner.is_nested() or dtype.inner in _UNCASTABLE_TO_STRING):
        items = column.cast(pl.List(pl.String))
        return "[" + items.list.join(",") + "]" if dtype.inner.is_float() else items.list.join("|")  # a dense vector
    if dtype.is_nested():
        encode = json.JSONEncoder(default=str, ensure_ascii=False).encode
        return pl.Series([None if cell is None else encode(cell) for cell in column.to_list()], dtype=pl.String)
    return column.cast(pl.String) if dtype in (pl.Categorical, pl.Enum) else column


def _escape_table(table: pl.DataFrame, escaped_columns: set[str]) -> pl.DataFrame:
    """Escape formulas in cells and column names, and add the affected columns to `escaped_columns`."""
    for has_prefix in table.select(pl.selectors.string().str.contains(_FORMULA_PREFIX).any()):
        name = has_prefix.name
        if has_prefix[0] and not (cells := _escape_formulas(table[name])).equals(table[name]):
            table = table.with_columns(cells)
            escaped_columns.add(name)
    escaped_names = _escape_formulas(pl.Series(table.columns))
    renames = {old: new for old, new in zip(table.columns, escaped_names, strict=True) if old != new}
    escaped_columns.update(renames)
    return table.rename(renames)


def _escape_formulas(cells: pl.Series) -> pl.Series:
    is_formula = remove_name(cells).str.contains(_FORMULA_PREFIX) & ~remove_name(cells).str.contains(_SIGNED_NUMBERS)
    return ("'" + remove_name(cells)).zip_with(is_formula, cells).alias(cells.name)
