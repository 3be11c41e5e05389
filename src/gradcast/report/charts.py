"""The report's line and scatter charts: gain over time, cost, staleness and calibration."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradcast.evaluation.formatting import (
    format_date,
    format_duration,
    format_percent,
    format_seconds,
    parse_period_length,
)
from gradcast.evaluation.late_labels import LateLabelSummary
from gradcast.evaluation.summary import BacktestSummary, MetricsSummary, PolicySummary, ReliabilityBin, StalenessCurve
from gradcast.evaluation.verdict import compute_gain, get_comparable_losses
from gradcast.native.types import Float64Array
from gradcast.report.plot import MAX_MARKER_COUNT, MAX_POINT_COUNT, Axis, Plot, compute_bin_means

_RELIABILITY_BIN_COUNT = 15
_COLOR_COUNT = 6  # the classes c0 to c5 of style.css


@dataclass(frozen=True)
class GainPanel:
    """One policy's gain over a reference, by period."""

    name: str
    mean_gain: float | None
    win_count: int
    period_count: int
    plot: Plot


def is_candidate(result: MetricsSummary) -> bool:
    """Return whether `result` is a policy to choose from, as opposed to a control or the baseline."""
    return isinstance(result, PolicySummary) and not result.control


def assign_colors(summary: BacktestSummary) -> dict[str, str]:
    """Return a CSS color class by display name. Candidates are colored in rank order; the others are grey."""
    ranked = summary.rank_by_logloss()
    colors = {result.display_name: "baseline" if result is summary.baseline else "control" for result in ranked}
    candidates = filter(is_candidate, ranked)
    return colors | {result.display_name: f"c{rank % _COLOR_COUNT}" for rank, result in enumerate(candidates)}


def create_gain_axis(summary: BacktestSummary) -> Axis:
    """Return the axis of the policy table's intervals. It fits all but the controls', which can be far larger."""
    gains = [(result.gain, is_candidate(result) or result is summary.baseline) for result in summary.rank_by_logloss()]
    fitted = [gain for gain, is_fitted in gains if gain and is_fitted] or [gain for gain, _ in gains if gain]
    return Axis.fit_intervals(fitted)


def plot_gains(summary: BacktestSummary, reference: MetricsSummary) -> list[GainPanel]:
    """Return a panel for each other result. Candidates share a y axis; controls and the baseline have their own."""
    others = [result for result in summary.rank_by_logloss() if result is not reference]
    series = [(result, _compute_period_gains(result, reference)) for result in others]
    shared_range = [_compute_value_range(gains, summary.season) for result, gains in series if is_candidate(result)]
    panels = []
    for result, gains in sorted(series, key=lambda pair: not is_candidate(pair[0])):
        name = result.display_name
        value_range = shared_range if is_candidate(result) else _compute_value_range(gains, summary.season)
        y_axis = Axis.fit_linear(np.append(value_range, 0), "%", min_step=1e-4)
        plot = Plot(_create_time_axis(result), y_axis, f"Gain of {name} over {reference.display_name} in each period")
        plot.add_line([plot.x_axis.low, plot.x_axis.high], [0, 0], "rule")
        _add_series(plot, result, gains, assign_colors(summary)[name], summary.season, sign="+")
        counts = int((gains > 0).sum()), int((~np.isnan(gains)).sum())
        panels.append(GainPanel(name, compute_gain(result, reference).mean, *counts, plot))
    return panels


def _compute_period_gains(result: MetricsSummary, reference: MetricsSummary) -> Float64Array:
    reference_losses = get_comparable_losses(reference, result)
    return (reference_losses - get_comparable_losses(result, reference)) / np.nanmean(reference_losses)


