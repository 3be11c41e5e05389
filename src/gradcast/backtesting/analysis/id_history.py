"""The field and the first step of every id, to encode a period as an older model would have."""

from dataclasses import dataclass

import numpy as np

from gradcast.features import Period
from gradcast.native.types import IndexArray, Int32Array, Int64Array
from gradcast.sparse import SparseRows, compact_ids

_NEVER = np.iinfo(np.int32).max  # the first step of an out-of-vocabulary row


@dataclass(frozen=True)
class RowSample:
    """Rows whose feature ids are indices into `ids`. The arrays after `ids` are aligned with it."""

    rows: SparseRows
    row_indices: Int64Array  # in the period
    ids: IndexArray
    field_indices: Int32Array
    first_steps: Int32Array  # the step in which each id was first learned
    oov_indices: IndexArray  # the row that each id is served from until then

    def encode_for_step(self, step_index: int) -> SparseRows:
        """Return the rows as the model served in that step would have looked them up."""
        return self.rows.renumber_ids(np.where(self.first_steps < step_index, self.ids, self.oov_indices))


class IdHistory:
    """Call `add_period` for each period in order. A table row that is evicted and reused counts as a new id."""

    def __init__(self) -> None:
        self._table = np.zeros((1, 2), np.int32)  # by id: field index, first step
        self._oov_indices = np.zeros(1, np.uint32)
        self._table_size = 1
        self._rng = np.random.default_rng(0)

    def add_period(self, step_index: int, period: Period) -> None:
        if period.table_size > len(self._table):
            self._table = np.pad(self._table, ((0, period.table_size), (0, 0)))
        self._table_size = period.table_size
        field_indices, first_steps = self._table.T
        field_indices[period.new_ids], first_steps[period.new_ids] = period.field_indices, step_index
        if period.fields:
            self._oov_indices = period.oov_indices
            field_indices[period.oov_indices], first_steps[period.oov_indices] = np.arange(len(period.fields)), _NEVER

    def sample_rows(self, rows: SparseRows, max_row_count: int) -> RowSample:
        """Sample the current step's rows at random, since similar rows are adjacent in a period."""
        if len(rows) > max_row_count:
            row_indices = self._rng.choice(len(rows), max_row_count, replace=False)
            rows = rows.take(row_indices)
        else:
            row_indices = np.arange(len(rows))
        ids, (rows,) = compact_ids([rows], self._table_size)
        field_indices, first_steps = self._table[ids].T
        return RowSample(rows, row_indices, ids, field_indices, first_steps, self._oov_indices[field_indices])
