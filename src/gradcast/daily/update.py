"""`gradcast.update`: ingest a log, apply the overrides, train on the due periods, and publish, in one transaction."""

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, get_args

from gradcast.config import Settings
from gradcast.daily.baseline import store_baseline
from gradcast.daily.conversions import open_conversions
from gradcast.daily.gate_statistics import GateFailure
from gradcast.daily.ingest import DuplicateMode, PeriodIngestor
from gradcast.daily.live_settings import reconcile_period, use_initial_reader_settings
from gradcast.daily.overrides import PeriodOverrides, find_exempt_periods
from gradcast.daily.publish import evaluate_candidate, publish_head, record_stop
from gradcast.daily.restated_positives import check_restated_positives
from gradcast.daily.schedule import find_due_periods
from gradcast.daily.served_metrics import ServedMetrics
from gradcast.daily.setting_changes import get_runtime_options, load_with_setting_changes
from gradcast.daily.status import build_status
from gradcast.daily.train import find_start_version, train_new_version
from gradcast.errors import InputError, Stopped
from gradcast.features.leakage import TargetLeakageError
from gradcast.learner import Learner, ignore_only_outliers
from gradcast.logs import Calendar, Data
from gradcast.logs.time.period_ranges import PeriodSpec, PeriodSpecs, parse_last_period
from gradcast.store.catalog import CATALOG_FILE, Catalog
from gradcast.store.directory import DEFAULT_LOCK_TIMEOUT, check_writable, open_transaction
from gradcast.store.journal import PeriodRecord
from gradcast.store.retention import prune_catalog

logger = logging.getLogger("gradcast")


