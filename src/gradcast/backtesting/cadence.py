"""`compare_period`: run one policy at other retraining periods, and score them all on the backtest's own rows."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gradcast.backtesting.comparison import PolicyResult, compare_policies
from gradcast.backtesting.run import RunOptions
from gradcast.config import Settings
from gradcast.config.log import PERIOD_PATTERN
from gradcast.distributed.runtime import create_encoder
from gradcast.engine.objective import compute_logloss, compute_probabilities
from gradcast.errors import InputError
from gradcast.evaluation.cadence import compare_cadences
from gradcast.evaluation.formatting import format_duration
from gradcast.evaluation.metrics import average_defined
from gradcast.evaluation.summary import CadenceComparison, CadenceSummary, PolicySummary
from gradcast.evaluation.verdict import describe_failure
from gradcast.logs import Calendar, Data, Log, RawPeriod
from gradcast.native.types import Float64Array, Int32Array
from gradcast.sparse import select_evenly_spaced
from gradcast.training.checkpoint import CheckpointStore
from gradcast.training.context import BacktestContext
from gradcast.training.dataset import EncodedDataset, encode_log
from gradcast.training.executor import ExecutorConfig

_RESOLUTION_SAMPLE_ROWS = 10_000  # per period
_RESOLUTION_TOLERANCE = 0.9  # a day may have 25 hours, and a month 31 days
logger = logging.getLogger("gradcast")


def resolve_cadences(settings: Settings) -> list[str]:
    """Return the distinct periods of `compare_period` that differ from `period`."""
    periods = [period.strip() for argument in settings.compare_period for period in argument.split(",")]
    for period in periods:
        if not PERIOD_PATTERN.fullmatch(period):
            raise InputError(f'--compare-period is "{period}"; expected a duration such as 30m, 4h, 1d, 1w or 1mo')
    others = [period for period in dict.fromkeys(periods) if period != settings.period]
    if periods and not others:
        raise InputError(f"--compare-period {settings.period} equals --period; give another period to compare it with")
    return others


@dataclass(frozen=True)
class CadenceRunner:
    """Replays the rows of a backtest's dataset with other period boundaries.

    Each cadence warms up on its whole periods that end by the end of the backtest's warm-up, and is scored on the
    rows after that time. Its losses are averaged by the backtest's periods, so every row has the same weight in all.
    """

    data: Data
    settings: Settings  # as given, without what reading the log inferred
    calendar: Calendar  # this and `context` are the backtest's own
    context: BacktestContext
    periods: list[str]

    def check_periods(self) -> None:
        """Raise InputError for a period that the log's times cannot resolve, or that warm-up does not cover."""
        if self.periods and self.calendar.is_numbered:
            raise InputError("--compare-period needs dates or times, but the periods of this log are numbers or files")
        for period in self.periods:
            calendar = Calendar(self.settings.replace(period=period))
            length = self.calendar.periods_per_day / calendar.periods_per_day  # in the backtest's periods
            if length < 1 and length < _RESOLUTION_TOLERANCE * (resolution := self._measure_time_resolution()):
                minutes = max(round(24 * 60 * resolution / self.calendar.periods_per_day), 1)
                unit, unit_minutes = next(u for u in (("1d", 1440), ("1h", 60), ("1m", 1)) if minutes % u[1] == 0)
                raise InputError(
                    f"--compare-period {period} is finer than the log's times, which are at least "
                    f"{format_duration(minutes // unit_minutes, unit)} apart; give a longer period, or exact times"
                )
            self._compute_warmup(period, calendar, self._convert_step_index(0, calendar))

    def _measure_time_resolution(self) -> float:
        """Return the smallest difference between two distinct times, in the backtest's periods."""
        times = [np.zeros(0)]
        for step in self.context.dataset:
            if step.period:
                fractions = step.period.period_fraction
                sample = fractions[select_evenly_spaced(len(fractions), _RESOLUTION_SAMPLE_ROWS)]
                times.append(step.period.index + np.unique(sample).astype(np.float64))
        gaps = np.diff(np.concatenate(times))
        return float(gaps.min()) if len(gaps) else 0.0

    def _convert_step_index(self, index: int, calendar: Calendar) -> int:
        """Return the number of the period of `calendar` that contains the start of the backtest's step `index`."""
        start_time = self.calendar.get_end_time(self.context.dataset[0].period_number + index - 1)
        assert start_time is not None
        return int(calendar.assign_periods(np.array([round(start_time.timestamp()) * 10**6]))[0][0])

    def _compute_warmup(self, period: str, calendar: Calendar, first_period_number: int) -> int:
        warmup = self._convert_step_index(self.context.warmup, calendar) - first_period_number
        if warmup < 1:
            raise InputError(
                f"--compare-period {period}: no such period ends within the warm-up of "
                f"{format_duration(self.context.warmup, self.settings.period)}, so its first scored rows would have "
                "no model; give a larger --warmup or a shorter --compare-period"
            )
        return warmup

    def run_cadences(
        self,
        result: PolicyResult,
        summary: PolicySummary,
        show_progress: bool,
        executor_config: ExecutorConfig,
        checkpoint_directory: Path | None,
    ) -> CadenceComparison | None:
        """Run the policy of `result` at each period. Return None if it fails at all of them."""
        dataset = self.context.dataset
        first_number = dataset[0].period_number
        scored_indices = [period.number - first_number for period in summary.closed_periods]
        reference = CadenceSummary(
            period=self.settings.period,
            logloss=summary.logloss,
            losses=[period.logloss for period in summary.closed_periods],
            retrainings=sum(map(bool, dataset.row_counts)),
            train_seconds=summary.train_seconds,
        )
        cadences = [reference]
        step_indices = _index_steps_by_row(dataset)
        for period in self.periods:
            context, settings, calendar = self._encode_cadence(period, step_indices, show_progress)
            if not context.can_tune and not settings.is_tuned:  # these rates, too, were tuned before the scored rows
                settings = settings.replace(rates=result.settings.get_initial_rates())
            store = CheckpointStore(checkpoint_directory, context.dataset.digest)
            arguments = len(result.runs), show_progress, executor_config, store, RunOptions(keep_logits=True)
            (other,) = compare_policies(context, settings, [result.name], *arguments)
            if other.has_failed:
                logger.warning("With --compare-period %s, %s", period, describe_failure(other.build_failure(calendar)))
                continue
            mean_losses = _average_losses(other, context, step_indices, len(dataset))[scored_indices]
            losses = [None if np.isnan(loss) else float(loss) for loss in mean_losses]
            cadences.append(
                CadenceSummary(
                    period=period,
                    logloss=average_defined(losses),
                    losses=losses,
                    retrainings=sum(map(bool, context.dataset.row_counts)),
                    train_seconds=other.train_seconds,
                )
            )
        cadences.sort(key=lambda cadence: -Calendar(self.settings.replace(period=cadence.period)).periods_per_day)
        return compare_cadences(result.name, cadences, reference) if len(cadences) > 1 else None

    def _encode_cadence(
        self, period: str, step_indices: Int32Array, show_progress: bool
    ) -> tuple[BacktestContext, Settings, Calendar]:
        # `sample` and `outlier_times` depend on the period boundaries, so the backtest's rows are selected instead.
        outlier_times = "drop" if self.settings.outlier_times == "drop" else "keep"
        reader_settings = self.settings.replace(period=period, sample=1.0, outlier_times=outlier_times)
        with _suppress_logging(), Log(self.data, reader_settings) as log:
            calendar = log.calendar
            warmup = self._compute_warmup(period, calendar, log.first_period_number)
            ratio = calendar.periods_per_day / self.calendar.periods_per_day
            settings = log.settings.replace(
                warmup=warmup,
                label_delay=math.ceil(round(self.settings.label_delay * ratio, 6)),
                max_age=self.settings.max_age and math.ceil(round(self.settings.max_age * ratio, 6)),
            )
            raw_periods = _iter_selected_periods(log, step_indices)
            dataset = encode_log(log, create_encoder(settings), show_progress, raw_periods)
        if sum(dataset.row_counts) != sum(self.context.dataset.row_counts):
            raise InputError(
                f"--compare-period {period} read {sum(dataset.row_counts):,} of the backtest's "
                f"{sum(self.context.dataset.row_counts):,} rows; remove the outlier times, and keep the files unchanged"
            )
        return BacktestContext(dataset, warmup, calendar.season, settings.label_delay), settings, calendar


