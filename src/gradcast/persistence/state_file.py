"""State dicts ↔ safetensors files, and atomic file writes. Reading a state file executes no code."""

import errno
import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
from safetensors import SafetensorError, safe_open

from gradcast.errors import InputError
from gradcast.fork import require_polars_threads
from gradcast.persistence.tensor_file import map_large_tensors, write_tensors

# Nested dicts and lists of NumPy arrays, Polars DataFrames and JSON scalars.
type StateDict = dict[str, Any]
_PLAIN_ARROW_TYPES = {"bool", "int", "uint", "float", "double", "date", "timestamp"}  # without their parameters
_PLAIN_ARROW_TYPES |= {"large_string", "large_binary", "large_list", "struct"}
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def write_state(state: Mapping[str, Any], path: Path) -> str:
    """Write each top-level entry of `state` as a tensor of JSON bytes, so that it can be read separately.

    An array or a DataFrame (as Parquet) is stored as a numbered tensor, which the JSON references as
    `{"$array": name}` or `{"$table": name}`. Return the file's XXH3 checksum.
    """
    tensors: dict[str, np.ndarray] = {}

    def add_tensor(value: Any) -> dict[str, str]:
        name = str(len(tensors))
        if isinstance(value, pl.DataFrame):
            value.write_parquet(buffer := io.BytesIO(), compression_level=1, statistics=False)
            tensors[name] = np.frombuffer(buffer.getbuffer(), np.uint8)
            return {"$table": name}
        tensors[name] = np.ascontiguousarray(value)
        return {"$array": name}

    parts = {key: np.frombuffer(json.dumps(part, default=add_tensor).encode(), np.uint8) for key, part in state.items()}
    return write_tensors(tensors | parts, path)


def read_state(path: Path, *parts: str, memory_map: bool = False) -> StateDict:
    """Read a file that `write_state` wrote.

    Args:
        path: The safetensors file.
        parts: Top-level keys to read; all by default.
        memory_map: Map the large arrays instead of reading them. That saves a copy, and lets rank 0 distribute a
            model that is larger than its memory. Truncating the file then kills a process that still uses one.
    """
    require_polars_threads()
    try:
        # Without "pread", the mapped pages and their copies would double the peak memory.
        reader = safe_open(path, "numpy", backend="pread")
    except SafetensorError as error:
        raise InputError(f"{path} is not a file that gradcast wrote: {error}") from None
    with reader as file:
        mapped_tensors = map_large_tensors(path) if memory_map else {}

        def read_array(name: str) -> np.ndarray:
            return mapped_tensors[name] if name in mapped_tensors else np.asarray(file.get_tensor(name))

        def resolve_reference(node: dict[str, Any]) -> Any:
            if isinstance(name := node.get("$table"), str):
                return _read_table(read_array(name))
            return read_array(name) if isinstance(name := node.get("$array"), str) else node

        keys = parts or [name for name in file.keys() if not name.isdigit()]  # noqa: SIM118
        return {key: json.loads(read_array(key).tobytes(), object_hook=resolve_reference) for key in keys}


def _read_table(parquet_bytes: np.ndarray) -> pl.DataFrame:
    """Decode with PyArrow on this thread: Polars would start its thread pool, and a later fork could not predict."""
    import pyarrow as pa  # slow to import
    import pyarrow.parquet as pq

    with suppress(pa.ArrowNotImplementedError):  # raised for Int128
        file = pq.ParquetFile(pa.BufferReader(pa.py_buffer(parquet_bytes)), pre_buffer=False)
        if all(map(_is_restored_by_pyarrow, file.schema_arrow)):
            table = file.read(use_threads=False)
            columns = [pl.Series(name, table[name].combine_chunks()) for name in table.column_names]
            return pl.DataFrame(columns) if columns else pl.DataFrame(height=file.metadata.num_rows)
    return pl.read_parquet(parquet_bytes.tobytes())  # only Polars restores all of its other dtypes


def _is_restored_by_pyarrow(field: Any) -> bool:
    """Return whether an Arrow field converts back to its Polars dtype. Metadata marks Polars' own, such as Enum."""
    type_name = re.match(r"[a-z_]*", str(field.type))
    children = map(field.type.field, range(field.type.num_fields))
    is_plain = type_name is not None and type_name[0] in _PLAIN_ARROW_TYPES and not field.metadata
    return is_plain and all(map(_is_restored_by_pyarrow, children))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    The temporary path is in a private directory beside `path`, which the caller may use for other scratch files.
    """
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no directory {path.parent}")
    if path.is_dir():
        raise InputError(f"{path}: this is a directory; expected a file path")
    path = path.resolve()  # replace a symlink's target, not the symlink
    try:
        with TemporaryDirectory(prefix=".gradcast-", dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory) / "output"
            yield temporary_path
            temporary_path.replace(path)
    except OSError as error:
        # Such an error names no file, or the deleted temporary one. Polars gives the number only in the text.
        if any(error.errno == number or f"(os error {number})" in str(error) for number in _WRITE_ERRORS):
            raise OSError(f"cannot write {path}: {error.strerror or error}") from None
        raise