def update(
    model_directory: str | Path,
    data: Data | None = None,
    *,
    labels: Data | None = None,
    drop_labels: Data | None = None,
    through: PeriodSpec | None = None,
    skip: PeriodSpecs = None,
    accept: PeriodSpecs = None,
    drop: PeriodSpecs = None,
    again: DuplicateMode | None = None,
    allow_gaps: bool = False,
    allow_late_labels: bool = False,
    gate: bool = True,
    promote: bool = True,
    retain: int | None = None,
    wait: float = DEFAULT_LOCK_TIMEOUT,
    config: str | Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train on every finished period that the model has not learned yet, and publish the result as a new version.

    `skip`, `accept` and `drop` each take a period, a range "FIRST..LAST", or a list of those.

    Args:
        model_directory: Created if it does not exist.
        data: Paths or tables of rows; rows that were passed before are ignored. None processes only stored rows.
        labels: Paths or tables of conversions, with the `row_id` and `label_time` columns.
        drop_labels: Conversions to withdraw, in the same form.
        through: Treat this period and all earlier ones as finished.
        skip: Periods to treat as empty.
        accept: Periods to learn although the gate or a rollback blocks them.
        drop: Periods whose pending rows are discarded; "old" stands for all that are too old to replay.
        again: Whether new rows "add" to a period's stored rows or "replace" them.
        allow_gaps: Treat periods that were never delivered as empty.
        allow_late_labels: Without `label_time`, go on although restatements keep adding positives. It is stored.
        gate: Whether to run the data-quality checks.
        promote: Whether to serve the new version. If not, it is the candidate, from which later updates continue.
        retain: How many versions to keep, and how many periods accept late rows. It is stored; initially 7.
        wait: Timeout, in seconds, for the directory's write lock.
        config: A TOML file of settings.
        options: Settings by name. A new directory needs at least `label`; an existing one needs none.

    Returns:
        The directory's status, as from `gradcast.status` but without "damaged".

    Raises:
        Stopped: The gate, a gap or a rollback blocks a period. Earlier periods are published and the rest are stored.
            Also raised on a lock timeout, and for far too many conversions of learned periods; then, as after any
            other error, the directory is unchanged.

    Example:
        >>> import gradcast
        >>> log = gradcast.simulate(periods=4, rows=200)
        >>> status = gradcast.update("model", log, time="time", label="label", policy="iu", model="fm", lr=0.1)
        >>> status["version"], status["learned_through"], status["rows_learned"]
        (1, '2024-01-04', 800)
        >>> gradcast.update("model", log)["version"]  # the same rows change nothing
        1
    """
    has_only_feeds = data is None and (labels is not None or drop_labels is not None)
    feed_encoding = options.pop("encoding", None) if has_only_feeds else None  # it does not describe the log
    provided = Settings.resolve(config, **options)
    if again not in (None, *get_args(DuplicateMode)):
        raise InputError(f'--again is "{again}"; expected add or replace')
    if retain is not None and retain < 2:
        raise InputError(f"--retain is {retain}; expected 2 or more, so that there is a version to roll back to")
    check_writable(Path(model_directory))
    if not Path(model_directory, CATALOG_FILE).exists():
        _create_learner(model_directory, data, provided)  # validate the arguments before the directory is created
    with open_transaction(model_directory, wait) as transaction, ExitStack() as exit_stack:
        catalog = transaction.catalog
        catalog.retain = retain or catalog.retain
        catalog.conversions.allows_late_labels |= allow_late_labels
        newly_ignored = _list_newly_ignored_columns(catalog, provided)
        learner: Learner | None
        if catalog.versions:
            learner = load_with_setting_changes(transaction, catalog.head_version, provided)
        else:
            learner = _create_learner(model_directory, data, provided)
        pending_records = [period.record for period in catalog.pending.values()]
        get_exempt_numbers = partial(find_exempt_periods, catalog, accept, drop)
        log = None
        if data is not None:
            with ignore_only_outliers(), use_initial_reader_settings(learner, catalog):
                log = exit_stack.enter_context(learner.open_log(data, pending_records, get_exempt_numbers))
        if log and (learner.journal or pending_records):
            log.warn_of_absent_columns(newly_ignored)
        if not catalog.versions:
            transaction.add_version(learner.state_dict(), parent_number=None, root_number=None)
        _record_inferred_formats(catalog, learner.settings)

        calendar = learner.calendar
        ingestor = PeriodIngestor(transaction, learner.journal, calendar, again)
        overrides = PeriodOverrides(ingestor, skip, accept, drop)
        through_number = None if through is None else parse_last_period(through, calendar)
        conversions = open_conversions(ingestor, learner, labels, drop_labels, feed_encoding)
        if log:
            log.transform_period = partial(reconcile_period, transaction, ingestor.journal)
            on_labels = conversions.ingest_labels if conversions else None
            ingestor.ingest_log(log, overrides.skipped | overrides.dropped, on_labels)
        overrides.apply_to_pending(allow_gaps, learner.settings.outlier_times)
        if log and data is not None and not promote and learner.settings.baseline:
            store_baseline(transaction, data, log, learner.settings.baseline)
        stop_error: InputError | None
        failure: tuple[int, GateFailure | TargetLeakageError] | None
        due_records, stop_error = find_due_periods(catalog, calendar, through_number)
        if conversions:
            conversions.find_stale_periods(bool(due_records))
            if gate and (failure := conversions.check_arrivals(learner, due_records, overrides.accepted)):
                stop_error = _block_period(catalog, calendar, *failure)
                due_records = _take_records_before(due_records, failure[0])
        elif gate and (error := check_restated_positives(ingestor, due_records, learner.settings.label_delay)):
            due_records, stop_error = [], error

        journal = ingestor.journal
        served_metrics = ServedMetrics(transaction, journal)
        if live_record := _find_live_record(ingestor, due_records, bool(conversions and conversions.needs_training)):
            served_metrics.score_live_period(learner, learner.drop_ignored_columns(ingestor.read_rows(live_record)))
        is_trained = False
        while due_records or (conversions and conversions.needs_training):
            start = find_start_version(ingestor, due_records, conversions)
            if learner is None or start is not catalog.head_version:
                learner = None  # free it before another is loaded
                learner = load_with_setting_changes(transaction, start, provided)
            versions_snapshot = dict(catalog.versions), catalog.latest_number
            failure = train_new_version(ingestor, start, learner, due_records, served_metrics, gate, conversions)
            if not failure:
                is_trained = True
                journal = learner.journal
                break
            # Training is irreversible: reload the start version and retrain on the periods before the failed one.
            learner = None
            catalog.versions, catalog.latest_number = versions_snapshot
            stop_error = _block_period(catalog, calendar, *failure)
            due_records = _take_records_before(due_records, failure[0])

        if is_trained:
            publish_head(catalog, promote)
        if stop_error:
            record_stop(catalog, stop_error)
        for record in due_records:
            del catalog.pending[record.period_number]
        ingestor.store_pending_rows()
        evaluate_candidate(ingestor, journal, learner, conversions, get_runtime_options(provided))
        ingestor.record_source_digests()
        prune_catalog(transaction, journal)
        if conversions:
            conversions.store_feed(journal, is_trained)
        transaction.commit()
        _log_learned_periods(ingestor, due_records, is_trained)
        if stop_error:
            raise stop_error
        _log_unfinished_periods(ingestor)
        return build_status(catalog, journal).to_dict()


def _create_learner(model_directory: str | Path, data: Data | None, provided: Settings) -> Learner:
    if data is None or not (provided.label or provided.label_time):
        raise InputError(f"there is no model in {model_directory} yet; pass data, and --config or --time and --label")
    return Learner(provided)


def _record_inferred_formats(catalog: Catalog, settings: Settings) -> None:
    """Store what reading the log has inferred, so that it outlasts an update that learns nothing."""
    stored = catalog.head_version.settings
    if settings.time_format != stored.get("time_format"):
        catalog.setting_changes["time_format"] = settings.time_format
    if (column_formats := settings.to_portable_dict().get("column_formats", {})) != stored.get("column_formats", {}):
        catalog.setting_changes["column_formats"] = column_formats


def _list_newly_ignored_columns(catalog: Catalog, provided: Settings) -> list[str]:
    """Return the names that this call adds to `ignore`. A column that was ignored before may have left the log."""
    if not catalog.versions:
        return []
    stored = (catalog.head_version.settings | catalog.setting_changes).get("ignore", ())
    return [name for name in provided.ignore if name not in (*stored, *catalog.list_dropped_columns())]


def _find_live_record(
    ingestor: PeriodIngestor, due_records: list[PeriodRecord], has_late_conversions: bool
) -> PeriodRecord | None:
    """Return the first new period with rows, if retraining will replace the version that was served in it."""
    new_records = [record for record in due_records if record.period_number not in ingestor.learned]
    if len(new_records) == len(due_records) and not has_late_conversions:
        return None
    return next((record for record in new_records if record.row_count and ingestor.has_rows(record)), None)


def _block_period(
    catalog: Catalog, calendar: Calendar, number: int, failure: GateFailure | TargetLeakageError
) -> InputError:
    """Mark a pending period as stopped by the gate, and return the error that lists the user's options."""
    period = catalog.pending[number]
    period.blocked_state = "stopped"
    if isinstance(failure, TargetLeakageError):
        period.failed_check, period.failure_message = "leakage", str(failure)
        return failure
    period.failed_check, period.failure_message = failure
    name = calendar.format_period(number)
    # With a wrong row count, the size of a delivery does not show whether it is a correction or the missing part.
    needs_option = failure.check == "rows" or catalog.head_version.settings["period"] == "file"
    replace_option = " with --again replace" if needs_option else ""
    advice = f"Pass corrected rows{replace_option}, or --skip {name}"
    if failure.check != "finite":
        advice += f", or --accept {name}"
    if number - 1 in catalog.pending and catalog.pending[number - 1].record.is_implicitly_empty:
        advice += f"; if these rows have a wrong date, --drop {name}"
    message = f'the gate stopped {name} at its check "{failure.check}": {failure.message}. {advice}'
    return Stopped(message, failure.check, name)


def _take_records_before(records: list[PeriodRecord], failed_number: int) -> list[PeriodRecord]:
    """Return the records before `failed_number`, without trailing empty ones: an outlier timestamp may cause those."""
    earlier = [record for record in records if record.period_number < failed_number]
    while earlier and earlier[-1].is_implicitly_empty:
        earlier.pop()
    return earlier


def _log_learned_periods(ingestor: PeriodIngestor, records: list[PeriodRecord], is_trained: bool) -> None:
    if empty_numbers := [record.period_number for record in records if record.is_implicitly_empty]:
        logger.warning("There are no rows in %s: counted as empty.", ingestor.format_periods(empty_numbers))
    names = ingestor.format_periods(record.period_number for record in records)
    learned = "late conversions" if is_trained else "nothing new"
    if records:
        learned = f"{names}: {sum(record.row_count for record in records):,} rows"
    catalog = ingestor.transaction.catalog
    served = f"Version {catalog.served_number} is served." if catalog.served_number else "No model is served yet."
    logger.info("Learned %s. %s", learned, served)
    if catalog.candidate_number is not None:
        logger.info("Version %d is the candidate; `gradcast promote` serves it.", catalog.candidate_number)


def _log_unfinished_periods(ingestor: PeriodIngestor) -> None:
    if numbers := [number for number, period in ingestor.pending.items() if period.record.row_count]:
        row_count = sum(period.record.row_count for period in ingestor.pending.values())
        advice = f"--through {ingestor.calendar.format_period(max(numbers))} declares it finished"
        logger.info(f"Stored {row_count:,} rows of {ingestor.format_periods(numbers)}, which is unfinished; {advice}.")