def _create_time_axis(result: MetricsSummary) -> Axis:
    """Return an axis over the scored periods, with ticks at the first, the middle and the last."""
    last_index = len(result.closed_periods) - 1
    periods = [result.closed_periods[index] for index in sorted({0, last_index // 2, last_index})]
    dates = [period.start.partition("T")[0] for period in periods]
    labels = dates if len(set(dates)) == len(dates) else [format_date(period.start)[5:] for period in periods]
    ticks = [(period.number, label) for period, label in zip(periods, labels, strict=True)]
    first, last = periods[0].number, periods[-1].number
    if len(ticks) == 3 and not 0.4 <= (periods[1].number - first) / (last - first) <= 0.6:
        del ticks[1]  # its label would overlap a neighbour's
    margin = max(last - first, 1) / 50
    return Axis(first - margin, last + margin, ticks)


def _add_series(plot: Plot, result: MetricsSummary, values: Float64Array, color: str, season: int, sign: str) -> None:
    """Draw a short series as a line with markers, and a long one as a faint line under its trend."""
    numbers = np.array([period.number for period in result.closed_periods])
    if len(values) > MAX_MARKER_COUNT:
        faint_line = compute_bin_means(numbers, MAX_POINT_COUNT), compute_bin_means(values, MAX_POINT_COUNT)
        plot.add_line(*faint_line, f"{color} faint")
        plot.add_line(_compute_trend(numbers, season), _compute_trend(values, season), color)
        return
    plot.add_line(numbers, values, color)
    for period, value in zip(result.closed_periods, values, strict=True):
        if not np.isnan(value):
            plot.add_marker(period.number, value, color, f"{format_date(period.start)}: {format_percent(value, sign)}")


def _compute_trend(values: Float64Array, season: int) -> Float64Array:
    return compute_bin_means(values, int(np.clip(len(values) // max(season, 4), 10, MAX_MARKER_COUNT)))


def _compute_value_range(values: Float64Array, season: int) -> Float64Array:
    """Return the values that the y axis must contain. A long series' outliers are excluded: they would flatten it."""
    if len(values) <= MAX_MARKER_COUNT:
        return values
    percentiles = np.nanpercentile(compute_bin_means(values, MAX_POINT_COUNT), [4, 96])
    return np.append(_compute_trend(values, season), percentiles)


def plot_cost(summary: BacktestSummary) -> Plot:
    """Plot logloss against training time. An oracle is omitted: it cannot be deployed, and would compress the axis."""
    policies = [policy for policy in summary.policies if not policy.sees_future] or summary.policies
    baselines = [summary.baseline] if summary.baseline else []
    durations = [max(policy.train_seconds, 1e-3) for policy in policies]
    x_axis = Axis.fit_logarithmic(durations, "seconds to learn the whole log")
    y_axis = Axis.fit_linear([result.logloss for result in (*policies, *baselines)], title="logloss", min_step=1e-4)
    plot = Plot(x_axis, y_axis, "Logloss against training time")
    for baseline in baselines:
        plot.add_line([x_axis.low, x_axis.high], [baseline.logloss] * 2, "baseline dashed")
        plot.legend.append(("baseline", baseline.display_name))
    for policy, seconds in zip(policies, durations, strict=True):
        tooltip = f"{policy.logloss:.4f} in {format_seconds(seconds)}"
        plot.add_marker(seconds, policy.logloss, assign_colors(summary)[policy.name], tooltip, policy.name)
    return plot


def plot_staleness(summary: BacktestSummary, curves: Sequence[StalenessCurve]) -> Plot:
    """Plot added logloss against model age. The first curve also has markers and a confidence band."""
    units_per_period, unit = parse_period_length(summary.settings["period"])
    colors = {"iu": "c0"} | assign_colors(summary)  # IU's curve exists even if only controls ran
    # By curve: (age, mean, low, high) × points, from the origin.
    series = [
        np.array([(0, 0, 0, 0), *((p.age * units_per_period, p.mean, p.low, p.high) for p in curve.ages)], np.float64).T
        for curve in curves
    ]
    ages, _, lows, highs = series[0]
    x_axis = Axis.fit_linear(ages, title=f"{unit}s without retraining", min_step=1)
    y_axis = Axis.fit_linear(np.append(np.hstack(series)[1], lows), "%", "logloss added", 1e-4)
    legend = [(colors[curve.policy], curve.policy) for curve in curves]
    plot = Plot(x_axis, y_axis, "Logloss added by the age of the model", legend=legend)
    plot.add_band(ages, lows, highs, colors[curves[0].policy])
    for curve, points in zip(curves[::-1], series[::-1], strict=True):  # the first curve is drawn on top
        plot.add_line(points[0], points[1], colors[curve.policy])
    for point, age, mean in zip(curves[0].ages, *series[0][:2, 1:], strict=True):
        tooltip = f"{format_duration(point.age, summary.settings['period'])}: {format_percent(mean, '+')}"
        plot.add_marker(age, mean, colors[curves[0].policy], tooltip)
    return plot


def plot_label_delays(late_labels: LateLabelSummary) -> Plot:
    """Plot the cumulative distribution of the positives' delays."""
    delays, fractions = late_labels.delays, late_labels.known_fractions
    x_axis = Axis.fit_linear([0, *delays], title=f"{late_labels.delay_unit} since the row")
    plot = Plot(x_axis, Axis.fit_linear([0, 1], "%", "positives known"), "Fraction of positives known, by delay")
    plot.add_band(delays, np.zeros(len(delays)), fractions, "c0")
    plot.add_line(delays, fractions, "c0")
    return plot


def plot_reliability(summary: BacktestSummary, results: Sequence[MetricsSummary]) -> Plot:
    """Plot the reliability diagram: observed against predicted label rate."""
    curves = [_merge_reliability_bins(result.reliability) for result in results]
    rates = np.append(np.concatenate(curves), 0)
    axes = Axis.fit_linear(rates, "%", "predicted"), Axis.fit_linear(rates, "%", "observed")
    plot = Plot(*axes, "Observed against predicted rate")
    plot.add_line([0, plot.x_axis.high], [0, plot.x_axis.high], "rule dashed")
    for result, curve in zip(results, curves, strict=True):
        color = assign_colors(summary)[result.display_name]
        plot.add_line(curve[:, 0], curve[:, 1], color)
        plot.legend.append((color, result.display_name))
        for predicted, observed in curve:
            tooltip = f"predicted {format_percent(predicted)}, observed {format_percent(observed)}"
            plot.add_marker(predicted, observed, color, tooltip)
    return plot


def _merge_reliability_bins(bins: Sequence[ReliabilityBin]) -> Float64Array:
    """Return (bin_count, 2) predicted and observed rates in bins of similar weight, so that no point is noise."""
    weights, *rates = np.array([(entry.weight, entry.predicted, entry.observed) for entry in bins]).T
    quantiles = (np.cumsum(weights) - weights / 2) / weights.sum()
    indices = np.unique((quantiles * _RELIABILITY_BIN_COUNT).astype(int), return_inverse=True)[1]
    return np.stack([np.bincount(indices, weights * rate) / np.bincount(indices, weights) for rate in rates], axis=1)


def plot_calibration(summary: BacktestSummary, policy: PolicySummary) -> Plot:
    """Plot each period's observed label rate and mean prediction."""
    rates = np.array([(period.label_rate, period.mean_prediction) for period in policy.closed_periods], np.float64).T
    legend = [("control", "observed"), (assign_colors(summary)[policy.name], "predicted")]
    y_axis = Axis.fit_linear([_compute_value_range(values, summary.season) for values in rates], "%", "label rate")
    plot = Plot(_create_time_axis(policy), y_axis, "Predicted and observed label rate in each period", legend=legend)
    for values, (color, _) in zip(rates, legend, strict=True):
        _add_series(plot, policy, values, color, summary.season, sign="")
    return plot
