"""Turn a backtest's winner into the learner that `update` would have built from the same log."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from gradcast.backtesting.comparison import PolicyResult
from gradcast.backtesting.run import RunResult
from gradcast.daily.gate import check_period
from gradcast.daily.ingest import list_period_digests
from gradcast.daily.schedule import covers_period_end, has_period_ended
from gradcast.daily.sources import compute_source_key
from gradcast.errors import InputError
from gradcast.evaluation.summary import GateStop
from gradcast.features import FeatureEncoder
from gradcast.features.label_times import count_open_periods, find_last_closed_period
from gradcast.learner import Learner, ReplayCheckpoint, add_row_keys
from gradcast.logs import Log, RawPeriod
from gradcast.logs.threads import get_thread_count
from gradcast.logs.time.period_ranges import PeriodSpecs, format_period_ranges, parse_period_specs
from gradcast.native.threads import get_core_count
from gradcast.persistence.spill import SpilledValue
from gradcast.sparse import SparseRows
from gradcast.store.catalog import DEFAULT_RETAIN
from gradcast.store.journal import PeriodRecord, append_record
from gradcast.store.unknown_shares import MAX_BACKTEST_PERIODS, measure_unknown_shares, record_unknown_shares
from gradcast.training.censoring import count_known_positives, get_label_times
from gradcast.training.dataset import EncodedDataset


class LearnerBuilder:
    """Records the journal and the replay checkpoint while the log is read. Call its methods in definition order."""

    def __init__(self, log: Log, encoder: FeatureEncoder, skip: PeriodSpecs) -> None:
        self._log, self._encoder = log, encoder
        self._skipped_numbers = parse_period_specs(skip, log.calendar, "skip")
        period_numbers = range(log.first_period_number, log.last_period_number + 1)
        if self._skipped_numbers and not any(number in period_numbers for number in self._skipped_numbers):
            covered = format_period_ranges(period_numbers, log.calendar)[0]
            raise InputError(f"--skip names no period of the log, which covers {covered}")
        self.replay_index = max(len(log) - DEFAULT_RETAIN, 0)  # the first step after the replay checkpoint
        # The checkpoint's open periods are stored too, because they can still take labels.
        self._first_stored_index = max(self.replay_index - count_open_periods(log.settings), 0)
        self._replay_periods: list[SpilledValue[RawPeriod]] = []
        self._journal: list[PeriodRecord] = []
        self._is_finished = True  # whether the log's last period is complete; if not, the gate does not stop it

    def iter_periods(self) -> Iterator[RawPeriod]:
        """Yield the log's periods, the skipped ones empty. The caller encodes each before it requests the next."""
        log = self._log
        with ThreadPoolExecutor(1) as executor:  # hashes a period while the caller encodes it
            for raw_period in log.iter_periods():
                number, is_skipped = raw_period.period_number, raw_period.period_number in self._skipped_numbers
                record = executor.submit(
                    PeriodRecord.from_period, raw_period if len(raw_period) else RawPeriod.empty(number)
                )
                thread_count = get_thread_count(len(raw_period), len(raw_period.features.columns))
                if min(thread_count, get_core_count(log.settings.threads)) == 1:
                    record.result()
                if len(self._journal) == self.replay_index:
                    self._encoder_state = SpilledValue(self._encoder.state_dict())
                if len(self._journal) >= self._first_stored_index and not is_skipped:
                    self._replay_periods.append(SpilledValue(raw_period))
                if number == log.last_period_number:
                    self._is_finished = has_period_ended(number, log.calendar) and covers_period_end(raw_period, log)
                is_measured = len(log) - len(self._journal) <= MAX_BACKTEST_PERIODS and not is_skipped
                unknown_shares = measure_unknown_shares(self._encoder, raw_period) if is_measured else {}
                yield RawPeriod.empty(number) if is_skipped else add_row_keys(raw_period)
                append_record(
                    self._journal, record.result().as_skipped() if is_skipped else record.result(), raw_period
                )
                record_unknown_shares(self._journal, unknown_shares)
                del raw_period  # free it before the next period is read

    def apply_gate(self, run: RunResult, dataset: EncodedDataset) -> list[GateStop]:
        """Add the run's metrics to the journal, and return the periods that the gate would have stopped.

        The backtest learned those periods, so the journal records them as accepted.
        """
        calendar, field_names = self._log.calendar, self._encoder.columns
        metrics = dict(enumerate(run.warmup_metrics, self._log.first_period_number))
        metrics |= {period.number: period.to_dict() for period in run.metrics.periods}
        # As in `Learner`, a period has metrics only if the model had learned rows before it.
        first_nonempty_index = next(index for index, row_count in enumerate(dataset.row_counts) if row_count)
        stops, journal = [], list[PeriodRecord]()
        settings = self._log.settings
        closed_count = 0  # with `label_time`: the records whose estimated metrics were replaced with final ones
        for index, record in enumerate(self._journal):
            if index > first_nonempty_index + settings.label_delay:
                estimates = run.estimated_metrics
                record = record.with_metrics(estimates[index] if estimates else metrics.get(record.period_number, {}))
            if settings.label_time:
                record = replace(record, positive_count=count_known_positives(dataset[index]))
                last_closed_number = find_last_closed_period(settings, record.period_number)
                while closed_count < index and (past := journal[closed_count]).period_number <= last_closed_number:
                    if past.logloss is not None:
                        journal[closed_count] = past.with_metrics(metrics.get(past.period_number, {}))
                    closed_count += 1
            failure = check_period(record, journal, calendar, field_names, partial(_get_known_rows, dataset, index))
            if failure and (self._is_finished or index < len(self._journal) - 1):
                stops.append(GateStop(start=calendar.format_period(record.period_number), **failure._asdict()))
                record = replace(record, override="accepted")
            journal.append(record)
        self._journal = journal
        return stops

    def build_learner(self, winner: PolicyResult) -> Learner:
        run = winner.runs[0]
        assert run.policy is not None and run.replay_state is not None
        input_digests = [entry for entry in list_period_digests(self._journal[self._first_stored_index :]) if entry[1]]
        source_digests = {number: {compute_source_key(self._log, number): digest} for number, digest in input_digests}
        replay = ReplayCheckpoint(
            self.replay_index, self._encoder_state, run.replay_state, self._replay_periods, source_digests
        )
        learner = Learner.from_components(winner.settings, self._encoder, run.policy, self._journal)
        learner.replay_checkpoint = replay
        return learner


def _get_known_rows(dataset: EncodedDataset, index: int) -> SparseRows:
    """Return the rows of a step, with the labels that are known at the end of its period."""
    step = dataset[index]
    if not (step.period and step.period.label_times):
        return step.rows
    label_times = get_label_times(step)
    return replace(step.rows, labels=label_times.get_known_labels(label_times.end_timestamp))
