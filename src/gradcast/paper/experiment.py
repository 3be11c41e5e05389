"""Run every method of the paper on one log, with each model."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradcast.backtesting import output
from gradcast.backtesting.analysis.gradients import compute_diagnostics
from gradcast.backtesting.comparison import PolicyResult, compare_policies, resolve_seed_count, resolve_warmup
from gradcast.config import Settings
from gradcast.distributed.runtime import create_encoder
from gradcast.errors import InputError
from gradcast.evaluation.verdict import describe_failure
from gradcast.logs import Data, Log
from gradcast.paper.figure import FIGURE_PERIOD_COUNT, render_figure
from gradcast.paper.results import ExperimentResults, PolicyResults
from gradcast.paper.tables import METHODS, RANDOM_GENERATOR, format_markdown
from gradcast.policies import normalize_policy_name
from gradcast.training.checkpoint import CheckpointStore
from gradcast.training.context import BacktestContext
from gradcast.training.dataset import encode_log
from gradcast.training.executor import ExecutorConfig
from gradcast.training.progress import show_progress_bar

logger = logging.getLogger("gradcast")
DEFAULT_LAGS = (2, 3, 5)
DEFAULT_MODELS = ("fm", "deepfm")
STUDIED_LAG_COUNT = 3  # the window size b of Table 3 and Figure 3
_RESULTS_FILE = "paper.json"
_RENDERERS = {"tables.md": format_markdown, "figure3.svg": render_figure}


def experiment(
    data: Data,
    *,
    lags: Sequence[int] | None = None,
    seeds: int | None = None,
    out: str | Path | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    config: str | Path | None = None,
    **options: Any,
) -> ExperimentResults:
    """Tune and run IU, BU, SPMF, ASMG and FGD on a log, as in Ye et al. 2022. ASMG requires the extra `torch`.

    Args:
        data: Files, directories, globs or a table, as for `gradcast.backtest`.
        lags: The window sizes b to run each method with; 2, 3 and 5 by default.
        seeds: Runs of each policy; 1 by default, or 3 with `protocol="paper"`.
        out: A directory for `paper.json`, `tables.md` and `figure3.svg`.
        jobs: Processes for runs and tuning trials; by default, chosen from CPU count and dataset size.
        ray: The address of a Ray cluster on which to run those processes.
        progress: Whether to show progress bars.
        config: A TOML file of settings, which `options` override.
        **options: Settings, as for `gradcast.backtest`. `model` selects one model instead of FM and DeepFM.

    Returns:
        The contents of `paper.json`, as a dict: each policy's metrics by seed and period, and Figure 3's data.

    Example:
        >>> import gradcast
        >>> log = gradcast.simulate(periods=4, rows=200)
        >>> results = experiment(log, time="time", label="label", lags=[2], model="fm", lr=0.1)
        >>> list(results["models"]["fm"])
        ['iu', 'bu-2', 'spmf-2', 'asmg-2', 'fgd-2', 'fgd at random models']
    """
    settings = Settings.resolve(config, **options)
    lags = sorted(set(lags or DEFAULT_LAGS))
    seeds = resolve_seed_count(seeds, settings)
    executor_config = ExecutorConfig(jobs, ray)
    policy_names = ["iu", *(normalize_policy_name(f"{method}-{b}") for b in lags for method in METHODS)]
    studied_policy = f"fgd-{min(lags, key=lambda b: abs(b - STUDIED_LAG_COUNT))}"
    models = [settings.model] if "model" in settings.model_fields_set else DEFAULT_MODELS
    if settings.generator_at != "trajectory":
        raise InputError("Table 3 compares both values of generator_at; omit that setting")
    output_directory = None if out is None else Path(out)
    if output_directory:
        _prepare_output_directory(output_directory)
    with Log(data, settings) as log:
        warmup = resolve_warmup(log)
        settings = log.settings.replace(warmup=warmup)
        dataset = encode_log(log, create_encoder(settings), progress)

    results = ExperimentResults(
        rows=sum(dataset.row_counts),
        periods=len(dataset),
        warmup=warmup,
        last=log.last_period_number,
        seeds=seeds,
        lags=lags,
        studied=studied_policy,
        settings=settings.to_portable_dict() | {"policy": policy_names, "model": list(models)},
        models={},
    )
    context = BacktestContext(dataset, warmup, log.calendar.season, settings.label_delay)
    checkpoints = CheckpointStore(output_directory and output_directory / output.CHECKPOINT_DIRECTORY, dataset.digest)
    run_arguments = seeds, progress, executor_config, checkpoints
    for model in models:
        logger.info("Running %d policies with %s.", len(policy_names) + 1, model)
        runs = compare_policies(context, settings.replace(model=model), policy_names, *run_arguments)
        tuned = runs[policy_names.index(studied_policy)].settings
        # Reuse the tuned learning rates, so that `generator_at` is the only difference.
        runs += compare_policies(context, tuned.replace(generator_at="random"), [studied_policy], *run_arguments)
        if failed := next((result for result in runs if result.has_failed), None):  # the tables need every policy
            raise InputError(describe_failure(failed.build_failure(log.calendar)))
        named_runs = zip([*policy_names, RANDOM_GENERATOR], runs, strict=True)
        results["models"][model] = {name: _summarize_policy(result, len(dataset)) for name, result in named_runs}
    with show_progress_bar("Figure 3", len(dataset), progress) as on_progress:
        figure_settings = tuned.replace(warmup=max(1, len(dataset) - FIGURE_PERIOD_COUNT))
        diagnostics = compute_diagnostics(dataset, figure_settings, context.season, on_progress)
    results["figure3"] = {"model": tuned.model} | diagnostics.to_dict()
    if output_directory:
        _write_results(results, output_directory)
    checkpoints.delete_all()
    return results


def _prepare_output_directory(directory: Path) -> None:
    """Raise `InputError` if the results would replace a file that no earlier experiment wrote."""
    own_names: set[str] = set()
    if previous := output.read_previous_results(directory / _RESULTS_FILE, ("studied", "models", "lags")):
        own_names = {_RESULTS_FILE, *output.find_unmodified_files(directory, _RENDERERS, previous.get("digests"))}
    output.check_replaceable(directory, [_RESULTS_FILE, *_RENDERERS], own_names)


def _write_results(results: ExperimentResults, directory: Path) -> None:
    _prepare_output_directory(directory)  # again, since a file may have appeared during the run
    with output.stage_files(directory, _RESULTS_FILE) as staging_directory:
        for name, render in _RENDERERS.items():
            (staging_directory / name).write_text(render(results), encoding="utf-8")
        results["digests"] = {name: output.compute_file_digest(staging_directory / name) for name in _RENDERERS}
        (staging_directory / _RESULTS_FILE).write_text(json.dumps(results, allow_nan=False), encoding="utf-8")


def _summarize_policy(result: PolicyResult, period_count: int) -> PolicyResults:
    periods_by_seed = [run.metrics.periods for run in result.runs]
    return PolicyResults(
        auc=[[period.auc for period in periods] for periods in periods_by_seed],
        logloss=[[period.logloss for period in periods] for periods in periods_by_seed],
        numbers=[period.number for period in periods_by_seed[0]],
        seconds_a_period=result.train_seconds / period_count,
        rates=result.settings.get_initial_rates().model_dump(),
        replay_share=result.runs[0].explanation.get("replay_share"),
    )
