"""Entry points to the CPU kernels for a training loop that returns to Python between the FM and the optimizer step."""

from typing import Any

from gradcast.engine.cpu.embedding import BatchBuffers, EmbeddingTables, OrderedRows, forward_fm, step_field_or_bias
from gradcast.engine.cpu.optimizers import OptimizerConfig, apply_optimizer_step, get_tower_optimizer
from gradcast.native import kernel_no_alloc
from gradcast.native.simd import Lanes
from gradcast.native.types import Float32Array


@kernel_no_alloc
def run_fm(tables: EmbeddingTables, rows: OrderedRows, batch: BatchBuffers, lanes: Lanes) -> None:
    """Run `forward_fm` on all of `rows.order`."""
    forward_fm(tables, rows, 0, len(rows.order), batch, 0, lanes)


@kernel_no_alloc
def step_tables(
    tables: Any, rows: OrderedRows, batch: Any, accumulator: Any, config: OptimizerConfig, step: int, lanes: Lanes
) -> None:
    """Run `step_field_or_bias` for every field and the bias."""
    for field in range(len(batch.feature_ids) + 1):
        step_field_or_bias(tables, rows.bags, batch, len(rows.order), field, accumulator, config, step, lanes)


@kernel_no_alloc
def step_tower(weights: Float32Array, grad: Float32Array, config: OptimizerConfig, step: int) -> None:
    """Take the optimizer step on `weights` (3, parameter_count): the values and their two moments."""
    optimizer, learning_rate = get_tower_optimizer(config, step)
    values, moment1, moment2 = weights[0], weights[1], weights[2]
    for index in range(len(grad)):
        values[index], moment1[index], moment2[index] = apply_optimizer_step(
            optimizer, values[index], moment1[index], moment2[index], grad[index], learning_rate
        )
