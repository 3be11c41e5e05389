"""The disk cache of compiled kernels, in place of Numba's.

Numba's cache notices a change only in the file of the outermost kernel, fails at import if no directory is writable,
and ignores a read-only one. Here an entry is one file, whose name is a hash of everything that its code depends on.
"""

import hashlib
import inspect
import os
import pickle
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core import caching, compiler, config, serialize, sigutils, types
from numba.core.runtime import rtsys

_PYTHON_TAG = f"py{sys.version_info.major}{sys.version_info.minor}{getattr(sys, 'abiflags', '')}"
_functions_by_module: dict[str, list[Callable[..., Any]]] = {}


@cache
def _hash_source(path: str) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:  # no source file, so changes cannot be detected: match no entry
        return uuid.uuid4().hex


# The decorators' options, this file's format and the compiler affect every kernel.
_COMPILER_VERSION = (
    numba.__version__,
    _hash_source(__file__),
    *(_hash_source(str(Path(__file__).with_name(name))) for name in ("__init__.py", "compilation.py")),
)


def register_source[Function: Callable[..., Any]](function: Function) -> Function:
    """Record that `function` is compiled into kernels. Its file is hashed now, before an upgrade can replace it."""
    _functions_by_module.setdefault(function.__module__, []).append(function)
    _hash_source(inspect.getfile(function))
    return function


def hash_dependencies(module_name: str) -> str:
    """Hash the source of a kernel module and, transitively, of those that its kernels use, and their constants."""
    package_name = module_name.partition(".")[0]
    parts: set[str] = set()
    visited = set()
    stack = list(_functions_by_module[module_name])
    while stack:
        if (function := stack.pop()) in visited:
            continue
        visited.add(function)
        parts.add(_hash_source(inspect.getfile(function)))
        stack += _functions_by_module.get(function.__module__, ())
        for name, value in _iterate_references(function):
            value = inspect.unwrap(value) if callable(value) else value  # a kernel's or an intrinsic's function
            if not inspect.isfunction(value):
                parts.add(f"{function.__module__}.{name}={_describe_constant(value)}")
            elif value.__module__.partition(".")[0] in (package_name, "gradcast"):
                stack.append(value)
    return _hash_repr((_COMPILER_VERSION, sorted(parts)))


def _iterate_references(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """Yield the globals that `function` names, and the attributes that it names of gradcast's modules among them."""
    names = _collect_names(function.__code__)
    for name in names & function.__globals__.keys():
        value = function.__globals__[name]
        yield name, value
        if isinstance(value, ModuleType) and value.__name__.startswith("gradcast."):
            yield from ((attribute, getattr(value, attribute)) for attribute in names & vars(value).keys())


def _collect_names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_collect_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _describe_constant(value: Any) -> Any:
    """Return the part of a global or an argument type that compiled code depends on, with a reproducible repr."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, tuple | types.BaseTuple):
        return getattr(value, "fields", None), [_describe_constant(item) for item in cast(Any, value)]
    if isinstance(value, int | float | str | bytes | np.generic | types.Type):
        return repr(value)
    return getattr(value, "_fields", None) if isinstance(value, type) else None  # a NamedTuple's layout


def _hash_repr(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]


class KernelCache(caching.NullCache):
    """One kernel's entries. Any failure to read or write them only costs a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._source_path = Path(inspect.getfile(function))

    @cached_property
    def _source_hash(self) -> str:
        return hash_dependencies(self._function.__module__)

    def _iterate_directories(self) -> Iterator[tuple[Path, bool]]:
        """Yield Numba's cache directories, each with whether it is writable, up to the first that is."""
        locators: list[Any] = [caching.UserProvidedCacheLocator] if cast(Any, config).CACHE_DIR else []
        for locator in [*locators, caching.InTreeCacheLocator, caching.UserWideCacheLocator]:
            directory = Path(locator(self._function, str(self._source_path)).get_cache_path())
            try:
                directory.mkdir(0o755, parents=True, exist_ok=True)
                if not self._is_trusted(directory.stat()):
                    continue
            except OSError:
                continue
            is_writable = _is_writable(directory)
            yield directory, is_writable
            if is_writable:
                return

    def find_writable_directory(self) -> Path | None:
        return next((directory for directory, is_writable in self._iterate_directories() if is_writable), None)

    def _is_trusted(self, status: os.stat_result) -> bool:
        """Loading an entry executes it, so only this user, root or the source's owner may be able to write it."""
        if sys.platform == "win32":  # permissions are not in the mode bits
            return True
        is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return not is_shared and status.st_uid in (os.geteuid(), 0, self._source_path.stat().st_uid)

    def _get_file_name(self, signature: Any, codegen: Any) -> str:
        closure = serialize.dumps([cell.cell_contents for cell in self._function.__closure__ or ()])
        line_number = self._function.__code__.co_firstlineno
        argument_types = tuple(sigutils.normalize_signature(signature)[0])
        layout = _describe_constant(argument_types)  # the repr of a NamedTuple's type lacks its field names
        key = _hash_repr((argument_types, layout, codegen.magic_tuple(), closure, line_number))
        return f"{self._source_path.stem}.{self._function.__name__}-{self._source_hash}-{key}.{_PYTHON_TAG}.nbc"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)  # `target_context.refresh()` would also import what only compiling needs
        file_name = self._get_file_name(sig, target_context.codegen())
        for directory, _ in self._iterate_directories():
            # Unpickling a damaged entry can raise any exception.
            with suppress(Exception), (directory / file_name).open("rb") as file:
                if self._is_trusted(os.fstat(file.fileno())):
                    return compiler.CompileResult._rebuild(target_context, *pickle.load(file))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals or not (directory := self.find_writable_directory()):
            return
        path = directory / self._get_file_name(sig, cres.codegen)
        temporary_path = path.with_name(f"{uuid.uuid4().hex}.tmp")
        with suppress(OSError):  # such as a full disk
            try:
                temporary_path.touch(0o644)
                temporary_path.write_bytes(serialize.dumps(cres._reduce()))
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
            self._delete_stale_entries(directory)

    def _delete_stale_entries(self, directory: Path) -> None:
        """Delete the entries of this module's other versions, and of modules that no longer exist."""
        for path in directory.glob(f"*.{_PYTHON_TAG}.*nb[ic]"):
            source_path = self._source_path.with_stem(path.name.partition(".")[0])
            if not source_path.exists() or (source_path == self._source_path and self._source_hash not in path.name):
                path.unlink(missing_ok=True)


def _is_writable(directory: Path) -> bool:
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True
