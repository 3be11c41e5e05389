"""Checkpoints of an unfinished backtest, from which the same command resumes.

A checkpoint's key is a hash of everything it depends on, so one from another log or other settings is never loaded.
"""

import inspect
import json
import shutil
import time
import uuid
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from gradcast import plugins
from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.persistence.state_file import StateDict, read_state, write_atomically, write_state

_MIN_INTERVAL_SECONDS = 30.0  # between two checkpoints of a run
_MAX_TIME_FRACTION = 0.03  # of a run's time that writing checkpoints may take


class CheckpointStore:
    """State dicts by key. With no directory, it stores nothing."""

    def __init__(self, directory: Path | None = None, dataset_digest: str = "") -> None:
        self.directory = directory
        self._key_prefix = [dataset_digest, version("gradcast")] if directory else []
        self._source_digests: dict[str, str] = {}

    def compute_key(self, settings: Settings, *extra: Any) -> str:
        sources = list(map(self._hash_source, filter(plugins.is_import_path, (settings.model, settings.policy))))
        parts = [*self._key_prefix, settings.to_portable_dict(), settings.device, sources, extra]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())

    def _hash_source(self, import_path: str) -> str:
        if import_path not in self._source_digests:
            try:
                user_class = plugins.load_object(plugins.split_lag_suffix(import_path)[0])
                source = Path(inspect.getfile(user_class)).read_bytes()
            except (OSError, TypeError):  # defined interactively, so it may differ in the next run
                source = uuid.uuid4().bytes
            self._source_digests[import_path] = xxhash.xxh3_128_hexdigest(source)
        return self._source_digests[import_path]

    def read(self, key: str) -> StateDict | None:
        try:
            return read_state(self.directory / key) if self.directory else None
        except (FileNotFoundError, InputError):  # never written, or truncated by a power failure
            return None

    def write(self, key: str, state: Mapping[str, Any]) -> None:
        if self.directory:
            self.directory.mkdir(exist_ok=True)
            with write_atomically(self.directory / key) as path:
                write_state(state, path)

    def delete(self, key: str) -> None:
        if self.directory:
            (self.directory / key).unlink(missing_ok=True)

    def delete_all(self) -> None:
        if self.directory:
            shutil.rmtree(self.directory, ignore_errors=True)


class RunCheckpoint:
    """The periodic checkpoint of one run in progress, with its policy's state."""

    def __init__(self, store: CheckpointStore, run_key: str) -> None:
        self._store = store
        self._key = f"{run_key}-part"
        self._due_time = float("inf")

    def read(self) -> StateDict | None:
        """Return the last checkpoint, if any, and start the timer of the next one."""
        self._due_time = time.monotonic() + _MIN_INTERVAL_SECONDS
        return self._store.read(self._key)

    @property
    def is_due(self) -> bool:
        return self._store.directory is not None and time.monotonic() >= self._due_time

    def write(self, state: Mapping[str, Any]) -> None:
        start_time = time.monotonic()
        self._store.write(self._key, state)
        self._due_time = start_time + max(_MIN_INTERVAL_SECONDS, (time.monotonic() - start_time) / _MAX_TIME_FRACTION)

    def delete(self) -> None:
        self._store.delete(self._key)
