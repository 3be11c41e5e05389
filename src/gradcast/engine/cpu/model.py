"""The CPU model: it owns the parameter arrays and calls the kernels."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from gradcast.config import ModelSettings
from gradcast.engine.cpu import ranking
from gradcast.engine.cpu.embedding import EmbeddingTables, OrderedRows, initialize_embeddings
from gradcast.engine.cpu.optimizers import ACCUMULATE, ADAGRAD, ADAM, BETA2, OptimizerConfig
from gradcast.engine.cpu.scheduler import JobScheduler
from gradcast.engine.cpu.training_loop import TILE_ROWS, score_rows
from gradcast.engine.cpu.workspace import count_field_groups, get_accumulators, get_model_arrays, get_row_order
from gradcast.engine.mlp_layout import MlpParameters
from gradcast.engine.model import LogitAdjustment, Model, Parameters
from gradcast.engine.partial_rows import PartialRows
from gradcast.native.compilation import call_unchecked
from gradcast.native.hashing import derive_seed
from gradcast.native.memory import copy_in_parallel
from gradcast.native.simd import allocate_aligned, round_up
from gradcast.native.threads import get_core_count, parallel_for_ranges
from gradcast.native.types import Float32Array, IndexArray, UInt64Array
from gradcast.persistence.state_file import StateDict
from gradcast.sparse import BY_ID, BatchSchedule, ProcessGroup, SparseRows, schedule_sequential

# Cost is measured in embedding lookups, which take a few nanoseconds each.
_TOWER_WEIGHTS_PER_LOOKUP = 100
_MIN_STEP_COST_PER_THREAD = 2_000  # below this, traffic between cores outweighs the gain
_MIN_PARTITION_COST = 800  # likewise for an FM, whose threads exchange only sums
_MIN_EPOCH_COST_PER_THREAD = 40_000  # below this, waking the thread outweighs the gain
_MAX_UNTHREADED_ROWS = 32


class CpuModel(Model):
    """An FM or DeepFM that runs entirely in Numba kernels."""

    process_group = ProcessGroup()

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.padded_dim = round_up(settings.dim)
        self.optimizer = ADAM if settings.optimizer == "adam" else ADAGRAD
        self.tables = self._allocate_tables(self.table_size)
        self.tower = MlpParameters(settings.hidden if settings.model == "deepfm" else (), settings.dim, 0)

    @property
    def _core_count(self) -> int:
        return get_core_count(self.settings.threads)

    @property
    def _row_cost(self) -> int:
        return 1 + len(self.fields) + self.tower.weights.shape[1] // _TOWER_WEIGHTS_PER_LOOKUP

    def _allocate_tables(self, capacity: int) -> EmbeddingTables:
        moment_count = 2 if self.optimizer == ADAM else 1
        embeddings = allocate_aligned(capacity, self.padded_dim * (1 + moment_count))
        return EmbeddingTables(embeddings, allocate_aligned(capacity, 4))

    def admit_ids(self, fields: Sequence[str], table_size: int, ids: IndexArray, keys: UInt64Array) -> None:
        if table_size > len(self.tables.linear):
            old_tables, self.tables = self.tables, self._allocate_tables(self.get_table_capacity(table_size))
            for source, target in zip(old_tables, self.tables, strict=True):
                target[: self.table_size] = source[: self.table_size]
        if len(fields) > len(self.fields):
            self.tower = self.tower.grow_fields(len(fields), self.settings.seed)
        self.fields, self.table_size = tuple(fields), table_size
        seed = derive_seed(self.settings.seed, "factors")

        def initialize_range(start: int, stop: int) -> None:
            initialize_embeddings(self.tables.embeddings, ids[start:stop], keys[start:stop], self.settings.dim, seed)

        parallel_for_ranges(initialize_range, len(ids), self._core_count, _MIN_EPOCH_COST_PER_THREAD)
        if self.initial_embedding_scale < 1:
            self.tables.embeddings[ids, : self.settings.dim] *= self.initial_embedding_scale

    def evict_ids(self, ids: IndexArray) -> None:
        for table in self.tables:
            table[ids] = 0

    def train(self, batches: BatchSchedule) -> None:
        self._run_epoch(batches, self.optimizer, self.settings.dropout)
        self.step_count += batches.step_count

    def _run_epoch(self, batches: BatchSchedule, optimizer: int, dropout: float) -> None:
        if batches.step_count:
            linear_rates = np.array([*map(self.rates.get_field_rate, self.fields), self.rates.bias], np.float32)
            rates = self.rates.factors, self.rates.tower, linear_rates
            seed = derive_seed(self.settings.seed, "dropout")
            self._run_steps(batches, OptimizerConfig(optimizer, *rates, dropout, self.step_count, seed))

    def _run_steps(self, batches: BatchSchedule, config: OptimizerConfig) -> None:
        batch_size = batches.max_batch_size
        step_limit = batch_size * self._row_cost // _MIN_STEP_COST_PER_THREAD
        if not self.tower.hidden:
            step_limit = batch_size * self._row_cost // _MIN_PARTITION_COST
            step_limit = min(step_limit, count_field_groups(len(self.fields)))
        epoch_limit = batches.row_count * self._row_cost // _MIN_EPOCH_COST_PER_THREAD
        thread_count = max(1, min(self._core_count, step_limit, epoch_limit))
        arrays = get_model_arrays(self.tables, self.tower, len(self.fields), batch_size)
        accumulators = get_accumulators(self._get_max_id_count(batches), self.padded_dim, thread_count)
        JobScheduler(arrays, batches, config, self.process_group, accumulators).run_epoch()

    def _get_max_id_count(self, batches: BatchSchedule) -> int:
        """Return an upper bound on the number of distinct ids that one field has in one batch."""
        return min(self.table_size, batches.max_batch_size + len(batches.rows.bags.indices))

    def _get_scoring_tables(self, adjustment: LogitAdjustment | None) -> EmbeddingTables:
        if adjustment is None:
            return self.tables
        return EmbeddingTables(
            self.tables.embeddings, np.ascontiguousarray(adjustment.linear_weights, np.float32)[:, None]
        )

    def compute_logits(self, rows: SparseRows, adjustment: LogitAdjustment | None = None) -> Float32Array:
        rows = rows.resize_fields(len(self.fields))
        tables, scale = self._get_scoring_tables(adjustment), float(adjustment.scale) if adjustment else 1.0
        logits = np.empty(len(rows.feature_ids), np.float32)
        if len(logits) <= _MAX_UNTHREADED_ROWS:
            self._score_range(tables, scale, rows, logits, 0, len(logits))
        else:
            score_range = partial(self._score_range, tables, scale, rows, logits)
            min_rows_per_thread = 1 + 3 * _MIN_EPOCH_COST_PER_THREAD // self._row_cost
            parallel_for_ranges(score_range, len(logits), self._core_count, min_rows_per_thread)
        return logits

    def _score_range(
        self, tables: EmbeddingTables, scale: float, rows: SparseRows, logits: Float32Array, start: int, stop: int
    ) -> None:
        arrays = get_model_arrays(tables, self.tower, len(self.fields), TILE_ROWS)
        ordered_rows = OrderedRows(
            np.ascontiguousarray(rows.feature_ids, np.uint32), rows.bags, get_row_order(start, stop)
        )
        call_unchecked(score_rows, self.padded_dim, arrays, ordered_rows, scale, logits[start:stop])

    def compute_candidate_logits(
        self, context: PartialRows, candidates: PartialRows, adjustment: LogitAdjustment | None = None
    ) -> Float32Array:
        has_same_fields = len(context.field_indices) + len(candidates.field_indices) == len(self.fields)
        if type(self).compute_logits is not CpuModel.compute_logits or not has_same_fields:
            return super().compute_candidate_logits(context, candidates, adjustment)
        tables, scale = self._get_scoring_tables(adjustment), float(adjustment.scale) if adjustment else 1.0
        return ranking.compute_candidate_logits(tables, self.tower, scale, context, candidates)

    def compute_gradients(self, parts: Sequence[SparseRows]) -> Parameters:
        # A clone with zero moments runs the training kernels, and ACCUMULATE sums the gradient in its first moment.
        clone = self._clone(self.table_size)
        clone.tables = self._allocate_tables(self.table_size)
        clone.tower = self._copy_tower(np.zeros_like(self.tower.weights))
        clone.set_parameters(self._get_views(0))
        sums = clone._get_views(1)
        gradients = Parameters(*(np.empty((len(parts), *array.shape), np.float32) for array in sums))
        for index, rows in enumerate(parts):
            mean_weights = rows.sample_weights / (rows.sample_weights.sum() or np.float32(1))
            clone._run_epoch(schedule_sequential(replace(rows, sample_weights=mean_weights), 1024), ACCUMULATE, 0.0)
            for gradient, gradient_sum in zip(gradients, sums, strict=True):
                gradient[index] = gradient_sum
                gradient_sum.fill(0)
        return gradients

    def _get_views(self, moment: int) -> Parameters:
        """Return views of the parameters (`moment` 0), or of the optimizer's first or second moment (1, 2)."""
        start = moment * self.padded_dim
        embeddings = self.tables.embeddings[: self.table_size, start : start + self.settings.dim]
        return Parameters(embeddings, self.tables.linear[: self.table_size, moment], self.tower.weights[moment])

    def get_parameters(self, ids: IndexArray | None = None) -> Parameters:
        embeddings, linear_weights, tower = self._get_views(0)
        if ids is None:
            return Parameters(embeddings.copy(), linear_weights.copy(), tower.copy())
        return Parameters(embeddings[ids], linear_weights[ids], tower.copy())

    def get_linear_weights(self) -> Float32Array:
        return self._get_views(0).linear_weights.copy()

    def set_parameters(self, values: Parameters, ids: IndexArray | None = None) -> None:
        views = self._get_views(0)
        selection = slice(None) if ids is None else ids
        views.embeddings[selection], views.linear_weights[selection], views.tower[:] = values

    def compute_step_scales(self) -> Parameters:
        window_size = np.float32(1 / (1 - BETA2))  # Adam's second moment is a mean over about this many steps
        if self.optimizer == ADAM:
            square_sums = [window_size * moment for moment in self._get_views(2)]
        else:
            square_sums = [*self._get_views(1)[:2], window_size * self.tower.weights[2]]
        return Parameters(*(np.reciprocal(np.sqrt(1 + sums, dtype=np.float32)) for sums in square_sums))

    def extract_submodel(self, ids: IndexArray) -> Self:
        submodel = self._clone(len(ids))
        submodel.tables = self._allocate_tables(len(ids))
        submodel.tower = self._copy_tower(self.tower.weights)
        for source, target in zip(self.tables, submodel.tables, strict=True):
            source.take(ids, axis=0, out=target, mode="clip")  # with mode="raise", NumPy copies twice
        return submodel

    def _copy_tower(self, weights: Float32Array) -> MlpParameters:
        tower = copy.copy(self.tower)
        tower.weights = allocate_aligned(*weights.shape)
        tower.weights[...] = weights
        return tower

    def state(self) -> StateDict:
        tables = {"factors": self.tables.embeddings[: self.table_size], "linear": self.tables.linear[: self.table_size]}
        return {"fields": list(self.fields), "steps": self.step_count, BY_ID: tables, "tower": self.tower.weights}

    def restore(self, state: StateDict) -> None:
        self.fields, self.step_count = tuple(state["fields"]), state["steps"]
        self.table_size = len(state[BY_ID]["linear"])
        self.tables = self._allocate_tables(self.table_size + self.table_size // 4)
        copy_in_parallel(self.tables.embeddings, state[BY_ID]["factors"], self._core_count)
        copy_in_parallel(self.tables.linear, state[BY_ID]["linear"], self._core_count)
        self.tower = self._create_stored_tower(state)
        self.tower.weights[...] = state["tower"]

    def _create_stored_tower(self, state: StateDict) -> MlpParameters:
        """Return a tower with the shape of the one in `state`."""
        return MlpParameters(self.tower.hidden, self.settings.dim, len(self.fields))
