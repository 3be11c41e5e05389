"""Mini-batch schedules: which rows each optimizer step of an epoch takes, and with what weight."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gradcast.native import kernel
from gradcast.native.hashing import draw_random_word, shuffle_in_place
from gradcast.native.types import Float64Array, IndexArray, Int64Array
from gradcast.sparse.rows import SparseRows


class BatchSchedule(NamedTuple):
    """The mini-batches of one epoch. Step s takes `rows[order[offsets[s]:offsets[s + 1]]]`."""

    rows: SparseRows
    order: IndexArray
    offsets: Int64Array
    loss_scale: float = 1.0  # Σ aᵢ: the objective is this times the weighted mean loss of `rows`

    @property
    def step_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def row_count(self) -> int:
        """The number of rows in all steps together."""
        return int(self.offsets[-1] - self.offsets[0])

    @property
    def max_batch_size(self) -> int:
        return int((self.offsets[1:] - self.offsets[:-1]).max())

    def split_steps(self, segment_count: int) -> list["BatchSchedule"]:
        """Split the epoch into consecutive segments, so that the caller can inspect the model between them."""
        steps = [self.step_count * segment // segment_count for segment in range(segment_count + 1)]
        return [self._replace(offsets=self.offsets[start : stop + 1]) for start, stop in pairwise(steps)]


def schedule_epoch(
    periods: Sequence[SparseRows], mixture_weights: ArrayLike, batch_size: int, seed: np.uint64
) -> BatchSchedule:
    """Schedule a shuffled epoch on the loss Σ aᵢ rᵢ, where rᵢ is period i's mean loss and a is `mixture_weights`.

    Each step takes one batch from each of the b periods. A row of period i has weight aᵢ · b · n̄ / nᵢ, where nᵢ is
    the period's total sample weight. Equal mixture weights on equal periods thus leave every row's weight at 1: the
    gradient is a sum over rows, as Adagrad needs.
    """
    total_weights = np.array([rows.sample_weights.sum(dtype=np.float64) for rows in periods])
    nonempty = np.flatnonzero(total_weights)
    if not len(nonempty):
        return BatchSchedule(periods[0], np.zeros(0, np.uint32), np.zeros(1, np.int64))
    period_weights = redistribute_weights(mixture_weights, periods)[nonempty]
    row_counts = np.array([len(periods[index]) for index in nonempty.tolist()])
    rows = SparseRows.concatenate([periods[index].resize_dense_features(0) for index in nonempty.tolist()])
    scales = (period_weights * total_weights.sum() / total_weights[nonempty]).astype(np.float32)
    if (scales != 1).any():
        rows = replace(rows, sample_weights=rows.sample_weights * np.repeat(scales, row_counts))
    step_count = -(-len(rows) // (len(row_counts) * batch_size))
    order, offsets = _interleave_periods(row_counts, step_count, seed)
    return BatchSchedule(rows, order, offsets, float(period_weights.sum()))


def redistribute_weights(mixture_weights: ArrayLike, periods: Sequence[SparseRows]) -> Float64Array:
    """Set the weights of empty periods to zero, and rescale the others to preserve the L1 norm."""
    remaining = np.asarray(mixture_weights, np.float64) * [rows.sample_weights.any() for rows in periods]
    return remaining * (np.abs(mixture_weights).sum() / np.abs(remaining).sum()) if remaining.any() else remaining


def schedule_sequential(rows: SparseRows, batch_size: int) -> BatchSchedule:
    """Schedule one epoch over `rows` without shuffling."""
    offsets = np.append(np.arange(0, len(rows), batch_size), len(rows))
    return BatchSchedule(rows, np.arange(len(rows), dtype=np.uint32), offsets)


@kernel
def _interleave_periods(row_counts: Int64Array, step_count: int, seed: np.uint64) -> tuple[IndexArray, Int64Array]:
    """Shuffle each period's rows, and give each step an equal fraction of every period."""
    total_count = 0
    for count in row_counts:  # explicit loops compile faster than Numba's sum and arange
        total_count += count
    shuffled, order = np.empty(total_count, np.uint32), np.empty(total_count, np.uint32)
    for row in range(total_count):
        shuffled[row] = row
    start = 0
    for period in range(len(row_counts)):
        shuffle_in_place(shuffled[start : start + row_counts[period]], draw_random_word(seed, period))
        start += row_counts[period]
    offsets = np.empty(step_count + 1, np.int64)
    offsets[0] = position = 0
    for step in range(step_count):
        start = 0
        for count in row_counts:
            for index in range(start + count * step // step_count, start + count * (step + 1) // step_count):
                order[position] = shuffled[index]
                position += 1
            start += count
        offsets[step + 1] = position
    return order, offsets
