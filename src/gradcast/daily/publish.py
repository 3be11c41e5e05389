"""The last step of an update: serve the new version or keep it as the candidate, and evaluate a candidate."""

from typing import Any

from gradcast.daily.candidate_scoring import CandidateScorer, can_compare, refresh_comparisons
from gradcast.daily.conversions import ConversionTracker
from gradcast.daily.ingest import PeriodIngestor
from gradcast.errors import InputError, Stopped
from gradcast.learner import Learner
from gradcast.logs import RawPeriod
from gradcast.store.catalog import Catalog
from gradcast.store.history import Event
from gradcast.store.journal import PeriodRecord


def publish_head(catalog: Catalog, is_promoted: bool) -> None:
    """Record the version that was just trained, and serve it if `is_promoted`."""
    if is_promoted:
        catalog.serve_version(catalog.head_version, "update")
    else:
        catalog.add_version_event(catalog.head_version, "candidate")


def record_stop(catalog: Catalog, error: InputError) -> None:
    """Add an event for the error that stopped an update."""
    stopped = next((item for item in sorted(catalog.pending.items()) if item[1].blocked_state == "stopped"), None)
    if isinstance(error, Stopped) and not (stopped and stopped[1].failed_check == error.check):
        catalog.add_event(Event(kind="stop", period=error.period, check=error.check, message=str(error)))
    elif stopped:
        number, period = stopped
        name = catalog.head_version.calendar.format_period(number)
        catalog.add_event(Event(kind="stop", period=name, check=period.failed_check, message=period.failure_message))


def evaluate_candidate(
    ingestor: PeriodIngestor,
    journal: list[PeriodRecord],
    candidate: Learner | None,
    conversions: ConversionTracker | None,
    runtime_options: dict[str, Any],
) -> None:
    """Update the comparison of the candidate, whose journal is `journal`, with the served version."""
    transaction = ingestor.transaction
    if not can_compare(transaction.catalog):
        return

    def read_labeled_rows(record: PeriodRecord) -> RawPeriod:
        raw = transaction.read_rows(record)
        return conversions.apply_labels(raw, record, journal[-1].period_number)[0] if conversions else raw

    scorer = CandidateScorer(transaction, runtime_options, candidate)
    refresh_comparisons(transaction, journal, scorer, read_labeled_rows)
