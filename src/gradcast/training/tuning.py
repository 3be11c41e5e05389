"""Tune the learning rates on the warm-up periods only, with the same search for every policy."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from gradcast.config import LearningRates, Settings
from gradcast.distributed.runtime import create_policy
from gradcast.engine.objective import MAX_LOGIT
from gradcast.evaluation.metrics import compute_mean_logloss
from gradcast.plugins import is_import_path, split_lag_suffix
from gradcast.policies import create_local_policy, get_policy_class
from gradcast.policies.window import WindowPolicy
from gradcast.training.censoring import censor_dataset
from gradcast.training.checkpoint import CheckpointStore
from gradcast.training.context import MAX_TUNED_FIELDS, BacktestContext
from gradcast.training.dataset import EncodedDataset
from gradcast.training.executor import TaskExecutor
from gradcast.training.progress import ProgressCallback, ignore_progress
from gradcast.training.progressive_validation import ProgressiveValidator

ADAM_RATES = (1e-2, 1e-3, 1e-4, 1e-5)
_MIN_IMPROVEMENT = 2e-5  # in logloss; a smaller one is noise
_MIN_STEP_ERRORS = 0.5  # standard errors that one step of the search must gain
_CONFIRMATION_LEVEL = 0.95  # of the one-sided t-test of the search's result against the initial rates
_MAX_CONFIRMATION_ERRORS = 2  # caps that test's threshold, which two or three periods could never reach
# The most times that one rate is scaled up or down. Warm-up is short, so it favours rates that are too low later on.
_MAX_INCREASES = 4
_MAX_DECREASES = {"weights": 2, "factors": 0, "tower": 1, "field": 3}
# Each model of a window policy sees every row once, as IU's does. If trials have a smaller fraction of warm-up than
# this, the sampling moves the best rates more than the policy does, so window policies share IU's search.
_MIN_SEPARATE_SEARCH_FRACTION = 0.1


class Trial(NamedTuple):
    settings: Settings
    uses_all_rows: bool = False  # otherwise a large warm-up is subsampled


# A search yields the trial whose loss it needs, followed by those it may need next. It is sent the first one's loss.
type Losses = list[float]  # by scored period
type Search = Generator[Iterable[Trial], Losses, Settings]


class RateUpdate(NamedTuple):
    apply: Callable[[LearningRates], LearningRates]
    max_repeats: int


def get_tuning_policy(context: BacktestContext, settings: Settings) -> str:
    """Return the policy whose tuned learning rates `settings.policy` uses."""
    policy_class = get_policy_class(settings.policy)
    is_builtin_window = issubclass(policy_class, WindowPolicy) and not is_import_path(settings.policy)
    if not is_builtin_window or settings.protocol_options.use_adam_rate_grid:
        return policy_class.tuned_as or settings.policy
    if context.can_tune and context.trial_fraction < _MIN_SEPARATE_SEARCH_FRACTION:
        return "iu"
    _, lag_arguments = split_lag_suffix(settings.policy)  # these differ from BU only in their lag weights
    return f"bu-{lag_arguments[0]}" if lag_arguments else settings.policy


def tune_settings(dataset: EncodedDataset, warmup: int, settings: Settings, season: int) -> Settings:
    """Return `settings` with tuned learning rates, or with the initial ones if warm-up is too short to score."""
    executor = TaskExecutor(BacktestContext(dataset, warmup, season, settings.label_delay), settings)
    search = create_search(executor.context, settings)
    return run_searches(executor, [search], CheckpointStore(), ignore_progress)[0]


def run_searches(
    executor: TaskExecutor, searches: Sequence[Search], store: CheckpointStore, on_progress: ProgressCallback
) -> list[Settings]:
    """Return the result of each search. Idle workers run speculative trials, which never change a search's path."""
    losses: dict[str, Losses] = (store.read("trials") or {}).get("losses", {})  # by trial key
    results: dict[Search, Settings] = {}
    for requests in zip_longest(*(_iter_unknown_trials(search, store, losses, results) for search in searches)):
        blocking_trials, speculative_trials = zip(*filter(None, requests), strict=True)  # of the unfinished searches
        batch = {store.compute_key(*trial): trial for trial in blocking_trials}
        candidates = filter(None, chain.from_iterable(zip_longest(*speculative_trials)))  # round robin
        while len(batch) < executor.worker_count and (trial := next(candidates, None)):
            if (key := store.compute_key(*trial)) not in losses:
                batch[key] = trial
        for task_index, loss in executor.map_tasks(_run_trial, list(batch.values())):
            losses[list(batch)[task_index]] = loss
            store.write("trials", {"losses": losses})
            on_progress(1)
    return [results[search] for search in searches]


def _iter_unknown_trials(
    search: Search, store: CheckpointStore, losses: dict[str, Losses], results: dict[Search, Settings]
) -> Iterator[tuple[Trial, Iterator[Trial]]]:
    """Advance `search` to its end, then add its result to `results`.

    Yields:
        Each trial that the caller must add to `losses` before it continues, and the trials that may follow it.
    """
    try:
        trials = iter(next(search))
        while True:
            trial = next(trials)
            if (key := store.compute_key(*trial)) not in losses:
                yield trial, trials
            trials = iter(search.send(losses[key]))
    except StopIteration as stop:
        results[search] = stop.value


