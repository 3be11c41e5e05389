"""Encoded rows, batch schedules and sharding interfaces, shared by the feature encoder, the engine and the policies."""

from gradcast.sparse.batches import BatchSchedule, redistribute_weights, schedule_epoch, schedule_sequential
from gradcast.sparse.reductions import gather_by_id, scatter_add_by_id
from gradcast.sparse.rows import (
    BAG_FLAG,
    BIAS_ID,
    EMPTY_BAG,
    NO_BAGS,
    Bags,
    SparseRows,
    SparseRowsState,
    compact_ids,
    find_referenced_ids,
    sample_period,
    select_evenly_spaced,
)
from gradcast.sparse.sharding import BY_ID, ProcessGroup, TableShard

__all__ = [
    "BAG_FLAG", "BIAS_ID", "BY_ID", "EMPTY_BAG", "NO_BAGS", "Bags", "BatchSchedule", "ProcessGroup", "SparseRows",
    "SparseRowsState", "TableShard", "compact_ids", "find_referenced_ids", "gather_by_id", "redistribute_weights",
    "sample_period", "scatter_add_by_id", "schedule_epoch", "schedule_sequential", "select_evenly_spaced",
]  # fmt: skip
