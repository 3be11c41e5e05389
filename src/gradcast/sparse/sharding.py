"""Interfaces for a model that spans several processes. These classes implement the single-process case."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from gradcast.native.types import IndexArray
from gradcast.sparse.rows import SparseRows

BY_ID = "by_id"  # in a state dict, the key of the arrays that have one entry per local table row


class TableShard:
    """The table rows that this process holds: all of them, unless `distributed` substitutes a subclass.

    A policy with per-id statistics uses it to store only those of the local ids.
    """

    def count_local_rows(self, table_size: int) -> int:
        """Return the number of local table rows. In every shard, the first one is the bias."""
        return table_size

    def select_local(self, ids: IndexArray, *values: NDArray[Any]) -> tuple[Any, ...]:
        """Return the local indices of those `ids` that are in this shard, and their entries of each of `values`."""
        return ids, *values

    def localize_rows(self, rows: SparseRows) -> SparseRows:
        """Remove the ids of other shards from `rows`, and replace the rest with their local indices."""
        return rows

    def fetch_values(self, local_values: NDArray[Any], ids: IndexArray) -> NDArray[Any]:
        """Return the entries for `ids` along the last axis of a sharded array, from whichever shards hold them."""
        return local_values[..., ids]

    def sum_shards(self, partial_sums: NDArray[Any]) -> None:
        """Replace the contiguous `partial_sums` with their elementwise sum over all shards."""


class ProcessGroup:
    """The processes that split the tower's computation, each with a replica of the model.

    There is only this process, unless `distributed` substitutes a subclass.
    """

    rank = 0
    world_size = 1

    def get_split_offsets(self, item_count: int) -> list[int]:
        """Return offsets such that rank r takes the items `offsets[r]:offsets[r + 1]`."""
        return [item_count * rank // self.world_size for rank in range(self.world_size + 1)]

    def get_local_range(self, split_offsets: Sequence[int]) -> tuple[int, int]:
        return split_offsets[self.rank], split_offsets[self.rank + 1]

    def all_gather(self, array: NDArray[Any], split_offsets: Sequence[int]) -> None:
        """Overwrite every other rank's range of the first axis of `array` with that rank's values."""
