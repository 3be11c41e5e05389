"""Save a learner state as the served version of a model directory, and load the served version."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradcast.errors import InputError
from gradcast.logs import RawPeriod
from gradcast.logs.time.period_ranges import format_period_ranges
from gradcast.persistence.spill import SpilledValue
from gradcast.persistence.state_file import StateDict
from gradcast.store.catalog import Catalog, SourceDigests, Version, VersionIdentity
from gradcast.store.conversions import PeriodLabels, write_label_file
from gradcast.store.directory import ModelDirectory, open_transaction, read_with_retry
from gradcast.store.journal import journal_from_table
from gradcast.store.retention import prune_catalog

logger = logging.getLogger("gradcast")


@dataclass(frozen=True)
class ReplayData:
    """What a later update needs to retrain on a saved learner's last periods, if their rows change."""

    checkpoint_state: Mapping[str, Any]  # the learner's state before `periods`; each value may be a SpilledValue
    periods: Sequence[SpilledValue[RawPeriod]]  # all periods after the checkpoint; empty ones may be omitted
    source_digests: SourceDigests = field(default_factory=dict)  # of `periods`

    def load_checkpoint(self) -> StateDict:
        parts = self.checkpoint_state.items()
        return {key: part.load() if isinstance(part, SpilledValue) else part for key, part in parts}


type BaseVersions = dict[Path, VersionIdentity]  # resolved directory → the version that a learner last loaded or saved


def get_served_version(model_directory: str | Path) -> int:
    """Return the served version's number, reading only the catalog. It is 0 until a period is learned."""
    return read_with_retry(model_directory, lambda directory: directory.catalog.served_number)


def load_served_state(
    model_directory: str | Path, model_version: int | None = None, *, memory_map: bool = False
) -> tuple[StateDict, Version]:
    """Return the learner state and metadata of `model_version`, by default the served version.

    `memory_map` is passed to `read_state`.
    """

    def read_served(directory: ModelDirectory) -> tuple[StateDict, Version]:
        version = directory.catalog.get_version(model_version)
        return directory.read_version(version, memory_map=memory_map), version

    return read_with_retry(model_directory, read_served)


def save_model(
    model_directory: str | Path,
    state: Mapping[str, Any],
    replay: ReplayData | None = None,
    base_versions: BaseVersions | None = None,
) -> int:
    """Publish a learner state as a new version, replacing whichever model was served, and return its number.

    With `replay`, its checkpoint is stored as an earlier version, together with the rows of its periods.
    `base_versions` is checked and updated while the directory is locked.
    """
    base_versions = {} if base_versions is None else base_versions
    if state["through"] is None:
        raise InputError("the model has learned nothing yet; call `update` before `save`")
    journal = journal_from_table(state["journal"])
    records = {record.period_number: record for record in journal}
    with open_transaction(model_directory) as transaction:
        catalog = transaction.catalog
        previous = catalog.head_version if catalog.versions else None
        if previous:
            _check_base_version(transaction.path, catalog, base_versions)
        parent_number = catalog.served_number if previous else None
        root_number = None
        if replay:
            # In a new directory the root is version 0, as if `update` had built it.
            checkpoint = transaction.add_version(replay.load_checkpoint(), parent_number, None if previous else 0)
            root_number = checkpoint.root_number
            parent_number = parent_number or checkpoint.number or None  # version 0 is untrained, never a parent
            for raw in map(SpilledValue.load, replay.periods):
                transaction.add_rows(records[raw.period_number], raw)
                if raw.label_timestamps is not None:  # the same rows may be stored already, with other labels
                    write_label_file(transaction, raw.period_number, PeriodLabels.from_period(raw))
        version = transaction.add_version(state, parent_number, root_number)
        catalog.serve_version(version, "save")
        catalog.last_undone_number = None
        catalog.setting_changes.clear()
        catalog.dropped_digests.clear()
        catalog.source_digests = dict(replay.source_digests) if replay else {}
        catalog.checksums = {name: value for name, value in catalog.checksums.items() if not name.startswith("scores/")}
        is_compatible = previous and previous.has_compatible_periods(version)
        if previous and is_compatible:
            _warn_of_unlearned_periods(previous, version)
        superseded = [number for number in catalog.pending if number in records or not is_compatible]
        if row_count := sum(catalog.pending.pop(number).record.row_count for number in superseded):
            logger.warning(f"Dropped {row_count:,} pending rows in {model_directory}: the saved model supersedes them.")
        prune_catalog(transaction, journal)
        transaction.commit()
        base_versions[transaction.path.resolve()] = version.identity
        return version.number


def _check_base_version(path: Path, catalog: Catalog, base_versions: BaseVersions) -> None:
    """Raise an InputError if the learner derives from a version of this directory other than the head."""
    head = catalog.head_version
    # A directory that was moved or copied is recognized by its versions.
    identities = {version.identity for version in catalog.versions.values()}
    base = base_versions.get(path.resolve()) or max(identities.intersection(base_versions.values()), default=None)
    if base and base != head.identity:
        state = "it now serves" if catalog.candidate_number is None else "its candidate is"
        raise InputError(
            f"{path} has changed since this learner loaded or saved its version {base[0]}: {state} version "
            f"{head.number}, which saving would revert; load the directory again, or save to another directory"
        )


def _warn_of_unlearned_periods(previous: Version, saved: Version) -> None:
    assert saved.last_period_number is not None
    if previous.last_period_number is not None and previous.last_period_number > saved.last_period_number:
        numbers = range(saved.last_period_number + 1, previous.last_period_number + 1)
        message = "The saved model has not learned %s, which version %d had; `gradcast rollback` restores that version."
        logger.warning(message, format_period_ranges(numbers, saved.calendar)[0], previous.number)
