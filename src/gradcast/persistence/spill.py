"""Spill a large value to a temporary file, so that it takes no memory until it is needed."""

import pickle
import tempfile
import weakref
from contextlib import suppress
from typing import IO, Any

import numpy as np


class ReadOnlyMemmap(np.ndarray):
    """A memory-mapped array that is never modified. It is spilled by reference: a copy would read it into memory."""


class _Pickler(pickle.Pickler):
    memmaps: list[ReadOnlyMemmap]

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, ReadOnlyMemmap):
            return None
        self.memmaps.append(value)
        return len(self.memmaps) - 1


class _Unpickler(pickle.Unpickler):
    memmaps: list[ReadOnlyMemmap]

    def persistent_load(self, index: int) -> ReadOnlyMemmap:
        return self.memmaps[index]


def _open_temporary_file(owner: object) -> IO[bytes]:
    """Return an anonymous file, which is closed with `owner` and which the OS deletes however the process exits."""
    file = tempfile.TemporaryFile(prefix="gradcast-")  # noqa: SIM115
    weakref.finalize(owner, _close_file, file)
    return file


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing retries a failed write, whose error was already raised
        file.close()


class SpilledValue[Value]:
    """A pickled copy of a value in a temporary file."""

    def __init__(self, value: Value) -> None:
        self._file = _open_temporary_file(self)
        self._memmaps: list[ReadOnlyMemmap] = []
        pickler = _Pickler(self._file, pickle.HIGHEST_PROTOCOL)
        pickler.memmaps = self._memmaps
        try:
            pickler.dump(value)
            self._file.flush()  # a forked child would otherwise write the buffer again
        except OSError as error:
            advice = "free space there, or set TMPDIR"
            raise OSError(f"cannot write a temporary file in {tempfile.gettempdir()}: {error}; {advice}") from None

    def load(self) -> Value:
        """Return a new copy of the value."""
        self._file.seek(0)
        unpickler = _Unpickler(self._file)
        unpickler.memmaps = self._memmaps
        return unpickler.load()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.load(),)
