"""Let several processes hold one copy of a model's large arrays, in files that they all map."""

import hashlib
import logging
import mmap
import pickle
from pathlib import Path

from filelock import BaseFileLock, FileLock

from gradcast.engine.cpu.model import CpuModel
from gradcast.learner import Learner

logger = logging.getLogger("gradcast")
_MIN_SHARED_BYTES = 1 << 16


def lock_shared_tables(directory: Path) -> BaseFileLock:
    """Hold this while loading and sharing, so that only one process has a private copy at any moment."""
    return FileLock(directory / "lock")


def share_tables(learner: Learner, directory: Path) -> Learner:
    """Return the learner with its large arrays in files of `directory`, which are named by their content."""
    if not isinstance(learner.policy.get_served_policy().model, CpuModel):
        return learner
    try:
        return _replace_arrays(learner, directory)
    except (OSError, pickle.PicklingError, AttributeError, TypeError) as error:  # a full disk, or a user's class
        logger.warning("This worker keeps its own copy of the tables: %s", error)
        return learner


def _replace_arrays(learner: Learner, directory: Path) -> Learner:
    """Pickle's out-of-band buffers find every array. The pickle stays in memory: the files hold only their bytes."""
    paths: list[Path] = []

    def write_buffer(buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes < _MIN_SHARED_BYTES:
            return True  # serialize it in-band
        path = directory / f"{hashlib.sha256(data).hexdigest()}.array"
        if not path.exists() or path.stat().st_size != data.nbytes:
            path.write_bytes(data)
        paths.append(path)
        return False

    structure = pickle.dumps(learner, protocol=5, buffer_callback=write_buffer)
    for path in set(directory.glob("*.array")).difference(paths):
        path.unlink()  # a process that still serves it keeps its mapping
    shared: Learner = pickle.loads(structure, buffers=map(_map_file, paths))
    return shared


def _map_file(path: Path) -> mmap.mmap:
    """Map it copy-on-write, because kernels are compiled for writable arrays."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
