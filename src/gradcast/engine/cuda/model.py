"""A model whose parameters and optimizer state are tensors on the GPU."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from gradcast.engine.cpu.embedding import EmbeddingTables, initialize_embeddings
from gradcast.engine.cpu.model import CpuModel
from gradcast.engine.cuda.device import allocate_zeros, copy_to_device, copy_to_host, device_module
from gradcast.engine.cuda.prefetch import BatchPrefetcher
from gradcast.engine.cuda.towers import DeviceBuffers, MlpRunner, TorchTowerRunner
from gradcast.engine.cuda.training_loop import DeviceTables, KernelLauncher
from gradcast.engine.model import LogitAdjustment, Model, Parameters
from gradcast.engine.torch_tower.tower import TorchTower
from gradcast.native.hashing import derive_seed
from gradcast.native.threads import get_core_count, parallel_for_ranges
from gradcast.native.types import Float32Array, IndexArray, UInt64Array
from gradcast.persistence.state_file import StateDict
from gradcast.sparse import BIAS_ID, BY_ID, BatchSchedule, SparseRows, schedule_sequential

_SCORING_BATCH_SIZE = 16_384
_MIN_IDS_PER_THREAD = 20_000
_BIAS_ONLY = np.array([BIAS_ID], np.uint32)


class CudaModel(Model):
    """Trains and scores on the GPU. Gradients, step scales and submodels are delegated to a copy on the CPU."""

    def __init__(self, host_model: CpuModel) -> None:
        super().__init__(host_model.settings.replace(device="cuda"))
        self.host_model = host_model  # has no ids; it defines the layout, and initializes and grows the tower
        self.tables = DeviceTables(*map(copy_to_device, host_model.tables))
        self.tower = copy_to_device(host_model.tower.weights)

    @property
    def tower_field_count(self) -> int:
        return self.host_model.tower_field_count

    def _to_index(self, ids: IndexArray | None) -> torch.Tensor | slice:
        return slice(self.table_size) if ids is None else copy_to_device(ids.astype(np.int64))

    def admit_ids(self, fields: Sequence[str], table_size: int, ids: IndexArray, keys: UInt64Array) -> None:
        if table_size > len(self.tables.linear):
            tables = DeviceTables(*(allocate_zeros(table_size * 5 // 4, table.shape[1]) for table in self.tables))
            for source, target in zip(self.tables, tables, strict=True):
                target[: self.table_size] = source[: self.table_size]
            self.tables = tables
        if len(fields) > len(self.fields):
            self.host_model = self.extract_submodel(_BIAS_ONLY)
            self.host_model.admit_ids(fields, 1, ids[:0], keys[:0])
            self.tower = copy_to_device(self.host_model.tower.weights)
        self.fields, self.table_size = tuple(fields), table_size
        dim, seed = self.settings.dim, derive_seed(self.settings.seed, "factors")
        embeddings, indices = np.empty((len(ids), dim), np.float32), np.arange(len(ids), dtype=np.uint32)

        def initialize_range(start: int, stop: int) -> None:
            initialize_embeddings(embeddings, indices[start:stop], keys[start:stop], dim, seed)

        parallel_for_ranges(initialize_range, len(ids), get_core_count(self.settings.threads), _MIN_IDS_PER_THREAD)
        self.tables.embeddings[self._to_index(ids), :dim] = copy_to_device(embeddings) * self.initial_embedding_scale

    def evict_ids(self, ids: IndexArray) -> None:
        for table in self.tables:
            table[self._to_index(ids)] = 0

    def _create_launcher(self, tables: DeviceTables, batches: BatchSchedule, dropout: float) -> KernelLauncher:
        # The kernels need at least one field, so a model with none gets an empty one.
        rows = batches.rows.resize_fields(len(self.fields)).resize_fields(len(self.fields) or 1)
        seed, thread_count = derive_seed(self.settings.seed, "dropout"), get_core_count(self.settings.threads)
        prefetcher = BatchPrefetcher(batches._replace(rows=rows), self.step_count, seed, thread_count)
        layout, has_tower = self.host_model.tower, self.tower.numel() > 0
        buffers = DeviceBuffers(prefetcher, self.host_model.padded_dim, has_tower)
        if not has_tower:
            return KernelLauncher(tables, buffers, None)
        if isinstance(layout, TorchTower):
            return KernelLauncher(tables, buffers, TorchTowerRunner(layout, self.tower, buffers))
        return KernelLauncher(tables, buffers, MlpRunner(layout, self.tower, buffers, dropout))

    def train(self, batches: BatchSchedule) -> None:
        if batches.step_count:
            launcher = self._create_launcher(self.tables, batches, self.settings.dropout)
            launcher.train(self.rates, list(self.fields or [""]), self.settings.optimizer == "adam")
            device_module.synchronize()  # once per epoch, so that `train_seconds` includes the GPU's time
            self.step_count += batches.step_count

    def compute_logits(self, rows: SparseRows, adjustment: LogitAdjustment | None = None) -> Float32Array:
        if not len(rows):
            return np.zeros(0, np.float32)
        linear = copy_to_device(adjustment.linear_weights)[:, None] if adjustment else self.tables.linear
        batches = schedule_sequential(rows, _SCORING_BATCH_SIZE)
        launcher = self._create_launcher(self.tables._replace(linear=linear), batches, dropout=0.0)
        return copy_to_host(launcher.compute_logits(float(adjustment.scale if adjustment else 1)))

    def compute_gradients(self, parts: Sequence[SparseRows]) -> Parameters:
        return self.extract_submodel(None).compute_gradients(parts)

    def compute_step_scales(self) -> Parameters:
        return self.extract_submodel(None).compute_step_scales()

    def get_parameters(self, ids: IndexArray | None = None) -> Parameters:
        (embeddings, linear), index = self.tables, self._to_index(ids)
        return Parameters(*map(copy_to_host, (embeddings[index, : self.settings.dim], linear[index, 0], self.tower[0])))

    def get_linear_weights(self) -> Float32Array:
        return copy_to_host(self.tables.linear[: self.table_size, 0])

    def set_parameters(self, values: Parameters, ids: IndexArray | None = None) -> None:
        (embeddings, linear), index = self.tables, self._to_index(ids)
        tensors = (copy_to_device(array).float() for array in values)
        embeddings[index, : self.settings.dim], linear[index, 0], self.tower[0] = tensors

    def extract_submodel(self, ids: IndexArray | None) -> CpuModel:
        """Copy the table rows `ids`, or all rows for None, to a model on the CPU."""
        model, index = self.host_model.extract_submodel(_BIAS_ONLY), self._to_index(ids)
        model.tables = EmbeddingTables(*(copy_to_host(table[index]) for table in self.tables))
        model.tower.weights[...] = copy_to_host(self.tower)
        model.table_size, model.step_count, model.rates = len(model.tables.linear), self.step_count, self.rates
        return model

    def copy(self) -> Self:
        clone = self._clone(self.table_size)
        clone.tables, clone.tower = DeviceTables(*(table.clone() for table in self.tables)), self.tower.clone()
        return clone

    def state(self) -> StateDict:
        return self.extract_submodel(None).state()

    def restore(self, state: StateDict) -> None:
        self.host_model = self.host_model.extract_submodel(_BIAS_ONLY)  # copies of this model share the old one
        self.host_model.restore(state | {BY_ID: {name: table[:1] for name, table in state[BY_ID].items()}})
        self.tables = DeviceTables(copy_to_device(state[BY_ID]["factors"]), copy_to_device(state[BY_ID]["linear"]))
        self.tower = copy_to_device(state["tower"])
        self.fields, self.step_count = self.host_model.fields, self.host_model.step_count
        self.table_size = len(self.tables.linear)
