"""The per-id statistics that look-ahead keeps. Their size does not depend on the number of periods."""

from typing import NamedTuple, Self

import numpy as np

from gradcast.engine import Model
from gradcast.features import Period
from gradcast.native import kernel_no_alloc
from gradcast.native.memory import copy_in_parallel
from gradcast.native.types import Float32Array, IndexArray, Int32Array
from gradcast.sparse import BIAS_ID, BY_ID

# The rows of `IdStatistics.values`, in stored order. Each of the first four sums has one row for the end of the last
# period, then one row per decay.
POSITIVES, NEGATIVES = slice(0, 4), slice(4, 8)  # weighted label counts
RESIDUAL, HESSIAN = slice(8, 11), slice(11, 14)  # Σ (y − p) and Σ p(1 − p), after the trunk trained on the rows
AGE, WEIGHT, MEAN_WEIGHT, SEASONAL_STEP = 14, 15, 16, 17  # WEIGHT is the trunk's linear weight
_STATISTIC_COUNT = 18
_COUNT_DECAYS = np.array([0.25, 0.84, 1], np.float32)  # windows of about 1 period, about 6 periods, and all periods
_RESIDUAL_DECAYS = np.array([0, 0.5], np.float32)
_WEIGHT_DECAY = 0.75  # of the moving average MEAN_WEIGHT

_SEASON_DECAY = 0.9  # per season
_SEASON_DAMPING = 20
_MAX_SEASON_IDS = 1 << 15  # the ids with the largest Hessians; the rest have too few rows to show a pattern


class IdStatistics:
    """Exponentially decayed sums for each id of the trunk's local table shard."""

    def __init__(self, values: Float32Array | None = None, field_indices: Int32Array | None = None) -> None:
        self._buffer = np.zeros((_STATISTIC_COUNT, 1), np.float32) if values is None else values
        self.field_indices = np.zeros(1, np.int32) if field_indices is None else field_indices  # (id_count,)

    @property
    def values(self) -> Float32Array:
        """(_STATISTIC_COUNT, id_count). Each statistic is contiguous, so that NumPy vectorizes over ids."""
        return self._buffer[:, : len(self.field_indices)]

    def admit_ids(self, period: Period, trunk: Model) -> None:
        id_count = trunk.shard.count_local_rows(period.table_size)
        if id_count > self._buffer.shape[1]:
            previous_values = self.values
            self._buffer = np.zeros((_STATISTIC_COUNT, trunk.get_table_capacity(id_count) | 16), np.float32)
            self.values[...] = previous_values
        self.field_indices = np.pad(self.field_indices, (0, id_count - len(self.field_indices)))
        oov_fields = np.arange(len(period.oov_indices))
        for ids, field_indices in ((period.oov_indices, oov_fields), (period.new_ids, period.field_indices)):
            local_indices, local_fields = trunk.shard.select_local(ids, field_indices)
            self.field_indices[local_indices] = local_fields

    def add_period(self, ids: slice, counts: Float32Array, residuals: Float32Array, weights: Float32Array) -> None:
        """Decay the statistics of a range of local ids, and add one period.

        Args:
            ids: The range to update.
            counts: (id_count, 4) sums of positives and negatives, as `_decay_and_add` takes them.
            residuals: (id_count, 4) sums of residuals and Hessians, likewise.
            weights: (id_count,) the trunk's linear weights.
        """
        _decay_and_add(self._buffer[: RESIDUAL.start], ids.start, _COUNT_DECAYS, counts[ids])
        _decay_and_add(self._buffer[RESIDUAL.start : AGE], ids.start, _RESIDUAL_DECAYS, residuals[ids])
        values = self._buffer[:, ids]
        values[AGE] += (values[AGE] > 0) | (values[POSITIVES][-1] != 0) | (values[NEGATIVES][-1] != 0)
        values[WEIGHT] = weights[ids]
        values[MEAN_WEIGHT] += (1 - _WEIGHT_DECAY) * (values[WEIGHT] - values[MEAN_WEIGHT])

    def clear_ids(self, local_indices: np.ndarray) -> None:
        for row in self._buffer:  # several times as fast as indexing the columns
            row[local_indices] = 0

    def copy(self) -> "IdStatistics":
        return IdStatistics(self.values.copy(), self.field_indices.copy())

    def state_dict(self) -> dict[str, list[np.ndarray]]:
        return {BY_ID: [self.field_indices, *self.values]}

    @classmethod
    def from_state_dict(cls, state: dict[str, list[np.ndarray]], thread_count: int = 1) -> Self:
        field_indices, *values = state[BY_ID]
        capacity = len(field_indices) + len(field_indices) // 4  # so that the next period's new ids need no copy
        buffer = np.zeros((_STATISTIC_COUNT, capacity | 16), np.float32)
        for target, source in zip(buffer, values, strict=True):
            copy_in_parallel(target, source, thread_count)
        return cls(buffer, field_indices)


@kernel_no_alloc
def _decay_and_add(values: Float32Array, start: int, decays: Float32Array, sums: Float32Array) -> None:
    """Update two statistics. `sums` has two columns for each: over the end of the period, and over all of it."""
    for statistic in range(2):
        first_row = statistic * (1 + len(decays))
        row = values[first_row, start:]
        for id in range(len(sums)):
            row[id] = sums[id, 2 * statistic]
        for index in range(len(decays)):
            row, decay = values[first_row + 1 + index, start:], decays[index]
            for id in range(len(sums)):
                decayed = row[id] * decay  # flushed to zero below, because denormals are slow
                row[id] = (decayed if abs(decayed) > 1e-12 else np.float32(0)) + sums[id, 2 * statistic + 1]


class SeasonalResiduals(NamedTuple):
    """The trunk's residuals at one position of the season: for example last Monday and the Mondays before it."""

    ids: IndexArray = np.array([BIAS_ID], np.uint32)  # sorted, so the bias is first
    sums: Float32Array = np.zeros((1, 2), np.float32)  # (id_count, 2): decayed Σ (y − p) and Σ p(1 − p)

    def add_period(self, ids: IndexArray, sums: Float32Array) -> "SeasonalResiduals":
        merged_ids = np.sort(np.concatenate([self.ids, ids]))
        merged_ids = merged_ids[np.append(True, merged_ids[1:] != merged_ids[:-1])]  # much faster than `np.union1d`
        merged_sums = np.zeros((len(merged_ids), 2), np.float32)
        merged_sums[np.searchsorted(merged_ids, self.ids)] = _SEASON_DECAY * self.sums
        merged_sums[np.searchsorted(merged_ids, ids)] += sums
        hessians = merged_sums[:, 1]
        cutoff = np.partition(hessians, -_MAX_SEASON_IDS)[-_MAX_SEASON_IDS] if len(hessians) > _MAX_SEASON_IDS else 0
        kept = (hessians > cutoff) | (merged_ids == BIAS_ID)
        return SeasonalResiduals(merged_ids[kept], merged_sums[kept])

    def remove_ids(self, ids: IndexArray) -> "SeasonalResiduals":
        kept = ~np.isin(self.ids, ids)
        return SeasonalResiduals(self.ids[kept], self.sums[kept])

    def compute_newton_steps(self) -> Float32Array:
        return self.sums[:, 0] / (self.sums[:, 1] + _SEASON_DAMPING)
