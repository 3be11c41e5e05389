"""Keep a model with --label-time in step with the conversions that have been delivered, by either route.

The labels of a stored period are a function of the directory's files: the label times that the log last gave, and
the feed. The journal has a digest of the labels that the model has, so an update compares the two. A difference in an
open period only retrains the served copy. A difference in a closed period, or in the positives dated within a row's
own period, which the encoder has used, needs a replay.
"""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial

import numpy as np

from gradcast.daily.conversion_checks import ConversionGate, InputSummary, PeriodArrivals
from gradcast.daily.gate_statistics import GateFailure
from gradcast.daily.ingest import PeriodIngestor
from gradcast.daily.label_restatements import count_too_late, find_latest_label_time, restate_labels
from gradcast.daily.stored_labels import StoredLabels, replace_labels
from gradcast.errors import InputError
from gradcast.features.column_values import select_evenly
from gradcast.features.label_times import find_closing_period
from gradcast.learner import Learner
from gradcast.logs import NO_LABEL_TIME, Data, Log, RawPeriod
from gradcast.logs.label_feed import read_label_feed
from gradcast.native.types import UInt64Array
from gradcast.policies.delayed_feedback import DelayedFeedback
from gradcast.store.catalog import Catalog
from gradcast.store.conversions import (
    FEED_KEY,
    PeriodLabels,
    list_label_files,
    unlist_if_missing,
    write_label_file,
)
from gradcast.store.fingerprint import Fingerprint
from gradcast.store.journal import PeriodRecord
from gradcast.store.retention import find_first_replayable_period

logger = logging.getLogger("gradcast")
_TIME_SAMPLE_SIZE = 256


