"""Score the candidate, the served version and the baseline on rows that neither version had learned.

For a period that the candidate has learned, its logits are those that were stored just before it did. Pending rows
are scored by the candidate itself.
"""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from gradcast.config import Settings
from gradcast.daily.baseline import BaselinePredictions
from gradcast.daily.feed import ConversionFeed
from gradcast.daily.served_metrics import PeriodScores
from gradcast.daily.stored_labels import StoredLabels, replace_labels
from gradcast.engine.objective import compute_logloss, compute_probabilities
from gradcast.errors import InputError
from gradcast.learner import Learner, load_learner
from gradcast.logs import Data, Log, RawPeriod
from gradcast.logs.label_feed import read_label_feed
from gradcast.logs.label_times import add_label_window
from gradcast.native.types import Float32Array, Float64Array
from gradcast.policies.delayed_feedback import DelayedFeedback
from gradcast.store.catalog import Catalog, Version
from gradcast.store.directory import ModelDirectory
from gradcast.store.fingerprint import Fingerprint
from gradcast.store.history import PairedSums, PeriodComparison
from gradcast.store.journal import PeriodRecord

logger = logging.getLogger("gradcast")
MAX_COMPARED_PERIODS = 14


class CandidateScorer:
    """Loads each of the two versions only if a period needs it.

    Args:
        directory: A directory that has a candidate and a trained served version.
        runtime_options: For `load_learner`.
        candidate: The candidate's learner, if it is in memory already.
    """

    def __init__(
        self, directory: ModelDirectory, runtime_options: dict[str, Any], candidate: Learner | None = None
    ) -> None:
        self._directory = directory
        self._runtime_options = runtime_options
        self._candidate = candidate

    @cached_property
    def served(self) -> Learner:
        return load_learner(self._directory, self._directory.catalog.served_version, **self._runtime_options)

    @cached_property
    def candidate(self) -> Learner:
        head = self._directory.catalog.head_version
        return self._candidate or load_learner(self._directory, head, **self._runtime_options)

    def compare_period(self, raw: RawPeriod, digest: int, now: int | None = None) -> PeriodComparison | None:
        """Return None if no row has an out-of-sample prediction of the candidate that differs from the served one.

        With `label_time`, the labels are those known at the timestamp `now`, by default the candidate's.
        """
        head = self._directory.catalog.head_version
        is_learned = raw.period_number <= _get_last_number(head)
        candidate = self._read_stored_predictions(raw) if is_learned else _predict_period(self.candidate, raw)
        if np.isnan(candidate).all():
            return None
        served = _predict_period(self.served, raw)
        is_first_period = raw.period_number == _get_last_number(self._directory.catalog.served_version) + 1
        if is_learned and is_first_period and not (np.abs(candidate - served) > 1e-7).any():
            return None  # the candidate started from the served version
        baseline = raw.baseline
        if baseline is None and (stored := BaselinePredictions.read(self._directory, raw.period_number)):
            baseline = stored.align_to(Fingerprint.from_period(raw).impression_hashes)
        known_fractions = self._compute_known_fractions(raw, now)
        candidate, served = candidate * known_fractions, served * known_fractions
        baseline = None if baseline is None else baseline * known_fractions
        weights = np.ones_like(raw.labels) if raw.sample_weights is None else raw.sample_weights
        if not (served_sums := compute_paired_sums(raw.labels, weights, candidate, served)):
            return None
        in_sample = None
        if raw.period_number == _get_last_number(head):
            predictions = _predict_period(self.candidate, raw) * known_fractions
            in_sample = compute_paired_sums(raw.labels, weights, predictions, served)
        return PeriodComparison(
            in_sample=in_sample,
            in_sample_number=head.number if in_sample else None,
            digest=digest,
            candidate_number=None if is_learned else head.number,
            is_open=bool(known_fractions.min() < 1 - 1e-9),
            served=served_sums,
            baseline=None if baseline is None else compute_paired_sums(raw.labels, weights, candidate, baseline),
        )

    def _compute_known_fractions(self, raw: RawPeriod, now: int | None) -> Float64Array:
        """Return the probability that a row's positive is known. Times a prediction, that is the label's mean."""
        if raw.timestamps is None or not isinstance(policy := self.candidate.policy, DelayedFeedback):
            return np.ones(len(raw))
        # Wrong conversions distort the candidate's delays along with its predictions, which would hide the harm.
        served = self.served.policy
        has_closed_period = isinstance(served, DelayedFeedback) and len(served.open_periods) < len(self.served.journal)
        is_comparable = has_closed_period and served.settings.label_window == policy.settings.label_window
        delays = (cast(DelayedFeedback, served) if is_comparable else policy).estimate_delays()
        return delays.compute_known_fractions(raw.timestamps, now or policy.now)

    def _read_stored_predictions(self, raw: RawPeriod) -> Float64Array:
        """Return NaN for a row that arrived after its period was first learned."""
        probabilities = np.full(len(raw), np.nan)
        if scores := PeriodScores.read(self._directory, raw.period_number):
            indices, logits = scores.match_rows(raw)
            probabilities[indices] = compute_probabilities(logits)
        return probabilities


