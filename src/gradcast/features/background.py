"""A small sample of recent encoded rows: the typical rows that `explain` compares a row with."""

from dataclasses import replace

import numpy as np

from gradcast.features.period import Period
from gradcast.native.types import IndexArray, Int64Array
from gradcast.sparse import BAG_FLAG, SparseRows
from gradcast.sparse.rows import SparseRowsState

BACKGROUND_ROW_COUNT = 256
_MAX_STALE_FRACTION = 0.875  # of the sample that survives a large period, so that it spans about a week of days


class BackgroundSample:
    """At most BACKGROUND_ROW_COUNT rows of recent periods, newest first. Labels are not kept."""

    def __init__(self, rows: SparseRows | None = None) -> None:
        self.rows = rows

    def add_period(self, period: Period) -> None:
        """Replace the oldest rows with a sample of `period`, and treat the ids that it evicts as unknown."""
        parts = [] if self.rows is None else [self.rows]
        kept_count = min(sum(map(len, parts)), int(_MAX_STALE_FRACTION * BACKGROUND_ROW_COUNT))
        if len(indices := _sample_by_weight(period.rows, BACKGROUND_ROW_COUNT - kept_count)):
            sample = period.rows.take(indices)
            labels, weights = np.zeros(len(sample), np.float32), np.ones(len(sample), np.float32)
            parts.insert(0, replace(sample, labels=labels, sample_weights=weights))
        if parts:
            rows = SparseRows.concatenate(parts)
            rows = rows.take(np.arange(BACKGROUND_ROW_COUNT)) if len(rows) > BACKGROUND_ROW_COUNT else rows
            self.rows = _mask_evicted_ids(rows, period) if len(period.evicted) else rows

    def get_rows(self, oov_indices: IndexArray, dense_count: int) -> SparseRows:
        """Return the sample with all current fields. If there is none, return one row of out-of-vocabulary ids."""
        rows = self.rows or SparseRows(oov_indices[None], np.zeros(1, np.float32), np.ones(1, np.float32))
        return rows.resize_fields(len(oov_indices)).resize_dense_features(dense_count)

    def state_dict(self) -> SparseRowsState | None:
        return None if self.rows is None else self.rows.state_dict()

    @staticmethod
    def from_state_dict(state: SparseRowsState | None) -> "BackgroundSample":
        return BackgroundSample(None if state is None else SparseRows.from_state_dict(state))


def _sample_by_weight(rows: SparseRows, max_count: int) -> Int64Array:
    """Return a systematic sample, proportional to the weights. It is random because rows are in hash order."""
    stride = len(rows) // (64 * max_count) + 1  # bounds the cost on a large period
    cumulative_weights = np.cumsum(rows.sample_weights[::stride], dtype=np.float64)
    if not len(rows) or cumulative_weights[-1] <= 0:
        return np.zeros(0, np.int64)
    count = min(max_count, len(rows))
    return stride * np.searchsorted(cumulative_weights, (np.arange(count) + 0.5) / count * cumulative_weights[-1])


def _mask_evicted_ids(rows: SparseRows, period: Period) -> SparseRows:
    """Replace each evicted id with its field's out-of-vocabulary id, because its table row will be reused."""
    oov_ids = np.broadcast_to(period.oov_indices[: rows.field_count], rows.feature_ids.shape)
    feature_ids = np.where(np.isin(rows.feature_ids, period.evicted), oov_ids, rows.feature_ids)
    is_bag = rows.feature_ids >= BAG_FLAG
    bag_oov_ids = np.zeros(len(rows.bags.offsets) - 1, np.uint32)
    bag_oov_ids[rows.feature_ids[is_bag] - BAG_FLAG] = oov_ids[is_bag]
    entry_oov_ids = np.repeat(bag_oov_ids, np.diff(rows.bags.offsets))
    indices = np.where(np.isin(rows.bags.indices, period.evicted), entry_oov_ids, rows.bags.indices)
    return replace(rows, feature_ids=feature_ids, bags=rows.bags._replace(indices=indices))
