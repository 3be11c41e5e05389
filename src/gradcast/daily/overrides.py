"""Apply --skip, --accept, --drop and --allow-gaps to the pending periods."""

import logging
from dataclasses import replace

from gradcast.daily.ingest import PeriodIngestor, list_period_digests
from gradcast.daily.schedule import has_period_ended
from gradcast.errors import InputError
from gradcast.logs import Calendar
from gradcast.logs.outliers import find_outlier_periods
from gradcast.logs.time.period_ranges import PeriodSpecs, format_period_options, parse_period_specs, to_spec_list
from gradcast.store.catalog import Catalog, PendingPeriod
from gradcast.store.journal import PeriodRecord
from gradcast.store.retention import find_first_replayable_period

DROP_OLD = "old"  # the --drop value that stands for every period that is too old to replay
logger = logging.getLogger("gradcast")


def find_exempt_periods(catalog: Catalog, accept: PeriodSpecs, drop: PeriodSpecs, calendar: Calendar) -> set[int]:
    """Return the periods that the log must not refuse as outliers, since `PeriodOverrides` handles their rows."""
    dropped_numbers = {number for number, _ in catalog.dropped_digests}
    return parse_period_specs(accept, calendar, "accept") | _parse_dropped_periods(drop, calendar) | dropped_numbers


def _parse_dropped_periods(drop: PeriodSpecs, calendar: Calendar) -> set[int]:
    return parse_period_specs([spec for spec in to_spec_list(drop) if spec != DROP_OLD], calendar, "drop")


class PeriodOverrides:
    """The period numbers that the user has skipped, accepted or dropped in one update."""

    def __init__(self, ingestor: PeriodIngestor, skip: PeriodSpecs, accept: PeriodSpecs, drop: PeriodSpecs) -> None:
        self._ingestor = ingestor
        self._calendar = calendar = ingestor.calendar
        self._pending = ingestor.pending
        self._should_drop_old = DROP_OLD in to_spec_list(drop)
        self.skipped = parse_period_specs(skip, calendar, "skip")
        self.accepted = parse_period_specs(accept, calendar, "accept")
        self.dropped = _parse_dropped_periods(drop, calendar)
        # Before this update's log is ingested: the periods that were dropped and have had no rows since.
        dropped_digests = ingestor.transaction.catalog.dropped_digests
        self._previously_dropped = {number for number, _ in dropped_digests if not ingestor.get_record(number)}
        if conflicts := (self.skipped & self.accepted) | (self.dropped & (self.skipped | self.accepted)):
            name = calendar.format_period(min(conflicts))
            raise InputError(f"{name} is named by two of --skip, --accept and --drop; choose one")

    def apply_to_pending(self, allow_gaps: bool, outlier_times: str) -> None:
        """Update `catalog.pending` in place. With `allow_gaps`, missing periods are added as empty."""
        pending = self._pending
        known_numbers = self._ingestor.learned.keys() | pending.keys()
        for number in sorted(self.skipped):
            if known_numbers and number >= min(known_numbers):
                self._skip_period(number)
        for number in self.accepted & pending.keys():
            if pending[number].record.override == "skipped":
                continue  # it has no rows to accept
            pending[number].record = replace(pending[number].record, override="accepted")
            pending[number].blocked_state = None
        if unknown_numbers := self.accepted - known_numbers:
            logger.warning("There is nothing to accept in %s.", self._ingestor.format_periods(unknown_numbers))
        self._drop_periods(self.dropped)
        self._reject_or_drop_outliers(outlier_times)
        self._reject_or_drop_old_periods()
        last = max((number for number in pending if not pending[number].record.is_implicitly_empty), default=None)
        first = min((number for number in pending if not pending[number].record.is_implicitly_empty), default=0)
        first = min(self._ingestor.learned, default=first)
        # Leading and trailing empty periods lay between the log and outlier rows, which are now dropped.
        for number in [number for number in pending if last is None or not first <= number <= last]:
            del pending[number]
        if allow_gaps and last is not None:
            for number in range(max(self._ingestor.learned, default=min(pending)) + 1, last):
                if has_period_ended(number, self._calendar):
                    pending.setdefault(number, PendingPeriod(record=PeriodRecord(number)))

    def _skip_period(self, number: int) -> None:
        name = self._calendar.format_period(number)
        if not has_period_ended(number - 1, self._calendar):
            raise InputError(f"--skip {name}: that period has not begun")
        record = self._ingestor.get_record(number) or PeriodRecord(number)
        if (learned := self._ingestor.learned.get(number)) and not learned.row_count:
            self._drop_periods({number})
        elif record.override != "skipped":
            logger.info("Skipping %s%s.", name, f" and its {record.row_count:,} rows" if record.row_count else "")
            self._pending[number] = PendingPeriod(record=record.as_skipped())

    def _drop_periods(self, numbers: set[int]) -> None:
        """Remove those of the periods that are pending, and record their digests so that they stay dropped."""
        numbers = numbers & self._pending.keys()
        records = [self._pending.pop(number).record for number in sorted(numbers)]
        if row_count := sum(record.row_count for record in records):
            logger.warning(f"Dropped {row_count:,} rows of {self._ingestor.format_periods(numbers)}.")
            self._ingestor.transaction.catalog.add_dropped_digests(list_period_digests(records))

    def _reject_or_drop_outliers(self, outlier_times: str) -> None:
        """Check the new rows of periods that the log exempted only because other rows of them were dropped."""
        candidates = (self._previously_dropped & self._pending.keys()) - self.accepted
        if not candidates or outlier_times == "keep":
            return
        records = [*self._ingestor.journal, *(period.record for period in self._pending.values())]
        row_counts = {record.period_number: record.row_count for record in records if record.row_count}
        valid_numbers, periods_per_day = row_counts.keys() - candidates, self._calendar.periods_per_day
        outliers = set(find_outlier_periods(row_counts, valid_numbers, periods_per_day)) if row_counts else set()
        if outliers and outlier_times == "refuse":
            raise InputError(
                f"the few rows of {self._ingestor.format_periods(outliers)} are far from the rest of the log; fix "
                "their times, or set --outlier-times drop to omit such rows (or keep, if the times are right)"
            )
        self._drop_periods(outliers)

    def _reject_or_drop_old_periods(self) -> None:
        """Handle the pending periods that precede the earliest period from which a replay is possible."""
        ingestor = self._ingestor
        if not ingestor.learned:
            return
        earliest = find_first_replayable_period(ingestor.transaction, ingestor.journal)
        # A period that a rollback undid stays blocked, whatever its age.
        old_numbers = {number for number in self._pending if number < earliest}
        old_numbers.difference_update(ingestor.transaction.catalog.undone_period_numbers)
        limit = f"the model can be retrained only from {self._calendar.format_period(earliest)} on"
        if old_skipped := old_numbers & self.skipped:
            raise InputError(
                f"{format_period_options('skip', old_skipped, self._calendar)}: that was learned too long ago; "
                f"{limit}. Train on the log into a new model directory, with this --skip"
            )
        if old_numbers and not self._should_drop_old:
            raise InputError(
                f"the rows of {ingestor.format_periods(old_numbers)} differ from those that were learned, and {limit}; "
                f"pass {format_period_options('drop', old_numbers, self._calendar)} (or --drop {DROP_OLD}) to "
                "continue without them, or train into a new model directory"
            )
        self._drop_periods(old_numbers)
