"""Permutation importance: the logloss that the served model loses on next-period rows without one input column."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gradcast.engine.objective import compute_logloss, compute_probabilities
from gradcast.features import FeatureEncoder
from gradcast.native.types import Float64Array, Int64Array
from gradcast.policies import Policy
from gradcast.sparse import SparseRows
from gradcast.training.dataset import PeriodStep

_SCORED_FRACTION = 0.2  # permuted rows that a run scores, as a fraction of the log's rows
_MIN_SCORED_IDS = 1_000_000  # a small log gets this many feature ids, which take milliseconds
_MIN_SAMPLE_ROWS, _TARGET_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 500, 2_000, 50_000  # over all periods
_MIN_PERIOD_ROWS = 100  # fewer periods are sampled if each would get fewer rows
_MAX_SAMPLED_PERIODS = 48
_MIN_COLUMN_COUNT = 20  # measured separately, whatever the budget
_MAX_BATCH_IDS = 1 << 21  # in one call of `compute_logits`


@dataclass(frozen=True)
class ColumnGroup:
    """Input columns that are permuted together, with their indices in `SparseRows`."""

    names: list[str]
    field_indices: Int64Array
    dense_indices: Int64Array


@dataclass(frozen=True)
class ImportanceSampler:
    """Selects the periods, rows and columns to measure, so that the cost does not grow with the column count."""

    groups: list[ColumnGroup]  # one per measured column, then one for all other columns if there are any
    period_numbers: frozenset[int]
    sample_size: int  # rows per period

    def measure_step(self, step: PeriodStep, policy: Policy) -> list[Float64Array]:
        """Return one record, or none if the step is not sampled. `policy` must be in the state that serves `step`.

        A record is the period number, the sample's logloss, and its logloss with each group permuted. That is NaN
        if the group has one value in the sample.
        """
        if step.period_number not in self.period_numbers:
            return []
        rng = np.random.default_rng(abs(step.period_number))  # every policy gets the same sample
        candidates = np.flatnonzero(step.rows.sample_weights)
        if len(candidates) < 2:
            return []
        rows = step.rows.take(rng.choice(candidates, min(self.sample_size, len(candidates)), replace=False))
        losses: list[float] = []
        is_permuted: list[bool] = []
        for copies in self._iter_batches(rows):
            batch = SparseRows.concatenate(copies)
            row_losses = compute_logloss(batch.labels, compute_probabilities(policy.compute_logits(batch)))
            losses += np.average(row_losses.reshape(len(copies), -1), 1, rows.sample_weights).tolist()
            is_permuted += [copy is not rows for copy in copies]
        is_defined = np.array([True, *is_permuted[1:]]) & np.isfinite(losses)
        return [np.array([step.period_number, *np.where(is_defined, losses, np.nan)])]

    def _iter_batches(self, rows: SparseRows) -> Iterator[list[SparseRows]]:
        """Yield `rows`, then a permuted copy for each group, in batches of bounded size."""
        copy_count = max(_MAX_BATCH_IDS // max(rows.feature_ids.size + len(rows.bags.indices), 1), 1)
        groups = [None, *self.groups]
        for start in range(0, len(groups), copy_count):
            yield [permute_columns(rows, group) if group else rows for group in groups[start : start + copy_count]]


def permute_columns(rows: SparseRows, group: ColumnGroup) -> SparseRows:
    """Give each row the previous row's values of `group`. Return `rows` itself if that changes nothing.

    The rows are in random order, so this rotation is a random permutation in which no row keeps its own cell.
    """
    fields = group.field_indices[group.field_indices < rows.field_count]  # the others are added in later periods
    dense = group.dense_indices[group.dense_indices < rows.dense_features.shape[1]]
    ids, values = np.roll(rows.feature_ids[:, fields], 1, 0), np.roll(rows.dense_features[:, dense], 1, 0)
    if (ids == ids[0]).all() and np.array_equal(values, rows.dense_features[:, dense], equal_nan=True):
        return rows
    feature_ids, dense_features = rows.feature_ids.copy(), rows.dense_features.copy()
    feature_ids[:, fields] = ids
    dense_features[:, dense] = values
    return replace(rows, feature_ids=feature_ids, dense_features=dense_features)


def create_importance_sampler(
    encoder: FeatureEncoder, field_scores: Float64Array, period_numbers: Int64Array, row_count: int
) -> ImportanceSampler:
    """Divide a budget of scored rows among columns and periods.

    Args:
        encoder: The encoder after the last period.
        field_scores: Each field's association with the label. If the budget does not cover every column, those with
            the highest scores are measured separately, and the others together.
        period_numbers: The scored periods that have rows.
        row_count: The number of rows in the log.
    """
    field_indices: dict[str, list[int]] = {name: [] for name in encoder.columns}
    for index, field in enumerate(encoder.fields):
        field_indices[field.column].append(index)

    def create_group(names: list[str]) -> ColumnGroup:
        dense_indices = [encoder.schema.columns[name].dense_index for name in names]
        fields = np.array([index for name in names for index in field_indices[name]], np.int64)
        return ColumnGroup(names, fields, np.array([index for index in dense_indices if index is not None], np.int64))

    budget = max(int(row_count * _SCORED_FRACTION), _MIN_SCORED_IDS // max(len(encoder.fields), 1))
    column_count = max(budget // _TARGET_SAMPLE_ROWS, _MIN_COLUMN_COUNT)
    names = sorted(field_indices, key=lambda name: -field_scores[field_indices[name]].max(initial=-np.inf))
    groups = [create_group([name]) for name in names[:column_count]]
    if other_names := names[column_count:]:
        groups.append(create_group(other_names))
    # A short, wide log exceeds the budget, but its permuted rows stay near its own row count.
    min_rows = np.clip(row_count // _MIN_COLUMN_COUNT, _MIN_SAMPLE_ROWS, _TARGET_SAMPLE_ROWS)
    sample_rows = int(np.clip(budget // (len(groups) + 1), min_rows, _MAX_SAMPLE_ROWS))
    period_count = min(len(period_numbers), _MAX_SAMPLED_PERIODS, sample_rows // _MIN_PERIOD_ROWS)
    # One period at random from each bin: evenly spaced periods could all be Mondays.
    rng = np.random.default_rng(0)
    sampled_numbers = frozenset(int(rng.choice(part)) for part in np.array_split(period_numbers, period_count))
    return ImportanceSampler(groups, sampled_numbers, sample_rows // period_count)
