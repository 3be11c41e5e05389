"""Encoded rows: one feature id per field, a label and a sample weight.

A feature id is a row index of the embedding table. A field with several ids, or with a weighted id, holds
`BAG_FLAG + k` instead, which refers to bag k of the rows' `Bags`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from gradcast.native import kernel_no_alloc
from gradcast.native.threads import get_core_count, parallel_for_ranges
from gradcast.native.types import BoolArray, Float32Array, IndexArray, Int64Array

BIAS_ID = 0  # this table row belongs to no field: its linear weight is the model's bias
BAG_FLAG = np.uint32(1 << 31)
EMPTY_BAG = BAG_FLAG  # bag 0 has no ids: the field contributes nothing
_MIN_IDS_PER_THREAD = 1 << 21
_SAMPLE_ID_COUNT = 300_000  # rows × fields in the sample of a large period


class Bags(NamedTuple):
    """Weighted id lists, laid out as for `torch.nn.EmbeddingBag`: bag k is `offsets[k]:offsets[k + 1]`."""

    offsets: Int64Array
    indices: IndexArray
    per_sample_weights: Float32Array

    @staticmethod
    def from_sizes(sizes: NDArray[Any], indices: IndexArray, per_sample_weights: Float32Array) -> "Bags":
        """Create bags 1, 2, … with the given `sizes`, after the empty bag 0."""
        offsets = np.concatenate([[0, 0], np.cumsum(sizes)], dtype=np.int64, casting="unsafe")
        return Bags(offsets, indices, per_sample_weights)


NO_BAGS = Bags(np.zeros(2, np.int64), np.zeros(0, np.uint32), np.zeros(0, np.float32))
NO_DENSE_FEATURES = np.zeros((0, 0), np.float32)  # `SparseRows` resizes it to (row_count, 0)


class SparseRowsState(TypedDict):
    cells: IndexArray  # feature_ids
    labels: Float32Array
    weights: Float32Array  # sample_weights
    bags: list[NDArray[Any]]  # offsets, indices, per_sample_weights
    dense: NotRequired[Float32Array]  # dense_features; omitted if it has no columns


@dataclass(frozen=True)
class SparseRows:
    """The input of a model. Methods return new rows and never modify the arrays."""

    feature_ids: IndexArray  # (row_count, field_count); row-major, so that a shuffled row costs few cache misses
    labels: Float32Array  # (row_count,)
    sample_weights: Float32Array  # (row_count,)
    bags: Bags = NO_BAGS
    # (row_count, k) values of the numeric columns, NaN if missing. Policies may read them; the engine does not.
    dense_features: Float32Array = field(default_factory=lambda: NO_DENSE_FEATURES)

    def __post_init__(self) -> None:
        if self.dense_features.shape[0] != len(self.feature_ids) and not self.dense_features.shape[1]:
            object.__setattr__(self, "dense_features", np.zeros((len(self), 0), np.float32))

    def __len__(self) -> int:
        return len(self.feature_ids)

    @property
    def field_count(self) -> int:
        return self.feature_ids.shape[1]

    @property
    def has_bags(self) -> bool:
        return len(self.bags.offsets) > 2

    def take(self, indices: NDArray[np.integer[Any]]) -> "SparseRows":
        """Return the rows at `indices`, with their bags."""
        feature_ids = self.feature_ids.take(indices, axis=0)
        bags = self.bags
        if self.has_bags:
            is_bag = feature_ids > EMPTY_BAG
            bag_indices = feature_ids[is_bag] - BAG_FLAG
            starts = bags.offsets[bag_indices]
            sizes = bags.offsets[bag_indices + 1] - starts
            entries = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
            feature_ids[is_bag] = BAG_FLAG + np.arange(1, len(sizes) + 1, dtype=np.uint32)
            bags = Bags.from_sizes(sizes, bags.indices[entries], bags.per_sample_weights[entries])
        dense_features = self.dense_features.take(indices, axis=0)
        return SparseRows(feature_ids, self.labels[indices], self.sample_weights[indices], bags, dense_features)

    def sample_evenly(self, max_row_count: int) -> "SparseRows":
        return self if len(self) <= max_row_count else self.take(select_evenly_spaced(len(self), max_row_count))

    def resize_fields(self, field_count: int) -> "SparseRows":
        """Truncate the rows to `field_count` fields, or pad them: a field that was added later is empty."""
        missing_count = field_count - self.field_count
        if missing_count > 0:
            padded_ids = np.pad(self.feature_ids, ((0, 0), (0, missing_count)), constant_values=EMPTY_BAG)
            return replace(self, feature_ids=padded_ids)
        return replace(self, feature_ids=self.feature_ids[:, :field_count].copy()) if missing_count else self

    def resize_dense_features(self, column_count: int) -> "SparseRows":
        """Truncate `dense_features` to `column_count` columns, or pad it: a column that was added later is NaN."""
        if column_count == self.dense_features.shape[1]:
            return self
        kept = self.dense_features[:, :column_count]
        padding = ((0, 0), (0, column_count - kept.shape[1]))
        return replace(self, dense_features=np.pad(kept, padding, constant_values=np.nan))

    def renumber_ids(self, id_map: IndexArray) -> "SparseRows":
        """Replace each id i with `id_map[i]`."""
        feature_ids = np.empty(self.feature_ids.shape, np.uint32)
        renumber_range = partial(_renumber_ids, self.feature_ids.ravel(), id_map, feature_ids.ravel())
        parallel_for_ranges(renumber_range, feature_ids.size, get_core_count(), _MIN_IDS_PER_THREAD)
        return replace(self, feature_ids=feature_ids, bags=self.bags._replace(indices=id_map[self.bags.indices]))

    def remove_ids(self, ids: IndexArray, table_size: int) -> "SparseRows":
        id_map = np.arange(table_size, dtype=np.uint32)
        id_map[ids] = EMPTY_BAG
        return self.renumber_ids(id_map)._remove_empty_entries()

    def map_ids(self, function: Callable[[IndexArray], IndexArray]) -> "SparseRows":
        """Replace the ids with `function(ids)`, and remove those that it maps to EMPTY_BAG."""
        feature_ids = np.where(self.feature_ids < BAG_FLAG, function(self.feature_ids), self.feature_ids)
        bags = self.bags._replace(indices=function(self.bags.indices))
        return replace(self, feature_ids=feature_ids, bags=bags)._remove_empty_entries()

    def _remove_empty_entries(self) -> "SparseRows":
        """Remove the entries of bags whose id is EMPTY_BAG."""
        offsets, indices, weights = self.bags
        is_kept = indices != EMPTY_BAG
        offsets = np.concatenate([[0], np.cumsum(is_kept)])[offsets]
        return replace(self, bags=Bags(offsets, indices[is_kept], weights[is_kept]))

    @staticmethod
    def concatenate(parts: Sequence["SparseRows"]) -> "SparseRows":
        if len(parts) == 1:
            return parts[0]
        field_count = max(part.field_count for part in parts)
        feature_ids = np.concatenate([part.resize_fields(field_count).feature_ids for part in parts])
        labels = np.concatenate([part.labels for part in parts])
        sample_weights = np.concatenate([part.sample_weights for part in parts])
        dense_count = max(part.dense_features.shape[1] for part in parts)
        dense_features = np.concatenate([part.resize_dense_features(dense_count).dense_features for part in parts])
        if not any(part.has_bags for part in parts):
            return SparseRows(feature_ids, labels, sample_weights, NO_BAGS, dense_features)
        sizes = [np.diff(part.bags.offsets[1:]) for part in parts]
        row_offset = bag_offset = 0
        for part, part_sizes in zip(parts, sizes, strict=True):
            part_ids = feature_ids[row_offset : row_offset + len(part)]
            part_ids[part_ids > EMPTY_BAG] += np.uint32(bag_offset)
            row_offset += len(part)
            bag_offset += len(part_sizes)
        indices = np.concatenate([part.bags.indices for part in parts])
        bag_weights = np.concatenate([part.bags.per_sample_weights for part in parts])
        bags = Bags.from_sizes(np.concatenate(sizes), indices, bag_weights)
        return SparseRows(feature_ids, labels, sample_weights, bags, dense_features)

    def state_dict(self) -> SparseRowsState:
        bags: list[NDArray[Any]] = [self.bags.offsets, self.bags.indices, self.bags.per_sample_weights]
        state = SparseRowsState(cells=self.feature_ids, labels=self.labels, weights=self.sample_weights, bags=bags)
        if self.dense_features.shape[1]:
            state["dense"] = self.dense_features
        return state

    @classmethod
    def from_state_dict(cls, state: SparseRowsState) -> Self:
        dense_features = state.get("dense", NO_DENSE_FEATURES)
        return cls(state["cells"], state["labels"], state["weights"], Bags(*state["bags"]), dense_features)


def select_evenly_spaced(count: int, max_count: int) -> Int64Array:
    """Return at most `max_count` evenly spaced indices of `range(count)`."""
    sample_count = min(count, max_count)
    return np.arange(sample_count) * count // max(sample_count, 1)


def sample_period(rows: SparseRows) -> SparseRows:
    """Return the rows that represent a period in gradient estimates: all of them, unless the period is large."""
    return rows.sample_evenly(max(_SAMPLE_ID_COUNT // max(rows.field_count, 1), len(rows) // 128))


def find_referenced_ids(parts: Sequence[SparseRows], table_size: int) -> IndexArray:
    """Return the sorted ids that occur in `parts`, and BIAS_ID."""
    is_referenced = np.zeros(table_size + 1, np.bool_)  # bag references are clipped to the last entry
    is_referenced[BIAS_ID] = True
    for part in parts:
        _mark_ids(part.feature_ids.ravel(), is_referenced)
        is_referenced[part.bags.indices] = True
    return np.flatnonzero(is_referenced[:table_size]).astype(np.uint32)


def compact_ids(parts: Sequence[SparseRows], table_size: int) -> tuple[IndexArray, list[SparseRows]]:
    """Return the ids that `parts` reference, and `parts` with each id replaced by its index in that array.

    With `Model.extract_submodel`, this makes the cost of work on a sample independent of `table_size`.
    """
    ids = find_referenced_ids(parts, table_size)
    id_map = np.empty(table_size, np.uint32)
    id_map[ids] = np.arange(len(ids), dtype=np.uint32)
    return ids, [part.renumber_ids(id_map) for part in parts]


# These two are kernels because NumPy's indexing would first widen every id to 64 bits.
@kernel_no_alloc
def _renumber_ids(ids: IndexArray, id_map: IndexArray, output: IndexArray, start: int, stop: int) -> None:
    last = np.uint32(len(id_map) - 1)
    ids, output = ids[start:stop], output[start:stop]
    for index in range(len(ids)):
        output[index] = id_map[min(ids[index], last)] if ids[index] < BAG_FLAG else ids[index]


@kernel_no_alloc
def _mark_ids(ids: IndexArray, is_referenced: BoolArray) -> None:
    last = np.uint32(len(is_referenced) - 1)
    for feature_id in ids:
        is_referenced[min(feature_id, last)] = True
