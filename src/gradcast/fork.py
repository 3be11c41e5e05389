"""Detect a forked process in which Polars would deadlock.

Polars starts its thread pools on first use, and cannot restart them. A child that is forked afterwards inherits the
pools without their threads, and waits forever for its first query.
"""

import os
import re
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_POOL_THREAD_NAME = r"(polars|async-executor)-\d*"  # Linux truncates a thread's name to 15 bytes
_PROBE_TIMEOUT = 10.0  # seconds


@dataclass
class _ForkState:
    has_pool: bool = False  # whether this process or an ancestor had a pool's thread when it last forked
    inherited_polars: bool = False  # whether this process was forked after Polars was imported
    inherited_pool: bool = False


_state = _ForkState()


def require_polars_threads() -> None:
    """Raise RuntimeError if this process was forked after Polars had started its threads."""
    if _state.inherited_polars and (_state.inherited_pool or not _can_run_query(os.getpid())):
        raise RuntimeError(
            "this process was forked after its parent had used Polars, whose threads do not survive a fork, so "
            'gradcast would deadlock; use multiprocessing\'s "spawn" or "forkserver" start method, or call only '
            "`Learner.load` or `create_app` before the fork (with gunicorn, you may also omit --preload)"
        )


@cache
def _can_run_query(pid: int) -> bool:
    """Probe with a trivial query, once per process, because only Linux lists the names of the parent's threads."""
    import polars as pl

    def run_query() -> None:
        pl.read_csv(b"a\n1\n2").group_by("a").len()

    thread = threading.Thread(target=run_query, name="gradcast-fork-probe", daemon=True)
    thread.start()
    thread.join(_PROBE_TIMEOUT)
    return not thread.is_alive()


def _has_pool_thread() -> bool:
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has exited
            if re.fullmatch(_POOL_THREAD_NAME, path.read_text(errors="replace").strip()):
                return True
    return False


def _inspect_parent() -> None:
    _state.has_pool |= "polars" in sys.modules and _has_pool_thread()


def _initialize_child() -> None:
    _state.inherited_polars = "polars" in sys.modules
    _state.inherited_pool = _state.has_pool


if sys.platform != "win32":
    os.register_at_fork(before=_inspect_parent, after_in_child=_initialize_child)
