"""DeepFM's tower on the CPU: an MLP with ReLU and dropout, trained by Adam.

It runs in the same compiled loop as the embedding tables. At the sizes that click models use, that is several times
as fast as one call into torch per batch, and the summation order does not depend on the thread count.

Layer l's input is a matrix with `layer_widths[l] + LAYER_PADDING` columns. The first extra column is always 1, so the
bias is one more row of the layer's weights. All padding is zero, receives no gradient and therefore stays zero.

ReLU zeroes half or more of the gradient at each hidden layer, so both products of the backward pass skip zeros.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gradcast.engine.cpu.optimizers import apply_optimizer_step
from gradcast.engine.mlp_layout import LAYER_PADDING
from gradcast.native import kernel_helper, kernel_no_alloc
from gradcast.native.hashing import draw_random_word
from gradcast.native.linalg import SPARSE_PANEL_COLUMNS, multiply_matrices, multiply_sparse_matrix, transpose_matrix
from gradcast.native.simd import load, make_lanes, store, zeros
from gradcast.native.types import Float32Array, Int64Array

OUTPUT_STRIDE = 2 * LAYER_PADDING  # between rows of the last layer's output, whose first column is the logit
_LANES = make_lanes(LAYER_PADDING)


class MlpWeights(NamedTuple):
    layer_widths: Int64Array  # (layer_count + 1,): input, hidden layers, output; empty for an FM
    layer_offsets: Int64Array  # of each layer in `weights`
    weights: Float32Array  # (3, parameter_count): the weights and Adam's two moments


class MlpBuffers(NamedTuple):
    offsets: Int64Array  # of each layer's input in `activations`
    activations: Float32Array
    activation_grad: Float32Array  # ∂loss/∂activations
    unit_grad: Float32Array  # (Σ layer_widths[1:], row capacity): each layer's output gradient, transposed
    weight_grad: Float32Array  # (parameter_count,)
    transposed: Float32Array  # (parameter_count,): each layer's transposed weights, for the backward pass
    blocks: Int64Array  # see `split_weight_blocks`


@kernel_helper
def forward_mlp(mlp: MlpWeights, buffers: MlpBuffers, start: int, row_count: int, dropout: float, seed: Any) -> None:
    """Run `row_count` rows of the batch through all layers, from row `start`, which must be a multiple of 4."""
    layer_count = len(mlp.layer_widths) - 1
    threshold, scale = np.uint32(dropout * 2.0**32), np.float32(1 / (1 - dropout))
    for layer in range(layer_count):
        in_width, out_width = mlp.layer_widths[layer], mlp.layer_widths[layer + 1]
        in_stride, out_stride = in_width + LAYER_PADDING, out_width + LAYER_PADDING
        inputs = buffers.activations[buffers.offsets[layer] + start * in_stride :]
        outputs = buffers.activations[buffers.offsets[layer + 1] + start * out_stride :]
        weights = mlp.weights[0][mlp.layer_offsets[layer] :]
        for row in range(row_count):
            inputs[row * in_stride + in_width] = 1
        shape = row_count, out_width, in_width + 1
        multiply_matrices(outputs, out_stride, inputs, in_stride, 1, weights, out_width, shape)
        for row in range(row_count if layer + 1 < layer_count else 0):  # the last layer is linear
            units = outputs[row * out_stride :]
            for unit in range(out_width):
                units[unit] = max(units[unit], np.float32(0))
            if dropout:
                stream = draw_random_word(seed, (start + row) * layer_count + layer)
                for unit in range(out_width):
                    units[unit] *= scale if np.uint32(draw_random_word(stream, unit)) >= threshold else np.float32(0)


@kernel_helper
def backward_mlp(mlp: MlpWeights, buffers: MlpBuffers, start: int, row_count: int, dropout: float) -> None:
    """Backpropagate `buffers.activation_grad` from the output to the input."""
    layer_count = len(mlp.layer_widths) - 1
    scale = np.float32(1 / (1 - dropout))
    for layer in range(layer_count - 1, -1, -1):
        in_width, out_width = mlp.layer_widths[layer], mlp.layer_widths[layer + 1]
        in_stride, out_stride = in_width + LAYER_PADDING, out_width + LAYER_PADDING
        offset = buffers.offsets[layer] + start * in_stride
        input_grad = buffers.activation_grad[offset:]
        output_grad = buffers.activation_grad[buffers.offsets[layer + 1] + start * out_stride :]
        weights = buffers.transposed[mlp.layer_offsets[layer] :]
        shape = row_count, in_width, out_width if layer + 1 < layer_count else 1
        multiply_sparse_matrix(input_grad, in_stride, output_grad, out_stride, weights, in_width, shape)
        for row in range(row_count if layer else 0):  # a unit is positive only if ReLU and dropout both passed it
            row_grad, units = input_grad[row * in_stride :], buffers.activations[offset + row * in_stride :]
            for unit in range(in_width):
                row_grad[unit] *= scale if units[unit] > 0 else np.float32(0)
    transpose_output_grads(mlp, buffers, start, row_count)


@kernel_no_alloc
def transpose_output_grads(mlp: MlpWeights, buffers: MlpBuffers, start: int, row_count: int) -> None:
    """Copy `row_count` rows of every layer's output gradient to `buffers.unit_grad`, from row `start`."""
    first_unit = 0
    for layer in range(1, len(mlp.layer_widths)):
        width = mlp.layer_widths[layer]
        stride = width + LAYER_PADDING
        source = buffers.activation_grad[buffers.offsets[layer] + start * stride :]
        target = buffers.unit_grad[first_unit][start:]
        transpose_matrix(target, buffers.unit_grad.shape[1], source, stride, row_count, width)
        first_unit += width


