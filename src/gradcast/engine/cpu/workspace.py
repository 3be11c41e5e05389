"""The kernels' temporary buffers, cached per calling thread because there may be thousands of tiny epochs."""

import threading
from functools import lru_cache

import numpy as np

from gradcast.engine.cpu.embedding import BatchBuffers, EmbeddingTables, GradientAccumulator
from gradcast.engine.cpu.mlp import MlpBuffers, MlpWeights, split_weight_blocks
from gradcast.engine.cpu.training_loop import ModelArrays
from gradcast.engine.mlp_layout import LAYER_PADDING, MlpParameters
from gradcast.native.simd import allocate_aligned, make_lanes, round_up
from gradcast.native.types import Float32Array, IndexArray

_ROW_INDICES = np.arange(4096, dtype=np.uint32)
_MIN_GROUP_FIELDS, _MAX_GROUP_COUNT = 3, 16


def count_field_groups(field_count: int) -> int:
    """Return how many groups an FM's fields are trained in: a power of two, which divides evenly among threads."""
    group_count = min(max(field_count // _MIN_GROUP_FIELDS, 2), _MAX_GROUP_COUNT, max(field_count, 1))
    return 1 << (group_count.bit_length() - 1)


def get_row_order(start: int, stop: int) -> IndexArray:
    return _ROW_INDICES[start:stop] if stop <= len(_ROW_INDICES) else np.arange(start, stop, dtype=np.uint32)


def get_model_arrays(tables: EmbeddingTables, tower: MlpParameters, field_count: int, batch_size: int) -> ModelArrays:
    """Return the parameters together with buffers for batches of at most `batch_size` rows."""
    padded_dim = round_up(tower.dim)
    # An odd number of cache lines per field; otherwise all the ids of one row would map to the same cache set.
    batch_shape = field_count, round_up(batch_size, 64) + 16, padded_dim
    layer_widths = tuple(tower.layer_widths.tolist())
    batch, mlp_buffers = _allocate_buffers(threading.get_ident(), batch_shape, layer_widths, tower.weights.shape[1])
    mlp = MlpWeights(tower.layer_widths, tower.layer_offsets, tower.weights)
    return ModelArrays(tables, mlp, batch, mlp_buffers, make_lanes(padded_dim))


def get_accumulators(max_id_count: int, padded_dim: int, thread_count: int) -> list[GradientAccumulator]:
    """Return one accumulator per thread, with slots for `max_id_count` distinct ids."""
    return _allocate_accumulators(threading.get_ident(), 1 << max_id_count.bit_length(), padded_dim, thread_count)


def allocate_batch(
    shape: tuple[int, int, int], inputs: Float32Array, grad: Float32Array, stride: int, group_count: int = 0
) -> BatchBuffers:
    """Allocate buffers of `shape` (field_count, row_count, padded_dim) around the tower's `inputs` and their `grad`."""
    field_count, row_count, padded_dim = shape
    feature_ids = allocate_aligned(field_count, row_count).view(np.uint32)
    sum_count = row_count * (1 + group_count)
    sums = allocate_aligned(sum_count, padded_dim), allocate_aligned(sum_count), allocate_aligned(sum_count)
    return BatchBuffers(feature_ids, *sums, inputs, grad, stride)


@lru_cache(maxsize=32)
def _allocate_buffers(
    thread_id: int, batch_shape: tuple[int, int, int], layer_widths: tuple[int, ...], parameter_count: int
) -> tuple[BatchBuffers, MlpBuffers]:
    strides = [width + LAYER_PADDING for width in layer_widths]
    offsets = np.cumsum([0, *strides]) * batch_shape[1]
    activations, activation_grad = allocate_aligned(offsets[-1]), allocate_aligned(offsets[-1])
    weight_grad, transposed = allocate_aligned(parameter_count), allocate_aligned(parameter_count)
    unit_grad = allocate_aligned(sum(layer_widths[1:]) + 1, batch_shape[1])  # a spare row, since reads overshoot
    stride, group_count = (strides[0], 0) if strides else (0, count_field_groups(batch_shape[0]))
    batch = allocate_batch(batch_shape, activations, activation_grad, stride, group_count)
    blocks = split_weight_blocks(layer_widths)
    return batch, MlpBuffers(offsets, activations, activation_grad, unit_grad, weight_grad, transposed, blocks)


@lru_cache(maxsize=32)
def _allocate_accumulators(thread_id: int, slot_count: int, padded_dim: int, count: int) -> list[GradientAccumulator]:
    gradients = ((allocate_aligned(slot_count, padded_dim), allocate_aligned(slot_count)) for _ in range(count))
    return [GradientAccumulator(np.zeros(slot_count, np.uint32), *pair) for pair in gradients]
