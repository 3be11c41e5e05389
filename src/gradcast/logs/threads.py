"""How the work on a log is spread over threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice

import polars as pl

from gradcast.native.threads import get_core_count, parallel_map

_MIN_PARALLEL_ROWS = 10_000  # on shorter columns, threads mostly wait for the GIL
_MIN_PARALLEL_CELLS = 200_000
_MAX_PREFETCH_THREADS = 16  # bounds the memory of the results; Polars also parses each block on several threads
_SLICE_ROWS = 16_384


def get_thread_count(row_count: int, column_count: int) -> int:
    """Return the number of threads for a table of this size. Polars' pool is the limit, which --threads sets."""
    is_large = row_count >= _MIN_PARALLEL_ROWS and row_count * column_count >= _MIN_PARALLEL_CELLS
    return get_core_count(pl.thread_pool_size()) if is_large else 1


def map_slices[R](function: Callable[[pl.Series], R], column: pl.Series) -> list[R]:
    """Apply a slow function of each cell to consecutive slices of `column`, on several threads if it is long."""
    slices = [column.slice(start, _SLICE_ROWS) for start in range(0, max(len(column), 1), _SLICE_ROWS)]
    return parallel_map(function, slices, 1 if len(slices) == 1 else get_core_count(pl.thread_pool_size()))


def prefetch_map[T, R](function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None) -> Iterator[R]:
    """Yield `function(item)` for each item in order, while up to `thread_count` later ones are computed.

    An error, from `function` or from `items`, is raised after the results that precede it. One item starts no thread.
    """
    guarded_items = _catch_error(items)
    first_items = list(islice(guarded_items, 2))
    limit = min(thread_count or _MAX_PREFETCH_THREADS, _MAX_PREFETCH_THREADS)
    thread_count = 1 if len(first_items) < 2 else get_core_count(min(limit, pl.thread_pool_size()))
    guarded_items = chain(iter(first_items), guarded_items)
    del first_items

    def apply(item: T | Exception) -> R:
        if isinstance(item, Exception):
            raise item
        return function(item)

    if thread_count == 1:
        yield from map(apply, guarded_items)
        return
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(thread_count, "gradcast") as executor:
        for item in guarded_items:
            pending.append(executor.submit(apply, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def run_in_background(function: Callable[[], object], use_thread: bool) -> Iterator[None]:
    """Run `function` during the block, or else before it. It has finished when the block is left."""
    if not use_thread:
        function()
        yield
        return
    with ThreadPoolExecutor(1, "gradcast") as executor:
        future = executor.submit(function)
        yield
        future.result()


def _catch_error[T](items: Iterable[T]) -> Iterator[T | Exception]:
    try:
        yield from items
    except Exception as error:
        yield error
