"""Reads CSV and TSV files into tables of strings."""

import csv
import io
from collections.abc import Iterator
from itertools import batched, chain, islice
from typing import Any

import numpy as np
import polars as pl

from gradcast.config import Settings
from gradcast.logs.chunk import SourceChunk, create_row_error, format_value
from gradcast.logs.limits import MAX_CELL_BYTES
from gradcast.logs.readers.blocks import decode_block
from gradcast.logs.readers.csv_dialect import SAMPLE_LINES, CsvDialect, infer_dialect
from gradcast.logs.readers.decimals import DecimalNormalizer
from gradcast.logs.threads import prefetch_map
from gradcast.native import kernel_no_alloc
from gradcast.native.types import Int64Array

_MAX_NARROW_COLUMNS = 256  # wider files are parsed two blocks at once, since each table costs time per column
_COUNT_TILE_BYTES = 128  # below 256


def read_csv(path: str, blocks: Iterator[bytes], settings: Settings) -> Iterator[pl.DataFrame]:
    first_block = next(blocks, b"")
    lines = b"".join(islice(io.BytesIO(first_block), SAMPLE_LINES)).splitlines(keepends=True)[:SAMPLE_LINES]
    if not (dialect := infer_dialect(path, [decode_block(line, path) for line in lines], settings)):
        return
    first_block = first_block[sum(map(len, lines[: dialect.skipped_line_count])) :]
    decimals = DecimalNormalizer(dialect.separator, dialect.column_names, settings)
    row_offset = 0
    blocks_per_table = 2 if len(dialect.column_names) > _MAX_NARROW_COLUMNS else 1
    aligned_blocks = _align_to_rows(map(b"".join, batched(chain(iter([first_block]), blocks), blocks_per_table)))
    del first_block
    for block, table in prefetch_map(lambda each: (each, _parse_fast(each, dialect)), aligned_blocks, settings.threads):
        if table is None:
            table = _parse_row_by_row(decode_block(block, path), dialect, path, row_offset)
        if decimals.is_needed(block):
            table = decimals.normalize_chunk(SourceChunk(path, row_offset, table))
        yield table
        row_offset += len(table)


def _align_to_rows(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """If a block ends inside a quoted cell, move that row to the next block."""
    partial_row = b""
    for block in blocks:
        block, partial_row = partial_row + block, b""
        end, quote_count = len(block), _count_characters(block, ",")[0] if b'"' in block else 0
        while quote_count % 2 and end > max(len(block) - 2 * MAX_CELL_BYTES, 0):
            line_start = block.rfind(b"\n", 0, end - 1) + 1
            quote_count -= block.count(b'"', line_start, end)
            end = line_start
        if quote_count % 2 == 0:  # otherwise the unmatched quote is literal, as in 5" screen
            block, partial_row = block[:end], block[end:]
        yield block
    if partial_row:
        yield partial_row


def _parse_fast(block: bytes, dialect: CsvDialect) -> pl.DataFrame | None:
    """Parse with Polars. Return None unless every line is one complete data row."""
    separator = dialect.separator
    if dialect.is_padded or not block:
        return None
    schema = dict.fromkeys(dialect.column_names, pl.String)
    quote_count, line_count, return_count, separator_count = _count_characters(block, separator)
    options: dict[str, Any] = {"null_values": ""} if quote_count else {"quote_char": None}  # only "" needs that test
    try:
        table = pl.read_csv(block, has_header=False, separator=separator, schema=schema, **options).rechunk()
    except pl.exceptions.PolarsError:
        return None
    if line_count != len(table) or return_count not in (0, len(table)):
        return None  # either a cell spans lines, or Polars merged rows after an unmatched quote
    # Polars rejects a row with too many cells but pads one with too few, so check the separator count.
    expected_count = len(table) * (table.width - 1)
    if quote_count:
        expected_count += sum(table.select(pl.all().str.count_matches(separator, literal=True).sum()).row(0))
    if separator_count != expected_count:
        return None
    if dialect.header and dialect.header[-1] and (table[:, -1] == dialect.header[-1]).any():
        return None  # the header may be repeated
    if all(column.has_nulls() for column in table):
        table = table.filter(pl.any_horizontal(pl.all().is_not_null()))
    return table


def _count_characters(block: bytes, separator: str) -> list[int]:
    """Return the number of quotes, line feeds, carriage returns and separators."""
    counts = np.zeros(4, np.int64)
    _count_bytes(np.frombuffer(block, np.uint8), np.uint8(ord(separator)), counts)
    return counts.tolist()


@kernel_no_alloc
def _count_bytes(data: Any, separator: Any, counts: Int64Array) -> None:
    """Sum each tile in 8-bit counters, so that one instruction compares 32 bytes."""
    for start in range(0, len(data), _COUNT_TILE_BYTES):
        tile = data[start : start + _COUNT_TILE_BYTES]
        quotes = line_feeds = returns = separators = np.uint8(0)
        for index in range(len(tile)):
            quotes = np.uint8(quotes + (tile[index] == ord('"')))
            line_feeds = np.uint8(line_feeds + (tile[index] == ord("\n")))
            returns = np.uint8(returns + (tile[index] == ord("\r")))
            separators = np.uint8(separators + (tile[index] == separator))
        counts[0] += quotes
        counts[1] += line_feeds
        counts[2] += returns
        counts[3] += separators


def _parse_row_by_row(text: str, dialect: CsvDialect, path: str, row_offset: int) -> pl.DataFrame:
    """The fallback parser. It skips blank rows and repeated headers, and reports the first malformed row."""
    separator, is_padded = dialect.separator, dialect.is_padded
    width = len(dialect.column_names)
    lines = io.StringIO(text, newline="")
    rows: list[list[str]] = []
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=not is_padded):
            if row == dialect.header or not any(map(str.strip, row)):
                continue
            if len(row) < width or any(map(str.strip, row[width:])):
                problem = f"expected {width:,} columns, found {len(row):,} in {format_value(separator.join(row))}"
                advice = f"fix the row, or set --separator if it is not {format_value(separator)}"
                raise create_row_error(path, row_offset + len(rows), f"{problem}; {advice}")
            rows.append([cell.strip() for cell in row[:width]] if is_padded else row[:width])
    except csv.Error as error:
        message = f"a quote is unmatched, or a cell exceeds {MAX_CELL_BYTES:,} bytes ({error}); fix the row"
        raise create_row_error(path, row_offset + len(rows), message) from None
    table = pl.DataFrame(rows, schema=dict.fromkeys(dialect.column_names, pl.String), orient="row")
    return table.select(pl.all().replace("", None))