def can_compare(catalog: Catalog) -> bool:
    served = catalog.served_version
    has_candidate = catalog.candidate_number is not None
    return has_candidate and served.is_trained and served.has_compatible_periods(catalog.head_version)


def refresh_comparisons(
    directory: ModelDirectory,
    journal: list[PeriodRecord],
    scorer: CandidateScorer,
    read_rows: Callable[[PeriodRecord], RawPeriod],
) -> None:
    """Bring `catalog.comparisons` up to date with the candidate's `journal` and the pending periods."""
    catalog = directory.catalog
    head = catalog.head_version
    comparisons = {}
    for record in _list_comparable_records(catalog, journal)[-MAX_COMPARED_PERIODS:]:
        number = record.period_number
        comparison = catalog.comparisons.get(number)
        candidate_number = head.number if number > _get_last_number(head) else None
        label_horizon = min(record.closing_period_number or 0, _get_last_number(head))
        digest = (record.digest + (record.label_digest or 0) + label_horizon) % 2**64
        is_stale = not comparison or comparison.digest != digest or comparison.candidate_number != candidate_number
        if comparison and number == _get_last_number(head):
            is_stale |= comparison.in_sample_number != head.number
        if is_stale and directory.has_rows(record):
            try:
                comparison = scorer.compare_period(read_rows(record), digest)
            except InputError as error:  # such as a damaged served version, which must not stop the learning
                logger.warning("The candidate is not evaluated on %s: %s", head.calendar.format_period(number), error)
                comparison = None
        if comparison:
            comparisons[number] = comparison
    catalog.comparisons = comparisons


def _list_comparable_records(catalog: Catalog, journal: list[PeriodRecord]) -> list[PeriodRecord]:
    """Return the non-empty periods after the served version, in order. Blocked rows are suspect, so are omitted."""
    head = catalog.head_version
    last_served = _get_last_number(catalog.served_version)
    last_excluded = max(last_served, catalog.last_undone_number or last_served)
    records = [record for record in journal if record.period_number > last_excluded]
    if not head.settings.get("label_time"):  # otherwise it is unknown up to when a pending period has its labels
        pending = (period.record for _, period in sorted(catalog.pending.items()) if not period.blocked_state)
        records += [record for record in pending if record.period_number > max(_get_last_number(head), last_served)]
    return [record for record in records if record.row_count]


