"""Reads Parquet and Arrow IPC files, and Arrow tables and streams. Timestamps that are instants get the zone UTC."""

import base64
import re
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import polars as pl

from gradcast.logs.readers.blocks import is_url

if TYPE_CHECKING:
    import pyarrow as pa  # slow to import, so each function that needs it imports it

CHUNK_CELLS = 8_000_000  # rows × columns per chunk
_FIXED_OFFSET = re.compile(rb"[-+]\d\d:?[1-5]\d\0")  # in a serialized Arrow schema; Polars accepts only whole hours


class ArrowStream(Protocol):
    """Any producer of record batches, such as a `RecordBatchReader` or a DuckDB relation. It may be readable once."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def read_arrow_stream(stream: ArrowStream) -> Iterator[pl.DataFrame]:
    """Open the stream on the first iteration: a database connection may allow one open result at a time."""
    import pyarrow as pa

    with _translate_arrow_errors():
        reader = stream if isinstance(stream, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(stream)
        yield from _convert_batches(reader, reader.schema)


def read_lazy_frame(scan: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    """Yield at least one table, so that an input without rows still has a schema."""
    schema = scan.collect_schema()
    tables = iter(scan.collect_batches(chunk_size=get_chunk_row_count(len(schema))))
    yield next(tables, pl.DataFrame(schema=schema))
    yield from tables


def read_parquet(path: str, timezone: str) -> Iterator[pl.DataFrame]:
    """Read with Polars, or with PyArrow if the file has timestamps that Polars rejects or misreads.

    Polars reads INT96 timestamps, which are UTC by definition, as naive. That matters only if `timezone` is not UTC.
    """
    scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    if is_url(path):
        if timezone != "UTC" and "ARROW:schema" not in pl.read_parquet_metadata(path):
            # Polars does not expose physical types. Writers other than Arrow use nanoseconds for INT96.
            scan = scan.with_columns(pl.col(pl.Datetime("ns")).dt.replace_time_zone("UTC"))
        yield from read_lazy_frame(scan)
        return
    arrow_schema = base64.b64decode(pl.read_parquet_metadata(path).get("ARROW:schema", ""))
    has_fixed_offset = _FIXED_OFFSET.search(arrow_schema) is not None
    if has_fixed_offset or timezone != "UTC":
        import pyarrow.parquet as pq

        with _translate_arrow_errors(), pq.ParquetFile(path, coerce_int96_timestamp_unit="us") as file:
            int96_paths = {column.path for column in file.schema if column.physical_type == "INT96"}
            if has_fixed_offset or int96_paths:
                batches = file.iter_batches(get_chunk_row_count(len(file.schema_arrow)))
                yield from _convert_batches(batches, file.schema_arrow, int96_paths)
                return
    yield from read_lazy_frame(scan)


def read_ipc(path: str) -> Iterator[pl.DataFrame]:
    """Read an Arrow IPC file (Feather version 2) or stream."""
    if is_url(path):
        yield from read_lazy_frame(pl.scan_ipc(path, glob=False, hive_partitioning=False))
        return
    import pyarrow as pa

    with _translate_arrow_errors(), pa.OSFile(path) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from _convert_batches(batches, reader.schema)


def convert_arrow_table(table: Any, utc_paths: Set[str] = frozenset()) -> pl.DataFrame:
    """Convert an object with `__arrow_c_stream__`. `utc_paths` are dotted names of naive timestamps that are UTC."""
    import pyarrow as pa

    table = pa.table(table)
    schema = pa.schema([_relabel_as_utc(field, field.name, utc_paths) for field in table.schema])
    return pl.DataFrame(table if schema == table.schema else table.cast(schema))


def _convert_batches(
    batches: "Iterable[pa.RecordBatch]", schema: "pa.Schema", utc_paths: Set[str] = frozenset()
) -> Iterator[pl.DataFrame]:
    """Merge record batches into chunks of about CHUNK_CELLS. The last chunk may have no rows."""
    import pyarrow as pa

    pending: list[pa.RecordBatch] = []
    row_count = 0
    for batch in batches:
        if row_count >= get_chunk_row_count(len(schema)):
            yield convert_arrow_table(pa.Table.from_batches(pending, schema), utc_paths)
            pending = []
            row_count = 0
        pending.append(batch)
        row_count += len(batch)
    yield convert_arrow_table(pa.Table.from_batches(pending, schema), utc_paths)


def _relabel_as_utc(field: "pa.Field", path: str, utc_paths: Set[str]) -> "pa.Field":
    """Arrow stores a zoned timestamp in UTC, so the new label changes no value."""
    import pyarrow as pa

    dtype = field.type
    if pa.types.is_timestamp(dtype) and (dtype.tz or path in utc_paths):
        return field.with_type(pa.timestamp(dtype.unit, "UTC"))
    if pa.types.is_struct(dtype):
        return field.with_type(pa.struct([_relabel_as_utc(item, f"{path}.{item.name}", utc_paths) for item in dtype]))
    if pa.types.is_list(dtype) or pa.types.is_large_list(dtype):
        create_list_type = pa.list_ if pa.types.is_list(dtype) else pa.large_list
        return field.with_type(create_list_type(_relabel_as_utc(dtype.value_field, path, utc_paths)))
    return field


def get_chunk_row_count(column_count: int) -> int:
    return CHUNK_CELLS // max(column_count, 8)


@contextmanager
def _translate_arrow_errors() -> Iterator[None]:
    """Raise PyArrow's errors as OSError, which `Source` reports with the file's name."""
    import pyarrow as pa

    try:
        yield
    except pa.ArrowException as error:
        raise OSError(str(error)) from None
