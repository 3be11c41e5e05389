"""A thread pool for kernels, and atomic counters with which they distribute jobs without returning to Python."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed, wait
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import islice
from typing import Any

import joblib
from llvmlite import ir
from numba import types

from gradcast.native import intrinsic, kernel_inline
from gradcast.native.simd import emit_address, emit_call

_MAX_SPIN_COUNT = 2000  # about a microsecond of spinning before the thread yields its core


_count_process_cores = cache(joblib.cpu_count)
# In a task of `map_concurrently`: the indices of the tasks that are running, and _CANCELLED if they must stop.
_CANCELLED = -1
_running_tasks: ContextVar[set[int] | None] = ContextVar("running_tasks", default=None)


def get_core_count(limit: int | None = None) -> int:
    """Return the number of cores available to this process under any container quota, at most `limit`.

    The running tasks of `map_concurrently` share that number equally.
    """
    return max(1, min(_count_process_cores(), limit or sys.maxsize) // len(_running_tasks.get() or {0}))


@cache
def _get_pool(pid: int) -> ThreadPoolExecutor:  # one per process, because threads do not survive a fork
    return ThreadPoolExecutor(256, thread_name_prefix="gradcast")


def parallel_map[T, R](function: Callable[[T], R], items: Iterable[T], thread_count: int) -> list[R]:
    """Apply `function` to each item on `thread_count` threads, including the caller's. Results keep their order."""
    if thread_count == 1:
        return [function(item) for item in items]
    queue = iter(list(enumerate(items)))
    results: dict[int, R] = {}

    def drain_queue() -> None:
        for index, item in queue:
            results[index] = function(item)

    futures = [_get_pool(os.getpid()).submit(drain_queue) for _ in range(thread_count - 1)]
    drain_queue()
    for future in futures:
        future.result()
    return [results[index] for index in range(len(results))]


def map_concurrently[R](tasks: Sequence[Callable[[], R]], thread_count: int) -> Generator[tuple[int, R]]:
    """Run long `tasks`, `thread_count` at a time, and yield each one's index and result in order of completion.

    A task starts only after the caller has consumed an earlier result, which bounds the memory that results hold.
    Closing the generator waits for the running tasks.
    """
    running_indices: set[int] = set()

    def run_task(index: int) -> tuple[int, R]:
        _running_tasks.set(running_indices)
        running_indices.add(index)
        try:
            return index, tasks[index]()
        finally:
            running_indices.remove(index)

    def submit_task(index: int) -> Future[tuple[int, R]]:
        return _get_pool(os.getpid()).submit(copy_context().run, run_task, index)

    indices = iter(range(len(tasks)))
    futures = set(map(submit_task, islice(indices, thread_count)))
    try:
        while futures:
            futures.remove(future := next(as_completed(futures)))
            yield future.result()
            futures.update(map(submit_task, islice(indices, 1)))
    finally:
        running_indices.add(_CANCELLED)
        wait(futures)


def raise_if_cancelled() -> None:
    """In a task of `map_concurrently`, raise CancelledError if its caller has failed or was interrupted."""
    if _CANCELLED in (_running_tasks.get() or ()):
        raise CancelledError


def parallel_for_ranges(
    function: Callable[[int, int], Any], item_count: int, thread_count: int, min_items_per_thread: int
) -> None:
    """Split `range(item_count)` into one contiguous range per thread, and call `function(start, stop)` on each."""
    part_count = max(1, min(thread_count, item_count // min_items_per_thread))
    offsets = [item_count * part // part_count for part in range(part_count + 1)]
    parallel_map(lambda part: function(offsets[part], offsets[part + 1]), range(part_count), part_count)


@intrinsic
def increment_counter(_: Any, counters: Any, index: Any) -> Any:
    """Atomically add 1 to the int64 `counters[index]`, and return its previous value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        one = context.get_constant(types.int64, 1)
        return builder.atomic_rmw("add", emit_address(context, builder, signature, args), one, "acq_rel")

    return types.int64(counters, index), generate


@intrinsic
def exchange_counter(_: Any, counters: Any, index: Any, value: Any) -> Any:
    """Atomically set the int64 `counters[index]` to `value`, and return its previous value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("xchg", emit_address(context, builder, signature, args), args[2], "acq_rel")

    return types.int64(counters, index, types.int64), generate


@intrinsic
def _read_counter(_: Any, counters: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(emit_address(context, builder, signature, args), "acquire", 8)

    return types.int64(counters, index), generate


@intrinsic
def _yield_core(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", ir.IntType(32))

    return types.void(), generate


@kernel_inline
def wait_for_counter(counters: Any, index: int, target: int) -> None:
    """Spin until `counters[index] >= target`. A batch takes microseconds, less than it takes to wake a thread."""
    spin_count = 0
    while _read_counter(counters, index) < target:
        spin_count += 1
        if spin_count > _MAX_SPIN_COUNT:
            _yield_core()
