"""`backtest`: replay a log under several retraining policies."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradcast.backtesting.analysis.columns import sum_attribution_by_column, summarize_column_drift
from gradcast.backtesting.analysis.drift import DriftEstimator
from gradcast.backtesting.analysis.gradients import compute_diagnostics
from gradcast.backtesting.analysis.id_history import IdHistory
from gradcast.backtesting.analysis.importance import ImportanceSampler, create_importance_sampler
from gradcast.backtesting.analysis.staleness import StalenessSamples, summarize_staleness
from gradcast.backtesting.cadence import CadenceRunner, resolve_cadences
from gradcast.backtesting.comparison import PolicyResult, compare_policies, resolve_seed_count, resolve_warmup
from gradcast.backtesting.cost import CostMeter
from gradcast.backtesting.late_labels import summarize_late_labels
from gradcast.backtesting.learner_builder import LearnerBuilder
from gradcast.backtesting.output import CHECKPOINT_DIRECTORY, prepare_output_directory
from gradcast.backtesting.result import BacktestResult
from gradcast.backtesting.run import RunOptions
from gradcast.backtesting.run_metrics import RunMetrics, average_over_seeds
from gradcast.config import Settings
from gradcast.distributed.runtime import create_encoder, create_policy
from gradcast.errors import InputError
from gradcast.evaluation.importance import summarize_importance
from gradcast.evaluation.summary import BacktestSummary, BaselineSummary, PolicySummary
from gradcast.evaluation.verdict import build_verdict, compute_gain, describe_failure
from gradcast.features import FeatureEncoder
from gradcast.logs import Calendar, Data, Log
from gradcast.logs.sources import make_rereadable
from gradcast.logs.time.period_ranges import PeriodSpecs
from gradcast.native.types import Int64Array
from gradcast.plugins import to_import_path
from gradcast.policies import get_policy_class, normalize_policy_name
from gradcast.training.checkpoint import CheckpointStore
from gradcast.training.context import BacktestContext
from gradcast.training.dataset import encode_log
from gradcast.training.executor import ExecutorConfig
from gradcast.training.progress import show_progress_bar

DEFAULT_POLICIES = ("boosted", "lookahead", "iu", "bu-3", "fgd-3", "frozen")
logger = logging.getLogger("gradcast")


def backtest(
    data: Data,
    *,
    policies: Sequence[str | type] | str | type | None = None,
    seeds: int | None = None,
    out: str | Path | None = None,
    save_predictions: bool = False,
    diagnostics: bool = False,
    skip: PeriodSpecs = None,
    jobs: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    config: str | Path | None = None,
    **options: Any,
) -> BacktestResult:
    """Score each policy on every period after warm-up, before it has learned that period.

    Args:
        data: Paths, or Polars, pandas or Arrow tables.
        policies: Policy names or `Policy` subclasses. By default, `DEFAULT_POLICIES`.
        seeds: The number of runs of each policy.
        out: A directory for the results, the report, and the winner's config and model.
            An interrupted backtest resumes from its checkpoints there.
        save_predictions: Keep every prediction, for `result.predictions` and `predictions.parquet`.
        diagnostics: Add the smoothed loss, local regret and forecast error to the summary.
        skip: Periods, or ranges `FIRST..LAST`, to treat as empty.
        jobs: The number of worker processes. By default, chosen from the core count and the log's size.
        ray: The address of a Ray cluster to run the workers on.
        progress: Show progress bars if standard error is a terminal.
        config: A TOML file of settings.
        **options: Settings by name, as on the command line: `time`, `label`, `period`, `warmup`, `model`, …
            `compare_period`, such as `["4h", "1w"]`, also runs the winner at those retraining periods.

    Returns:
        The metrics, the verdict, and the winner as a `Learner`.

    Example:
        >>> import gradcast
        >>> log = gradcast.simulate(periods=4, rows=200)
        >>> result = gradcast.backtest(log, time="time", label="label", policies="iu", model="fm", lr=0.1)
        >>> result.winner, result.summary["scored_rows"]
        ('iu', 600)
    """
    settings = Settings.resolve(config, **options)
    cadences = resolve_cadences(settings)
    policy_names = _resolve_policy_names(policies, settings)
    seed_count = resolve_seed_count(seeds, settings)
    executor_config = ExecutorConfig(jobs, ray)
    if out is not None:
        has_model = not all(get_policy_class(name).sees_future for name in policy_names)
        prepare_output_directory(Path(out), save_predictions, has_model)
    checkpoint_directory = None if out is None else Path(out, CHECKPOINT_DIRECTORY)
    plan = _Plan(
        policy_names,
        cadences,
        seed_count,
        skip,
        save_predictions,
        diagnostics,
        progress,
        executor_config,
        checkpoint_directory,
    )
    with make_rereadable(data) if cadences else nullcontext(data) as readable_data:
        result = _run_backtest(readable_data, settings, plan)
    if out is not None:
        result.save(out)
    CheckpointStore(checkpoint_directory).delete_all()
    return result


@dataclass(frozen=True)
class _Plan:
    """The validated arguments of `backtest` that are not settings."""

    policy_names: list[str]
    cadences: list[str]
    seed_count: int
    skip: PeriodSpecs
    keep_logits: bool
    has_diagnostics: bool
    show_progress: bool
    executor_config: ExecutorConfig
    checkpoint_directory: Path | None


def _run_backtest(data: Data, given_settings: Settings, plan: _Plan) -> BacktestResult:
    cost_meter, progress = CostMeter(), plan.show_progress
    with cost_meter.time_stage("read"), Log(data, given_settings) as log:
        warmup, season = resolve_warmup(log), log.calendar.season
        settings = log.settings.replace(warmup=warmup)
        for name in plan.policy_names:  # raise for invalid settings before any policy runs
            create_policy(settings.replace(policy=name), season)
        encoder = create_encoder(settings)
        learner_builder = LearnerBuilder(log, encoder, plan.skip)
        raw_periods = cost_meter.sample_period(learner_builder.iter_periods(), log.last_period_number)
        dataset = encode_log(log, encoder, progress, raw_periods)
    context = BacktestContext(dataset, warmup, season, settings.label_delay)
    scored_numbers = log.first_period_number + _find_scored_indices(context, settings)
    cadence_runner = CadenceRunner(data, given_settings, log.calendar, context, plan.cadences)
    cadence_runner.check_periods()
    baseline = _score_baseline(context, settings, log.calendar)
    drift, samples = _analyze_dataset(context, len(encoder.fields), settings.group, progress)
    sampler = create_importance_sampler(encoder, drift.association_scores, scored_numbers, sum(dataset.row_counts))

    store = CheckpointStore(plan.checkpoint_directory, dataset.digest)
    recording = RunOptions(plan.keep_logits, samples, learner_builder.replay_index, importance_sampler=sampler)
    arguments = plan.seed_count, progress, plan.executor_config, store, recording, cost_meter
    results = compare_policies(context, settings, plan.policy_names, *arguments)
    failures = [result.build_failure(log.calendar) for result in results if result.has_failed]
    results = [result for result in results if not result.has_failed]
    if not results:
        store.delete_all()
        raise InputError(" ".join(map(describe_failure, failures)))
    # A control does not show how a retrained model goes stale, so IU is run if there are only controls.
    retrained = [result for result in results if not get_policy_class(result.name).is_control]
    if not retrained:
        retrained = compare_policies(context, settings, ["iu"], 1, progress, None, store, RunOptions(False, samples))
        retrained = [result for result in retrained if not result.has_failed]
    best = min(results, key=PolicyResult.compute_rank)
    gate_stops = learner_builder.apply_gate(best.runs[0], dataset)
    learner = None if get_policy_class(best.name).sees_future else learner_builder.build_learner(best)

    summary = BacktestSummary(
        rows=sum(dataset.row_counts),
        scored_rows=sum(dataset.row_counts[warmup:]),
        first=log.calendar.format_period(log.first_period_number),
        last=log.calendar.format_period(log.last_period_number),
        periods=len(dataset),
        warmup=warmup,
        season=season,
        seeds=plan.seed_count,
        winner=best.name if learner else None,
        settings=settings.to_portable_dict() | {"policy": plan.policy_names},
        policies=[_summarize_policy(result, encoder, sampler, log.calendar) for result in results],
        failures=failures,
        gate=gate_stops,
        staleness=[summarize_staleness(result.name, result.runs[0].staleness_losses) for result in retrained],
        fields=summarize_column_drift(drift, encoder),
    )
    if settings.group:
        summary.ndcg_k = settings.ndcg_k
    if settings.label_time:
        summary.late_labels = summarize_late_labels(context, best.settings, best.runs[0].metrics, log.calendar)
    if plan.cadences:
        best_summary = summary.policies[results.index(best)]
        summary.cadence = cadence_runner.run_cadences(
            best, best_summary, progress, plan.executor_config, store.directory
        )
    for result, policy_summary in zip(results, summary.policies, strict=True) if plan.has_diagnostics else ():
        with show_progress_bar(f"diagnostics of {result.name}", len(dataset), progress) as on_progress:
            policy_summary.diagnostics = compute_diagnostics(dataset, result.settings, season, on_progress)
    summary.cost = cost_meter.build_summary(learner)
    _add_verdict(summary, baseline)
    return BacktestResult(summary, results, dataset, learner)


def _find_scored_indices(context: BacktestContext, settings: Settings) -> Int64Array:
    """Return the steps after warm-up that have rows and final labels. Raise InputError if none has any weight."""
    dataset = context.dataset
    indices = np.flatnonzero(dataset.row_counts[context.warmup :]) + context.warmup
    if settings.label_time and len(indices):
        indices = indices[[not dataset[index].is_open for index in indices.tolist()]]
        if not len(indices):
            raise InputError(
                f"every period after warm-up is within --label-window {settings.label_window} of the end of the log, "
                "so none has final labels; give more data, a smaller --warmup or a shorter --label-window"
            )
    if not any(dataset[index].rows.sample_weights.any() for index in indices.tolist()):
        raise InputError("no row after warm-up has any weight, so none can be scored; check --weight and --warmup")
    return indices


def _summarize_policy(
    result: PolicyResult, encoder: FeatureEncoder, sampler: ImportanceSampler, calendar: Calendar
) -> PolicySummary:
    summary = result.build_summary(calendar)
    records, column_groups = result.runs[0].metrics.importance_records, [group.names for group in sampler.groups]
    if importance := summarize_importance(records, column_groups, calendar.format_period):
        summary.importance = importance
    if summary.reliance:
        summary.reliance = sum_attribution_by_column(summary.reliance, encoder)
    return summary


def _resolve_policy_names(policies: Sequence[str | type] | str | type | None, settings: Settings) -> list[str]:
    if not policies:
        policies = settings.policy if "policy" in settings.model_fields_set else _list_default_policies()
    arguments = map(to_import_path, [policies] if isinstance(policies, str | type) else policies)
    return list(dict.fromkeys(normalize_policy_name(name) for argument in arguments for name in argument.split(",")))


def _list_default_policies() -> list[str]:
    """Return DEFAULT_POLICIES, without `boosted` if LightGBM cannot be loaded."""
    from gradcast.policies.boosted.trees import import_lightgbm

    try:
        import_lightgbm()
    except InputError as error:
        logger.warning("Comparing the other default policies, since %s.", error)
        return [name for name in DEFAULT_POLICIES if name != "boosted"]
    return list(DEFAULT_POLICIES)


def _score_baseline(context: BacktestContext, settings: Settings, calendar: Calendar) -> BaselineSummary | None:
    """Score the logged predictions on the rows that the policies are scored on."""
    if not settings.baseline:
        return None
    metrics = RunMetrics(settings)
    for index in range(context.warmup, len(context.dataset)):
        step = context.dataset[index]
        if len(step.positions) and step.baseline is not None:
            metrics.add_period(step, step.baseline)
    if (logloss := metrics.compute_headline("logloss")) is None:
        raise InputError(f'baseline "{settings.baseline}" is empty in every row that is scored after warm-up')
    if logloss == 0:
        raise InputError(f'baseline "{settings.baseline}" equals the label in every row; expected a prediction')
    fields = average_over_seeds([metrics], calendar)
    fields["rows"] = sum(period.rows for period in metrics.periods)
    return BaselineSummary(name=settings.baseline, certain_and_wrong=metrics.certain_and_wrong, **fields)


def _analyze_dataset(
    context: BacktestContext, field_count: int, group_column: str | None, show_progress: bool
) -> tuple[DriftEstimator, StalenessSamples]:
    """Measure drift and draw the staleness samples in one pass over the dataset."""
    id_history = IdHistory()
    drift = DriftEstimator(context.dataset, context.warmup, field_count, group_column)
    samples = StalenessSamples(context.dataset, context.warmup, context.season, field_count)
    with show_progress_bar("measuring drift", len(context.dataset), show_progress) as on_progress:
        for index, step in enumerate(context.dataset):
            if step.period:
                id_history.add_period(index, step.period)
            drift.add_step(index, step, id_history)
            samples.add_step(index, step, id_history)
            on_progress(1)
    return drift, samples


def _add_verdict(summary: BacktestSummary, baseline: BaselineSummary | None) -> None:
    if baseline:
        summary.baseline = baseline
    reference = summary.get_reference()
    for entry in summary.rank_by_logloss():
        entry.gain = None if reference is None or entry is reference else compute_gain(entry, reference)
    summary.verdict = build_verdict(summary)
