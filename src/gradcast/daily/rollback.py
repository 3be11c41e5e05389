"""`gradcast.rollback`: serve an earlier version, and block the periods that this undoes."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradcast.daily.ingest import list_period_digests
from gradcast.daily.live_settings import roll_back_changes
from gradcast.daily.status import build_status
from gradcast.errors import InputError
from gradcast.logs import RawPeriod
from gradcast.logs.time.period_ranges import format_period_ranges
from gradcast.store.catalog import Catalog, PendingPeriod, Version, format_rows_file_name
from gradcast.store.directory import DEFAULT_LOCK_TIMEOUT, ModelDirectory, open_transaction
from gradcast.store.journal import PeriodRecord
from gradcast.store.model_io import get_served_version
from gradcast.store.retention import find_first_replayable_period

logger = logging.getLogger("gradcast")


def rollback(
    model_directory: str | Path, version: int | None = None, *, wait: float = DEFAULT_LOCK_TIMEOUT
) -> dict[str, Any]:
    """Serve an earlier version.

    The periods that this undoes block `update` until each is replaced with corrected rows, skipped or accepted.
    A candidate is undone too; to undo only the candidate, pass the served version's number.

    Args:
        model_directory: An existing model directory.
        version: The version number to serve; by default, the one that was served before the current one.
        wait: Timeout, in seconds, for the directory's write lock.

    Returns:
        The directory's status, as from `gradcast.status` but without "damaged".

    Example:
        >>> import gradcast
        >>> log = gradcast.simulate(periods=4, rows=200)
        >>> _ = gradcast.update("model", log.head(600), time="time", label="label", policy="iu", model="fm", lr=0.1)
        >>> gradcast.update("model", log)["version"]
        2
        >>> status = gradcast.rollback("model")
        >>> status["version"], [(period["start"], period["state"]) for period in status["waiting"]]
        (1, [('2024-01-04', 'undone')])
    """
    get_served_version(model_directory)  # raises if there is no model; a transaction would create the directory
    with open_transaction(model_directory, wait) as transaction:
        catalog = transaction.catalog
        head = catalog.head_version
        target = _select_target(catalog, version)
        journal = transaction.read_journal(target)
        if head.has_compatible_periods(target):
            _undo_periods(transaction, target, journal)
        elif catalog.pending:
            raise InputError(f"version {target.number} has another period, timezone or label; --drop pending rows")
        if catalog.candidate_number not in (None, target.number):
            logger.info("Version %d is no longer the candidate.", head.number)
        if target is not head or target is not catalog.served_version:
            undone_numbers = (head.last_period_number, catalog.last_undone_number)
            catalog.last_undone_number = max(number for number in undone_numbers if number is not None)
            catalog.serve_version(target, "rollback")
            roll_back_changes(catalog, target)
        if not transaction.has_valid_checksum(head.file_name):
            del catalog.versions[head.number], catalog.checksums[head.file_name]
        if target.root_number != head.root_number:
            catalog.setting_changes.clear()
        _verify_pending_periods(transaction, journal)
        transaction.commit()
        status = build_status(catalog, journal)
        logger.info("Version %d is served, which has learned through %s.", target.number, status.learned_through)
        if undone := ", ".join(format_period_ranges(catalog.undone_period_numbers, target.calendar)):
            logger.info("Blocked: %s, until each is corrected, skipped or accepted in `gradcast update`.", undone)
        return status.to_dict()


def _select_target(catalog: Catalog, number: int | None) -> Version:
    if number is not None:
        return catalog.get_version(number)
    served = catalog.get_version()
    # A candidate that was never promoted is not a default target.
    candidate_numbers = {event.version for event in catalog.events if event.kind == "candidate"}
    candidate_numbers -= {event.version for event in catalog.events if event.kind != "candidate"}
    trained_numbers = {version.number for version in catalog.versions.values() if version.is_trained}
    earlier = sorted(other for other in trained_numbers - candidate_numbers if other < served.number)
    if not earlier:
        advice = "" if catalog.candidate_number is None else f"; roll back to {served.number} to undo the candidate"
        raise InputError(f"the directory has no version before {served.number}, which is being served{advice}")
    return catalog.versions[served.parent_number if served.parent_number in earlier else earlier[-1]]


def _read_head_records(directory: ModelDirectory) -> list[PeriodRecord]:
    """Return the head version's journal or, if its file is damaged, records of its stored periods."""
    head = directory.catalog.head_version
    if directory.has_valid_checksum(head.file_name):
        return directory.read_journal(head)
    records = []
    for number, digest in sorted(head.period_digests.items()):
        if not digest:
            records.append(PeriodRecord(number))
        elif state := directory.read_file(format_rows_file_name(number, digest)):
            records.append(PeriodRecord.from_period(RawPeriod.from_state_dict(state)))
    return records


def _undo_periods(directory: ModelDirectory, target: Version, journal: list[PeriodRecord]) -> None:
    """Block the periods that the head version learned after `target`, or learned from other rows."""
    catalog = directory.catalog
    target_digests = {record.period_number: record.digest for record in journal}
    is_same_model = target.root_number == catalog.head_version.root_number
    for record in _read_head_records(directory):
        number = record.period_number
        is_changed = is_same_model and target_digests.get(number, record.digest) != record.digest
        if is_changed and not record.row_count:
            name = target.calendar.format_period(number)
            logger.warning("Version %d has learned rows of %s; --skip %s removes them.", target.number, name, name)
        elif is_changed or number > journal[-1].period_number:
            # Rows that are already pending take precedence, and an empty period is not blocked.
            period = catalog.pending.setdefault(number, PendingPeriod(record=record))
            if period.record.row_count:
                period.record = replace(period.record, override=None)
                period.blocked_state = "undone"
    for number, period in list(catalog.pending.items()):
        if target_digests.get(number) == period.record.digest:
            del catalog.pending[number]


def _verify_pending_periods(directory: ModelDirectory, journal: list[PeriodRecord]) -> None:
    """Check the files that learning the pending periods needs, and drop the changes that cannot be replayed."""
    catalog = directory.catalog
    for version in list(catalog.versions.values()):
        if not directory.has_valid_checksum(version.file_name):
            logger.warning("Removed version %d, whose file is damaged or missing.", version.number)
            del catalog.versions[version.number], catalog.checksums[version.file_name]
    calendar = catalog.served_version.calendar
    first_number = find_first_replayable_period(directory, journal)
    if old_numbers := [number for number in catalog.pending if number < first_number]:
        catalog.add_dropped_digests(list_period_digests([catalog.pending.pop(number).record for number in old_numbers]))
        names = ", ".join(format_period_ranges(old_numbers, calendar))
        logger.warning("Dropped the changes to %s: no retained version can be retrained on them.", names)
    first_pending = min(catalog.pending, default=journal[-1].period_number + 1)
    records = [record for record in journal if record.period_number > first_pending]
    records += [period.record for period in catalog.pending.values()]
    if lost_numbers := {record.period_number for record in records if not directory.has_valid_rows(record)}:
        names = ", ".join(format_period_ranges(lost_numbers, calendar))
        logger.warning("The rows of %s are not stored, or are damaged; pass them again, or --skip them.", names)
