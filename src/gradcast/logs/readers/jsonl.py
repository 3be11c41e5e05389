"""Reads JSON Lines files."""

import io
import json
from collections.abc import Iterator

import polars as pl

from gradcast.logs.chunk import check_column_count, create_row_error, format_value
from gradcast.logs.readers.blocks import decode_block
from gradcast.logs.readers.frames import MAX_EXACT_INTEGER, convert_to_polars


def read_jsonl(path: str, blocks: Iterator[bytes]) -> Iterator[pl.DataFrame]:
    row_offset = 0
    for block in blocks:
        if (table := _parse_fast(block, path)) is None:
            table = _parse_row_by_row(decode_block(block, path), path, row_offset)
        yield table
        row_offset += len(table)


def _parse_fast(block: bytes, path: str) -> pl.DataFrame | None:
    """Parse with Polars. Return None unless every line is an object and no value was coerced."""
    try:
        schema = pl.scan_ndjson(block, infer_schema_length=None).collect_schema()
        check_column_count(path, _count_leaves(pl.Struct(schema)))
        table = pl.read_ndjson(block, schema=schema)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        return None
    object_count = block.startswith(b"{") + block.count(b"\n{")
    return table if len(table) == object_count and not any(map(_may_be_coerced, table)) else None


def _count_leaves(dtype: object) -> int:
    return sum(_count_leaves(field.dtype) for field in dtype.fields) if isinstance(dtype, pl.Struct) else 1


def _may_be_coerced(column: pl.Series) -> bool:
    """Return whether Polars may have rounded an integer or stringified a list to give the column one dtype."""
    if isinstance(column.dtype, pl.Struct):
        return any(map(_may_be_coerced, column.struct.unnest()))
    if isinstance(column.dtype, pl.List):
        return _may_be_coerced(column.explode())
    if column.dtype == pl.String:
        return column.str.contains(r"^[\[{].*[\]}]$").any()
    return column.dtype.is_float() and (column.abs() >= MAX_EXACT_INTEGER).any()


def _parse_row_by_row(text: str, path: str, row_offset: int) -> pl.DataFrame:
    """The fallback parser. It preserves values of mixed types, and reports the first malformed row."""
    rows: list[dict[str, object]] = []
    for line in filter(str.strip, io.StringIO(text, newline=None)):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            message = f"{format_value(line.strip())} is not a JSON object; expected one complete object per line"
            raise create_row_error(path, row_offset + len(rows), message)
        rows.append(row)
    return convert_to_polars(rows, path)
