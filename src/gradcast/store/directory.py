"""File access to a model directory. A file is immutable once the catalog lists it, so readers need no lock."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock
import polars as pl
import xxhash
from safetensors import SafetensorError

from gradcast.errors import InputError, Stopped
from gradcast.logs import RawPeriod
from gradcast.persistence.state_file import StateDict, read_state, write_state
from gradcast.persistence.tensor_file import release_cached_pages
from gradcast.store.catalog import CATALOG_FILE, Catalog, Version, compute_journal_digest, get_rows_file_name
from gradcast.store.journal import PeriodRecord, journal_from_table
from gradcast.store.migrations import FIRST_FORMAT, check_format, get_current_format, upgrade_state

LOCK_FILE = "gradcast.lock"
DRAFT_CATALOG_FILE = "catalog.draft"
SUBDIRECTORIES = ("versions", "rows", "labels", "scores")
DEFAULT_LOCK_TIMEOUT = 3600.0  # seconds
logger = logging.getLogger("gradcast")


@dataclass
class ModelDirectory:
    """Read access to a model directory, as one snapshot of its catalog describes it."""

    path: Path
    catalog: Catalog

    def read_version(self, version: Version, *parts: str, memory_map: bool = False) -> StateDict:
        """Return the version's learner state in the current format: at least the keys in `parts`, by default all."""
        path = self._verify_file(version.file_name)
        try:
            stored_format = read_state(path, "format")["format"]
        except SafetensorError:  # the file has no such tensor
            stored_format = FIRST_FORMAT
        check_format(path, stored_format)
        if stored_format != get_current_format():
            parts = ()  # a migration receives the whole state
        return upgrade_state("version", read_state(path, *parts, memory_map=memory_map), stored_format)

    def read_journal(self, version: Version) -> list[PeriodRecord]:
        return journal_from_table(self.read_version(version, "journal")["journal"])

    def has_rows(self, record: PeriodRecord) -> bool:
        """Return whether `read_rows` can return the period; an empty one needs no file."""
        return not record.row_count or get_rows_file_name(record) in self.catalog.checksums

    def read_rows(self, record: PeriodRecord) -> RawPeriod:
        if not record.row_count:
            return RawPeriod.empty(record.period_number)
        return RawPeriod.from_state_dict(read_state(self._verify_file(get_rows_file_name(record))))

    def has_valid_rows(self, record: PeriodRecord) -> bool:
        """Like `has_rows`, but also verify the file's checksum."""
        return not record.row_count or self.has_valid_checksum(get_rows_file_name(record))

    def read_file(self, file_name: str) -> StateDict | None:
        """Return the content of a rows or scores file, or None if it is unlisted, missing or damaged."""
        return read_state(self.path / file_name) if self.has_valid_checksum(file_name) else None

    def has_valid_checksum(self, file_name: str) -> bool:
        try:
            return _compute_file_checksum(self.path / file_name) == self.catalog.checksums.get(file_name)
        except FileNotFoundError:
            return False

    def _verify_file(self, file_name: str) -> Path:
        path = self.path / file_name
        if not self.has_valid_checksum(file_name):
            problem = "is damaged: its checksum does not match" if path.exists() else "is missing"
            advice = "run `gradcast rollback`" if file_name.startswith("versions") else "pass that period's rows again"
            raise InputError(f"{path} {problem}; restore it from a backup, or {advice}")
        return path


