"""Load a user's tower or policy from an import path: `file.py:Name` or `package.module:Name`.

Importing executes code, so an import path that was read from a config file or a model directory is never
imported. `resolve_trusted_paths` substitutes the path that the user passed for this run, or raises.
"""

import hashlib
import re
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from gradcast.errors import InputError

# Import path → object passed from Python. Such an object may not be importable, as a local class is not.
REGISTERED_OBJECTS: dict[str, Any] = {}


def is_import_path(name: str) -> bool:
    return ":" in name


def to_import_path(value: Any) -> Any:
    """Register a class or function and return its import path. Return any other value unchanged."""
    if not callable(value):
        return value
    if getattr(value, "__name__", "<lambda>") == "<lambda>":
        raise InputError(f"expected a class or a named function, not a {type(value).__name__} that has no name")
    path = f"{value.__module__}:{value.__qualname__}"
    REGISTERED_OBJECTS[path] = value
    return path


def split_lag_suffix(name: str) -> tuple[str, list[int]]:
    """Split the lag count off a policy name: `bu-3` → (`bu`, [3]) and `iu` → (`iu`, [])."""
    match = re.fullmatch(r"(.+)-([0-9]{1,9})", name)
    return (match[1], [int(match[2])]) if match else (name, [])


def load_object(path: str) -> Any:
    """Import and return the class or function at an import path."""
    if path in REGISTERED_OBJECTS:
        return REGISTERED_OBJECTS[path]
    location, _, name = path.rpartition(":")
    try:
        module = _import_file(Path(location).expanduser()) if location.endswith(".py") else import_module(location)
        return attrgetter(name)(module)
    except Exception as error:  # user code can raise anything at import time
        advice = "expected file.py:Name or package.module:Name"
        raise InputError(f'cannot import "{path}": {type(error).__name__}: {error}; {advice}') from error


def _import_file(path: Path) -> ModuleType:
    module_name = "gradcast_plugin_" + hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]
    if module_name not in sys.modules:
        spec = spec_from_file_location(module_name, path)
        assert spec and spec.loader
        sys.modules[module_name] = module_from_spec(spec)  # dataclasses look up their module while it executes
        try:
            spec.loader.exec_module(sys.modules[module_name])
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]


def collect_trusted_paths(options: Mapping[str, Any]) -> list[str]:
    """Return the distinct import paths in this run's `trust`, `model` and `policy` options."""
    trust = options.get("trust") or []
    values = [*(trust if isinstance(trust, list | tuple) else [trust]), options.get("model"), options.get("policy")]
    return list(dict.fromkeys(path for value in values if is_import_path(path := str(to_import_path(value)))))


def resolve_trusted_paths(stored: Mapping[str, Any], trusted_paths: Sequence[str], source_name: str) -> dict[str, Any]:
    """Return stored settings with each import path replaced by the trusted path that has the same object name.

    Matching by object name lets the file move, and lets a class that was passed from Python be named by its file.

    Args:
        stored: Settings read from a config file or a model directory.
        trusted_paths: Import paths that the user passed for this run.
        source_name: Where `stored` was read from, for error messages.
    """
    if "trust" in stored or "config" in stored:
        raise InputError(f'{source_name} may not set "trust" or "config"; give --trust or --config for this run')
    settings = dict(stored)
    candidates = [split_lag_suffix(path)[0] for path in trusted_paths]
    for setting in ("model", "policy"):
        if is_import_path(value := str(stored.get(setting))):
            path = split_lag_suffix(value)[0]
            matches = [candidate for candidate in candidates if _get_object_name(candidate) == _get_object_name(path)]
            if not matches:
                advice = "to allow importing it, pass --trust file.py:Name, or trust=... in Python"
                raise InputError(f"{source_name} uses the code {path!r} as its {setting}; {advice}")
            settings[setting] = (path if path in matches else matches[0]) + value[len(path) :]
    return settings


def _get_object_name(path: str) -> str:
    return re.split("[:.]", path)[-1]
