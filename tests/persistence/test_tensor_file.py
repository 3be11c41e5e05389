import errno
import os

import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file

from gradcast.persistence import tensor_file
from gradcast.persistence.tensor_file import map_large_tensors, write_tensors

TENSORS = {
    "bytes": np.arange(3, dtype=np.uint8),
    "large": np.arange(600_002, dtype=np.float32).reshape(-1, 2),
    "flags": np.array([True, False]),
    "empty": np.zeros((0, 4), np.int16),
    "keys": np.arange(200_000, dtype=np.uint64),
}


def test_library_reads_the_file_and_the_checksum_matches(tmp_path):
    checksum = write_tensors(TENSORS, tmp_path / "file")
    assert checksum == xxhash.xxh3_64_hexdigest((tmp_path / "file").read_bytes())
    np.testing.assert_equal(load_file(tmp_path / "file"), TENSORS)


def test_mapped_tensors_are_aligned_and_private(tmp_path):
    write_tensors(TENSORS, tmp_path / "file")
    mapped = map_large_tensors(tmp_path / "file")
    np.testing.assert_equal(mapped, {name: TENSORS[name] for name in ("large", "keys")})
    assert all(tensor.flags.aligned for tensor in mapped.values())
    mapped["keys"][:] = 0
    np.testing.assert_equal(load_file(tmp_path / "file"), TENSORS)


def test_failed_background_sync_is_raised_and_leaves_no_file(tmp_path, monkeypatch):
    def fail_sync(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(tensor_file, "_SYNC_BYTES", 1000)
    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(OSError, match=r"Input/output error.*file"):
        write_tensors(TENSORS, tmp_path / "file")
    assert not list(tmp_path.iterdir())