class Transaction(ModelDirectory):
    """Write access for the process that holds the lock. Readers see no change until `commit`."""

    def add_version(self, state: Mapping[str, Any], parent_number: int | None, root_number: int | None) -> Version:
        """Write a learner state as a new version. With `root_number=None`, the version is its own root."""
        number = self.catalog.latest_number + 1 if self.catalog.versions or state["through"] is not None else 0
        journal = journal_from_table(state["journal"])
        version = Version(
            number=number,
            parent_number=parent_number,
            root_number=number if root_number is None else root_number,
            journal_digest=compute_journal_digest(journal),
            first_period_number=journal[0].period_number if journal else None,
            last_period_number=state["through"],
            rows_learned=state["rows_learned"],
            published=datetime.now(UTC).replace(microsecond=0),
            settings=state["settings"],
            period_digests={record.period_number: record.digest for record in journal},  # trimmed by `prune_catalog`
        )
        format_entry = {} if get_current_format() == FIRST_FORMAT else {"format": get_current_format()}
        if self.catalog.served_number in self.catalog.versions:  # its successor is read from now on
            release_cached_pages(self.path / self.catalog.head_version.file_name)
        self.write_file(version.file_name, {**state, **format_entry})
        self.catalog.versions[number] = version
        self.catalog.latest_number = number
        return version

    def add_rows(self, record: PeriodRecord, raw: RawPeriod) -> None:
        """Store a period's rows, without the columns that only a backtest uses, unless they are stored already."""
        if not self.has_rows(record):
            state = replace(raw, baseline=None, segments=pl.DataFrame()).state_dict()
            self.write_file(get_rows_file_name(record), state)

    def write_file(self, file_name: str, state: Mapping[str, Any]) -> None:
        """Write a file that the published catalog does not list, and list it."""
        path = self.path / file_name
        path.parent.mkdir(exist_ok=True)
        checksum = write_state(state, path)
        path.chmod((self.path / CATALOG_FILE).stat().st_mode)  # it is created with mode 0600
        _fsync_path(path)
        self.catalog.checksums[file_name] = checksum

    def commit(self) -> None:
        """Publish the catalog. New files are synced before it, and it is synced before any file is deleted."""
        text = self.catalog.to_json()
        catalog_path = self.path / CATALOG_FILE
        if catalog_path.exists() and catalog_path.read_text(encoding="utf-8") == text:
            return
        (self.path / DRAFT_CATALOG_FILE).write_text(text, encoding="utf-8")
        for name in (*SUBDIRECTORIES, DRAFT_CATALOG_FILE, "."):
            if (self.path / name).exists():
                _fsync_path(self.path / name)
        (self.path / DRAFT_CATALOG_FILE).replace(catalog_path)
        _fsync_path(self.path)


def read_with_retry[Result](model_directory: str | Path, read: Callable[[ModelDirectory], Result]) -> Result:
    """Call `read` on the published directory, and retry if it fails because a writer has replaced the catalog."""
    path = Path(model_directory)
    catalog = Catalog.read(path)
    while True:
        try:
            if not catalog.versions:
                raise InputError(f"{path} contains no model yet; run `gradcast update`")
            return read(ModelDirectory(path, catalog))
        except (InputError, FileNotFoundError):
            if catalog == (catalog := Catalog.read(path)):
                raise


@contextmanager
def open_transaction(model_directory: str | Path, lock_timeout: float = DEFAULT_LOCK_TIMEOUT) -> Iterator[Transaction]:
    """Lock the directory for writing. A missing or empty directory is initialized as a model directory."""
    path = Path(model_directory)
    check_writable(path)
    if not path.exists():
        path.mkdir(parents=True, exist_ok=True)
        _fsync_path(path.parent)
    with _acquire_lock(path, lock_timeout):
        if not (path / CATALOG_FILE).exists():  # written first, so that a killed process leaves a model directory
            Transaction(path, Catalog()).commit()
        _delete_unlisted_files(path)
        try:
            yield Transaction(path, Catalog.read(path))
        finally:
            _delete_unlisted_files(path)


def check_writable(path: Path) -> None:
    """Raise an InputError unless `path` is missing, an empty directory, or a model directory with a valid catalog."""
    if not path.exists():
        return
    names = {child.name for child in path.iterdir()} if path.is_dir() else {path.name}
    if CATALOG_FILE in names:
        Catalog.read(path)
    elif unrelated_names := sorted(names - {LOCK_FILE, DRAFT_CATALOG_FILE, "lost+found"}):
        nested = path / "model"
        advice = f"did you mean {nested}?" if (nested / CATALOG_FILE).is_file() else "use a new or empty directory"
        problem = f"it contains {unrelated_names[0]} and no {CATALOG_FILE}" if path.is_dir() else "it is a file"
        raise InputError(f"{path} is not a model directory: {problem}; {advice}")


def _acquire_lock(path: Path, timeout: float) -> filelock.AcquireReturnProxy:
    """Return a context manager that holds the lock. The operating system releases it if the process is killed."""
    lock = filelock.FileLock(path / LOCK_FILE)
    try:
        return lock.acquire(timeout=0)
    except filelock.Timeout:
        logger.warning("Another gradcast process is writing %s; waiting up to %g s for the lock.", path, timeout)
    try:
        return lock.acquire(timeout=max(timeout, 0))
    except filelock.Timeout:
        message = f"another gradcast process is still writing {path}; retry later, or increase --wait"
        raise Stopped(message, "lock") from None


def _delete_unlisted_files(path: Path) -> None:
    """Delete the files that the published catalog does not list: pruned ones, and those of a failed transaction."""
    listed = Catalog.read(path).checksums
    (path / DRAFT_CATALOG_FILE).unlink(missing_ok=True)
    for name in SUBDIRECTORIES:
        for file in (path / name).glob("*"):
            if f"{name}/{file.name}" not in listed and (file.suffix == ".safetensors" or file.name.startswith(".tmp")):
                file.unlink()


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
