"""Convert between the ranks' sharded states and the state that a single process would have.

Only arrays under a BY_ID key are sharded. Gathered arrays are memory-mapped from rank 0's temporary directory.
"""

import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradcast.distributed.shard import get_local_shard
from gradcast.native.types import IndexArray
from gradcast.persistence.spill import ReadOnlyMemmap
from gradcast.sparse import BY_ID

_ROWS_PER_MESSAGE = 1 << 17


@dataclass(frozen=True)
class _ArraySpec:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def gather_state(local_state: Any) -> Any:
    """Return the unsharded state on rank 0. The result on the other ranks is incomplete."""
    return _map_sharded_arrays(local_state, _gather_array)


def get_state_spec(state: Any) -> Any:
    """Return `state` with only the shape and dtype of each sharded array, which is small enough to broadcast."""
    return _map_sharded_arrays(state, lambda array: _ArraySpec(array.shape, array.dtype))


def scatter_state(state: Any) -> Any:
    """Return this rank's shard, given the unsharded state on rank 0 and its spec on the other ranks."""
    return _map_sharded_arrays(state, _scatter_array)


def _map_sharded_arrays(node: Any, function: Callable[[Any], Any], is_sharded: bool = False) -> Any:
    if isinstance(node, dict):
        return {key: _map_sharded_arrays(value, function, is_sharded or key == BY_ID) for key, value in node.items()}
    if isinstance(node, list):
        return [_map_sharded_arrays(value, function, is_sharded) for value in node]
    return function(node) if is_sharded else node


def _iterate_id_chunks(table_size: int) -> Iterator[IndexArray]:
    for start in range(0, table_size, _ROWS_PER_MESSAGE):
        yield np.arange(start, min(start + _ROWS_PER_MESSAGE, table_size), dtype=np.uint32)


def _gather_array(local_array: NDArray[Any]) -> NDArray[Any] | None:
    shard = get_local_shard()
    table_size = shard.count_global_rows(len(local_array))
    chunks = (shard.fetch_values(local_array.T, ids).T for ids in _iterate_id_chunks(table_size))
    if shard.rank != 0:
        deque(chunks, maxlen=0)  # join each collective, and discard its result
        return None
    with tempfile.TemporaryFile(prefix="gradcast-") as file:
        file.writelines(chunk.data for chunk in chunks)
        file.flush()
        return np.memmap(file, local_array.dtype, "r", shape=(table_size, *local_array.shape[1:])).view(ReadOnlyMemmap)


def _scatter_array(array: Any) -> NDArray[Any]:
    shard = get_local_shard()
    table_size, *row_shape = array.shape
    local_array = np.empty((shard.count_local_rows(table_size), *row_shape), array.dtype)
    for ids in _iterate_id_chunks(table_size):
        chunk = np.asarray(array)[ids] if shard.rank == 0 else np.empty((len(ids), *row_shape), array.dtype)
        shard.broadcast_array(chunk)
        local_indices, values = shard.select_local(ids, chunk)
        local_array[local_indices] = values
    return local_array
