"""Group a period's rows into clusters, such as sessions, which are the independent units of its sampling noise."""

from collections.abc import Iterator

import numpy as np

from gradcast.backtesting.analysis.id_history import RowSample
from gradcast.logs.readers.frames import remove_name
from gradcast.native.types import Int64Array
from gradcast.sparse import BAG_FLAG
from gradcast.training.dataset import PeriodStep

_MIN_CLUSTER_COUNT = 30  # fewer cannot estimate the noise
_MIN_NEW_FRACTION = 0.9  # of a session column's rows
_TIME_SLOT_COUNT = 96  # 15 minutes of a day: longer than most sessions


def assign_clusters(sample: RowSample, step: PeriodStep, step_index: int, group_column: str | None) -> Int64Array:
    """Return (row_count,) cluster indices: by session id, time slot or `group_column`, or else one for each row."""
    for keys in _iter_cluster_keys(sample, step, step_index, group_column):
        distinct_keys, clusters = np.unique(keys, return_inverse=True)
        if _MIN_CLUSTER_COUNT <= len(distinct_keys) <= len(keys) / 1.5:
            return clusters
    return np.arange(len(sample.rows))


def _iter_cluster_keys(
    sample: RowSample, step: PeriodStep, step_index: int, group_column: str | None
) -> Iterator[np.ndarray]:
    is_new_id = sample.first_steps == step_index
    new_id_counts = np.bincount(sample.field_indices[is_new_id], minlength=sample.rows.field_count)
    for field_index in np.argsort(new_id_counts, kind="stable"):  # the largest clusters first
        if new_id_counts[field_index] >= _MIN_CLUSTER_COUNT:
            ids = sample.rows.feature_ids[:, field_index]
            if is_new_id[ids[ids < BAG_FLAG]].sum() >= _MIN_NEW_FRACTION * len(ids):
                yield ids
    assert step.period
    yield np.floor(step.period.period_fraction[sample.row_indices] * _TIME_SLOT_COUNT)
    if group_column and step.segments is not None and step.scoring_rows is None:  # else they are another period's
        yield remove_name(step.segments.get_column(group_column)).gather(sample.row_indices).hash().to_numpy()
