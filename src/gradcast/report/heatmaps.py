"""The report's heatmaps: learned lag weights over time, and look-ahead's adjustments by column."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from gradcast.evaluation.formatting import format_duration, parse_period_length
from gradcast.evaluation.summary import FeatureAttribution, PolicySummary
from gradcast.native.types import Float64Array
from gradcast.report.plot import compute_bin_means

type ColumnGroups = dict[str, list[tuple[str, int | None]]]  # by heading: each offset feature's name and lag
_MAX_TIME_BINS = 60
_MAX_LAG_BINS = 31
_MAX_FIELD_COUNT = 20
_MAX_FINDING_COUNT = 4
_MIN_EFFECT = 0.02  # in logit units: about 2% in the odds
_CYCLE_NAMES = {"minute": "daily", "hour": "daily", "day": "weekly", "month": "yearly"}  # by the period's unit


@dataclass(frozen=True)
class LagHeatmap:
    time_range: tuple[str, str]
    lag_labels: list[str]
    weights: Float64Array  # (lag bins, time bins)
    intensities: Float64Array  # the same shape, from -1 to 1; 0 is the uniform weight
    mean_weights: Float64Array  # (lag bins,)
    uniform_weight: float
    top_lag: int
    top_weight: float


@dataclass(frozen=True)
class AttributionHeatmap:
    column_groups: ColumnGroups
    field_names: list[str]  # by decreasing effect
    effects: Float64Array  # (fields, offset features)
    intensities: Float64Array  # the same shape, from -1 to 1
    omitted_field_count: int
    findings: list[tuple[str, str]]  # field name, and the rest of a sentence about it


def create_lag_heatmap(policy: PolicySummary) -> LagHeatmap | None:
    """Return None if the policy has no lag weights, or constant ones."""
    # A period with all its weight on lag 1 precedes the first full window, and is plain IU.
    periods = [period for period in policy.periods if any((period.lag_weights or ())[1:])]
    weights = np.array([period.lag_weights for period in periods])
    if not periods or not np.ptp(weights, axis=0).any():
        return None
    lag_count = weights.shape[1]
    mean_weights = weights.mean(axis=0)
    first_lags = np.unique(np.arange(_MAX_LAG_BINS) * lag_count // _MAX_LAG_BINS) + 1
    lag_ranges = zip(first_lags, [*first_lags[1:] - 1, lag_count], strict=True)
    binned_weights = compute_bin_means(compute_bin_means(weights, _MAX_TIME_BINS).T, _MAX_LAG_BINS)
    deviations = binned_weights - 1 / lag_count
    return LagHeatmap(
        time_range=(periods[0].start, periods[-1].start),
        lag_labels=[f"{first}" if first == last else f"{first}–{last}" for first, last in lag_ranges],
        weights=binned_weights,
        intensities=deviations / max(np.abs(deviations).max(), 0.25 / lag_count),  # near-uniform weights stay pale
        mean_weights=compute_bin_means(mean_weights, _MAX_LAG_BINS),
        uniform_weight=1 / lag_count,
        top_lag=int(mean_weights.argmax()) + 1,
        top_weight=mean_weights.max(),
    )


def create_attribution_heatmap(
    attribution: FeatureAttribution, period: str, season: int, drifting_names: Collection[str]
) -> AttributionHeatmap:
    """Return the fields with the largest effects.

    Args:
        period: The setting.
        season: A number of periods.
        drifting_names: The columns whose label rates change significantly. Only these get a finding: the others'
            effects correct the model's own fit, or are noise.
    """
    all_effects = np.array(attribution.effects, np.float64)
    order = np.argsort(-np.abs(all_effects).max(axis=1), kind="stable")[:_MAX_FIELD_COUNT]
    field_names = [attribution.fields[index] for index in order]
    effects = all_effects[order]
    findings = [
        (name, _describe_effects(attribution, field_effects, period, season))
        for name, field_effects in zip(field_names, effects, strict=True)
        if name in drifting_names and np.abs(field_effects).max() >= _MIN_EFFECT
    ][:_MAX_FINDING_COUNT]
    groups: ColumnGroups = {}
    for direction, lag in zip(attribution.directions, attribution.lags, strict=True):
        heading, _, feature_name = direction.partition(", ")
        groups.setdefault(heading, []).append((feature_name, lag))
    intensities = effects / max(np.abs(effects).max(), 3 * _MIN_EFFECT)  # small effects stay pale
    return AttributionHeatmap(groups, field_names, effects, intensities, len(all_effects) - len(order), findings)


def _describe_effects(attribution: FeatureAttribution, effects: Float64Array, period: str, season: int) -> str:
    """Describe one field's effects by lag if a lag dominates, and otherwise by offset feature."""
    # Features of the same lag are correlated, so their effects are summed.
    by_lag = {lag: effects[np.array(attribution.lags) == lag].sum() for lag in sorted(filter(None, attribution.lags))}
    top_lag = max(by_lag, key=lambda lag: abs(by_lag[lag]), default=0)
    threshold = np.abs(effects).max() / 2
    if not top_lag or abs(by_lag[top_lag]) < threshold:
        clauses = [
            f"{direction} for a value that is high in “{attribution.directions[signed_effects.argmax()]}”"
            for direction, signed_effects in (("up", effects), ("down", -effects))
            if signed_effects.max() >= threshold
        ]
        return f"is adjusted {', and '.join(clauses)}."
    duration = format_duration(top_lag, period)
    if by_lag[top_lag] < 0:
        return f"is mean-reverting: a value's deviation {duration} earlier tends to reverse."
    if top_lag == season > 1:
        cycle = _CYCLE_NAMES.get(parse_period_length(period)[1], f"every {season} periods")
        return f"repeats {cycle}: a value's deviation {duration} earlier recurs."
    if top_lag == min(by_lag) and by_lag.get(top_lag + 1, np.inf) < by_lag[top_lag] / 3:
        return f"is short-lived: a value's deviation lasts {duration}, then decays."
    return "drifts: a value's deviation persists over the next few periods."