def _run_trial(context: BacktestContext, settings: Settings, uses_all_rows: bool) -> Losses:
    policy = (create_policy if uses_all_rows else create_local_policy)(settings, context.season)
    stop = context.tuning_indices.stop
    steps = islice(censor_dataset(context.dataset, stop), stop) if uses_all_rows else context.trial_steps
    losses = [
        compute_mean_logloss(step.rows.labels, logits, step.rows.sample_weights)
        for step, logits in ProgressiveValidator(policy).score_steps(steps, context.tuning_indices)
        if step.rows.sample_weights.any()
    ]
    return np.nan_to_num(losses or [0.0], nan=MAX_LOGIT).tolist()


def create_search(context: BacktestContext, settings: Settings) -> Search:
    """Search the learning rates, then the policy's own settings."""
    if settings.is_tuned or settings.policy == "constant" or not context.can_tune:
        return settings.replace(rates=settings.get_initial_rates()) if settings.lr is None else settings
    initial = settings.replace(policy=get_tuning_policy(context, settings), rates=settings.get_initial_rates())
    if settings.protocol_options.use_adam_rate_grid and settings.optimizer == "adam":
        grid = [LearningRates(factors=rate, weights=rate, bias=rate, tower=rate) for rate in ADAM_RATES]
        best = yield from _search_grid([initial.replace(rates=rates) for rates in grid])
    else:
        best = yield from _search_coordinates(initial, _sort_fields_by_size(context))
        if best != initial:
            best = yield from _confirm_rates(best, initial, uses_all_rows=context.trial_fraction < 1)
    for name, values in get_policy_class(settings.policy).search_space.items():
        if getattr(settings, name) is None:
            best = yield from _search_grid([best.replace(**{name: value}) for value in values])
    return best.replace(policy=settings.policy)


def _sort_fields_by_size(context: BacktestContext) -> list[str]:
    """Return the names of the fields with the largest vocabularies, in descending order of size."""
    fields, periods = context.tuning_fields, [step.period for step in context.trial_steps if step.period]
    id_counts = sum(np.bincount(period.field_indices, minlength=len(fields)) for period in periods)
    return [fields[index] for index in np.argsort(-np.asarray(id_counts), kind="stable")[:MAX_TUNED_FIELDS]]


def _confirm_rates(best: Settings, initial: Settings, uses_all_rows: bool) -> Search:
    """Return `best` only if its gain is significant: many small steps can fit the shocks of a few periods."""
    from scipy.special import stdtrit  # slow to import

    trials = Trial(best, uses_all_rows), Trial(initial, uses_all_rows)
    losses = yield trials
    initial_losses = yield trials[1:]
    threshold = min(_MAX_CONFIRMATION_ERRORS, stdtrit(max(len(losses) - 1, 1), _CONFIRMATION_LEVEL))
    return best if _is_improvement(losses, initial_losses, threshold) else initial


def _search_grid(candidates: list[Settings]) -> Search:
    losses = []
    for index in range(len(candidates)):
        losses.append(np.mean((yield [Trial(candidate) for candidate in candidates[index:]])))
    return candidates[np.argmin(losses)]


def _search_coordinates(best: Settings, fields: list[str]) -> Search:
    """Coordinate descent: scale one rate at a time, up or else down, while the loss decreases."""
    updates = [*_create_updates(_scale_rate, "weights", 2), *_create_updates(_scale_rate, "factors", 2)]
    updates += [update for field in fields for update in _create_updates(_scale_field_rate, field, 2)]
    if best.model != "fm":  # last, since a tower that is slowed down first leads to the rates that suit an FM
        updates += _create_updates(_scale_rate, "tower", 4)
    best_losses = yield chain([Trial(best)], _iter_trials(updates, best))
    for pair_start in range(0, len(updates), 2):
        previous = best
        for index in (pair_start, pair_start + 1):
            for _ in range(updates[index].max_repeats):
                trial = next(_iter_trials([updates[index]], best))
                remaining_updates = updates[index + 1 if best is previous else pair_start + 2 :]
                losses = yield chain([trial], _iter_trials(remaining_updates, best))
                if not _is_improvement(losses, best_losses, _MIN_STEP_ERRORS):
                    break
                best, best_losses = trial.settings, losses
            if best is not previous:
                break
    return best


def _is_improvement(losses: Losses, reference_losses: Losses, min_standard_errors: float) -> bool:
    """Return whether the mean gain over the periods exceeds `min_standard_errors` times its standard error."""
    gains = np.subtract(reference_losses, losses)
    standard_error = gains.std(ddof=1) / np.sqrt(len(gains)) if len(gains) > 1 else 0
    return bool(gains.mean() > max(_MIN_IMPROVEMENT, min_standard_errors * standard_error))


def _create_updates(scale: Callable[..., LearningRates], name: str, factor: float) -> list[RateUpdate]:
    """Return the pair of updates that multiply and divide one rate by `factor`."""
    max_decreases = _MAX_DECREASES[name if scale is _scale_rate else "field"]
    return [
        RateUpdate(partial(scale, name, factor), _MAX_INCREASES),
        RateUpdate(partial(scale, name, 1 / factor), max_decreases),
    ]


def _iter_trials(updates: list[RateUpdate], settings: Settings) -> Iterator[Trial]:
    rates = settings.get_initial_rates()
    return (Trial(settings.replace(rates=update.apply(rates))) for update in updates if update.max_repeats)


def _scale_rate(name: str, factor: float, rates: LearningRates) -> LearningRates:
    return rates.model_copy(update={name: getattr(rates, name) * factor})


def _scale_field_rate(field: str, factor: float, rates: LearningRates) -> LearningRates:
    return rates.model_copy(update={"fields": rates.fields | {field: rates.get_field_rate(field) * factor}})
