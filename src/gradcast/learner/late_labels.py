"""Late labels: the learned periods whose `label_window` is still open."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gradcast.engine.objective import compute_probabilities
from gradcast.evaluation.metrics import Metrics, compute_metrics
from gradcast.logs import RawPeriod
from gradcast.native.types import Float32Array
from gradcast.policies.delayed_feedback import DelayedFeedback, KnownFractions
from gradcast.store.fingerprint import Fingerprint
from gradcast.store.journal import PeriodRecord
from gradcast.training.censoring import censor_step
from gradcast.training.dataset import EncodedDataset, PeriodStep

type Evaluator = Callable[[PeriodStep, Float32Array], Metrics]


@dataclass(frozen=True)
class OpenPeriods:
    """A view of a learner that has `label_time`. It is valid until the learner replaces its policy or journal."""

    policy: DelayedFeedback
    journal: list[PeriodRecord]
    history: EncodedDataset | None

    def list_period_numbers(self) -> list[int]:
        """Return the numbers of the open periods that have rows."""
        records = (self.journal[index] for index in self.policy.get_open_indices())
        return [record.period_number for record in records if record.row_count]

    def update_labels(self, raw_period: RawPeriod, is_forced: bool = False) -> bool:
        """Replace the label times of an open period with those of `raw_period`, which has all of its rows.

        It does not take the lock. The served model is retrained when it is next needed.

        Returns:
            False, with nothing changed, if the period is not open or has other rows. Unless `is_forced`, also if the
            positives dated within the period itself differ: the encoder has used those to infer column kinds.
        """
        if raw_period.period_number not in self.list_period_numbers():
            return False
        index = raw_period.period_number - self.journal[0].period_number
        stored = self.policy.load_open_period(index)[0].label_times
        row_keys, label_timestamps = add_row_keys(raw_period).row_ids, raw_period.label_timestamps
        assert stored is not None and row_keys is not None and label_timestamps is not None
        if (label_times := stored.with_label_timestamps(row_keys, label_timestamps)) is None:
            return False
        old_labels, new_labels = (times.get_known_labels(stored.end_timestamp) for times in (stored, label_times))
        if not (is_forced or np.array_equal(old_labels, new_labels)):
            return False
        if not np.array_equal(stored.label_timestamps, label_times.label_timestamps):
            self.policy.set_label_times(index, label_times)
            if self.history is not None:
                self.history.set_label_times(index, label_times)
        return True

    def set_served_logits(self, logits: Float32Array) -> None:
        """With `label_time`, give the period just learned other logits, in input order, for its final metrics."""
        index = len(self.journal) - 1
        self.policy.set_served_logits(index, logits[self.policy.load_open_period(index)[0].order])

    def record_final_metrics(self, now: int) -> None:
        """Replace the estimated metrics of the periods whose windows close at the timestamp `now`."""
        for index in self.policy.get_closing_indices(now):
            period, logits = self.policy.load_open_period(index)
            if logits is not None and self.journal[index].logloss is not None:
                metrics = compute_metrics(period.rows.labels, compute_probabilities(logits), period.rows.sample_weights)
                self.journal[index] = self.journal[index].with_metrics(metrics)


def evaluate_known_labels(
    evaluate: Evaluator, delays: KnownFractions, step: PeriodStep, logits: Float32Array
) -> Metrics:
    """Estimate a period's final metrics from the labels that are known at its end."""
    return evaluate(censor_step(step, delays, logits), logits)


def add_row_keys(raw_period: RawPeriod) -> RawPeriod:
    """With label times, replace `row_ids` with a hash of all but each row's label, by which the row is found again."""
    if raw_period.label_timestamps is None:
        return raw_period
    return replace(raw_period, row_ids=Fingerprint.from_period(raw_period).row_hashes)
