"""Settings that a trained model may change from its next period on: `negative_rate`, `lr` and `ignore`.

Every log is read with the model's initial `negative_rate` and with its dropped columns, so that a period that is
delivered again has the digest that it had before the change.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import polars as pl

from gradcast.daily.row_matching import match_rows
from gradcast.distributed.runtime import create_policy
from gradcast.learner import Learner
from gradcast.logs import RawPeriod
from gradcast.store.catalog import Catalog, Version
from gradcast.store.directory import Transaction
from gradcast.store.fingerprint import Fingerprint
from gradcast.store.history import LiveSettingName, ScheduledChange
from gradcast.store.journal import PeriodRecord

logger = logging.getLogger("gradcast")


def schedule_change(transaction: Transaction, name: LiveSettingName, value: float | str) -> None:
    """Apply a setting from the first period that the head version has not learned."""
    catalog = transaction.catalog
    head = catalog.head_version
    assert head.last_period_number is not None
    change = ScheduledChange(
        root_number=head.root_number, first_period_number=head.last_period_number + 1, name=name, value=value
    )
    if name == "negative_rate":
        change.previous_value = _get_initial_negative_rate(catalog)
        _reweight_pending_periods(transaction, change)
    if name != "ignore":  # after a rollback, a change may start before earlier ones, which it supersedes
        superseded = [old for old in catalog.list_changes(name) if old.first_period_number > head.last_period_number]
        catalog.scheduled_changes = [old for old in catalog.scheduled_changes if old not in superseded]
    catalog.scheduled_changes.append(change)
    effect = f'column "{value}" is dropped' if name == "ignore" else f"{name} is {value:g}"
    logger.info("From %s on, %s.", head.calendar.format_period(change.first_period_number), effect)


def apply_period_settings(learner: Learner, catalog: Catalog, period_number: int) -> None:
    """Give `learner` the settings under which period `period_number` is learned."""
    if not catalog.scheduled_changes:
        return
    settings = learner.settings
    if columns := [name for name in catalog.list_dropped_columns(period_number) if name not in settings.ignore]:
        learner.override_settings(ignore=(*settings.ignore, *columns))
    learner.override_settings(negative_rate=_get_negative_rate(catalog, period_number))
    changes = catalog.list_changes("lr", period_number)
    if changes and (changes[-1].value != settings.lr or settings.rates):
        learner.override_settings(lr=changes[-1].value, rates=None)
        policy = create_policy(learner.settings, learner.calendar.season)
        policy.restore(learner.policy.state())
        learner.policy, learner.history = policy, None


@contextmanager
def use_initial_reader_settings(learner: Learner, catalog: Catalog) -> Iterator[None]:
    """Let the block open a log as if no setting had changed. Its periods must pass through `reconcile_period`."""
    if not catalog.scheduled_changes:
        yield
        return
    settings, dropped = learner.settings, catalog.list_dropped_columns()
    ignore = tuple(name for name in settings.ignore if name not in dropped)
    learner.override_settings(ignore=ignore, negative_rate=_get_initial_negative_rate(catalog))
    try:
        yield
    finally:
        learner.override_settings(ignore=settings.ignore, negative_rate=settings.negative_rate)


def reconcile_period(transaction: Transaction, journal: list[PeriodRecord], raw: RawPeriod) -> RawPeriod:
    """Make rows that are delivered again after a change equal to those that were learned before it."""
    if not transaction.catalog.scheduled_changes:
        return raw
    return _reweight_period(transaction.catalog, journal, _fill_dropped_columns(transaction, journal, raw))


def _fill_dropped_columns(transaction: Transaction, journal: list[PeriodRecord], raw: RawPeriod) -> RawPeriod:
    """Copy from a learned period's stored rows each dropped column that `raw` no longer has."""
    index = raw.period_number - journal[0].period_number if journal else -1
    if not 0 <= index < len(journal):
        return raw
    record = journal[index]
    if names := set(transaction.catalog.list_dropped_columns()).intersection(record.columns):
        names -= {column.name for column in raw.columns if column.count()}
    if not names or not transaction.has_valid_rows(record):
        return raw
    stored = transaction.read_rows(record)
    common_names = tuple(set(record.columns) - names)
    stored_hashes, hashes = (Fingerprint.from_period(period, common_names) for period in (stored, raw))
    sources, targets = match_rows(stored_hashes, np.arange(len(stored)), hashes, np.arange(len(raw)))
    indices = pl.repeat(None, len(raw), dtype=pl.Int64, eager=True).scatter(targets, sources)  # null for a late row
    filled = [column.alias("").gather(indices).alias(column.name) for column in stored.columns if column.name in names]
    return raw.with_columns(pl.DataFrame([*(column for column in raw.columns if column.name not in names), *filled]))


