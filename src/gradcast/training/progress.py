"""Progress bars on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

type ProgressCallback = Callable[[int], None]  # called with the number of units just completed


def ignore_progress(count: int) -> None:
    """The `ProgressCallback` of a task without a progress bar."""


@contextmanager
def show_progress_bar(description: str, total: int | None, is_enabled: bool) -> Iterator[ProgressCallback]:
    """Show a bar if standard error is a terminal, and yield the function that advances it."""
    console = Console(stderr=True)
    if not (is_enabled and console.is_terminal):
        yield ignore_progress
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as progress:
        task_id = progress.add_task(description, total=total)
        yield lambda count: progress.advance(task_id, count)