@contextmanager
def _suppress_logging() -> Iterator[None]:
    """Drop the messages of a second read, which repeat those of the first."""
    record_filter = logging.Filter("no logger has this name")
    logger.addFilter(record_filter)
    try:
        yield
    finally:
        logger.removeFilter(record_filter)


def _index_steps_by_row(dataset: EncodedDataset) -> Int32Array:
    """Return the step of each input row, or -1 if the dataset lacks it. The last element is for all later rows."""
    step_indices = np.full(max(step.positions.max(initial=0) for step in dataset) + 2, -1, np.int32)
    for index, step in enumerate(dataset):
        step_indices[step.positions] = index
    return step_indices


def _iter_selected_periods(log: Log, step_indices: Int32Array) -> Iterator[RawPeriod]:
    for raw_period in log.iter_periods():
        indices = np.flatnonzero(step_indices.take(raw_period.row_indices, mode="clip") >= 0)
        if len(indices) < len(raw_period):
            raw_period = raw_period.select_rows(indices)
        yield raw_period
        del raw_period  # free it before the next period is read


def _average_losses(
    result: PolicyResult, context: BacktestContext, step_indices: Int32Array, step_count: int
) -> Float64Array:
    """Return the weighted mean logloss of the rows of each of the backtest's steps, averaged over the seeds."""
    loss_sums, weight_sums = np.zeros((2, step_count))
    steps = (context.dataset[index] for index in range(context.warmup, len(context.dataset)))
    scored_steps = (step for step in steps if len(step.positions))
    for step, *seed_logits in zip(scored_steps, *(run.logits for run in result.runs), strict=True):
        rows, indices = step.rows, step_indices[step.positions]
        losses = np.mean([compute_logloss(rows.labels, compute_probabilities(logits)) for logits in seed_logits], 0)
        loss_sums += np.bincount(indices, losses * rows.sample_weights, step_count)
        weight_sums += np.bincount(indices, rows.sample_weights, step_count)
    with np.errstate(invalid="ignore"):
        return loss_sums / weight_sums
