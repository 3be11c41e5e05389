"""Count the unknown and missing cells of the rows that are scored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradcast.features.column import Field
from gradcast.features.string_hashing import MISSING_TOKEN
from gradcast.features.tokenizer import TokenizedColumn
from gradcast.native.types import IndexArray, Int64Array


class CellCounts(NamedTuple):
    cell_count: int
    unknown_count: int  # cells with a value that is out of vocabulary
    missing_count: int


class CellCounter:
    """Counts by field, once `start_counting` is called. It takes no lock, so concurrent threads may lose a count."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = list(fields)
        self.counts: Int64Array | None = None  # (field_count, 3), as in CellCounts

    def start_counting(self) -> None:
        self.counts = np.zeros((len(self.fields), len(CellCounts._fields)), np.int64)

    def add_cells(self, field_indices: Int64Array, column: TokenizedColumn, ids: IndexArray) -> None:
        """Count `column`, which holds these fields' values concatenated, and whose tokens have these `ids`."""
        if self.counts is None or not len(ids):
            return
        oov_indices = np.array([[self.fields[index].oov_index] for index in field_indices])
        is_missing = column.tokens.reshape(len(field_indices), -1) == MISSING_TOKEN
        is_unknown = (ids.reshape(is_missing.shape) == oov_indices) & ~is_missing
        if column.lengths is not None:
            if self.fields[field_indices[0]].kind == "vector":  # a missing dimension has weight 0
                is_missing = np.reshape(column.per_sample_weights == 0, (1, -1))
            starts = np.cumsum(column.lengths) - column.lengths
            is_missing = np.logical_and.reduceat(is_missing, starts, axis=1)
            is_unknown = np.logical_or.reduceat(is_unknown, starts, axis=1)
        self.counts[field_indices] += np.sum([np.ones_like(is_missing), is_unknown, is_missing], axis=2).T

    def get_column_counts(self) -> dict[str, CellCounts]:
        """Return the counts of each column's ids or, if it has only bins, of its coarse bins."""
        counts: dict[str, CellCounts] = {}
        for field, row in zip(self.fields, [] if self.counts is None else self.counts.tolist(), strict=False):
            if not field.is_retired and (field.column not in counts or not field.bin_count):
                counts[field.column] = CellCounts(*row)
        return counts
