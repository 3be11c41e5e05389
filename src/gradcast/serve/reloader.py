"""Keep a model directory's current version in memory, and reload it when it changes."""

import logging
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from gradcast.config import Settings
from gradcast.distributed.runtime import is_distributed
from gradcast.errors import InputError
from gradcast.fork import require_polars_threads
from gradcast.learner import Learner
from gradcast.plugins import collect_trusted_paths, resolve_trusted_paths
from gradcast.policies.horizon import count_elapsed_periods
from gradcast.scoring import predict_candidates
from gradcast.serve.columns import RequestColumns
from gradcast.serve.metrics import ServerMetrics
from gradcast.serve.shared_tables import lock_shared_tables, share_tables
from gradcast.store.catalog import Version
from gradcast.store.directory import ModelDirectory, read_with_retry
from gradcast.store.model_io import load_served_state

logger = logging.getLogger("gradcast")
_RETRY_BACKOFF = 20  # in poll intervals; a damaged version may be large, so it is not reread at every poll


@dataclass(frozen=True, eq=False)
class LoadedModel:
    learner: Learner
    columns: RequestColumns
    version: int
    checksum: str  # the version number alone would miss a directory swapped for one with as many versions
    published: datetime

    def update_horizon(self) -> None:
        """Follow the time since the version was published, for the rows that have no time of their own."""
        learner = self.learner
        horizon = count_elapsed_periods(learner.settings, self.published) if learner.policy.can_expire else 0
        if horizon != learner.default_horizon:
            learner.policy.served_at(horizon)  # fills the policy's cache, so that no request waits for that
            learner.default_horizon = horizon


class ModelReloader:
    """A request calls `get_model` once. A new version is loaded in the background and replaces it atomically.

    The constructor only validates the directory. A server may fork its workers after it, and loading may start the
    threads of Polars or torch, or a CUDA context, none of which survives a fork.
    """

    def __init__(
        self, model_directory: Path, metrics: ServerMetrics, model_version: int | None, runtime_options: dict[str, Any]
    ) -> None:
        self.model_version = model_version  # if set, no other version is ever loaded
        self.model_directory = model_directory
        self.metrics = metrics
        self.runtime_options = runtime_options
        self.load_error: str | None = None  # set while the directory's current version cannot be loaded
        self.shared_directory: Path | None = None  # set in one of several workers
        self._model: LoadedModel | None = None
        read_with_retry(model_directory, self._validate_directory)

    def _validate_directory(self, directory: ModelDirectory) -> None:
        version = directory.catalog.get_version(self.model_version)
        if not directory.has_valid_checksum(version.file_name):
            load_served_state(self.model_directory, self.model_version)  # raises the error that names the cause
        resolve_trusted_paths(version.settings, collect_trusted_paths(self.runtime_options), "the model directory")
        Settings.resolve(None, **self.runtime_options)

    def get_model(self) -> LoadedModel:
        """Return the served model. The first call loads it."""
        require_polars_threads()
        return self._model or self._load_model()

    def _read_version_and_checksum(self) -> tuple[int, str]:
        catalog = read_with_retry(self.model_directory, lambda directory: directory.catalog)
        version = catalog.get_version(self.model_version)
        return version.number, catalog.checksums[version.file_name]

    def _read_learner(self) -> tuple[Learner, Version]:
        state, version = load_served_state(self.model_directory, self.model_version, memory_map=is_distributed())
        return Learner.from_state_dict(state, **self.runtime_options), version

    def _load_model(self) -> LoadedModel:
        _, checksum = self._read_version_and_checksum()
        with lock_shared_tables(self.shared_directory) if self.shared_directory else nullcontext():
            learner, version = self._read_learner()
            learner = share_tables(learner, self.shared_directory) if self.shared_directory else learner
        model = LoadedModel(learner, RequestColumns(learner), version.number, checksum, version.published)
        model.update_horizon()
        _warm_up(learner)
        self.metrics.record_load(version.number, learner.encoder)
        self._model = model
        logger.info("Serving version %d of %s.", version.number, self.model_directory)
        return model

    def reload_if_changed(self) -> None:
        model = self.get_model()
        try:
            model.update_horizon()
            if self.model_version is None and self._read_version_and_checksum() != (model.version, model.checksum):
                self._load_model()
            self.load_error = None
        except Exception as error:  # whatever the state of the directory, the model in memory keeps serving
            self.metrics.failed_loads.inc()
            if self.load_error != str(error):
                logger.warning("Still serving version %d: %s", model.version, error)
            self.load_error = str(error)

    @asynccontextmanager
    async def watch_directory(self, poll_interval: float) -> AsyncIterator[None]:
        """Check for a new version every `poll_interval` seconds, on a background thread."""
        self.get_model()
        stop_event = threading.Event()

        def poll_directory() -> None:
            while not stop_event.wait(poll_interval if self.load_error is None else poll_interval * _RETRY_BACKOFF):
                self.reload_if_changed()

        thread = threading.Thread(target=poll_directory, name="gradcast-reload", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()


def _warm_up(learner: Learner) -> None:
    """Score a row on each path, so that no request waits for kernels to be compiled or read from the cache."""
    kinds = learner.encoder.column_kinds
    learner.predict_columns(pl.DataFrame({name: ["1"] for name in kinds if kinds[name] != "vector"}), 1)
    time_cells = dict.fromkeys(learner.settings.time_columns, "2024-01-01") if learner.settings.time_feature else {}
    with suppress(InputError):  # the model may read its times in another format
        predict_candidates(learner, time_cells, [dict.fromkeys(kinds)])