@kernel_helper
def step_weight_block(
    mlp: MlpWeights, buffers: MlpBuffers, row_count: int, block: int, optimizer: int, learning_rate: np.float32
) -> None:
    """Compute the batch's gradient for one of `buffers.blocks`, and take the optimizer step."""
    layer, start, stop = buffers.blocks[block, 0], buffers.blocks[block, 1], buffers.blocks[block, 2]
    in_width, out_width = mlp.layer_widths[layer], mlp.layer_widths[layer + 1]
    in_stride, out_stride = in_width + LAYER_PADDING, out_width + LAYER_PADDING
    block_offset = mlp.layer_offsets[layer] + start * out_width
    block_grad = buffers.weight_grad[block_offset:]
    if start < in_width:
        first_unit = 0
        for index in range(layer):
            first_unit += mlp.layer_widths[index + 1]
        inputs = buffers.activations[buffers.offsets[layer] + start :]
        unit_grad, unit_stride = buffers.unit_grad[first_unit], buffers.unit_grad.shape[1]
        product = buffers.transposed[mlp.layer_offsets[layer] + start :]  # the new weights overwrite it below
        shape = out_width, stop - start, row_count
        multiply_sparse_matrix(product, in_width, unit_grad, unit_stride, inputs, in_stride, shape)
        transpose_matrix(block_grad, out_width, product, in_width, out_width, stop - start)
    else:  # the bias
        for column in range(0, out_width, LAYER_PADDING):
            sums = zeros(_LANES)
            for row in range(row_count):
                sums += load(buffers.activation_grad, buffers.offsets[layer + 1] + row * out_stride + column, _LANES)
            store(block_grad, column, sums)
    weights, size = mlp.weights, mlp.weights.shape[1]
    for offset in range(block_offset, block_offset + (stop - start) * out_width, LAYER_PADDING):
        moment1, moment2 = load(weights, size + offset, _LANES), load(weights, 2 * size + offset, _LANES)
        grad, value = load(buffers.weight_grad, offset, _LANES), load(weights, offset, _LANES)
        value, moment1, moment2 = apply_optimizer_step(optimizer, value, moment1, moment2, grad, learning_rate)
        store(weights, offset, value)
        store(weights, size + offset, moment1)
        store(weights, 2 * size + offset, moment2)
    _transpose_block(mlp, buffers, block)


@kernel_helper
def _transpose_block(mlp: MlpWeights, buffers: MlpBuffers, block: int) -> None:
    layer, start, stop = buffers.blocks[block, 0], buffers.blocks[block, 1], buffers.blocks[block, 2]
    in_width, out_width = mlp.layer_widths[layer], mlp.layer_widths[layer + 1]
    source = mlp.weights[0][mlp.layer_offsets[layer] + start * out_width :]
    if start < in_width:
        target = buffers.transposed[mlp.layer_offsets[layer] + start :]
        transpose_matrix(target, in_width, source, out_width, stop - start, out_width)


@kernel_no_alloc
def transpose_weights(mlp: MlpWeights, buffers: MlpBuffers) -> None:
    for block in range(len(buffers.blocks)):
        _transpose_block(mlp, buffers, block)


def split_weight_blocks(layer_widths: tuple[int, ...]) -> Int64Array:
    """Split the weight matrices into blocks (layer, start row, stop row), one per optimizer job. A bias is a block."""
    blocks = [
        (layer, start, stop)
        for layer, width in enumerate(layer_widths[:-1])
        for start, stop in pairwise([*range(0, width, SPARSE_PANEL_COLUMNS), width, width + 1])
    ]
    return np.array(blocks, np.int64).reshape(-1, 3)