class ConversionTracker:
    """The late labels of one update. Call `add_feeds`, `find_stale_periods` and `store_feed`, in that order."""

    def __init__(self, ingestor: PeriodIngestor, learner: Learner) -> None:
        self._ingestor = ingestor
        self._transaction = ingestor.transaction
        self._settings = learner.settings
        self._open_numbers = set(learner.open_periods.list_period_numbers())
        self._labels = StoredLabels(self._transaction)
        self._feed = self._labels.feed
        self._find_latest_label_time = cache(find_latest_label_time)
        self._is_scanned = False
        self._input_summary = InputSummary()
        self._arrivals: dict[int, PeriodArrivals] = {}  # of the learned periods whose rows are stored
        self._stale_numbers: set[int] = set()
        self.replay_period_number: int | None = None  # the start version must not have learned this period

    @property
    def needs_training(self) -> bool:
        """Whether the head version lacks conversions that it can still be given, and no rollback blocks it."""
        return bool(self._stale_numbers) and not self._transaction.catalog.undone_period_numbers

    def add_feeds(self, labels: Data | None, drop_labels: Data | None, encoding: str | None) -> None:
        """Add the conversions of `labels` to the stored feed, and remove those of `drop_labels`."""
        settings = self._settings.replace(encoding=encoding) if encoding else self._settings
        self._input_summary.has_feed = labels is not None
        if drop_labels is not None:  # first, so that a corrected feed can replace a wrong one
            feed = read_label_feed(drop_labels, settings)
            removed_count, kept_count = self._feed.remove_conversions(feed)
            kept_text = f" Kept {kept_count:,} that other feeds had delivered first." if kept_count else ""
            logger.info(f"Withdrew {removed_count:,} conversions.{kept_text}")
        if labels is not None:
            feed = read_label_feed(labels, settings)
            new_count = self._feed.add_conversions(feed)
            logger.info(f"Read {len(feed):,} conversions, {new_count:,} of them new.")
        if labels is not None or drop_labels is not None:
            write_label_file(self._transaction, FEED_KEY, self._feed.to_stored())

    def ingest_labels(self, raw: RawPeriod, record: PeriodRecord, log: Log, source_key: str) -> bool:
        """Take the label times of one period of the log, and return whether they change the known ones."""
        self._input_summary.period_numbers.add(raw.period_number)
        if raw.labels.any():
            self._input_summary.labeled_numbers.add(raw.period_number)
        learned = self._ingestor.learned.get(raw.period_number)
        is_open = learned and learned.digest == record.digest and raw.period_number in self._open_numbers
        if is_open and not self._transaction.has_rows(record):  # `Learner.save` stores no rows
            self._transaction.add_rows(record, raw)
            self._stale_numbers.add(raw.period_number)
        return restate_labels(self._ingestor, raw, record, source_key, partial(self._find_latest_label_time, log))

    def find_stale_periods(self, has_due_periods: bool) -> None:
        """Compare the labels of the head version with the delivered ones, and set `replay_period_number`."""
        ingestor, catalog = self._ingestor, self._transaction.catalog
        self._record_delivery()
        is_synced = catalog.conversions.synced_version == catalog.head_version.number and not has_due_periods
        if not ingestor.journal or (is_synced and catalog == Catalog.read(self._transaction.path)):
            return
        last_number = ingestor.journal[-1].period_number
        first_replayable = find_first_replayable_period(self._transaction, ingestor.journal)
        replay_numbers = []
        for record in ingestor.journal:
            if not record.row_count or not ingestor.has_rows(record):
                continue
            number = record.period_number
            raw = ingestor.read_rows(record)
            row_hashes = Fingerprint.from_period(raw).row_hashes
            joined = self._labels.join_labels(raw, row_hashes)
            current = self._describe_labels(record, joined, row_hashes, last_number)
            # A backtest's records have no label digests: it learned the labels of the stored rows.
            initial = self._describe_labels(record, raw, row_hashes, last_number)
            learned = initial if record.label_digest is None else record
            self._add_arrivals(joined, learned.known_positive_count or 0)
            own_digest = initial.own_label_digest if record.own_label_digest is None else record.own_label_digest
            if current.own_label_digest != own_digest and number >= first_replayable:
                replay_numbers.append(number)
            elif current.label_digest == learned.label_digest:
                continue
            elif number not in self._open_numbers:
                closing_number = find_closing_period(self._settings, number)
                if closing_number < first_replayable:
                    missing_count = (current.known_positive_count or 0) - (learned.known_positive_count or 0)
                    count_too_late(ingestor, number, missing_count)
                    continue
                replay_numbers.append(closing_number)
            self._stale_numbers.add(number)
        self.replay_period_number = min(replay_numbers, default=None)
        self._is_scanned = True

    def _record_delivery(self) -> None:
        """Note which periods were delivered along with or after a new period, and so can have its conversions."""
        ingestor, numbers = self._ingestor, self._input_summary.period_numbers
        new_numbers = [
            new for new in ingestor.pending.keys() - ingestor.learned if ingestor.pending[new].record.row_count
        ]
        if numbers and ingestor.duplicate_mode == "add":  # the input may have only the rows that converted
            numbers = numbers | self._open_numbers
        for number in numbers.intersection([*self._open_numbers, *new_numbers]) if new_numbers else ():
            self._transaction.catalog.conversions.delivery_periods[number] = max(new_numbers)

    def _add_arrivals(self, raw: RawPeriod, learned_count: int) -> None:
        assert raw.timestamps is not None and raw.label_timestamps is not None
        label_numbers = self._ingestor.calendar.assign_periods(raw.label_timestamps[raw.labels > 0])[0]
        timestamps = select_evenly(np.sort(raw.timestamps), _TIME_SAMPLE_SIZE)
        self._arrivals[raw.period_number] = PeriodArrivals(learned_count, label_numbers, timestamps)

    def check_arrivals(
        self, head: Learner, due_records: list[PeriodRecord], accepted_numbers: Collection[int]
    ) -> tuple[int, GateFailure] | None:
        """Gate the conversions of learned periods. Return the first new period and its failure, if it lacks them.

        Raises:
            Stopped: A learned period would have far too many positives.
        """
        if not self._arrivals or not isinstance(head.policy, DelayedFeedback):
            return None
        gate = ConversionGate(self._ingestor, head.policy, self._arrivals)
        last_number = self._ingestor.journal[-1].period_number
        gate.check_excess(max([last_number, *(record.period_number for record in due_records)]), accepted_numbers)
        record = next((new for new in due_records if new.period_number > last_number and new.row_count), None)
        if record is None or record.override:
            return None
        has_feed = FEED_KEY in list_label_files(self._transaction)
        feed_count = self._feed.count_in_period(record.period_number) if has_feed else None
        failure = gate.check_missing(record.period_number, self._input_summary, feed_count)
        return failure and (record.period_number, failure)

    def update_open_periods(self, learner: Learner, last_period_number: int) -> None:
        """Give the start version the labels of its open periods, as known at the end of `last_period_number`."""
        open_numbers = set(learner.open_periods.list_period_numbers())
        for index, record in enumerate(learner.journal):
            if record.period_number in open_numbers and self._ingestor.has_rows(record):
                raw, current = self.apply_labels(self._ingestor.read_rows(record), record, last_period_number)
                if current.label_digest != record.label_digest:
                    learner.open_periods.update_labels(raw, is_forced=True)
                    learner.journal[index] = replace(current, own_label_digest=record.own_label_digest)

    def apply_labels(
        self, raw: RawPeriod, record: PeriodRecord, last_period_number: int
    ) -> tuple[RawPeriod, PeriodRecord]:
        """Return stored rows and their record, with the labels that are known at the end of `last_period_number`."""
        if not len(raw):
            return raw, record
        row_hashes = Fingerprint.from_period(raw).row_hashes
        raw = self._censor_labels(self._labels.join_labels(raw, row_hashes), last_period_number)
        return raw, self._describe_labels(record, raw, row_hashes, last_period_number)

    def store_feed(self, journal: list[PeriodRecord], is_trained: bool) -> None:
        """Write the feed and its counts. Call it after `prune_catalog`, with the journal of the new head version."""
        catalog = self._transaction.catalog
        summary = catalog.conversions
        if is_trained:
            self._log_applied_conversions(journal)
            first_number = journal[-1].period_number - catalog.head_version.open_period_count - catalog.retain
            summary.delivery_periods = {old: new for old, new in summary.delivery_periods.items() if old > first_number}
        if not self._is_scanned and catalog == Catalog.read(self._transaction.path):
            return
        if FEED_KEY in list_label_files(self._transaction):
            for period in catalog.pending.values():
                if period.record.row_count and self._ingestor.has_rows(period.record):
                    self._feed.match_rows(self._ingestor.read_rows(period.record))
            first_stored = next((past for past in journal if past.row_count and self._transaction.has_rows(past)), None)
            if first_stored and 0 not in catalog.versions:  # from version 0, earlier periods can still be learned
                self._feed.expire_conversions(first_stored.period_number)
            write_label_file(self._transaction, FEED_KEY, self._feed.to_stored())
        for number in summary.replay_periods.keys() - catalog.versions.keys():
            del summary.replay_periods[number]
        counts = self._feed.count_conversions(journal[-1].period_number if journal else None)
        summary.counts = counts.model_copy(update={"too_late": sum(summary.too_late_counts.values())})
        if self._input_summary.has_feed:
            logger.info("Conversions of all feeds so far: %s.", summary.counts.describe())
        summary.synced_version = catalog.head_version.number if is_trained or not self._stale_numbers else None

    def _log_applied_conversions(self, journal: list[PeriodRecord]) -> None:
        changes = {
            record.period_number: (record.known_positive_count or 0) - arrivals.learned_count
            for record in journal
            if (arrivals := self._arrivals.get(record.period_number))
        }
        if numbers := self._stale_numbers | {number for number, change in changes.items() if change}:
            names = self._ingestor.format_periods(numbers)
            logger.info(f"Applied late conversions to {names}: {sum(changes.values()):+,} positives.")

    def _censor_labels(self, raw: RawPeriod, last_period_number: int) -> RawPeriod:
        """Remove the label times after the end of `last_period_number`."""
        assert raw.label_timestamps is not None
        label_timestamps = raw.label_timestamps.copy()
        positives = np.flatnonzero(label_timestamps != NO_LABEL_TIME)
        is_later = self._ingestor.calendar.assign_periods(label_timestamps[positives])[0] > last_period_number
        label_timestamps[positives[is_later]] = NO_LABEL_TIME
        return replace_labels(raw, label_timestamps)

    def _describe_labels(
        self, record: PeriodRecord, raw: RawPeriod, row_hashes: UInt64Array, last_period_number: int
    ) -> PeriodRecord:
        """Return `record` with the digests of the labels in `raw`, as known at the end of `last_period_number`."""
        labels = PeriodLabels.from_period(raw, row_hashes)
        label_numbers = self._ingestor.calendar.assign_periods(labels.label_timestamps)[0]
        entry_hashes, is_known = labels.entry_hashes, label_numbers <= last_period_number
        return replace(
            record,
            known_positive_count=int(is_known.sum()),
            label_digest=int(entry_hashes[is_known].sum()),
            own_label_digest=int(entry_hashes[label_numbers <= record.period_number].sum()),
            closing_period_number=find_closing_period(self._settings, record.period_number),
        )


def open_conversions(
    ingestor: PeriodIngestor, learner: Learner, labels: Data | None, drop_labels: Data | None, encoding: str | None
) -> ConversionTracker | None:
    """Return a tracker that has read the feeds, or None without late labels. `encoding` applies to the feeds only."""
    settings = learner.settings
    if (labels is not None or drop_labels is not None) and not (settings.label_time and settings.row_id):
        raise InputError(
            "--labels needs a model with --row-id, --label-time and --label-window, to join conversions to rows; "
            "train a new model directory with those options"
        )
    if not settings.label_time:
        return None
    if labels is not None:
        unlist_if_missing(ingestor.transaction, FEED_KEY)
    tracker = ConversionTracker(ingestor, learner)
    tracker.add_feeds(labels, drop_labels, encoding)
    return tracker
