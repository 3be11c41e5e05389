"""Fill newly allocated tables, whose page faults take longer than the copy itself."""

from typing import Any

from numpy.typing import NDArray

from gradcast.native.threads import parallel_for_ranges

_MIN_ROWS_PER_THREAD = 100_000


def copy_in_parallel(target: NDArray[Any], source: NDArray[Any], thread_count: int) -> None:
    """Set the leading rows of `target` to `source`."""

    def copy_range(start: int, stop: int) -> None:
        target[start:stop] = source[start:stop]

    parallel_for_ranges(copy_range, len(source), thread_count, _MIN_ROWS_PER_THREAD)
