"""Reads a text file as UTF-8 blocks that end at line boundaries."""

import codecs
import os
import re
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import PurePath
from typing import BinaryIO

import polars as pl

from gradcast.errors import InputError
from gradcast.logs.limits import MAX_LINE_BYTES
from gradcast.logs.threads import prefetch_map

COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
BLOCK_BYTES = 16 << 20
_TAIL_BYTES = 1 << 16  # of a block, searched for its last line end
_READ_THREAD_COUNT = 2


class EncodingError(InputError):
    """A file is not text in the encoding that it was read with."""


def is_url(path: str) -> bool:
    return re.match(r"[a-z0-9]+://", path) is not None


def read_blocks(path: str, encoding: str) -> Iterator[bytes]:
    if is_url(path):
        for lines in pl.scan_lines(path, glob=False).collect_batches(chunk_size=50_000):
            yield (lines.to_series().str.join("\n").item().removeprefix("\ufeff") + "\n").encode()
        return
    partial_line = b""
    for index, buffer in enumerate(_read_buffers(path, encoding)):
        buffer = buffer if index else buffer.removeprefix(codecs.BOM_UTF8)
        end = _find_last_line_end(buffer)
        if end:
            is_aligned = not partial_line and end == len(buffer)
            yield buffer if is_aligned else b"".join((partial_line, memoryview(buffer)[:end]))
            partial_line = b""
        partial_line += buffer[end:]
        if len(partial_line) > MAX_LINE_BYTES:
            raise InputError(f"{path}: a line is longer than {MAX_LINE_BYTES:,} bytes; expected one row per line")
    if partial_line:
        yield partial_line + b"\n"


def decode_block(block: bytes, path: str) -> str:
    try:
        text = block.decode()
    except UnicodeDecodeError as error:
        excerpt = block[max(error.start - 20, 0) : error.end + 10]
        raise _create_encoding_error(path, f"{excerpt!r} is not UTF-8") from None
    if "\0" in text:
        raise _create_encoding_error(path, "it contains null bytes, as UTF-16 and binary files do")
    return text


def _read_buffers(path: str, encoding: str) -> Iterator[bytes]:
    """Yield the file's content, decompressed and transcoded to UTF-8, BLOCK_BYTES at a time."""
    import pyarrow as pa  # slow to import, and not needed for Parquet

    codec = COMPRESSION_BY_SUFFIX.get(PurePath(path).suffix.lower())
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            if (
                not codec
                and encoding == "utf-8"
                and hasattr(os, "pread")
                and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            ):
                yield from prefetch_map(partial(_read_range, file), _split_at_lines(file), _READ_THREAD_COUNT)
                return
            stream = pa.input_stream(file, compression=codec) if codec else file
            if encoding != "utf-8" and not file.peek(3).startswith(codecs.BOM_UTF8):
                stream = pa.transcoding_input_stream(pa.input_stream(stream), encoding, "utf-8")
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
    except UnicodeError:
        raise _create_encoding_error(path, f"it is not valid {encoding}") from None


def _find_last_line_end(buffer: bytes) -> int:
    return buffer.rfind(b"\n") + 1 or buffer.rfind(b"\r") + 1


def _split_at_lines(file: BinaryIO) -> Iterator[range]:
    """Yield byte ranges that usually end at a line boundary, which saves copying each block to join a split line."""
    start, size = 0, file.seek(0, os.SEEK_END)
    while start < size:
        if (stop := min(start + BLOCK_BYTES, size)) < size:
            tail_start = file.seek(max(stop - _TAIL_BYTES, start))
            stop = tail_start + (_find_last_line_end(file.read(stop - tail_start)) or stop - tail_start)
        yield range(start, stop)
        start = stop


def _read_range(file: BinaryIO, byte_range: range) -> bytes:
    return os.pread(file.fileno(), len(byte_range), byte_range.start)


def _create_encoding_error(path: str, problem: str) -> InputError:
    return EncodingError(f"{path}: {problem}; save it as UTF-8, or set --encoding (cp1252, utf-16) or --format")
