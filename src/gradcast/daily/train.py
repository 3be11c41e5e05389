"""Train on the due periods, with the gate after each, and add the result to the transaction as a new version."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from gradcast.daily.conversions import ConversionTracker
from gradcast.daily.deferred_messages import defer_schema_messages
from gradcast.daily.gate import check_learned_period
from gradcast.daily.gate_statistics import GateFailure
from gradcast.daily.ingest import PeriodIngestor
from gradcast.daily.live_settings import apply_period_settings, resample_journal
from gradcast.daily.restated_positives import LATE_LABEL_ADVICE
from gradcast.daily.served_metrics import ServedMetrics
from gradcast.errors import InputError
from gradcast.features.label_times import count_open_periods
from gradcast.features.leakage import TargetLeakageError
from gradcast.learner import Learner
from gradcast.logs import RawPeriod
from gradcast.logs.threads import get_thread_count, run_in_background
from gradcast.store.catalog import Catalog, Version
from gradcast.store.directory import Transaction
from gradcast.store.journal import PeriodRecord
from gradcast.store.retention import count_learned_periods, find_replay_starts


def find_start_version(
    ingestor: PeriodIngestor, due_records: list[PeriodRecord], conversions: ConversionTracker | None
) -> Version:
    """Return the latest version that has learned no due period, and that can take the late conversions."""
    numbers = [record.period_number for record in due_records]
    if conversions and conversions.replay_period_number is not None:
        numbers.append(conversions.replay_period_number)
    period_number = min(numbers, default=float("inf"))
    starts = [ingestor.transaction.catalog.head_version, *find_replay_starts(ingestor.transaction, ingestor.journal)]
    return next(start for start in starts if (last := start.last_period_number) is None or last < period_number)


def train_new_version(
    ingestor: PeriodIngestor,
    start: Version,
    learner: Learner,
    due_records: list[PeriodRecord],
    served_metrics: ServedMetrics,
    is_gate_enabled: bool,
    conversions: ConversionTracker | None,
) -> tuple[int, GateFailure | TargetLeakageError] | None:
    """Train `learner`, which is version `start`, on the due periods and on the learned periods after `start`.

    Returns:
        None on success: the transaction then serves the new version. Otherwise the number of the first period that
        fails the gate, and the failure; `learner` has then been trained on that period and must be discarded.
    """
    transaction = ingestor.transaction
    catalog = transaction.catalog
    start_count = count_learned_periods(ingestor.journal, start)
    # The start has learned the same rows, but the served version has the current metrics and overrides.
    learner.journal = [
        replace(own, override=served.override, processed_digests=served.processed_digests).with_metrics(vars(served))
        for own, served in zip(learner.journal, ingestor.journal[:start_count], strict=True)
    ]
    replayed_records = ingestor.journal[start_count:]
    records = {record.period_number: record for record in (*replayed_records, *due_records)}
    due_numbers = {record.period_number for record in due_records}
    # A new directory or a long replay needs a checkpoint `retain` periods before the end, to replay late rows from.
    checkpoint_count = len(records) - catalog.retain if replayed_records or not start.is_trained else 0
    parent_number = catalog.served_number if catalog.served_version.is_trained else None
    last_number = max(records, default=start.last_period_number or 0)
    if conversions:
        conversions.update_open_periods(learner, last_number)
    open_count = count_open_periods(learner.settings)  # the checkpoint's open periods still take conversions
    for count, (number, record) in enumerate(sorted(records.items()), 1):
        apply_period_settings(learner, catalog, number)
        if not ingestor.has_rows(record):
            name = learner.calendar.format_period(number)
            raise InputError(f"the rows of {name} are no longer stored; pass them again, or --skip {name}")
        raw = delivered = ingestor.read_rows(record)
        if conversions:
            raw, record = conversions.apply_labels(delivered, record, last_number)
        # With late labels, scoring a period costs a pass over the window, which a replay avoids where it can.
        logits = served_metrics.read_served_logits(raw) if conversions and number not in due_numbers else None
        # No rollback undoes the start of a new directory's history. A period that fails the gate is stored in any case.
        is_stored = ingestor.journal or count > checkpoint_count - open_count
        storing = _store_rows(transaction, record, delivered) if is_stored else nullcontext()
        with storing, defer_schema_messages() as messages:
            try:
                step = learner.learn_period(raw, record, served_metrics.evaluate_step, is_scored=logits is None)
            except TargetLeakageError as error:
                if number in due_numbers and ingestor.journal:  # a new directory stays empty, for --ignore to apply
                    return number, error
                raise
            is_gated = is_gate_enabled and not record.override
            resampled_journal = resample_journal(catalog, learner.journal)
            if number in due_numbers and (failure := check_learned_period(learner, step, is_gated, resampled_journal)):
                messages.clear()
                return number, _add_label_advice(failure, learner, catalog)
        served_metrics.apply_to_journal(learner.journal, record, raw, step)
        if conversions and logits is None:  # a new period's logits are stored by now
            logits = served_metrics.read_served_logits(raw)
        if logits is not None:
            learner.open_periods.set_served_logits(logits)
        del raw, delivered, step, storing  # free the memory before the next period is read
        if count == checkpoint_count:
            if learner.history and not learner.history.is_in_memory:  # too large to be stored in a version
                learner.tune_if_ready()
            checkpoint = transaction.add_version(learner.state_dict(), parent_number, start.root_number)
            parent_number = parent_number or checkpoint.number
    learner.tune_if_ready()
    catalog.candidate_number = transaction.add_version(learner.state_dict(), parent_number, start.root_number).number
    if conversions and conversions.replay_period_number is not None:
        catalog.conversions.replay_periods[catalog.candidate_number] = conversions.replay_period_number
    return None


def _store_rows(transaction: Transaction, record: PeriodRecord, raw: RawPeriod) -> AbstractContextManager[None]:
    """Write a period's rows while it is learned."""
    is_large = get_thread_count(len(raw), len(raw.features.columns)) > 1
    return run_in_background(partial(transaction.add_rows, record, raw), is_large)


def _add_label_advice(failure: GateFailure, learner: Learner, catalog: Catalog) -> GateFailure:
    """Name late labels as a possible cause of a wrong label rate."""
    if failure.check == "label_rate" and learner.settings.row_id and learner.settings.label_time:
        advice = "Only conversions within a row's own period are counted; if they are in a feed, pass it with --labels"
    elif failure.check == "label_rate" and catalog.conversions.positive_gain_periods:
        advice = (
            f"Restatements have added many positives to earlier periods, as if labels arrive late. {LATE_LABEL_ADVICE}"
        )
    else:
        return failure
    return failure._replace(message=f"{failure.message}. {advice}")