def compare_on_data(
    directory: ModelDirectory, data: Data, labels: Data | None, runtime_options: dict[str, Any]
) -> dict[int, PeriodComparison]:
    """Compare the candidate itself with the served version on the rows of `data` that are later than both.

    The rows take the conversions of `labels` and of the stored feeds.
    """
    catalog = directory.catalog
    if not can_compare(catalog):
        raise InputError(f"{directory.path} has no candidate to compare with a served version; omit the rows")
    scorer = CandidateScorer(directory, runtime_options)
    last_number = max(map(_get_last_number, (catalog.head_version, catalog.served_version)))
    settings = scorer.candidate.settings.replace(negative_rate=catalog.get_next_settings()["negative_rate"])
    settings = settings.replace(group=None, slice=(), learned_kinds=scorer.candidate.encoder.reader_kinds)
    feed = StoredLabels(directory).feed if settings.label_time else None
    if labels is not None:
        new_feed = read_label_feed(labels, settings)
        assert feed is not None
        feed.add_conversions(new_feed)
    comparisons = {}
    with _open_evaluation_log(data, settings, catalog.get_next_settings().get("baseline"), last_number + 1) as log:
        log.transform_period = partial(_join_feed, feed) if feed else None
        label_timestamp = _find_latest_timestamp(log) if settings.label_time else None
        for raw in log.iter_periods():
            if len(raw) and raw.period_number > last_number:
                scorer.candidate.encoder.require_columns(list(raw.features.columns))
                comparisons[raw.period_number] = scorer.compare_period(raw, 0, label_timestamp)
    if not any(comparisons.values()):
        last_name = catalog.head_version.calendar.format_period(last_number)
        raise InputError(f"the candidate has learned through {last_name}; pass labeled rows of a later period")
    return {number: comparison for number, comparison in comparisons.items() if comparison}


def _open_evaluation_log(data: Data, settings: Settings, baseline: str | None, first_number: int) -> Log:
    """Open `data` with its `baseline` column if that can be read, and otherwise without it."""
    if baseline:
        try:
            ignore = tuple(name for name in settings.ignore if name != baseline)
            return Log(data, settings.replace(baseline=baseline, ignore=ignore), first_number)
        except InputError as error:
            log = Log(data, settings.replace(baseline=None, ignore=(*ignore, baseline)), first_number)
            logger.warning("The candidate is not compared with --baseline: %s", error)
            return log
    return Log(data, settings, first_number)


def _join_feed(feed: ConversionFeed, raw: RawPeriod) -> RawPeriod:
    assert raw.label_timestamps is not None
    return replace_labels(raw, np.minimum(raw.label_timestamps, feed.match_rows(raw)))


def _find_latest_timestamp(log: Log) -> int:
    """Return the time just after the last row or conversion of `log`, up to which its labels are taken as known."""
    latest, has_positives = [], False
    for raw in filter(len, log.iter_periods()):
        assert raw.timestamps is not None and raw.label_timestamps is not None
        latest.append(raw.label_timestamps.max(where=raw.labels > 0, initial=raw.timestamps.max()))
        has_positives |= bool(raw.labels.any())
    if not has_positives:
        raise InputError(f'no row has a time in "{log.settings.label_time}"; pass their conversions with --labels')
    if log.is_date_only and not log.calendar.is_numbered:  # the last date is complete
        return int(add_label_window(np.array([max(latest)]), log.settings.replace(label_window="1d"))[0])
    return int(max(latest)) + 1


def compute_paired_sums(
    labels: Float32Array, weights: Float32Array, candidate: Float64Array, reference: Float64Array
) -> PairedSums | None:
    """Return the sums over the rows for which neither probability is NaN, or None if those have no weight."""
    is_scored = ~np.isnan(candidate + reference)
    labels, candidate, reference = labels[is_scored], candidate[is_scored], reference[is_scored]
    row_weights = weights[is_scored].astype(np.float64)
    if not row_weights.any():
        return None
    candidate_losses, reference_losses = compute_logloss(labels, candidate), compute_logloss(labels, reference)
    differences = reference_losses - candidate_losses
    deviations = row_weights * (differences - np.average(differences, weights=row_weights))
    return PairedSums(
        row_count=len(labels),
        positive_count=int(np.count_nonzero(labels)),
        weight=row_weights.sum(),
        positives=(row_weights * labels).sum(),
        candidate_loss=(row_weights * candidate_losses).sum(),
        reference_loss=(row_weights * reference_losses).sum(),
        candidate_predicted=(row_weights * candidate).sum(),
        reference_predicted=(row_weights * reference).sum(),
        squared_deviation=np.square(deviations).sum(),
    )


def _predict_period(learner: Learner, raw: RawPeriod) -> Float64Array:
    assert learner.last_period_number is not None
    horizon = max(raw.period_number - learner.last_period_number - 1, 0) if learner.policy.can_expire else 0
    return learner.predict_columns(learner.drop_ignored_columns(raw).columns, len(raw), horizon)


def _get_last_number(version: Version) -> int:
    assert version.last_period_number is not None
    return version.last_period_number
