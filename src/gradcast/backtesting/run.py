"""A run: one policy with one seed, over the whole log."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, cast

import numpy as np

from gradcast.backtesting.analysis.importance import ImportanceSampler
from gradcast.backtesting.analysis.staleness import StalenessLosses, StalenessSamples
from gradcast.backtesting.run_metrics import RunMetrics
from gradcast.config import Settings
from gradcast.distributed.runtime import create_policy
from gradcast.engine.objective import compute_probabilities
from gradcast.evaluation.metrics import Metrics
from gradcast.learner import evaluate_known_labels, evaluate_step
from gradcast.native.types import Float32Array
from gradcast.persistence.spill import SpilledValue
from gradcast.persistence.state_file import StateDict
from gradcast.policies import Policy, create_local_policy
from gradcast.policies.delayed_feedback import DelayedFeedback
from gradcast.sparse import sample_period
from gradcast.training.checkpoint import RunCheckpoint
from gradcast.training.context import BacktestContext
from gradcast.training.dataset import PeriodStep
from gradcast.training.progress import ProgressCallback, ignore_progress
from gradcast.training.progressive_validation import ProgressiveValidator
from gradcast.training.subsampling import subsample_steps

_KERNEL_WARMUP_STEPS, _KERNEL_WARMUP_ROWS = 10, 500


class _NonFiniteLogitsError(Exception):
    """Ends a run whose policy has diverged."""

    def __init__(self, period_number: int) -> None:
        self.period_number = period_number


@dataclass(frozen=True)
class RunOptions:
    """What a run records in addition to its metrics."""

    keep_logits: bool = False
    staleness_samples: StalenessSamples | None = None
    # Set if the run may be deployed. It then scores warm-up for the journal, keeps its policy,
    # and spills the policy's state before the step with this index.
    replay_index: int | None = None
    importance_sampler: ImportanceSampler | None = None


@dataclass
class RunResult:
    metrics: RunMetrics
    step_count: int = 0  # completed so far
    train_seconds: float = 0.0
    logits: list[Float32Array] = field(default_factory=list)  # by scored step, with `keep_logits`
    warmup_metrics: list[Metrics] = field(default_factory=list)  # by step
    estimated_metrics: list[Metrics] = field(default_factory=list)  # by step, with `label_time`: what the gate saw
    explanation: Mapping[str, Any] = field(default_factory=dict)
    staleness_losses: StalenessLosses = field(default_factory=dict)
    failed_period_number: int | None = None  # the run stopped at this period's NaN or infinite logits
    policy: Policy | None = None  # this and `replay_state` are kept while the run may be the winner
    replay_state: SpilledValue[StateDict] | None = None

    def release_models(self) -> None:
        self.policy = self.replay_state = None

    def state_dict(self, include_models: bool) -> StateDict:
        return {
            "metrics": self.metrics.state_dict(),
            "progress": [self.step_count, self.train_seconds],
            "records": [self.logits, self.warmup_metrics, self.estimated_metrics, self.explanation],
            "staleness": [[*key, loss] for key, loss in self.staleness_losses.items()],
            "failed_period_number": self.failed_period_number,
            "policy": self.policy.state() if include_models and self.policy else None,
            "replay_state": self.replay_state.load() if include_models and self.replay_state else None,
        }

    @classmethod
    def from_state_dict(cls, state: StateDict, settings: Settings, season: int) -> Self:
        run = cls(RunMetrics(settings), *state["progress"], *state["records"])
        run.metrics.load_state_dict(state["metrics"])
        run.staleness_losses = {(period_number, age): loss for period_number, age, loss in state["staleness"]}
        run.failed_period_number = state["failed_period_number"]
        if state["replay_state"] is not None:
            run.replay_state = SpilledValue(state["replay_state"])
        if state["policy"] is not None:
            run.policy = create_policy(settings, season)
            run.policy.restore(state["policy"])
        return run


def run_policy(
    context: BacktestContext,
    settings: Settings,
    options: RunOptions,
    checkpoint: RunCheckpoint,
    on_progress: ProgressCallback = ignore_progress,
) -> RunResult:
    """Run the policy of `settings` over the dataset, resuming from `checkpoint` if it was written."""
    _warm_up_kernels(context, settings)
    state = checkpoint.read()
    run = RunResult.from_state_dict(state, settings, context.season) if state else RunResult(RunMetrics(settings))
    del state
    run.policy = run.policy or create_policy(settings, context.season)
    try:
        _run_remaining_steps(run, run.policy, context, options, checkpoint, on_progress)
        run.explanation = run.policy.get_explanation()
    except _NonFiniteLogitsError as error:
        run.failed_period_number = error.period_number
        on_progress(len(context.dataset) - run.step_count)
        run.step_count = len(context.dataset)
    if options.replay_index is None or run.failed_period_number is not None:
        run.release_models()
    return run


def _run_remaining_steps(
    run: RunResult,
    policy: Policy,
    context: BacktestContext,
    options: RunOptions,
    checkpoint: RunCheckpoint,
    on_progress: ProgressCallback,
) -> None:
    validator = ProgressiveValidator(policy, run.train_seconds)
    is_deployable, first_index = options.replay_index is not None, run.step_count
    on_progress(first_index)
    for index in range(first_index, len(context.dataset)):
        if index > first_index and checkpoint.is_due:
            checkpoint.write(run.state_dict(include_models=True))
        if index == options.replay_index:
            run.replay_state = SpilledValue(policy.state())
        step = context.dataset[index]
        evaluate: Callable[[PeriodStep, Float32Array], Metrics | None] | None = _score_warmup if is_deployable else None
        if index >= context.warmup:
            evaluate = partial(_record_scores, run, policy, options)
        if evaluate and is_deployable and policy.settings.label_time and not policy.sees_future:
            run.estimated_metrics.append({})  # it stays empty if the step has no rows
            evaluate = partial(_record_estimated_metrics, run, cast(DelayedFeedback, policy), evaluate)
        metrics = validator.score_then_learn(step, evaluate)
        if index < context.warmup:
            run.warmup_metrics.append(metrics or {})
        run.step_count, run.train_seconds = index + 1, validator.train_seconds
        on_progress(1)
    # No period scores the last update, yet that model is the one that would be deployed.
    last_step = context.dataset[len(context.dataset) - 1]
    if last_step.period and len(last_step.period.rows):
        _check_logits(policy.compute_logits(sample_period(last_step.period.rows)), last_step.period_number + 1)


def run_in_worker(context: BacktestContext, *task: Any) -> StateDict:
    return run_policy(context, *task).state_dict(include_models=True)


def _check_logits(logits: Float32Array, period_number: int) -> None:
    if not np.isfinite(logits).all():
        raise _NonFiniteLogitsError(period_number)


def _score_warmup(step: PeriodStep, logits: Float32Array) -> Metrics:
    _check_logits(logits, step.period_number)
    return evaluate_step(step, logits)


def _record_estimated_metrics[Result](
    run: RunResult,
    policy: DelayedFeedback,
    evaluate: Callable[[PeriodStep, Float32Array], Result],
    step: PeriodStep,
    logits: Float32Array,
) -> Result:
    result = evaluate(step, logits)
    run.estimated_metrics[-1] = evaluate_known_labels(evaluate_step, policy.estimate_delays(), step, logits)
    return result


def _record_scores(run: RunResult, policy: Policy, options: RunOptions, step: PeriodStep, logits: Float32Array) -> None:
    _check_logits(logits, step.period_number)
    run.metrics.add_period(step, compute_probabilities(logits), policy.get_lag_weights())
    if options.staleness_samples and not (policy.is_control or step.is_open):
        run.staleness_losses |= options.staleness_samples.compute_losses(step.period_number, policy)
    if options.importance_sampler and not (policy.is_control or step.is_open):
        run.metrics.importance_records += options.importance_sampler.measure_step(step, policy)
    if options.keep_logits:
        run.logits.append(logits)


def _warm_up_kernels(context: BacktestContext, settings: Settings) -> None:
    """Train on a few rows, so that loading the kernels is not counted in the first policy's training time."""
    dataset = context.dataset
    if dataset.is_in_memory:  # in a larger run, the loading time is negligible
        step_count = min(_KERNEL_WARMUP_STEPS, len(dataset))
        steps = subsample_steps(dataset, step_count, _KERNEL_WARMUP_ROWS / max(*dataset.row_counts[:step_count], 1))
        ProgressiveValidator(create_local_policy(settings.replace(max_steps=1), context.season)).learn_steps(steps)
