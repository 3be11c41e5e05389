"""A model whose embedding tables are sharded over the ranks. Every rank makes each call, with the same arguments.

An epoch is split into chunks. For each chunk, all ranks fetch the table rows that it references, train that submodel
with the single-process kernels, and keep their local rows. The number of ranks therefore changes no bit. Summing the
ranks' partial sums instead would round differently, and a tower amplifies that into the third digit of the logloss.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from gradcast.config import ModelSettings
from gradcast.distributed.shard import RankShard, get_local_shard
from gradcast.engine import LogitAdjustment, Model, Parameters
from gradcast.engine.cpu.model import CpuModel
from gradcast.engine.factory import create_cpu_model
from gradcast.native.types import Float32Array, IndexArray, UInt64Array
from gradcast.persistence.state_file import StateDict
from gradcast.sparse import BIAS_ID, BatchSchedule, SparseRows, compact_ids

_MIN_IDS_PER_CHUNK = 1_000_000  # rows × fields
_MIN_DATA_PARALLEL_WEIGHTS = 100_000  # a smaller tower takes less time to run than its activations take to send


class ShardedModel(Model):
    shard: RankShard

    def __init__(self, settings: ModelSettings) -> None:
        self.local_model = create_cpu_model(settings)  # this rank's table rows, plus the bias and the tower
        super().__init__(self.local_model.settings)
        self.shard = get_local_shard()

    @property
    def tower_field_count(self) -> int:
        return self.local_model.tower_field_count

    @property
    def _rows_per_chunk(self) -> int:
        """Grows with a large table, because `compact_ids` scans the whole table for each chunk."""
        return max(_MIN_IDS_PER_CHUNK, self.table_size // 32) // max(len(self.fields), 1)

    def admit_ids(self, fields: Sequence[str], table_size: int, ids: IndexArray, keys: UInt64Array) -> None:
        self.local_model.admit_ids(fields, self.shard.count_local_rows(table_size), *self.shard.select_local(ids, keys))
        self.fields = tuple(fields)
        self.table_size = table_size

    def evict_ids(self, ids: IndexArray) -> None:
        self.local_model.evict_ids(*self.shard.select_local(ids))

    def train(self, batches: BatchSchedule) -> None:
        if not batches.row_count:
            return
        chunk_count = min(batches.step_count, -(-batches.row_count // self._rows_per_chunk))
        for chunk in batches.split_steps(chunk_count):
            start, stop = chunk.offsets[[0, -1]]
            ids, (rows,) = compact_ids([batches.rows.take(batches.order[start:stop])], self.table_size)
            submodel = self.extract_submodel(ids)
            if submodel.tower.weights.shape[1] >= _MIN_DATA_PARALLEL_WEIGHTS:
                submodel.process_group = self.shard
            submodel.train(BatchSchedule(rows, np.arange(len(rows), dtype=np.uint32), chunk.offsets - start))
            local_indices, *trained_tables = self.shard.select_local(ids, *submodel.tables)
            for table, values in zip(self.local_model.tables, trained_tables, strict=True):
                table[local_indices] = values
            self.local_model.tower = submodel.tower
            self.step_count = self.local_model.step_count = submodel.step_count

    def compute_logits(self, rows: SparseRows, adjustment: LogitAdjustment | None = None) -> Float32Array:
        rows = rows.resize_fields(len(self.fields))  # the ids of a newer field are not in the table yet
        logits = np.empty(len(rows), np.float32)
        for start in range(0, len(rows), self._rows_per_chunk):
            row_indices = np.arange(start, min(start + self._rows_per_chunk, len(rows)))
            ids, (chunk,) = compact_ids([rows.take(row_indices)], self.table_size)
            chunk_adjustment = adjustment and LogitAdjustment(
                adjustment.scale, self.shard.fetch_values(adjustment.linear_weights, ids)
            )
            split_offsets = self.shard.get_split_offsets(len(chunk))
            indices = np.arange(*self.shard.get_local_range(split_offsets))  # the rows that this rank scores
            logits[start + indices] = self.extract_submodel(ids).compute_logits(chunk.take(indices), chunk_adjustment)
            self.shard.all_gather(logits[start:], split_offsets)
        return logits

    def compute_gradients(self, parts: Sequence[SparseRows]) -> Parameters:
        return self.extract_submodel(self._resolve_ids(None)).compute_gradients(parts)

    def compute_step_scales(self) -> Parameters:
        return self.extract_submodel(self._resolve_ids(None)).compute_step_scales()

    def get_parameters(self, ids: IndexArray | None = None) -> Parameters:
        return self.extract_submodel(self._resolve_ids(ids)).get_parameters()

    def get_linear_weights(self) -> Float32Array:
        return self.local_model.get_linear_weights()

    def set_parameters(self, values: Parameters, ids: IndexArray | None = None) -> None:
        local_indices, embeddings, linear_weights = self.shard.select_local(self._resolve_ids(ids), *values[:2])
        self.local_model.set_parameters(Parameters(embeddings, linear_weights, values.tower), local_indices)

    def extract_submodel(self, ids: IndexArray) -> CpuModel:
        submodel = self.local_model.extract_submodel(np.full(len(ids), BIAS_ID, np.uint32))
        submodel.rates = self.rates
        for source, target in zip(self.local_model.tables, submodel.tables, strict=True):
            target[:] = self.shard.fetch_values(source.T, ids).T
        return submodel

    def _resolve_ids(self, ids: IndexArray | None) -> IndexArray:
        """Return `ids`, or every id for None."""
        return np.arange(self.table_size, dtype=np.uint32) if ids is None else ids

    def copy(self) -> Self:
        clone: Any = self._clone(self.table_size)
        clone.local_model = self.local_model.copy()
        return clone

    def state(self) -> StateDict:
        return self.local_model.state()

    def restore(self, state: StateDict) -> None:
        self.local_model.restore(state)
        self.fields = self.local_model.fields
        self.step_count = self.local_model.step_count
        self.table_size = self.shard.count_global_rows(self.local_model.table_size)
