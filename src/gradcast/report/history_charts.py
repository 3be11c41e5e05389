"""The plots and column series of the history page."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gradcast.daily.candidate_verdict import CandidateComparison
from gradcast.daily.status import ModelStatus
from gradcast.evaluation.formatting import format_date, format_percent
from gradcast.native.types import BoolArray, Float64Array
from gradcast.report.plot import (
    MAX_MARKER_COUNT,
    MAX_POINT_COUNT,
    Axis,
    Plot,
    compute_bin_means,
    compute_sparkline_limit,
)

_SPARKLINE_PERIOD_COUNT = 60
_MEASURES = ("unknown", "missing", "drift")
# Key of a period's status → title, unit.
_METRICS = {
    "logloss": ("Logloss", ""),
    "auc": ("AUC", ""),
    "calibration": ("Predicted ÷ observed", "%"),
    "label_rate": ("Label rate", "%"),
    "normalized_entropy": ("Normalized entropy", ""),
    "rows": ("Rows", ""),
}
# Event kind → CSS class, legend.
_EVENT_STYLES = {"promote": ("c2", "promotion"), "rollback": ("c4", "rollback"), "stop": ("c1", "stop")}


@dataclass(frozen=True)
class MeasureSeries:
    values: list[float | None]  # of the latest periods with rows
    limit: float  # the top of the sparkline

    @property
    def latest(self) -> float | None:
        return self.values[-1]

    @property
    def increase(self) -> float:
        """The latest value, minus the median of the earlier ones."""
        earlier = [value for value in self.values[:-1] if value is not None]
        return 0 if self.latest is None else self.latest - float(np.median(earlier or [0]))


@dataclass(frozen=True)
class ColumnHistory:
    name: str
    measures: list[MeasureSeries]  # in the order of _MEASURES


def plot_metrics(status: ModelStatus) -> list[Plot]:
    """Return a plot of each metric that has a value, with vertical lines at the promotions, rollbacks and stops."""
    starts = [period.start for period in status.periods]
    is_open = np.array([period.labels == "open" for period in status.periods])
    plots = []
    for name, (title, unit) in _METRICS.items():
        values = np.array([getattr(period, name) for period in status.periods], np.float64)
        if np.isnan(values).all():
            continue
        reference = {"calibration": [1], "rows": [0]}.get(name, [])
        y_axis = Axis.fit_linear(np.append(values, reference), unit, title, 1 if name == "rows" else 1e-4)
        plot = _plot_series(starts, values, y_axis, unit, None if name == "rows" else is_open)
        if name == "calibration":
            plot.add_line([plot.x_axis.low, plot.x_axis.high], [1, 1], "rule dashed")
        _add_event_lines(plot, status)
        plots.append(plot)
    return plots


def _add_event_lines(plot: Plot, status: ModelStatus) -> None:
    """Events of several kinds in one period share its line, so that none hides another."""
    events = {(event.period, event.kind) for event in status.events}
    for index, period in enumerate(status.periods):
        styles = [style for kind, style in _EVENT_STYLES.items() if (period.start, kind) in events]
        bounds = np.linspace(plot.y_axis.high, plot.y_axis.low, len(styles) + 1)
        for (css_class, label), ends in zip(styles, pairwise(bounds), strict=True):
            plot.add_line([index, index], ends, f"event {css_class}")
            plot.legend = list(dict.fromkeys([*plot.legend, (f"event {css_class}", label)]))


def plot_candidate_gains(comparison: CandidateComparison) -> Plot | None:
    if len(comparison.periods) < 2:
        return None
    gains = np.array([period.gain for period in comparison.periods])
    y_axis = Axis.fit_linear(np.append(gains, 0), "%", "Gain over the served version", min_step=1e-4)
    plot = _plot_series([period.start for period in comparison.periods], gains, y_axis, "%")
    plot.add_line([plot.x_axis.low, plot.x_axis.high], [0, 0], "rule")
    return plot


def create_gain_axis(comparison: CandidateComparison) -> Axis:
    """Return the axis of the comparison table's intervals."""
    references = filter(None, (comparison.served, comparison.baseline))
    return Axis.fit_intervals([scores.get_interval() for scores in references])


def summarize_columns(status: ModelStatus) -> list[ColumnHistory]:
    """Return the columns of the latest period with rows, by decreasing change from their usual values."""
    periods = [period for period in status.periods if period.rows][-_SPARKLINE_PERIOD_COUNT:]
    columns = []
    for name in periods[-1].columns if periods else ():
        statistics = [period.columns.get(name, {}) for period in periods]
        series = ([entry.get(measure) for entry in statistics] for measure in _MEASURES)
        measures = [MeasureSeries(values, compute_sparkline_limit(values)) for values in series]
        columns.append(ColumnHistory(name, measures))
    return sorted(columns, key=lambda column: max(measure.increase for measure in column.measures), reverse=True)


def _plot_series(
    starts: Sequence[str], values: Float64Array, y_axis: Axis, unit: str, is_open: BoolArray | None = None
) -> Plot:
    """The periods in `is_open`, whose figures are provisional, are grey and dashed."""
    last_index = len(starts) - 1
    tick_indices = sorted({0, last_index // 2 if last_index > 5 else 0, last_index})
    margin = max(last_index, 1) / 50
    x_axis = Axis(-margin, max(last_index, 1) + margin, [(index, format_date(starts[index])) for index in tick_indices])
    plot = Plot(x_axis, y_axis, f"{y_axis.title} in each period")
    indices = np.arange(len(starts))
    is_open = np.zeros(len(starts), bool) if is_open is None else is_open
    lines = {"c0": ~is_open}
    if is_open.any():
        lines["control dashed"] = is_open | np.append(is_open[1:], False)
        plot.legend.append(("control", "window open"))
    for css_class, mask in lines.items():
        means = compute_bin_means(np.where(mask, values, np.nan), MAX_POINT_COUNT)
        plot.add_line(compute_bin_means(indices, MAX_POINT_COUNT), means, css_class)
    if len(starts) <= MAX_MARKER_COUNT:
        for index in np.flatnonzero(~np.isnan(values)).tolist():
            text = format_percent(values[index]) if unit else f"{round(values[index], 4):,.10g}"
            css_class, note = ("control", " so far") if is_open[index] else ("c0", "")
            plot.add_marker(index, values[index], css_class, f"{format_date(starts[index])}: {text}{note}")
    return plot
