"""Recognizes the directories of table formats, and lists a Delta table's live files from its transaction log."""

from pathlib import Path
from urllib.parse import quote, unquote

import polars as pl

from gradcast.errors import InputError, require_extra
from gradcast.logs.chunk import summarize_error
from gradcast.logs.readers.blocks import is_url
from gradcast.logs.sources import HIVE_NULL, Source

# Table format → glob of its metadata. In each, a directory also holds files whose rows were deleted or rewritten.
_METADATA_GLOBS = {
    "Delta": "_delta_log/*.json",
    "Iceberg": "metadata/*.metadata.json*",
    "Hudi": ".hoodie/hoodie.properties*",
    "Paimon": "snapshot/snapshot-[0-9]*",
}
_SUPPORTED_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}
_EXPORT_ADVICE = "export its rows to Parquet files, or in Python pass them as a table"


def detect_table_format(directory: str) -> str | None:
    """Return the name of the table format whose root is `directory`, a path or a URL, or None."""
    return next((name for name, pattern in _METADATA_GLOBS.items() if _has_file(directory, pattern)), None)


def list_table_files(directory: str, table_format: str) -> list[Source]:
    """Return the files that hold the current rows of the table whose root is `directory`."""
    if table_format != "Delta":
        problem = f"this {table_format} table cannot be read, since its files may hold deleted rows"
        raise InputError(f"{directory}: {problem}; {_EXPORT_ADVICE}")
    with require_extra("delta", f"the Delta table {directory}"):
        import pyarrow as pa
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError

    try:
        table = DeltaTable(directory)
        features = set(table.protocol().reader_features or ())
        unsupported = features - _SUPPORTED_READER_FEATURES
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            unsupported.add("column mapping")
        if unsupported:
            problem = f"this Delta table uses {', '.join(sorted(unsupported))}, which is not supported"
            raise InputError(f"{directory}: {problem}; {_EXPORT_ADVICE}")
        files = pa.table(table.get_add_actions())
        vectors = pl.DataFrame(pa.table(table.deletion_vectors())) if "deletionVectors" in features else None
    except (DeltaError, OSError) as error:
        raise InputError(f"{directory}: this Delta table cannot be read ({summarize_error(error)})") from None
    masks: dict[str, pl.Series] = {}  # by file name, which has a UUID
    if vectors is not None:
        masks = dict(zip(map(_get_file_name, vectors["filepath"]), vectors["selection_vector"], strict=True))
    paths = files["path"].to_pylist() if len(files) else []
    partitions = files["partition"].to_pylist() if "partition" in files.column_names else [{}] * len(paths)
    return [
        _create_source(directory, path, partition or {}, masks.get(_get_file_name(path)))
        for path, partition in zip(paths, partitions, strict=True)
    ]


def _create_source(directory: str, path: str, values: dict[str, object], is_live_row: pl.Series | None) -> Source:
    """`path` is percent-encoded, and is relative to `directory` unless the table is a shallow clone."""
    root = "" if is_url(path) or path.startswith("/") else directory.rstrip("/") + "/"
    name = root + (path if (root or path).startswith("file://") else unquote(path))  # Polars decodes only file URLs
    partition = {key: _format_partition_value(value) for key, value in values.items()}
    directories = tuple(f"{key}={HIVE_NULL if value is None else quote(value)}" for key, value in partition.items())
    return Source(name, directories=directories, partition=partition, is_table_file=True, is_live_row=is_live_row)


def _format_partition_value(value: object) -> str | None:
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _get_file_name(path: str) -> str:
    return unquote(path).rpartition("/")[2]


def _has_file(directory: str, pattern: str) -> bool:
    if not is_url(directory):
        return next(Path(directory).glob(pattern), None) is not None
    try:
        return len(pl.scan_lines(f"{directory.rstrip('/')}/{pattern}").head(1).collect()) > 0
    except (FileNotFoundError, pl.exceptions.PolarsError):
        return False
