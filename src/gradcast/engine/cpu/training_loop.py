"""A whole epoch of training or scoring, in one compiled call per thread.

A training step has two phases. In the row phase, each job runs the forward and backward pass on a range of rows.
In the parameter phase, each job updates one block of the tower, one field, or the bias. Every sum is computed by
one job in a fixed order, so the result does not depend on the thread count.

An FM does so little arithmetic that moving table rows between the cores' caches would take most of its time. Its
fields are therefore partitioned among the threads: a parameter job updates one partition, then looks up the next
batch's ids in it, and the row phase only combines the sums of the field groups.
"""

from typing import Any, NamedTuple

import numpy as np

from gradcast.engine.cpu.embedding import (
    BatchBuffers,
    EmbeddingTables,
    GradientAccumulator,
    OrderedRows,
    combine_field_groups,
    forward_field_group,
    forward_fm,
    get_group_count,
    get_group_fields,
    step_field_or_bias,
)
from gradcast.engine.cpu.mlp import OUTPUT_STRIDE, MlpBuffers, MlpWeights, backward_mlp, forward_mlp, step_weight_block
from gradcast.engine.cpu.optimizers import OptimizerConfig, get_tower_optimizer
from gradcast.engine.objective import compute_logit_grad, logistic
from gradcast.native import kernel_helper, kernel_inline, kernel_no_alloc
from gradcast.native.hashing import draw_random_word
from gradcast.native.simd import Lanes, prefetch
from gradcast.native.threads import exchange_counter, increment_counter, wait_for_counter
from gradcast.native.types import Float32Array, Int64Array
from gradcast.sparse import BIAS_ID

TILE_ROWS = 128  # rows that go through the tower together, and stay in cache
COUNTER_STRIDE = 16  # keeps the counters on separate cache lines
STARTED, FINISHED, _FIRST_CLAIM = 0, COUNTER_STRIDE, 2 * COUNTER_STRIDE  # then one claim for each partition


class ModelArrays(NamedTuple):
    """A model's parameters and temporary buffers, as one kernel argument."""

    tables: EmbeddingTables
    mlp: MlpWeights
    batch: BatchBuffers
    mlp_buffers: MlpBuffers
    lanes: Lanes


class EpochArrays(NamedTuple):
    """A `BatchSchedule`, as one kernel argument."""

    rows: OrderedRows
    labels: Float32Array
    sample_weights: Float32Array
    offsets: Int64Array


@kernel_helper
def _forward_tile(
    model: ModelArrays, rows: OrderedRows, start: int, row_count: int, batch_row: int, dropout: float, seed: np.uint64
) -> None:
    """Run the FM and the tower on `row_count` rows from `rows.order[start]`, into the batch from `batch_row` on."""
    tables, mlp, batch, buffers, lanes = model
    forward_fm(tables, rows, start, start + row_count, batch, batch_row, lanes)
    if batch.tower_stride:
        forward_mlp(mlp, buffers, batch_row, row_count, dropout, seed)
        for row in range(batch_row, batch_row + row_count):
            batch.logits[row] += buffers.activations[buffers.offsets[-2] + row * OUTPUT_STRIDE]


@kernel_no_alloc
def score_rows(model: ModelArrays, rows: OrderedRows, scale: float, logits: Float32Array) -> None:
    """Write the logit of each row in `rows.order` to `logits`. `scale` is that of a `LogitAdjustment`."""
    batch, linear = model.batch, model.tables.linear
    for start in range(0, len(rows.order), TILE_ROWS):
        row_count = min(TILE_ROWS, len(rows.order) - start)
        _forward_tile(model, rows, start, row_count, np.int64(0), 0.0, np.uint64(0))
        for row in range(row_count):
            logits[start + row] = np.float32(scale) * batch.logits[row] + batch.linear_sums[row] + linear[BIAS_ID, 0]