def roll_back_changes(catalog: Catalog, target: Version) -> None:
    """Keep only the changes of `lr` and `ignore` that `target` has. `negative_rate` describes the log, so it stays."""
    last_number = target.last_period_number
    assert last_number is not None
    cancelled = [
        change
        for change in catalog.scheduled_changes
        if change.root_number == target.root_number and change.name != "negative_rate"
        if change.first_period_number > last_number
    ]
    restored = [  # by a rollback to a later version, which undoes an earlier rollback
        change
        for change in catalog.cancelled_changes
        if change.root_number == target.root_number and change.first_period_number <= last_number
        if change.value in (target.settings.get("lr"), *target.settings["ignore"])
    ]
    changes = [change for change in catalog.scheduled_changes if change not in cancelled] + restored
    catalog.scheduled_changes = sorted(changes, key=lambda change: change.first_period_number)
    catalog.cancelled_changes = [change for change in catalog.cancelled_changes if change not in restored] + cancelled
    for change in cancelled:
        if change.name == "ignore" and (ignored := catalog.setting_changes.get("ignore")):
            catalog.setting_changes["ignore"] = [name for name in ignored if name != change.value]
        logger.info("Cancelled --%s %s, which version %d does not have.", change.name, change.value, target.number)


def _reweight_period(catalog: Catalog, journal: list[PeriodRecord], raw: RawPeriod) -> RawPeriod:
    """Convert rows that were read with the initial `negative_rate` to the rate of their period."""
    if not len(raw) or not catalog.scheduled_changes or not (changes := catalog.list_changes("negative_rate")):
        return raw
    initial_rate = _get_initial_negative_rate(catalog)
    if catalog.head_version.settings["period"] == "file":  # only its digest identifies a file that is passed again
        digests = {digest for record in journal for digest in (record.digest, *record.processed_digests)}
        for rate in (initial_rate, *(float(change.value) for change in changes)):
            if Fingerprint.from_period(scaled := _scale_negatives(raw, initial_rate / rate)).digest in digests:
                return scaled
    return _scale_negatives(raw, initial_rate / _get_negative_rate(catalog, raw.period_number))


def resample_journal(catalog: Catalog, journal: list[PeriodRecord]) -> list[PeriodRecord] | None:
    """Return all but the last record, with the row counts of the last one's `negative_rate`; None if that is fixed."""
    if not catalog.list_changes("negative_rate"):
        return None
    rate = _get_negative_rate(catalog, journal[-1].period_number)
    records = []
    for record in journal[:-1]:
        factor = rate / _get_negative_rate(catalog, record.period_number)
        negative_count = round((record.row_count - record.positive_count) * factor)
        records.append(replace(record, row_count=record.positive_count + negative_count))
    return records


def _get_initial_negative_rate(catalog: Catalog) -> float:
    changes = catalog.list_changes("negative_rate")
    return (changes and changes[0].previous_value) or catalog.head_version.settings["negative_rate"]


def _get_negative_rate(catalog: Catalog, period_number: int) -> float:
    changes = catalog.list_changes("negative_rate", period_number)
    return float(changes[-1].value) if changes else _get_initial_negative_rate(catalog)


def _scale_negatives(raw: RawPeriod, factor: float) -> RawPeriod:
    if factor == 1:
        return raw
    weights = np.where(raw.labels > 0, 1, factor) * (1 if raw.sample_weights is None else raw.sample_weights)
    return replace(raw, sample_weights=weights.astype(np.float32))


def _reweight_pending_periods(transaction: Transaction, change: ScheduledChange) -> None:
    """Apply a new `negative_rate` to stored rows, such as those that the gate stopped for their label rate."""
    catalog = transaction.catalog
    for number, period in catalog.pending.items():
        if number >= change.first_period_number and period.record.row_count and transaction.has_rows(period.record):
            factor = _get_negative_rate(catalog, number) / float(change.value)
            raw = _scale_negatives(transaction.read_rows(period.record), factor)
            period.record = replace(period.record, digest=Fingerprint.from_period(raw).digest)
            transaction.add_rows(period.record, raw)
