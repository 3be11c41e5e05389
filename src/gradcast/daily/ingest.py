"""Add a log's periods to `catalog.pending`. Inputs are deduplicated by digest, and every ignored one is logged."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Literal

from gradcast.daily.merge import (
    drop_superseded_rows,
    is_full_correction,
    is_mostly_unchanged,
    is_repeated_in,
    merge_periods,
    restate_rows,
    upsert_rows,
)
from gradcast.daily.schedule import covers_period_end, has_period_ended
from gradcast.daily.sources import compute_source_key
from gradcast.errors import InputError
from gradcast.logs import Calendar, Log, RawPeriod
from gradcast.logs.time.period_ranges import format_period_ranges
from gradcast.store.catalog import Catalog, PendingPeriod, get_rows_file_name
from gradcast.store.directory import Transaction
from gradcast.store.fingerprint import Fingerprint
from gradcast.store.journal import PeriodRecord

DuplicateMode = Literal["add", "replace"]  # --again: what new rows do to a period that already has rows
# Receives a period of the log, its record and its source key. Returns whether its label times change the known ones.
type LabelHandler = Callable[[RawPeriod, PeriodRecord, Log, str], bool]
logger = logging.getLogger("gradcast")


class PeriodIngestor:
    """Registers the periods of one update's log, and reads any period's rows from that log or from the directory."""

    def __init__(
        self, transaction: Transaction, journal: list[PeriodRecord], calendar: Calendar, mode: DuplicateMode | None
    ) -> None:
        self.transaction = transaction
        self.journal = list(journal)  # of the served version
        self.calendar = calendar
        self.learned = {record.period_number: record for record in journal}
        self.pending = transaction.catalog.pending
        self.duplicate_mode = mode
        self._log: Log | None = None
        # Rows file name → period number in the log, for periods that are read from the log instead of being copied.
        self._log_numbers: dict[str, int] = {}
        self._log_iterator: Iterator[RawPeriod] = iter(())
        self._last_read_number: int | None = None
        self._inputs: list[tuple[int, str, int]] = []  # (period number, source key, digest) of each period in the log

    def get_record(self, period_number: int) -> PeriodRecord | None:
        """Return the period's pending record, or else its learned one."""
        return self.pending[period_number].record if period_number in self.pending else self.learned.get(period_number)

    def format_periods(self, period_numbers: Iterable[int]) -> str:
        return ", ".join(format_period_ranges(period_numbers, self.calendar))

    def ingest_log(self, log: Log, discarded_numbers: set[int], on_labels: LabelHandler | None = None) -> None:
        """Register each period of `log`. Those in `discarded_numbers` (--skip, --drop) are not merged."""
        self._log = log
        ignored_numbers = []
        is_previous_new = False
        for raw in log.iter_periods():
            if not len(raw):
                self._add_empty_period(raw.period_number, log, is_previous_new)
                continue
            number = log_number = raw.period_number
            record = PeriodRecord.from_period(raw)
            if log.settings.period == "file":
                number = self._infer_period_number(raw, record)
                raw, record = replace(raw, period_number=number), replace(record, period_number=number)
            known = self.get_record(number)
            is_previous_new = known is None
            source_key = compute_source_key(log, log_number)
            self.register_input(number, source_key, record.digest)
            has_new_labels = False
            if on_labels and number not in discarded_numbers:
                has_new_labels = on_labels(self._drop_superseded_rows(raw, log, log_number), record, log, source_key)
            if known and self._handle_exact_match(raw, record, known):
                continue
            if self._should_ignore(raw, record, known, source_key):
                ignored_numbers += [] if has_new_labels else [number]
                continue
            merged = raw if number in discarded_numbers else self._merge_input(raw, record, known, log, log_number)
            merged_record = record if merged is raw else PeriodRecord.from_period(merged)
            if known and merged_record.digest == known.digest:
                ignored_numbers += [] if has_new_labels else [number]
                continue
            self._add_pending(merged, _with_processed_digests(merged_record, known, record), log)
            if number in self.learned and merged_record.digest == self.learned[number].digest:
                del self.pending[number]  # restated back to the learned rows
            elif merged is raw:
                self._log_numbers[get_rows_file_name(record)] = log_number
            else:
                self.transaction.add_rows(merged_record, merged)
        if ignored_numbers:
            message = "Ignored rows of %s that were processed before; --again replace makes them the whole period."
            logger.info(message, self.format_periods(ignored_numbers))

    def register_input(self, period_number: int, source_key: str, digest: int) -> bool:
        """Note what a source delivered for a period, and return whether it delivered the same last time."""
        self._inputs.append((period_number, source_key, digest))
        return self.transaction.catalog.source_digests.get(period_number, {}).get(source_key) == digest

    def record_source_digests(self) -> None:
        """Store what each source delivered. A new source is not stored if the update changes nothing else."""
        catalog = self.transaction.catalog
        is_changed = catalog != Catalog.read(self.transaction.path)
        for number, source_key, digest in self._inputs:
            if is_changed or source_key in catalog.source_digests.get(number, ()):
                catalog.source_digests.setdefault(number, {})[source_key] = digest

    def has_rows(self, record: PeriodRecord) -> bool:
        return get_rows_file_name(record) in self._log_numbers or self.transaction.has_rows(record)

    def read_rows(self, record: PeriodRecord) -> RawPeriod:
        """Read from the log where possible, so that a long history need not be copied into the directory."""
        if self._log is None or (log_number := self._log_numbers.get(get_rows_file_name(record))) is None:
            return self.transaction.read_rows(record)
        if self._last_read_number is None or self._last_read_number >= log_number:
            self._log_iterator = self._log.iter_periods()
        self._last_read_number = log_number
        raw = next(raw for raw in self._log_iterator if raw.period_number == log_number)
        return replace(raw, period_number=record.period_number)

    def store_pending_rows(self) -> None:
        """Copy the rows of the periods that remain pending from the log into the directory."""
        for _, period in sorted(self.pending.items()):
            if self.has_rows(period.record) and not self.transaction.has_rows(period.record):
                self.transaction.add_rows(period.record, self.read_rows(period.record))

    def _add_empty_period(self, number: int, log: Log, is_previous_new: bool) -> None:
        """A period with no rows is empty if one file has rows before and after it; otherwise it is missing."""
        if log.settings.period == "file":
            number = self._get_next_number()
            is_empty = is_previous_new
        else:
            is_empty = any(min(counts) < number < max(counts) for file in log.sources if (counts := file.row_counts))
        is_before_first = number < next(iter(self.learned), number)
        if is_empty and not self.get_record(number) and not is_before_first and has_period_ended(number, self.calendar):
            self.pending[number] = PendingPeriod(record=PeriodRecord(number))

    def _get_next_number(self) -> int:
        return max([-1, *self.learned, *self.pending]) + 1

    def _infer_period_number(self, raw: RawPeriod, record: PeriodRecord) -> int:
        """With --period file, a file is the next period unless its rows match those of an earlier one."""
        records = *(period.record for period in self.pending.values()), *reversed(self.learned.values())
        earlier = [other for other in records if get_rows_file_name(other) not in self._log_numbers]
        for number, digest in (*list_period_digests(earlier), *self.transaction.catalog.dropped_digests):
            if digest == record.digest:
                return number
        for other in earlier:
            is_comparable = 0 < other.row_count <= record.row_count and self.transaction.has_rows(other)
            if is_comparable and is_repeated_in(self.transaction.read_rows(other), raw):
                return other.period_number
        blocked = [number for number, period in self.pending.items() if period.blocked_state]
        return min(blocked) if blocked and self.duplicate_mode == "replace" else self._get_next_number()

    def _handle_exact_match(self, raw: RawPeriod, record: PeriodRecord, known: PeriodRecord) -> bool:
        """Return whether `raw` equals the pending or the learned rows.

        If so, a damaged rows file is rewritten, or a pending change to a learned period is cancelled.
        """
        number = raw.period_number
        if record.digest == known.digest:
            checksums = self.transaction.catalog.checksums
            name = get_rows_file_name(known)
            if (name in checksums or number in self.pending) and not self.transaction.has_valid_checksum(name):
                checksums.pop(name, None)
                self.transaction.add_rows(known, raw)
            return True
        is_as_learned = number in self.learned and record.digest == self.learned[number].digest
        if is_as_learned and (self.pending[number].blocked_state or self.duplicate_mode == "replace"):
            logger.info("%s matches its learned rows; its pending change is cancelled.", self.format_periods([number]))
            del self.pending[number]
            return True
        return False

    def _should_ignore(self, raw: RawPeriod, record: PeriodRecord, known: PeriodRecord | None, source_key: str) -> bool:
        """Return whether an earlier update dropped this input, or processed it and this is not a new restatement."""
        # A new column may be backfilled into old periods, which still count as the periods that were learned.
        if known and not self.has_rows(known) and Fingerprint.from_period(raw, known.columns).digest == known.digest:
            return True
        catalog = self.transaction.catalog
        if known and not self.has_rows(known) and _lacks_only_columns(record, known, catalog.list_dropped_columns()):
            return True
        if self.duplicate_mode == "replace":
            return False
        if (raw.period_number, record.digest) in catalog.dropped_digests:
            return True
        if known is None or record.digest not in known.processed_digests:
            return False
        # A source that still has the rows that it last delivered is being read again, as by cron.
        source_digests = catalog.source_digests.get(raw.period_number)
        is_unchanged = not source_digests or source_digests.get(source_key) == record.digest
        return is_unchanged or not known.row_count or not self.has_rows(known)

    def _merge_input(
        self, raw: RawPeriod, record: PeriodRecord, known: PeriodRecord | None, log: Log, log_number: int
    ) -> RawPeriod:
        """Return the period's rows after adding `raw`, or `raw` itself if it replaces them.

        A period whose rows are no longer stored is returned unmerged; `PeriodOverrides` rejects it as too old.
        """
        is_processed = known is not None and record.digest in known.processed_digests
        raw = self._drop_superseded_rows(raw, log, log_number)
        if not known or not known.row_count or self.duplicate_mode == "replace" or not self.has_rows(known):
            return raw
        stored = self.read_rows(known)
        if (merged := merge_periods(stored, raw)) is not None:
            return merged
        if is_processed:
            return restate_rows(stored, raw)
        if self.duplicate_mode == "add":
            if (merged := upsert_rows(stored, raw)) is not None:
                return merged
            raise InputError(
                f"these {len(raw):,} rows of {self.format_periods([raw.period_number])} are exactly two copies of "
                "its stored rows; pass one copy, or --again replace to learn both"
            )
        period = self.pending.get(raw.period_number)
        if period and period.blocked_state and period.failed_check != "rows" and is_full_correction(stored, raw):
            return raw  # the corrected rows that the gate or the rollback asked for
        raise InputError(
            f"period {self.format_periods([raw.period_number])} already has {len(stored):,} rows, and it is unclear "
            f"whether these {len(raw):,} add to them or replace them; retry with --again add or --again replace"
        )

    def _drop_superseded_rows(self, raw: RawPeriod, log: Log, log_number: int) -> RawPeriod:
        if self.duplicate_mode != "add" and raw.row_ids is None:  # a row id shows that a row is a copy
            return raw
        return drop_superseded_rows(raw, list(filter(None, (source.row_counts[log_number] for source in log.sources))))

    def _add_pending(self, raw: RawPeriod, record: PeriodRecord, log: Log) -> None:
        """Make `record` the pending period. A rollback's block remains unless the rows were corrected."""
        number = raw.period_number
        if (known := self.get_record(number)) and known.row_count and self.has_rows(known):
            logger.info(f"{self.format_periods([number])} changed: {len(raw):,} rows replace {known.row_count:,}.")
        previous = self.pending.get(number)
        self.pending[number] = PendingPeriod(record=record, is_complete=covers_period_end(raw, log))
        catalog = self.transaction.catalog
        if previous and self._remains_undone(previous, raw):
            self.pending[number].blocked_state = "undone"
        elif known and known.override == "skipped":
            catalog.add_dropped_digests(list_period_digests([known]))
        elif known and previous and previous.blocked_state:  # rejected rows never restate their correction
            catalog.add_dropped_digests([(number, known.digest)])
        catalog.dropped_digests = [entry for entry in catalog.dropped_digests if entry != (number, record.digest)]

    def _remains_undone(self, previous: PendingPeriod, raw: RawPeriod) -> bool:
        """Return whether `raw` only adds a few late rows to an undone period, which is not a correction."""
        if previous.blocked_state != "undone" or self.duplicate_mode == "replace":
            return False
        return self.has_rows(previous.record) and is_mostly_unchanged(self.read_rows(previous.record), raw)


def list_period_digests(records: Iterable[PeriodRecord]) -> list[tuple[int, int]]:
    """Return (period number, digest) for every input that the records account for."""
    return [(past.period_number, digest) for past in records for digest in (past.digest, *past.processed_digests)]


def _lacks_only_columns(record: PeriodRecord, known: PeriodRecord, names: list[str]) -> bool:
    """Return whether `record` lacks some of the columns `names`, and otherwise has the counts of `known`."""
    absent_names = set(names).intersection(known.columns).difference(record.columns)
    has_same_labels = record.known_positive_count is not None or record.positive_count == known.positive_count
    if not absent_names or record.row_count != known.row_count or not has_same_labels:
        return False
    return record.fill_rates == {name: rate for name, rate in known.fill_rates.items() if name not in absent_names}


def _with_processed_digests(merged: PeriodRecord, known: PeriodRecord | None, new: PeriodRecord) -> PeriodRecord:
    """Record the inputs to ignore if they are passed again: the earlier ones, the new one, and its added rows."""
    known = known or PeriodRecord(new.period_number)
    digests = {*known.processed_digests, known.digest, new.digest, (merged.digest - known.digest) % 2**64}
    return replace(merged, processed_digests=tuple(sorted(digests - {0, merged.digest})))
