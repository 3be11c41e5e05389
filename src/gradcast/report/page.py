"""Render the report's templates from a summary. The templates escape all text that comes from the user's log."""

import html
from functools import partial

from gradcast.evaluation.formatting import (
    format_bytes,
    format_cadence,
    format_date,
    format_duration,
    format_milliseconds,
    format_number,
    format_percent,
    format_seconds,
)
from gradcast.evaluation.summary import BacktestSummary, FieldDrift, MetricsSummary, PolicySummary, SliceMetrics
from gradcast.report import charts
from gradcast.report.heatmaps import create_attribution_heatmap, create_lag_heatmap
from gradcast.report.importance import create_importance_table
from gradcast.report.plot import MAX_MARKER_COUNT, Axis, compute_sparkline_limit, create_environment

type SliceGains = dict[str, list[tuple[SliceMetrics, float | None]]]  # by column: each slice, with its gain
_DRIFT_MEASURES = ("new_ids", "mix_drift", "rate_drift")


def render_report(summary: BacktestSummary) -> str:
    """Return the HTML of `report.html`."""
    period = summary.settings["period"]
    environment = create_environment("gradcast.report")
    environment.filters |= {"percent": format_percent, "seconds": format_seconds, "number": format_number}
    environment.filters |= {"date": format_date, "duration": partial(format_duration, period=period)}
    environment.filters |= {"bytes": format_bytes, "milliseconds": format_milliseconds, "cadence": format_cadence}
    cadences = summary.cadence.periods if summary.cadence else []
    policies = sorted(summary.policies, key=lambda policy: policy.logloss)
    featured = summary.get_policy(summary.winner) or policies[0]  # there is no winner if only oracles ran
    reference = summary.get_reference()
    gain_reference = summary.get_policy("iu") or reference
    staleness_curves = [curve for curve in summary.staleness if curve.ages]
    staleness_curves.sort(key=lambda curve: curve.policy != featured.name)
    drifting_names = {field.name for field in summary.fields if field.has_rate_drift}
    return environment.get_template("page.html").render(
        summary=summary,
        featured=featured,
        reference=reference,
        colors=charts.assign_colors(summary),
        gain_axis=charts.create_gain_axis(summary),
        gain_reference=gain_reference,
        gain_panels=charts.plot_gains(summary, gain_reference) if gain_reference else [],
        has_trend_lines=len(featured.closed_periods) > MAX_MARKER_COUNT,
        cadence_axis=Axis.fit_intervals([cadence.gain for cadence in cadences if cadence.gain]),
        importance=featured.importance and create_importance_table(featured.importance),
        delay_plot=summary.late_labels and charts.plot_label_delays(summary.late_labels),
        cost_plot=charts.plot_cost(summary),
        staleness_curves=staleness_curves,
        staleness_plot=charts.plot_staleness(summary, staleness_curves) if staleness_curves else None,
        attribution_heatmaps={
            policy.name: create_attribution_heatmap(policy.reliance, period, summary.season, drifting_names)
            for policy in policies
            if policy.reliance and policy.reliance.fields
        },
        lag_heatmaps={policy.name: heatmap for policy in policies if (heatmap := create_lag_heatmap(policy))},
        reliability_plot=charts.plot_reliability(summary, [reference, featured] if reference else [featured]),
        calibration_plot=charts.plot_calibration(summary, featured),
        fields=sorted(summary.fields, key=_compute_total_drift, reverse=True),
        sparkline_limits={measure: _compute_shared_limit(summary.fields, measure) for measure in _DRIFT_MEASURES},
        slices=_group_slices(featured, reference),
    )


def render_report_frame(summary: BacktestSummary) -> str:
    """Return the report in a sandboxed iframe, so that neither it nor a notebook restyles the other."""
    style = "width: 100%; height: 720px; border: 0; resize: vertical"
    document = html.escape(render_report(summary))
    return f'<iframe title="Backtest report" sandbox style="{style}" srcdoc="{document}"></iframe>'


def _compute_total_drift(field: FieldDrift) -> float:
    return sum(getattr(field, measure).mean or 0 for measure in _DRIFT_MEASURES)


def _compute_shared_limit(fields: list[FieldDrift], measure: str) -> float:
    return compute_sparkline_limit(value for field in fields for value in getattr(field, measure).series)


def _group_slices(policy: PolicySummary, reference: MetricsSummary | None) -> SliceGains:
    """Return the policy's slices by column, each with its gain over `reference` on the rows that both predicted."""
    reference_losses = {(row.column, row.value): row.logloss for row in reference.slices} if reference else {}
    slices: SliceGains = {}
    for row in policy.slices:
        loss, reference_loss = row.logloss_on_baseline_rows, reference_losses.get((row.column, row.value))
        gain = 1 - loss / reference_loss if reference_loss and loss is not None else None
        slices.setdefault(row.column, []).append((row, gain))
    return slices
