"""Assigns the jobs of a training epoch to this process's threads, or to the ranks of a process group."""

from itertools import pairwise

import numpy as np

from gradcast.engine.cpu.embedding import GradientAccumulator, OrderedRows
from gradcast.engine.cpu.mlp import transpose_output_grads, transpose_weights
from gradcast.engine.cpu.optimizers import OptimizerConfig
from gradcast.engine.cpu.training_loop import (
    COUNTER_STRIDE,
    EpochArrays,
    ModelArrays,
    get_rows_per_job,
    run_training_jobs,
)
from gradcast.engine.mlp_layout import LAYER_PADDING
from gradcast.native.threads import parallel_map
from gradcast.native.types import Float32Array
from gradcast.sparse import BatchSchedule, ProcessGroup

_DISTRIBUTED_JOB_ROWS = 64  # fixed, because the ranks may have different thread counts


class JobScheduler:
    """Runs the jobs of `run_training_jobs`, numbered through the epoch. The assignment does not affect the result."""

    def __init__(
        self,
        model: ModelArrays,
        batches: BatchSchedule,
        config: OptimizerConfig,
        group: ProcessGroup,
        accumulators: list[GradientAccumulator],  # one per thread
    ) -> None:
        self.model, self.config, self.accumulators, self.group = model, config, accumulators, group
        rows = batches.rows.resize_fields(len(model.batch.feature_ids))
        ordered_rows = OrderedRows(rows.feature_ids, rows.bags, batches.order)
        self.epoch = EpochArrays(ordered_rows, rows.labels, rows.sample_weights, batches.offsets)
        self.is_local = group.world_size == 1 or not model.batch.tower_stride  # an FM has too little work to split
        thread_count = len(accumulators)
        self.row_job_count = thread_count if self.is_local else -(-batches.max_batch_size // _DISTRIBUTED_JOB_ROWS)
        tower_model_job_count = len(model.mlp_buffers.blocks) + rows.field_count + 1
        self.parameter_job_count = tower_model_job_count if model.batch.tower_stride else thread_count
        self.jobs_per_step = self.row_job_count + self.parameter_job_count

    def run_epoch(self) -> None:
        if self.is_local:
            transpose_weights(self.model.mlp, self.model.mlp_buffers)
            first_job = 0 if self.model.batch.tower_stride else -self.parameter_job_count
            self._run_jobs(0, first_job, (len(self.epoch.offsets) - 1) * self.jobs_per_step)
        else:
            self._run_distributed_epoch()

    def _run_jobs(self, offset: int, start: int, stop: int) -> None:
        """Run the jobs `offset + start` to `offset + stop` on all threads. Earlier jobs count as finished."""
        thread_count = len(self.accumulators)
        counters = np.full((2 + thread_count) * COUNTER_STRIDE, offset + start, np.int64)
        job_counts = self.row_job_count, self.parameter_job_count

        def run_thread(index: int) -> None:
            arguments = self.accumulators[index], counters, offset + stop, job_counts, index
            run_training_jobs(self.model, self.epoch, self.config, *arguments)

        parallel_map(run_thread, range(thread_count), thread_count)

    def _run_distributed_epoch(self) -> None:
        """Split the row jobs and the tower's blocks between the ranks. Every rank updates all the tables."""
        group, rows, mlp, buffers = self.group, self.epoch.rows, self.model.mlp, self.model.mlp_buffers
        job_splits = group.get_split_offsets(self.row_job_count)
        block_splits = group.get_split_offsets(len(buffers.blocks))
        layers, start_rows, _ = buffers.blocks.T
        block_offsets = mlp.layer_offsets[layers] + start_rows * mlp.layer_widths[layers + 1]
        weight_splits = np.append(block_offsets, mlp.weights.shape[1])[block_splits].tolist()
        for step, (start, stop) in enumerate(pairwise(self.epoch.offsets.tolist())):
            first_job, row_count = step * self.jobs_per_step, stop - start
            transpose_weights(mlp, buffers)
            self._run_jobs(first_job, *group.get_local_range(job_splits))
            row_splits = [min(row_count, job * get_rows_per_job(row_count, self.row_job_count)) for job in job_splits]
            for array in self._get_row_outputs(row_count):
                group.all_gather(array, row_splits)
            transpose_output_grads(mlp, buffers, 0, row_count)
            self.model.batch.feature_ids[:, :row_count] = rows.feature_ids[rows.order[start:stop]].T
            self._run_jobs(first_job + self.row_job_count, *group.get_local_range(block_splits))
            self._run_jobs(first_job, self.row_job_count + len(buffers.blocks), self.jobs_per_step)
            group.all_gather(mlp.weights[0], weight_splits)
        for moment in mlp.weights[1:]:
            group.all_gather(moment, weight_splits)

    def _get_row_outputs(self, row_count: int) -> list[Float32Array]:
        """Return views of what the row phase writes and the parameter phase reads, with rows on the first axis."""
        batch, buffers = self.model.batch, self.model.mlp_buffers
        outputs = [batch.embedding_sums, batch.logits]
        for flat in (buffers.activations, buffers.activation_grad):
            for offset, stride in zip(buffers.offsets, self.model.mlp.layer_widths + LAYER_PADDING, strict=False):
                outputs.append(flat[offset : offset + row_count * stride].reshape(row_count, -1))
        return outputs
