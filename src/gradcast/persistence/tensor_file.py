"""Large safetensors files with no spare copy in memory. The library can neither map NumPy arrays nor stream them."""

import json
import mmap
import os
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

_CHUNK_BYTES = 1 << 20  # it is still in cache when it is hashed
_SYNC_BYTES = 32 << 20  # between the starts of two background syncs, at least
_MIN_MAPPED_BYTES = 1 << 20
_DTYPE_BY_NAME = {"BOOL": np.dtype(np.bool_)} | {
    f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype
    for dtype in map(np.dtype, ("<u1", "<u2", "<u4", "<u8", "<i1", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8"))
}
_NAME_BY_DTYPE = {dtype: name for name, dtype in _DTYPE_BY_NAME.items()}


def write_tensors(tensors: Mapping[str, np.ndarray], path: Path) -> str:
    """Write C-contiguous `tensors` through a temporary file, and return the file's XXH3 checksum.

    A large file is flushed while it is written, so that the caller's `fsync` has little left to wait for.
    """
    checksum, unsynced_bytes = xxhash.xxh3_64(), 0
    temporary_path = path.with_name(f".tmp{uuid.uuid4().hex}")
    try:
        with open(temporary_path, "xb", opener=_open_private) as file, ThreadPoolExecutor(1) as executor:
            syncs: list[Future[None]] = []
            for chunk in _iterate_chunks(tensors):
                unsynced_bytes += file.write(chunk)
                checksum.update(chunk)
                if unsynced_bytes >= _SYNC_BYTES and (not syncs or syncs[-1].done()):
                    syncs.append(executor.submit(os.fsync, file.fileno()))
                    unsynced_bytes = 0
            for sync in syncs:
                sync.result()  # the system reports a failed write to only one `fsync`
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)
    return checksum.hexdigest()


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _iterate_chunks(tensors: Mapping[str, np.ndarray]) -> Iterator[Any]:
    """Yield the header and the data. The widest dtypes come first, so that every tensor is aligned."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    entries, offset = {}, 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _NAME_BY_DTYPE:
            raise TypeError(f"a state has an array of dtype {tensor.dtype}; expected booleans, integers or floats")
        offsets = [offset, offset := offset + tensor.nbytes]
        entries[name] = {"dtype": _NAME_BY_DTYPE[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for name in names:
        data = tensors[name].reshape(-1).view(np.uint8)
        for start in range(0, len(data), _CHUNK_BYTES):
            yield data[start : start + _CHUNK_BYTES].data


def map_large_tensors(path: Path) -> dict[str, np.ndarray]:
    """Map the large tensors of a file that `safe_open` has validated, copy-on-write. It must not change afterwards."""
    tensors = {}
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            start, stop = (file.tell() + offset for offset in entry["data_offsets"])
            if stop - start >= _MIN_MAPPED_BYTES:  # a mapping for each, which is released with its array
                padding = start % mmap.ALLOCATIONGRANULARITY
                data = mmap.mmap(file.fileno(), stop - start + padding, access=mmap.ACCESS_COPY, offset=start - padding)
                tensors[name] = np.ndarray(entry["shape"], _DTYPE_BY_NAME[entry["dtype"]], data, padding)
    return tensors


def release_cached_pages(path: Path) -> None:
    """Advise the system that the file will not be read again soon, so that it reuses the memory that caches it."""
    if hasattr(os, "posix_fadvise") and path.exists():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
