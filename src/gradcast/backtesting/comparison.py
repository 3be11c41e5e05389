"""Tune and run several policies on one log."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from gradcast.backtesting.cost import CostMeter
from gradcast.backtesting.run import RunOptions, RunResult, run_in_worker, run_policy
from gradcast.backtesting.run_metrics import average_over_seeds
from gradcast.config import Settings
from gradcast.distributed.runtime import create_policy
from gradcast.errors import InputError
from gradcast.evaluation.descriptions import describe_policy
from gradcast.evaluation.formatting import format_count
from gradcast.evaluation.summary import PolicyFailure, PolicySummary
from gradcast.logs import Calendar, Log
from gradcast.persistence.spill import SpilledValue
from gradcast.persistence.state_file import StateDict
from gradcast.policies import get_policy_class
from gradcast.training.checkpoint import CheckpointStore, RunCheckpoint
from gradcast.training.context import BacktestContext
from gradcast.training.executor import ExecutorConfig, TaskExecutor
from gradcast.training.progress import ProgressCallback, show_progress_bar
from gradcast.training.tuning import create_search, get_tuning_policy, run_searches

logger = logging.getLogger("gradcast")


@dataclass(eq=False)
class PolicyResult:
    """A policy's tuned settings, and its run with each seed."""

    settings: Settings
    runs: list[RunResult] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.settings.policy

    @property
    def train_seconds(self) -> float:
        return float(np.mean([run.train_seconds for run in self.runs]))

    @property
    def has_failed(self) -> bool:
        """Whether a run stopped at NaN or infinite logits. Its metrics are then incomplete."""
        return any(run.failed_period_number is not None for run in self.runs)

    def build_failure(self, calendar: Calendar) -> PolicyFailure:
        number = min(run.failed_period_number for run in self.runs if run.failed_period_number is not None)
        return PolicyFailure(name=self.name, start=calendar.format_period(number))

    def compute_rank(self) -> tuple[bool, bool, bool, float]:
        """Return a sort key; lower is better. A control wins only if no other deployable policy ran."""
        policy_class = get_policy_class(self.name)
        logloss = float(np.mean([run.metrics.compute_headline("logloss") or np.inf for run in self.runs]))
        return self.has_failed, policy_class.sees_future, policy_class.is_control, logloss

    def build_summary(self, calendar: Calendar) -> PolicySummary:
        policy_class = get_policy_class(self.name)
        values = average_over_seeds([run.metrics for run in self.runs], calendar)
        values["description"] = describe_policy(self.name, policy_class.__doc__)
        return PolicySummary(
            name=self.name,
            control=policy_class.is_control,
            sees_future=policy_class.sees_future,
            train_seconds=self.train_seconds,
            rates=self.settings.get_initial_rates().model_dump(),
            **values | dict(self.runs[0].explanation),
        )


