"""Measure a log's label delays, and what they cost against knowing every label at once."""

from dataclasses import replace
from functools import reduce

import numpy as np

from gradcast.backtesting.run_metrics import RunMetrics
from gradcast.config import Settings
from gradcast.distributed.runtime import create_policy
from gradcast.evaluation.late_labels import DelayUnit, LateLabelSummary
from gradcast.evaluation.metrics import compute_mean_logloss
from gradcast.logs import Calendar
from gradcast.logs.time.timezones import DAY, HOUR, MINUTE
from gradcast.policies.delayed_feedback.delay_distribution import DelayDistribution, get_bin_edges
from gradcast.training.censoring import get_label_times, iter_positives
from gradcast.training.context import BacktestContext
from gradcast.training.progressive_validation import ProgressiveValidator

_MAX_CURVE_POINTS = 120


def summarize_late_labels(
    context: BacktestContext, settings: Settings, metrics: RunMetrics, calendar: Calendar
) -> LateLabelSummary:
    """Run the policy of `settings` again with no delay, and compare it with `metrics`, its run with the delay."""
    dataset = context.dataset
    now = get_label_times(dataset[len(dataset) - 1]).end_timestamp
    open_numbers, positive_count = [], 0
    for step in dataset:
        open_numbers += [step.period_number] * step.is_open
        positive_count += int(np.count_nonzero(get_label_times(step).get_known_labels(now)))
    immediate_losses = _compute_immediate_losses(context, settings, len(dataset) - len(open_numbers))
    losses = [period.logloss or 0.0 for period in metrics.periods if period.number in immediate_losses]
    logloss, immediate_logloss = float(np.mean(losses)), float(np.mean(list(immediate_losses.values())))

    edges = get_bin_edges(settings.label_window_length)
    histograms = (positives.compute_histogram(edges, now) for positives in iter_positives(dataset, len(dataset)))
    distribution = DelayDistribution.from_histogram(edges, reduce(np.add, histograms))
    unit, unit_length = _select_delay_unit(settings, calendar)
    # Each bin is plotted at its start, which is the exact delay in a log that has only dates or period numbers.
    delays, fractions = distribution.edges[:-1] / unit_length, distribution.known_fractions[1:]
    points = np.unique(np.linspace(0, len(delays) - 1, _MAX_CURVE_POINTS).round().astype(np.intp))
    median_delay, p90_delay = delays[np.searchsorted(fractions, [0.5, 0.9])].tolist()
    return LateLabelSummary(
        window=str(settings.label_window),
        open_periods=list(map(calendar.format_period, open_numbers)),
        positives=positive_count,
        delay_unit=unit,
        delays=delays[points].tolist(),
        known_fractions=fractions[points].tolist(),
        median_delay=median_delay,
        p90_delay=p90_delay,
        policy=settings.policy,
        logloss=logloss,
        immediate_logloss=immediate_logloss,
        cost=logloss / immediate_logloss - 1,
    )


def _compute_immediate_losses(context: BacktestContext, settings: Settings, closed_count: int) -> dict[int, float]:
    """Return the logloss of each closed period after warm-up, by period number, with final labels learned at once."""
    policy = create_policy(settings.replace(label_time=None, label_window=None), context.season)
    steps = (
        replace(step, period=step.period and replace(step.period, label_times=None))
        for step in map(context.dataset.__getitem__, range(closed_count))
    )
    return {
        step.period_number: compute_mean_logloss(step.rows.labels, logits, step.rows.sample_weights)
        for step, logits in ProgressiveValidator(policy).score_steps(steps, range(context.warmup, closed_count))
        if step.rows.sample_weights.any()
    }


def _select_delay_unit(settings: Settings, calendar: Calendar) -> tuple[DelayUnit, int]:
    """Return the unit's name, and its length as a difference of timestamps."""
    if calendar.is_numbered:
        return "periods", 1
    if settings.label_window_length > 2 * DAY:
        return "days", DAY
    return ("hours", HOUR) if settings.label_window_length > 2 * HOUR else ("minutes", MINUTE)
