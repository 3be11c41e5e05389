"""Subsample a dataset and shrink its id space to match, so that the cost of a trial follows the sample's size."""

import math
from dataclasses import replace

import numpy as np

from gradcast.native.types import IndexArray, Int64Array
from gradcast.sparse import SparseRows, find_referenced_ids, select_evenly_spaced
from gradcast.training.censoring import censor_dataset
from gradcast.training.dataset import EncodedDataset, PeriodStep


def subsample_steps(dataset: EncodedDataset, step_count: int, fraction: float) -> list[PeriodStep]:
    """Return the first `step_count` steps, each with `fraction` of its rows and the labels known after them."""
    dataset = censor_dataset(dataset, step_count)
    if fraction >= 1:
        return [dataset[index] for index in range(step_count)]
    steps = [_subsample_rows(dataset[index], fraction) for index in range(step_count)]
    periods = [step.period for step in steps if step.period]
    if not periods:
        return steps
    parts = [period.rows for period in periods] + [step.scoring_rows for step in steps if step.scoring_rows is not None]
    ids = np.union1d(find_referenced_ids(parts, periods[-1].table_size), periods[-1].oov_indices)
    id_map = np.zeros(periods[-1].table_size, np.uint32)  # 0 for an id that is not in the sample
    id_map[ids] = np.arange(len(ids))
    return [_renumber_ids(step, ids, id_map) for step in steps]


def _subsample_rows(step: PeriodStep, fraction: float) -> PeriodStep:
    def select_indices(rows: SparseRows) -> Int64Array:
        return select_evenly_spaced(len(rows), math.ceil(len(rows) * fraction))

    period, scoring_rows = step.period, step.scoring_rows
    if period:
        indices = select_indices(period.rows)
        order, fractions = period.order[indices], period.period_fraction[indices]
        period = replace(period, rows=period.rows.take(indices), order=order, period_fraction=fractions)
    if scoring_rows is not None:
        indices = select_indices(scoring_rows)
        scoring_rows = scoring_rows.take(indices)
    return PeriodStep(step.period_number, period, scoring_rows, step.positions[indices])


def _renumber_ids(step: PeriodStep, ids: IndexArray, id_map: IndexArray) -> PeriodStep:
    if period := step.period:
        is_sampled = id_map[period.new_ids] > 0
        period = replace(
            period,
            rows=period.rows.renumber_ids(id_map),
            oov_indices=id_map[period.oov_indices],
            table_size=int(np.searchsorted(ids, period.table_size)),
            new_ids=id_map[period.new_ids[is_sampled]],
            keys=period.keys[is_sampled],
            field_indices=period.field_indices[is_sampled],
            evicted=id_map[period.evicted[id_map[period.evicted] > 0]],
        )
    scoring_rows = None if step.scoring_rows is None else step.scoring_rows.renumber_ids(id_map)
    return replace(step, period=period, scoring_rows=scoring_rows)
