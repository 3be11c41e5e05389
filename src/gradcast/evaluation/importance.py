"""Summarize a run's permutation importance records. `backtesting.analysis.importance` measures them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict

import numpy as np

from gradcast.evaluation.statistics import paired
from gradcast.evaluation.summary import ColumnImportance, FeatureImportance, PolicySummary
from gradcast.native.types import Float64Array

_DOMINANT_FRACTION = 0.9
_MAX_NORMALIZED_ENTROPY = 0.99  # above this, the model has no skill to attribute


def summarize_importance(
    records: Sequence[Float64Array], column_groups: Sequence[list[str]], format_period: Callable[[int], str]
) -> FeatureImportance | None:
    """Return each group's mean increase in logloss over the sampled periods, or None if there is nothing to report.

    Args:
        records: By period: its number, the sample's logloss, and that logloss with each group permuted.
        column_groups: The names of each group's columns.
        format_period: Returns the name of a period.
    """
    if not (records and column_groups):
        return None
    period_numbers, losses, *permuted_losses = np.array(records).T
    entries = []
    for names, group_losses in zip(column_groups, permuted_losses, strict=True):
        increases = group_losses - losses
        # A period in which the group has one value adds no loss. If every period is one, nothing was measured.
        increases = increases[:0] if np.isnan(increases).all() else np.nan_to_num(increases)
        test = asdict(paired(increases, np.zeros(len(increases))))
        name = names[0] if len(names) == 1 else None
        entries.append(ColumnImportance(name=name, column_count=len(names), series=increases.round(7).tolist(), **test))
    entries.sort(key=lambda entry: (entry.name is None, entry.mean is None, -(entry.mean or 0)))
    starts = [format_period(int(number)) for number in period_numbers]
    return FeatureImportance(logloss=float(np.nanmean(losses)), starts=starts, columns=entries)


def compute_importance_share(importance: FeatureImportance, column: ColumnImportance) -> float | None:
    """Return the column's fraction of the sum of all positive importances."""
    total = sum(max(other.mean or 0, 0) for other in importance.columns)
    return max(column.mean, 0) / total if total and column.mean is not None else None


def find_dominant_column(policy: PolicySummary) -> ColumnImportance | None:
    """Return the column that has nearly all of the importance, and without which nearly all of the skill is lost.

    The skill is the reduction in logloss from predicting each period's label rate.
    """
    importance, entropy_ratio = policy.importance, policy.normalized_entropy
    if not importance or len(importance.columns) < 2 or not entropy_ratio or entropy_ratio > _MAX_NORMALIZED_ENTROPY:
        return None
    column, skill = importance.columns[0], policy.logloss / entropy_ratio - policy.logloss
    has_all_importance = (compute_importance_share(importance, column) or 0) >= _DOMINANT_FRACTION
    has_all_skill = (column.mean or 0) >= _DOMINANT_FRACTION * skill
    is_consistent = column.significant or min(column.series, default=0) > 0  # few periods give a wide interval
    return column if is_consistent and has_all_importance and has_all_skill else None