def resolve_warmup(log: Log) -> int:
    warmup = log.settings.warmup or max(1, len(log) // 3)
    if warmup >= len(log):
        length = f"{format_count(len(log), 'period')} of {log.settings.period}"
        advice = "a shorter --period" if len(log) == 1 else "a smaller --warmup or a shorter --period"
        raise InputError(
            f"too few periods: the log has {length}, which leaves none to score after a warm-up of {warmup}; "
            f"give more data or {advice}"
        )
    return warmup


def resolve_seed_count(seeds: int | None, settings: Settings) -> int:
    seed_count = settings.protocol_options.seed_count if seeds is None else seeds
    if not 1 <= seed_count <= 1000:
        raise InputError(f"--seeds is {seed_count}; expected 1 to 1000")
    return seed_count


def compare_policies(
    context: BacktestContext,
    settings: Settings,
    policy_names: Sequence[str],
    seed_count: int,
    show_progress: bool,
    executor_config: ExecutorConfig | None,
    store: CheckpointStore,
    options: RunOptions | None = None,
    cost_meter: CostMeter | None = None,
) -> list[PolicyResult]:
    """Return the results in the order of `policy_names`.

    `options` apply to each policy's first seed; the other seeds take only `keep_logits`.
    If they make runs deployable, the first run of the best policy keeps its models.
    """
    if not any(context.dataset.row_counts[context.warmup :]):
        raise InputError("there are no rows to score after warm-up; give more data or a smaller --warmup")
    if not settings.is_tuned and not context.can_tune:
        logger.warning("Warm-up is too short to tune on, so the learning rates are the default ones.")
    cost_meter = cost_meter or CostMeter()
    run_count = len(policy_names) * seed_count
    tuning_policies = {name: get_tuning_policy(context, settings.replace(policy=name)) for name in policy_names}
    tuning_names = list(dict.fromkeys(tuning_policies.values()))
    searches = [create_search(context, settings.replace(policy=name)) for name in tuning_names]
    with TaskExecutor(context, settings, run_count, executor_config) as executor:
        with cost_meter.time_stage("tune"), show_progress_bar("tuning", None, show_progress) as on_progress:
            tuned = run_searches(executor, searches, store, on_progress)
        tuned_by_name = dict(zip(tuning_names, tuned, strict=True))
        results = [PolicyResult(tuned_by_name[tuning_policies[name]].replace(policy=name)) for name in policy_names]
        progress_bar = show_progress_bar("backtesting", run_count * len(context.dataset), show_progress)
        with cost_meter.time_stage("replay"), progress_bar as on_progress:
            _RunScheduler(executor, store, results, seed_count, options or RunOptions(), on_progress).run_all()
    return results


type _RunId = tuple[PolicyResult, int]  # the policy and the index of the seed


@dataclass
class _RunScheduler:
    """Fills in the runs of `results`, skipping checkpointed ones. Only the best policy so far keeps its models."""

    executor: TaskExecutor
    store: CheckpointStore
    results: list[PolicyResult]
    seed_count: int
    options: RunOptions
    on_progress: ProgressCallback
    _runs: dict[_RunId, RunResult] = field(default_factory=dict)
    _spilled_policies: dict[PolicyResult, SpilledValue[StateDict]] = field(default_factory=dict)

    def run_all(self) -> None:
        # The first seed, whose models are kept, runs last, so that a policy never has two runs in memory.
        run_ids = [(result, seed_index) for result in self.results for seed_index in reversed(range(self.seed_count))]
        for run_id in run_ids:
            if state := self.store.read(self._compute_key(run_id)):
                self._add_run(run_id, state)
        if self._runs:
            logger.info("Resuming an interrupted backtest: %d of %d runs were done.", len(self._runs), len(run_ids))
        remaining = [run_id for run_id in run_ids if run_id not in self._runs]
        function = run_in_worker if self.executor.uses_workers else partial(run_policy, on_progress=self.on_progress)
        for index, output in self.executor.map_tasks(function, list(map(self._create_task, remaining))):
            result, _ = run_id = remaining[index]
            run = self._add_run(run_id, output)
            self.store.write(self._compute_key(run_id), run.state_dict(include_models=False))
            if not run.policy:
                RunCheckpoint(self.store, self._compute_key(run_id)).delete()
            elif not self.executor.context.dataset.is_in_memory and len(self._runs) < len(run_ids):
                self._spilled_policies[result] = SpilledValue(run.policy.state())  # the other runs need the memory
                run.policy = None
        winner = min(self.results, key=PolicyResult.compute_rank)
        if self.options.replay_index is not None and not winner.has_failed:
            self._load_winner(winner)

    def _get_arguments(self, run_id: _RunId) -> tuple[Settings, RunOptions]:
        result, seed_index = run_id
        options = RunOptions(self.options.keep_logits) if seed_index else self.options
        return result.settings.replace(seed=result.settings.seed + seed_index), options

    def _compute_key(self, run_id: _RunId) -> str:
        settings, options = self._get_arguments(run_id)
        has_samples = options.staleness_samples is not None
        return self.store.compute_key(settings, options.keep_logits, has_samples, options.replay_index, settings.ndcg_k)

    def _create_task(self, run_id: _RunId) -> tuple[Settings, RunOptions, RunCheckpoint]:
        store = self.store if self.executor.shares_filesystem else CheckpointStore()
        return *self._get_arguments(run_id), RunCheckpoint(store, self._compute_key(run_id))

    def _add_run(self, run_id: _RunId, run: RunResult | StateDict) -> RunResult:
        """Add a finished run. One from a worker or a checkpoint is a state dict, and has not reported its progress."""
        if not isinstance(run, RunResult):
            run = RunResult.from_state_dict(run, self._get_arguments(run_id)[0], self.executor.context.season)
            self.on_progress(run.step_count)
        self._runs[run_id] = run
        result, _ = run_id
        if all((result, seed_index) in self._runs for seed_index in range(self.seed_count)):
            result.runs = [self._runs[result, seed_index] for seed_index in range(self.seed_count)]
        for loser in sorted((other for other in self.results if other.runs), key=PolicyResult.compute_rank)[1:]:
            loser.runs[0].release_models()
            self._spilled_policies.pop(loser, None)
            RunCheckpoint(self.store, self._compute_key((loser, 0))).delete()
        return run

    def _load_winner(self, winner: PolicyResult) -> None:
        run, context = winner.runs[0], self.executor.context
        if winner in self._spilled_policies:
            run.policy = create_policy(winner.settings, context.season)
            run.policy.restore(self._spilled_policies[winner].load())
        elif not run.policy:  # it finished before an interruption: resume from its last checkpoint with models
            self._add_run((winner, 0), run_policy(context, *self._create_task((winner, 0))))
