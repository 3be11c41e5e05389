"""On a new machine, compile the model's scoring kernel in another process, while this one compiles the readers'.

Numba compiles on one thread at a time, and that kernel takes about as long as all the others of a prediction.
"""

import gc
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradcast.config import Settings
from gradcast.engine.cpu.model import CpuModel
from gradcast.engine.cpu.training_loop import score_rows
from gradcast.native.cache import KernelCache
from gradcast.native.threads import get_core_count
from gradcast.sparse import SparseRows


class _AwaitingCache(KernelCache):
    """Waits for `process` to store its entry. If that fails, the kernel is compiled as usual."""

    process: subprocess.Popen[bytes]

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        self.process.wait()
        return super().load_overload(sig, target_context)

    def can_be_filled(self) -> bool:
        """Return whether no directory has an entry of this kernel, and one is writable."""
        directories = dict(self._iterate_directories())
        pattern = f"*.{self._function.__name__}-{self._source_hash}-*"
        return any(directories.values()) and not any(any(directory.glob(pattern)) for directory in directories)


@contextmanager
def compile_scoring_in_background(dim: int, thread_limit: int | None) -> Iterator[None]:
    """During the block, compile the scoring kernel for `dim` on a second core, unless it is cached."""
    cache, original_cache = _AwaitingCache(score_rows.py_func), score_rows._cache
    if get_core_count(thread_limit) == 1 or not cache.can_be_filled():
        yield
        return
    command = [sys.executable, "-P", "-m", __name__, str(dim)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as cache.process:
        score_rows._cache = cache
        try:
            yield
        finally:
            score_rows._cache = original_cache
            cache.process.terminate()


def _score_empty_row(dim: int) -> None:
    row = SparseRows(np.zeros((1, 0), np.uint32), np.zeros(1, np.float32), np.ones(1, np.float32))
    CpuModel(Settings.resolve(dim=dim, model="fm")).compute_logits(row)


if __name__ == "__main__":
    gc.disable()
    _score_empty_row(int(sys.argv[1]))
    os._exit(0)  # the parent is waiting, and finalizing the interpreter is slow