@kernel_no_alloc
def get_rows_per_job(row_count: int, job_count: int) -> int:
    return -(-row_count // (16 * job_count)) * 16  # a multiple of 16, so that no two jobs write to one cache line


@kernel_inline
def _run_row_job(model: ModelArrays, epoch: EpochArrays, config: Any, step: int, job: int, job_count: int) -> None:
    tables, mlp, batch, buffers, lanes = model
    rows, labels, sample_weights, offsets = epoch
    batch_start, batch_size = offsets[step], offsets[step + 1] - offsets[step]
    rows_per_job = get_rows_per_job(batch_size, job_count)
    stop = min(batch_size, (job + 1) * rows_per_job)
    seed = draw_random_word(config.dropout_seed, config.first_step + step)
    for start in range(job * rows_per_job, stop, TILE_ROWS):
        row_count = min(TILE_ROWS, stop - start)
        for position in range(batch_start + start, batch_start + start + row_count):
            prefetch(labels, rows.order[position])
            prefetch(sample_weights, rows.order[position])
        if batch.tower_stride:
            _forward_tile(model, rows, batch_start + start, row_count, start, config.dropout, seed)
        else:
            combine_field_groups(batch, start, start + row_count, lanes)
        for row in range(start, start + row_count):
            logit = batch.logits[row] + batch.linear_sums[row] + tables.linear[BIAS_ID, 0]
            source_row = rows.order[batch_start + row]
            logit_grad = compute_logit_grad(logistic(logit), labels[source_row], sample_weights[source_row])
            batch.logits[row] = logit_grad
            if batch.tower_stride:
                buffers.activation_grad[buffers.offsets[-2] + row * OUTPUT_STRIDE] = logit_grad
        backward_mlp(mlp, buffers, start, row_count, config.dropout)


@kernel_inline
def _claim_partition(counters: Int64Array, step: int, partition_count: int, thread_index: int) -> int:
    """Return the thread's own partition or, if a faster thread took that, another that is unclaimed in this step."""
    partition = thread_index
    while exchange_counter(counters, _FIRST_CLAIM + partition * COUNTER_STRIDE, step + 1) == step + 1:
        partition = (partition + 1) % partition_count
    return partition


@kernel_no_alloc
def run_training_jobs(
    model: ModelArrays,
    epoch: EpochArrays,
    config: OptimizerConfig,
    accumulator: GradientAccumulator,
    counters: Int64Array,
    stop_job: int,
    job_counts: tuple[int, int],
    thread_index: int,
) -> None:
    """Claim and run jobs until `counters[STARTED]` reaches `stop_job`. A job waits only for the previous phase.

    `job_counts` is the number of row jobs and of parameter jobs in a step. An FM's epoch starts with the parameter
    jobs of step -1, which only look up the first batch.
    """
    tables, mlp, batch, buffers, lanes = model
    rows, offsets, bags = epoch.rows, epoch.offsets, epoch.rows.bags
    row_job_count, parameter_job_count = job_counts
    block_count, jobs_per_step = len(buffers.blocks), row_job_count + parameter_job_count
    while True:
        job_index = increment_counter(counters, STARTED)
        if job_index >= stop_job:
            return
        step, job = job_index // jobs_per_step, job_index % jobs_per_step
        batch_size = offsets[step + 1] - offsets[max(step, 0)]
        wait_for_counter(counters, FINISHED, step * jobs_per_step + (0 if job < row_job_count else row_job_count))

        if job < row_job_count:
            _run_row_job(model, epoch, config, step, job, row_job_count)
        elif not batch.tower_stride:
            partition = _claim_partition(counters, step, parameter_job_count, thread_index)
            next_positions = offsets[step + 1], offsets[min(step + 2, len(offsets) - 1)]
            for group in range(partition, get_group_count(batch), parameter_job_count):
                first_field, stop_field = get_group_fields(batch, group)
                has_bias = stop_field == len(batch.feature_ids)
                for field in range(first_field, stop_field + has_bias if step >= 0 else first_field):
                    step_field_or_bias(tables, bags, batch, batch_size, field, accumulator, config, step, lanes)
                forward_field_group(tables, rows, next_positions, group, batch, lanes)
        elif job < row_job_count + block_count:
            optimizer, learning_rate = get_tower_optimizer(config, step)
            step_weight_block(mlp, buffers, batch_size, job - row_job_count, optimizer, learning_rate)
        else:
            field = job - row_job_count - block_count
            step_field_or_bias(tables, bags, batch, batch_size, field, accumulator, config, step, lanes)
        increment_counter(counters, FINISHED)
