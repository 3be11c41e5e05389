"""The table rows that one rank holds, and the collective operations that combine all ranks' rows."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from gradcast.distributed.rpc import RpcCoordinator, get_coordinator
from gradcast.native.types import IndexArray
from gradcast.sparse import BIAS_ID, EMPTY_BAG, ProcessGroup, SparseRows, TableShard


class RankShard(TableShard, ProcessGroup):
    """Ids are assigned to ranks round-robin, whatever their field, so a field of any size is sharded evenly.

    An id is a row of the whole table, and a local index is a row of this rank's table. Row 0 of both is the bias.
    A collective returns identical bits on every rank, so all ranks take the same branches afterwards.
    """

    def __init__(self, coordinator: RpcCoordinator) -> None:
        self.rank = coordinator.rank
        self.world_size = coordinator.world_size
        self._guard_collective = coordinator.guard_collective

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def is_local(self, ids: IndexArray) -> NDArray[np.bool_]:
        """Return whether this rank owns each id. The result for BIAS_ID is undefined."""
        return (ids - 1) % self.world_size == self.rank

    def to_local_indices(self, ids: IndexArray) -> IndexArray:
        return (ids + (self.world_size - 1)) // self.world_size

    def to_global_ids(self, local_indices: IndexArray) -> IndexArray:
        ids = (local_indices - 1) * self.world_size + (self.rank + 1)
        return np.where(local_indices == BIAS_ID, local_indices, ids)

    def count_local_rows(self, table_size: int) -> int:
        return 1 + len(range(1 + self.rank, table_size, self.world_size))

    def count_global_rows(self, local_table_size: int) -> int:
        return 1 + self.all_reduce_count(local_table_size - 1)

    def select_local(self, ids: IndexArray, *values: NDArray[Any]) -> tuple[Any, ...]:
        mask = (ids == BIAS_ID) | self.is_local(ids)
        return self.to_local_indices(ids[mask]), *(array[mask] for array in values)

    def localize_rows(self, rows: SparseRows) -> SparseRows:
        return rows.map_ids(lambda ids: np.where(self.is_local(ids), self.to_local_indices(ids), EMPTY_BAG))

    def fetch_values(self, local_values: NDArray[Any], ids: IndexArray) -> NDArray[Any]:
        mask = np.where(ids == BIAS_ID, self.rank == 0, self.is_local(ids))  # only rank 0 contributes the bias
        values = np.zeros((len(ids), *local_values.shape[:-1]), local_values.dtype)
        values[mask] = local_values.T[self.to_local_indices(ids[mask])]
        return self.merge_disjoint(values).T

    def sum_shards(self, partial_sums: NDArray[Any]) -> None:
        self._all_reduce(partial_sums)

    def merge_disjoint(self, array: NDArray[Any]) -> NDArray[Any]:
        """Combine, in place, arrays in which each entry is nonzero on at most one rank. An int32 sum keeps the bits."""
        self._all_reduce(array.reshape(-1).view(np.int32))
        return array

    def all_reduce_count(self, count: int) -> int:
        """Return the sum of every rank's `count`."""
        total = np.array([count], np.int64)
        self._all_reduce(total)
        return int(total[0])

    def _all_reduce(self, array: NDArray[Any]) -> None:
        with self._guard_collective():
            dist.all_reduce(torch.from_numpy(array))

    def all_gather_objects(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in rank order."""
        values = [None] * self.world_size
        with self._guard_collective():
            dist.all_gather_object(values, value)
        return values

    def broadcast_array(self, array: NDArray[Any]) -> None:
        """Overwrite the contiguous `array` with that of rank 0."""
        with self._guard_collective():
            dist.broadcast(torch.from_numpy(array.reshape(-1).view(np.uint8)), 0)

    def all_gather(self, array: NDArray[Any], split_offsets: Sequence[int]) -> None:
        with self._guard_collective():
            for rank, (start, stop) in enumerate(pairwise(split_offsets)):
                if start < stop:
                    dist.broadcast(torch.from_numpy(array[start:stop]), rank)


@cache
def get_local_shard() -> RankShard:
    return RankShard(get_coordinator())
