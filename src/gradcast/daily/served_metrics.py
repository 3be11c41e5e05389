"""Keep each period's metrics those of the model that was served in it, although replays train other models.

A period's logits are stored when it is first learned, so that restated labels are evaluated against them.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gradcast.daily.row_matching import match_hashes
from gradcast.engine.objective import compute_probabilities
from gradcast.evaluation.metrics import Metrics, compute_metrics
from gradcast.learner import Learner, evaluate_step
from gradcast.logs import RawPeriod
from gradcast.native.types import Float32Array, Int64Array, UInt64Array
from gradcast.store.catalog import format_scores_file_name
from gradcast.store.directory import ModelDirectory, Transaction
from gradcast.store.fingerprint import Fingerprint
from gradcast.store.journal import METRIC_NAMES, PeriodRecord
from gradcast.training.dataset import PeriodStep


@dataclass(frozen=True)
class PeriodScores:
    """One model's logits for the rows of a period. The field names are the keys of a scores file."""

    columns: list[str]  # those that `impression_hashes` covers
    impression_hashes: UInt64Array  # (row_count,)
    logits: Float32Array  # (row_count,)

    @classmethod
    def from_logits(cls, raw: RawPeriod, logits: Float32Array) -> Self:
        fingerprint = Fingerprint.from_period(raw)
        return cls(list(fingerprint.non_null_counts), fingerprint.impression_hashes, logits)

    @classmethod
    def read(cls, directory: ModelDirectory, period_number: int) -> Self | None:
        state = directory.read_file(format_scores_file_name(period_number))
        return cls(**state) if state else None

    def match_rows(self, raw: RawPeriod) -> tuple[Int64Array, Float32Array]:
        """Return the indices of the rows of `raw` that have a stored logit, and those logits."""
        hashes = Fingerprint.from_period(raw, tuple(self.columns)).impression_hashes
        stored_indices, indices = match_hashes(self.impression_hashes, hashes)
        return indices, self.logits[stored_indices]

    def evaluate_logits(self, raw: RawPeriod, replay_logits: Float32Array) -> Metrics:
        """Return the metrics of the stored logits on the labels of `raw`, or none if no row of `raw` has one.

        A late row has no stored logit. It is included only if `replay_logits` are from the same model.
        """
        indices, logits = self.match_rows(raw)
        if not len(indices):
            return {}
        if np.array_equal(logits, replay_logits[indices]):
            logits, indices = replay_logits, np.arange(len(raw))
        weights = np.ones_like(raw.labels) if raw.sample_weights is None else raw.sample_weights
        return compute_metrics(raw.labels[indices], compute_probabilities(logits), weights[indices])


class ServedMetrics:
    """Corrects the journal of one update. Pass `evaluate_step` to `learn_period`, then call `apply_to_journal`."""

    def __init__(self, transaction: Transaction, journal: list[PeriodRecord]) -> None:
        self._transaction = transaction
        self._learned = {record.period_number: record for record in journal}
        self._live_scores: dict[int, PeriodScores] = {}  # by period number
        self._step_logits: Float32Array | None = None  # of the last step, in the order of its `positions`

    def score_live_period(self, served_learner: Learner, raw: RawPeriod) -> None:
        """Score the period after the served version's last one, before a replay replaces that version."""
        logits = served_learner.compute_logits(raw.columns, len(raw))
        self._live_scores[raw.period_number] = PeriodScores.from_logits(raw, logits)

    def read_served_logits(self, raw: RawPeriod) -> Float32Array | None:
        """Return the logit that each row of `raw` was served, or None unless all of them are stored."""
        if not (scores := PeriodScores.read(self._transaction, raw.period_number)):
            return None
        indices, logits = scores.match_rows(raw)
        return logits[np.argsort(indices)] if len(indices) == len(raw) else None

    def evaluate_step(self, step: PeriodStep, logits: Float32Array) -> Metrics:
        self._step_logits = logits
        return evaluate_step(step, logits)

    def apply_to_journal(
        self, journal: list[PeriodRecord], record: PeriodRecord, raw: RawPeriod, step: PeriodStep
    ) -> None:
        """Replace the metrics of `journal[-1]`, which was just learned from `record`, with the served model's."""
        step_logits, self._step_logits = self._step_logits, None
        metrics = _get_metrics(record)  # a replayed or undone record has its metrics already
        if not metrics and self._learned and step_logits is not None:
            logits = np.empty_like(step_logits)
            logits[np.argsort(raw.row_indices)] = step_logits[np.argsort(step.positions)]
            metrics = self._evaluate_served_model(journal, raw, logits)
        if metrics:
            journal[-1] = replace(journal[-1], **metrics)  # type: ignore[arg-type]

    def _evaluate_served_model(self, journal: list[PeriodRecord], raw: RawPeriod, logits: Float32Array) -> Metrics:
        """Return the metrics of new or restated rows, or none if `logits` are those of the served model."""
        file_name = format_scores_file_name(raw.period_number)
        learned = self._learned.get(raw.period_number)
        learned_metrics = _get_metrics(learned)
        scores = PeriodScores.read(self._transaction, raw.period_number) or self._live_scores.get(raw.period_number)
        # The first history that a directory learned has no scores files. Its metrics hold only for its labels.
        has_same_labels = learned and learned.positive_count == journal[-1].positive_count
        if not scores and learned_metrics and has_same_labels and self._has_changed(journal[:-1]):
            return learned_metrics
        if file_name not in self._transaction.catalog.checksums:
            self._transaction.write_file(file_name, vars(scores or PeriodScores.from_logits(raw, logits)))
        if raw.label_timestamps is not None:  # the learner evaluates the period again when its window closes
            return {}
        metrics = (scores.evaluate_logits(raw, logits) or learned_metrics) if scores else {}
        return {name: metrics.get(name) for name in METRIC_NAMES} if metrics else {}

    def _has_changed(self, journal: list[PeriodRecord]) -> bool:
        return [record.digest for record in journal] != [old.digest for old in self._learned.values()][: len(journal)]


def _get_metrics(record: PeriodRecord | None) -> Metrics:
    return {name: getattr(record, name) for name in METRIC_NAMES} if record and record.logloss is not None else {}
