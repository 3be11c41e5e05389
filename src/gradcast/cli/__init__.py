"""The command line: a thin layer over the Python API.

Each command imports its implementation when it runs, so that `--help` loads neither Polars, Numba nor torch.
"""

import atexit
import ctypes
import gc
import io
import logging
import os
import re
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from gradcast.cli import backtest, daily, paper, serving, simulate
from gradcast.cli.options import create_flag
from gradcast.cli.output import print_message
from gradcast.distributed.runtime import join_ranks
from gradcast.errors import InputError, Stopped

# Polars and other Rust libraries wrap some failed writes in their own exception types, which keep this text.
_OS_ERROR_TEXT = re.compile(r"\(os error \d+\)")
_THREADS_OPTION = re.compile(r" --threads[ =]([1-9][0-9]{0,8})(?: |$)")
COMMAND_GROUPS: dict[str, list[Callable[..., None]]] = {
    "Compare policies": [backtest.demo, backtest.backtest],
    "Daily job": [daily.update, daily.status, daily.promote, daily.rollback, daily.report],
    "Use a model": [serving.predict, serving.explain, serving.serve, serving.export, serving.compile],
    "Research": [simulate.simulate, paper.paper],
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="rich")
for group_title, commands in COMMAND_GROUPS.items():
    for command in commands:  # Typer names each command after its function
        app.command(rich_help_panel=group_title)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"gradcast {version('gradcast')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, create_flag("--version", "Show the version and exit.", callback=_print_version)] = False,
) -> None:
    """Backtest retraining policies on your click log, then run the winner as your daily job."""


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def main() -> None:
    """Run the command in `sys.argv`. Exit codes: 1 for a system error, 2 for invalid input, 3 for a stopped update."""
    # Polars reads these at import. By default its allocator returns each period's memory to the system and
    # faults the next period's in 4 KB pages, which takes longer than parsing.
    if sys.platform == "linux":  # elsewhere the allocator has no transparent huge pages
        os.environ.setdefault("POLARS_THP", "1")
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:2000")
    _keep_freed_blocks()
    if match := _THREADS_OPTION.search(" ".join(sys.argv)):
        for name in ("POLARS_MAX_THREADS", "LOKY_MAX_CPU_COUNT"):  # the second is the limit of `get_core_count`
            os.environ.setdefault(name, str(min(int(match[1]), os.cpu_count() or 1)))
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack − and ±
        sys.stdout.reconfigure(encoding="utf-8")
    atexit.register(gc.freeze)  # otherwise the interpreter's last collections take a fifth of a short command
    logger = logging.getLogger("gradcast")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    try:
        join_ranks()
        app(prog_name="gradcast")
    except (InputError, OSError) as error:  # OSError: a full disk, a read-only directory, a failed rank
        _exit_with_error(error)
    except Exception as error:
        if not _OS_ERROR_TEXT.search(str(error)):
            raise
        _exit_with_error(error)


def _keep_freed_blocks() -> None:
    """Have glibc reuse the memory of a file's blocks. By default it unmaps each, and faults the next one in."""
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(-3, 32 << 20)  # M_MMAP_THRESHOLD, at its maximum
        set_option(-2, 64 << 20)  # M_TOP_PAD


def _exit_with_error(error: Exception) -> NoReturn:
    print_message(f"Error: {error}")
    try:
        sys.stdout.flush()
    except OSError:  # discard the buffer, or Python would report the same failure again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(3 if isinstance(error, Stopped) else 2 if isinstance(error, InputError) else 1)
