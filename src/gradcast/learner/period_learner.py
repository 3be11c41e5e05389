"""Learn one period at a time, as a backtest does, and export the state that results."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from gradcast.config import Settings
from gradcast.distributed.runtime import create_encoder, create_policy
from gradcast.engine.objective import compute_probabilities
from gradcast.errors import InputError
from gradcast.evaluation.metrics import Metrics, compute_metrics
from gradcast.features import FeatureEncoderState
from gradcast.learner.late_labels import Evaluator, OpenPeriods, add_row_keys, evaluate_known_labels
from gradcast.logs import Calendar, RawPeriod
from gradcast.native.types import Float32Array
from gradcast.persistence.spill import SpilledValue
from gradcast.persistence.state_file import StateDict
from gradcast.policies import get_policy_class, normalize_policy_name
from gradcast.policies.delayed_feedback import DelayedFeedback
from gradcast.store.catalog import SourceDigests
from gradcast.store.journal import PeriodRecord, append_record, journal_from_table, journal_to_table
from gradcast.store.unknown_shares import measure_unknown_shares, record_unknown_shares
from gradcast.training.censoring import censor_step, count_known_positives, get_label_times
from gradcast.training.context import BacktestContext
from gradcast.training.dataset import EncodedDataset, PeriodStep
from gradcast.training.progressive_validation import ProgressiveValidator
from gradcast.training.tuning import tune_settings

logger = logging.getLogger("gradcast")
MIN_TUNING_PERIODS = 5  # non-empty periods, unless `warmup` is set


@dataclass(frozen=True)
class ReplayCheckpoint:
    """An earlier state and the rows since, from which the daily job retrains when late rows arrive."""

    period_count: int  # periods that the state has seen
    encoder_state: SpilledValue[FeatureEncoderState]
    policy_state: SpilledValue[StateDict]
    raw_periods: list[SpilledValue[RawPeriod]]
    source_digests: SourceDigests


class PeriodLearner:
    """An encoder, a policy and the journal of their periods. `Learner` adds a lock and the public API."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings.replace(policy=normalize_policy_name(settings.policy))
        if get_policy_class(self.settings.policy).sees_future:
            raise InputError(f"the policy `{self.settings.policy}` sees the future, so it can only be backtested")
        self.encoder = create_encoder(self.settings)
        self.policy = create_policy(self.settings, self.calendar.season)
        self.rows_learned = 0
        self.history = None if self.settings.is_tuned else EncodedDataset()  # kept until the rates are tuned
        self.journal: list[PeriodRecord] = []  # one record per period, from the first
        self.replay_checkpoint: ReplayCheckpoint | None = None  # set on a backtest's winner until it learns more

    @property
    def calendar(self) -> Calendar:
        return Calendar(self.settings)

    @property
    def last_period_number(self) -> int | None:
        return self.journal[-1].period_number if self.journal else None

    @property
    def open_periods(self) -> OpenPeriods:
        """Only with `label_time`."""
        return OpenPeriods(cast(DelayedFeedback, self.policy), self.journal, self.history)

    def override_settings(self, **changes: Any) -> None:
        """Change settings that nothing learned so far depends on, such as those of a column not yet seen."""
        self.settings = self.encoder.settings = self.settings.replace(**changes)
        self.encoder.pending_periods = list(map(self.drop_ignored_columns, self.encoder.pending_periods))

    def drop_ignored_columns(self, raw_period: RawPeriod) -> RawPeriod:
        """Apply `ignore` to rows that were read before the setting changed."""
        names = [name for name in raw_period.features.columns if name not in self.settings.ignore]
        if len(names) == len(raw_period.features.columns):
            return raw_period
        return replace(raw_period, features=raw_period.features.select_columns(names))

    def learn_period(
        self,
        raw_period: RawPeriod,
        record: PeriodRecord | None = None,
        evaluate: Evaluator | None = None,
        is_scored: bool = True,
    ) -> PeriodStep:
        """Score and learn a period later than all before it. Call `tune_if_ready` after the last available one.

        Neither takes the lock. `evaluate` replaces `evaluate_step`. With `label_time`, the step that it receives
        and the returned one have only the labels that are known at the end of the period. Unless `is_scored`, the
        journal keeps the metrics of `record`, which with `label_time` saves a pass over the open periods.
        """
        if self.last_period_number is not None and raw_period.period_number > self.last_period_number + 1:
            copy.deepcopy(self.encoder).add_period(raw_period)  # raise any error before the gap is learned as empty
            for period_number in range(self.last_period_number + 1, raw_period.period_number):
                self.learn_period(RawPeriod.empty(period_number))
        record = record or PeriodRecord.from_period(raw_period)
        unknown_shares = measure_unknown_shares(self.encoder, raw_period)
        step = PeriodStep.from_raw_period(self.drop_ignored_columns(add_row_keys(raw_period)), self.encoder)
        evaluate = (evaluate or evaluate_step) if self.rows_learned and is_scored else None
        known_step = step
        if self.settings.label_time:
            delays = self.open_periods.policy.estimate_delays()
            known_step, record = censor_step(step, delays), replace(record, positive_count=count_known_positives(step))
            evaluate = evaluate and partial(evaluate_known_labels, evaluate, delays)
            self.open_periods.record_final_metrics(get_label_times(step).end_timestamp)
        metrics = ProgressiveValidator(self.policy).score_then_learn(step, evaluate)
        self.rows_learned += len(step.period.rows) if step.period else 0
        append_record(self.journal, record.with_metrics(metrics or {}) if is_scored else record, raw_period)
        record_unknown_shares(self.journal, unknown_shares)
        self.replay_checkpoint = None
        if self.history is not None:
            self.history.append(replace(step))  # a shallow copy, without the cached `rows`
            if len(self.history) == self.settings.warmup:
                self.tune_if_ready()
        return known_step

    def _check_learned(self, record: PeriodRecord) -> None:
        """Raise an InputError unless the journal has the same rows for the record's period."""
        index = record.period_number - self.journal[0].period_number
        if index < 0 or self.journal[index].digest != record.digest:
            last_name = self.calendar.format_period(self.journal[-1].period_number)
            raise InputError(
                f"the model has learned through {last_name}, but not from these rows of "
                f"{self.calendar.format_period(record.period_number)}; pass only later periods, "
                "or use `gradcast.update` on a model directory, which accepts late rows"
            )

    def _restate_labels(self, raw_period: RawPeriod, record: PeriodRecord) -> None:
        """Take the label times of a learned period, or warn if its window has closed and they differ."""
        if not self.settings.label_time:
            return
        index = record.period_number - self.journal[0].period_number
        learned, count = self.journal[index], record.known_positive_count
        if self.open_periods.update_labels(raw_period, is_forced=True):
            self.journal[index] = replace(learned, known_positive_count=count, label_digest=None)
            self.replay_checkpoint = None
        elif count is not None and count > (learned.known_positive_count or 0):
            logger.warning(
                "Ignored %d new positives of %s, whose --label-window has closed; `gradcast.update` can relearn it.",
                count - (learned.known_positive_count or 0),
                self.calendar.format_period(record.period_number),
            )

    def tune_if_ready(self) -> None:
        """If the rates are untuned and the history is long enough, tune on it and retrain from scratch."""
        if self.history is None:
            return
        warmup, season = self.settings.warmup or len(self.history), self.calendar.season
        context = BacktestContext(self.history, len(self.history), season, self.settings.label_delay)
        nonempty_count = sum(map(bool, self.history.row_counts))
        has_enough_periods = nonempty_count >= MIN_TUNING_PERIODS + 2 * context.label_delay and context.can_tune
        if not (len(self.history) >= warmup if self.settings.warmup else has_enough_periods):
            logger.warning("Too few periods to tune on yet (%d): using the default learning rates.", nonempty_count)
            return
        logger.info("Tuning the learning rates on %d periods.", warmup)
        self.settings = tune_settings(self.history, warmup, self.settings.replace(warmup=warmup), season)
        untuned_policy = self.open_periods.policy
        self.policy = ProgressiveValidator(create_policy(self.settings, season)).learn_steps(self.history)
        for index in untuned_policy.get_open_indices() if self.settings.label_time else ():
            self.open_periods.policy.set_served_logits(index, untuned_policy.load_open_period(index)[1])
        self.history = None

    def state_dict(self) -> StateDict:
        return self._build_state(self.journal, self.encoder.state_dict(), self.policy.state())

    def _build_state(self, journal: list[PeriodRecord], encoder_state: Any, policy_state: Any) -> StateDict:
        """The keys are the stored format. A replay checkpoint passes both states as `SpilledValue`s."""
        return {
            "settings": self.settings.to_portable_dict(),
            "through": journal[-1].period_number if journal else None,
            "rows_learned": count_learned_rows(journal, self.settings.label_delay),
            "features": encoder_state,
            "policy": policy_state,
            "history": [step.state_dict() for step in self.history or ()],
            "journal": journal_to_table(journal),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows_learned = state["rows_learned"]
        self.journal = journal_from_table(state["journal"])
        self.encoder.load_state_dict(state["features"])
        self.policy.restore(state["policy"])
        if self.history is not None:
            for step_state in state["history"]:
                self.history.append(PeriodStep.from_state_dict(step_state))


def evaluate_step(step: PeriodStep, logits: Float32Array) -> Metrics:
    """Return the metrics that the journal records for a period."""
    return compute_metrics(step.rows.labels, compute_probabilities(logits), step.rows.sample_weights)


def count_learned_rows(journal: list[PeriodRecord], label_delay: int) -> int:
    """Count the rows of `journal` whose labels are known: all but those of the last `label_delay` periods."""
    return sum(record.row_count for record in journal[: max(len(journal) - label_delay, 0)])
