"""Infers a file's format and calls its reader."""

import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import PurePath

import polars as pl

from gradcast.config import LogSettings, Settings
from gradcast.errors import InputError
from gradcast.logs.readers.arrow import read_ipc, read_parquet
from gradcast.logs.readers.blocks import COMPRESSION_BY_SUFFIX, is_url, read_blocks
from gradcast.logs.readers.csv import read_csv
from gradcast.logs.readers.jsonl import read_jsonl
from gradcast.logs.readers.sparse_text import read_sparse_text

_SUFFIXES_BY_FORMAT = {
    "parquet": (".parquet", ".pq", ".parq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "csv": (".csv", ".tsv"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "vw": (".vw",),
    "libffm": (".ffm", ".libffm"),
    "libsvm": (".svm", ".libsvm", ".svmlight", ".libfm"),
}
FORMAT_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES_BY_FORMAT.items() for suffix in suffixes}
_UNSUPPORTED_SUFFIXES = ".xlsx .xls .ods .zip .tar .tgz .xz .7z .avro .orc .pkl".split()  # noqa: SIM905
_SIGNATURE_BY_FORMAT = {  # patterns of the first bytes, for file names such as train.txt or 000000_0
    "parquet": rb"PAR1\x15",
    "arrow": rb"ARROW1\0|\xff{4}",
    "jsonl": rb"\s*\{",
    "vw": rb"\s*[-+]?[01](\.0)? [^|\r\n,;\t]*\|",
    "libffm": rb"\s*[-+]?[01](\.0)?[ \t]+\d+:\d+:[-+.\de]+(?![^\r\n]*[,;])",
    "libsvm": rb"\s*[-+]?[01](\.0)?[ \t]+(qid|\d+):[-+.\de]+\s",
}


def infer_format(path: str, settings: LogSettings) -> str | None:
    """Return the format that the settings or the suffix imply, or None if the content must decide."""
    if settings.format:
        return settings.format
    name = PurePath((path.partition("?")[0] if is_url(path) else path).lower())
    suffix = (name.with_suffix("") if name.suffix in COMPRESSION_BY_SUFFIX else name).suffix
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path}: {suffix} files cannot be read; extract it, or save it as CSV or Parquet")
    default_format = "csv" if settings.separator else None
    return FORMAT_BY_SUFFIX.get(suffix, default_format)


def read_file(path: str, settings: Settings, optional_columns: Collection[str] = ()) -> Iterator[pl.DataFrame]:
    """Yield chunks of rows. In a sparse format, those of `optional_columns` that a chunk lacks are added as nulls."""
    file_format = infer_format(path, settings)
    blocks = read_blocks(path, settings.encoding)  # lazy: reads nothing until iterated
    if file_format is None:
        first_block = next(blocks, b"")
        file_format = next((key for key, regex in _SIGNATURE_BY_FORMAT.items() if re.match(regex, first_block)), "csv")
        blocks = chain([first_block], blocks)
    if file_format == "parquet":
        return read_parquet(path, settings.timezone)
    if file_format == "arrow":
        return read_ipc(path)
    if file_format == "csv":
        return read_csv(path, blocks, settings)
    if file_format == "jsonl":
        return read_jsonl(path, blocks)
    return read_sparse_text(path, blocks, file_format, settings, optional_columns)
