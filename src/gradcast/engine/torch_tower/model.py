"""The CPU model with a torch tower: a kernel gathers the embeddings, torch runs the tower, a kernel updates them."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch

from gradcast.config import ModelSettings
from gradcast.engine.cpu.embedding import BatchBuffers, OrderedRows
from gradcast.engine.cpu.model import CpuModel
from gradcast.engine.cpu.optimizers import ACCUMULATE, OptimizerConfig
from gradcast.engine.cpu.workspace import allocate_batch, get_accumulators
from gradcast.engine.model import LogitAdjustment
from gradcast.engine.objective import compute_logit_grad, sigmoid
from gradcast.engine.torch_tower.kernels import run_fm, step_tables, step_tower
from gradcast.engine.torch_tower.template import load_tower_factory, use_single_thread
from gradcast.engine.torch_tower.tower import BoundModule, TorchTower
from gradcast.errors import InputError
from gradcast.native.simd import allocate_aligned, make_lanes
from gradcast.native.threads import parallel_map
from gradcast.native.types import Float32Array
from gradcast.persistence.state_file import StateDict
from gradcast.sparse import BIAS_ID, BatchSchedule, ProcessGroup, SparseRows

_SCORING_BATCH_SIZE = 1024
_MIN_PART_ROWS, _MIN_PART_PRODUCTS, _MAX_PART_COUNT = 128, 20_000_000, 16  # limits on splitting a batch for threads


class TorchTowerModel(CpuModel):
    """Splits a batch into parts by its size alone, so that results do not depend on the thread or rank count."""

    tower: Any  # a TorchTower

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.tower = TorchTower(load_tower_factory(settings), settings, 0)
        self._module_cache: tuple[Float32Array, BoundModule] | None = None

    @property
    def tower_field_count(self) -> int:
        return self.tower.field_count

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached module: in a deep copy or a pickle, its tensors would no longer be views of the weights."""
        return self.__dict__ | {"_module_cache": None}

    def _get_module(self) -> BoundModule:
        if self._module_cache is None or self._module_cache[0] is not self.tower.weights:
            self._module_cache = self.tower.weights, self.tower.bind_weights(torch.from_numpy(self.tower.weights[0]))
        return self._module_cache[1]

    def _allocate_batch(self, row_count: int) -> BatchBuffers:
        stride = len(self.fields) * self.padded_dim
        inputs, input_grad = allocate_aligned(2, row_count, stride)
        return allocate_batch((len(self.fields), row_count, self.padded_dim), inputs, input_grad, stride)

    def _run_steps(self, batches: BatchSchedule, config: OptimizerConfig) -> None:
        rows = batches.rows.resize_fields(len(self.fields))
        batch = self._allocate_batch(batches.max_batch_size)
        (accumulator,) = get_accumulators(self._get_max_id_count(batches), self.padded_dim, 1)
        lanes = make_lanes(self.padded_dim)
        for step, (start, stop) in enumerate(pairwise(batches.offsets.tolist())):
            order = batches.order[start:stop]
            batch_rows = OrderedRows(rows.feature_ids, rows.bags, order)
            run_fm(self.tables, batch_rows, batch, lanes)
            fm_logits = (batch.logits + batch.linear_sums)[: len(order)] + self.tables.linear[BIAS_ID, 0]
            targets = rows.labels[order], rows.sample_weights[order]
            if self.fields:
                training_step = None if config.optimizer == ACCUMULATE else config.first_step + step
                tower_grad = self._backward_tower(batch, fm_logits, targets, training_step)
                step_tower(self.tower.weights, tower_grad, config, step)
            else:
                batch.logits[: len(order)] = compute_logit_grad(sigmoid(fm_logits), *targets)
            step_tables(self.tables, batch_rows, batch, accumulator, config, step, lanes)

    def _backward_tower(
        self, batch: BatchBuffers, fm_logits: Float32Array, targets: tuple[Float32Array, ...], step: int | None
    ) -> Float32Array:
        """Return the tower's gradient, and write the gradients of the logits and the tower's inputs to `batch`.

        `targets` are the labels and sample weights. For `step`, see `BoundModule.backward`.
        """
        module = self._get_module()
        row_count, parameter_count = len(fm_logits), self.tower.weights.shape[1]
        part_count = 1
        if step is None or module.template.is_stateless:
            product_limit = row_count * parameter_count // _MIN_PART_PRODUCTS
            part_count = max(1, min(row_count // _MIN_PART_ROWS, product_limit, _MAX_PART_COUNT))
        part_grads = allocate_aligned(part_count, parameter_count)
        arrays = batch.tower_inputs, fm_logits, *targets, batch.tower_input_grad

        def backward_part(part: int) -> None:
            part_rows = slice(row_count * part // part_count, row_count * (part + 1) // part_count)
            with use_single_thread():
                tensors = (torch.from_numpy(array[part_rows]) for array in arrays)
                batch.logits[part_rows] = module.backward(step, torch.from_numpy(part_grads[part]), *tensors).numpy()

        group = self.process_group if part_count > 1 else ProcessGroup()
        part_splits = group.get_split_offsets(part_count)
        parallel_map(backward_part, range(*group.get_local_range(part_splits)), min(part_count, self._core_count))
        group.all_gather(part_grads, part_splits)
        for array in (batch.logits[:row_count], batch.tower_input_grad):
            group.all_gather(array, [row_count * part // part_count for part in part_splits])
        return part_grads.sum(axis=0)

    def compute_logits(self, rows: SparseRows, adjustment: LogitAdjustment | None = None) -> Float32Array:
        rows = rows.resize_fields(len(self.fields))
        tables = self._get_scoring_tables(adjustment)
        scale = np.float32(adjustment.scale if adjustment else 1)
        logits = np.empty(len(rows), np.float32)

        def score_batch(start: int) -> None:
            order = np.arange(start, min(start + _SCORING_BATCH_SIZE, len(rows)), dtype=np.uint32)
            batch = self._allocate_batch(len(order))
            run_fm(tables, OrderedRows(rows.feature_ids, rows.bags, order), batch, make_lanes(self.padded_dim))
            if self.fields:
                with use_single_thread():
                    batch.logits[:] += self._get_module().compute_logits(torch.from_numpy(batch.tower_inputs)).numpy()
            logits[order] = scale * batch.logits + batch.linear_sums + tables.linear[BIAS_ID, 0]

        starts = range(0, len(rows), _SCORING_BATCH_SIZE)
        parallel_map(score_batch, starts, max(1, min(len(starts), self._core_count)))
        return logits

    def state(self) -> StateDict:
        return super().state() | {"tower_fields": self.tower.field_count, "shapes": self.tower.shapes}

    def _create_stored_tower(self, state: StateDict) -> Any:
        tower = TorchTower(self.tower.factory, self.settings, state["tower_fields"])
        if list(tower.shapes.items()) != list(state["shapes"].items()):
            raise InputError(
                f'the model "{self.settings.model}" has changed since it was trained: its weight shapes were '
                f"{state['shapes']} and are now {tower.shapes}; restore the previous code, or train a new model"
            )
        return tower
