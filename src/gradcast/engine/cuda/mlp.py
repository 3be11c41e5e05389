# mypy: allow-untyped-defs
"""The kernels of DeepFM's MLP. As on the CPU, a layer's input has an extra column of ones for the bias.

IN and OUT are a layer's padded in_features and out_features. A row of activations has PADDING more columns than that.
A program computes a (BLOCK_M, BLOCK_N) tile of a matrix product, BLOCK_K terms at a time.
"""

import triton
import triton.language as tl

from gradcast.engine import mlp_layout
from gradcast.engine.cuda import packing
from gradcast.engine.cuda.embedding import CORRECTION_OFFSET, FLOAT_PTR, compute_batch_logit_grad, locate_batch
from gradcast.engine.cuda.optimizers import apply_optimizer_step
from gradcast.native import hashing

PADDING, BIAS_ROWS = tl.constexpr(mlp_layout.LAYER_PADDING), tl.constexpr(mlp_layout.BIAS_ROWS)
SEED_OFFSET, GOLDEN_GAMMA = tl.constexpr(packing.SEED_OFFSET), tl.constexpr(int(hashing.GOLDEN_GAMMA))


@triton.jit
def _draw_random_word(seed, index):
    """Equal to `native.hashing.draw_random_word`, so that both devices use the same dropout masks."""
    x = seed + (index + 1).to(tl.uint64) * GOLDEN_GAMMA
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _multiply_tile(a, a_stride, a_mask, b, b_stride, b_mask, k_count, MAX_K, BLOCK_K, PRECISION):
    """Return Σₖ a[i, k] · b[k, j] over k < k_count ≤ MAX_K, given pointers to k = 0 and the strides along k."""
    k = tl.arange(0, BLOCK_K)
    total = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    for start in range(0, MAX_K, BLOCK_K):
        a_tile = tl.load(a + (start + k)[None, :] * a_stride, a_mask & (start + k < k_count)[None, :], 0.0)
        b_tile = tl.load(b + (start + k)[:, None] * b_stride, b_mask & (start + k < k_count)[:, None], 0.0)
        total = tl.dot(a_tile, b_tile, total, input_precision=PRECISION)
    return total


@triton.jit
def _get_tile_indices(BLOCK_M, BLOCK_N):
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    return row[:, None], (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]


@triton.jit
def forward_layer(
    ring, cursor, word_count, inputs, weights, outputs,
    IN: tl.constexpr, OUT: tl.constexpr, LAYER: tl.constexpr, LAYER_COUNT: tl.constexpr, DROPOUT: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute a hidden layer's activations, with ReLU and dropout."""
    row, unit = _get_tile_indices(BLOCK_M, BLOCK_N)
    input_rows, mask = inputs + row * (IN + PADDING), unit < OUT
    activations = _multiply_tile(input_rows, 1, row >= 0, weights + unit, OUT, mask, IN, IN, BLOCK_K, PRECISION)
    activations = tl.maximum(activations + tl.load(weights + IN * OUT + unit, mask, 0.0), 0.0)
    if DROPOUT > 0:
        seed = tl.load((locate_batch(ring, cursor + 1, word_count) + SEED_OFFSET).to(tl.pointer_type(tl.uint64)))
        word = _draw_random_word(_draw_random_word(seed, row * LAYER_COUNT + LAYER), unit) & 0xFFFFFFFF
        activations = tl.where(word.to(tl.float32) >= DROPOUT * 4294967296.0, activations / (1 - DROPOUT), 0.0)
    tl.store(outputs + row * (OUT + PADDING) + unit, activations, mask)


@triton.jit
def run_output_layer(
    ring, cursor, word_count, row_count, inputs, weights, logits, logit_grads, output_grads, input_grads, scale,
    IN: tl.constexpr, DROPOUT: tl.constexpr, TRAINING: tl.constexpr, BLOCK_ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Add the last layer's output to the logit. In training, also backpropagate the loss through that layer."""
    row, unit = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, LANES)[None, :]
    offsets, mask = row[:, None] * (IN + PADDING) + unit, unit < IN
    activations, column = tl.load(inputs + offsets, mask, 0.0), tl.load(weights + unit * PADDING, mask, 0.0)
    logit = tl.load(logits + row) + scale * (tl.sum(activations * column, 1) + tl.load(weights + IN * PADDING))
    if TRAINING:
        grad = compute_batch_logit_grad(locate_batch(ring, cursor + 1, word_count), row_count, row, logit)
        tl.store(logit_grads + row, grad)
        tl.store(output_grads + row * 2 * PADDING, grad)
        tl.store(input_grads + offsets, tl.where(activations > 0, grad[:, None] * column / (1 - DROPOUT), 0.0), mask)
    else:
        tl.store(logits + row, logit)


@triton.jit
def backward_layer(
    output_grads, weights, inputs, input_grads,
    IN: tl.constexpr, OUT: tl.constexpr, LAYER: tl.constexpr, DROPOUT: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute the gradient of a hidden layer's inputs."""
    row, unit = _get_tile_indices(BLOCK_M, BLOCK_N)
    grad_rows, mask, offsets = output_grads + row * (OUT + PADDING), unit < IN, row * (IN + PADDING) + unit
    grads = _multiply_tile(grad_rows, 1, row >= 0, weights + unit * OUT, 1, mask, OUT, OUT, BLOCK_K, PRECISION)
    if LAYER > 0:
        grads = tl.where(tl.load(inputs + offsets, mask, 0.0) > 0, grads / (1 - DROPOUT), 0.0)
    tl.store(input_grads + offsets, grads, mask)


@triton.jit
def compute_weight_grads(
    inputs, output_grads, partial_grads, row_count, weight_count,
    IN: tl.constexpr, OUT: tl.constexpr, SPLIT_ROWS: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Sum a layer's weight gradient over SPLIT_ROWS rows. One output per split keeps the sum's order fixed."""
    i, j = _get_tile_indices(BLOCK_M, BLOCK_N)  # input unit, output unit
    split = tl.program_id(2).to(tl.int64)
    a, b = inputs + split * SPLIT_ROWS * (IN + PADDING) + i, output_grads + split * SPLIT_ROWS * (OUT + PADDING) + j
    k_count, mask = row_count - split * SPLIT_ROWS, j < OUT
    total = _multiply_tile(
        a, IN + PADDING, i < IN + PADDING, b, OUT + PADDING, mask, k_count, SPLIT_ROWS, BLOCK_K, PRECISION
    )
    tl.store(partial_grads + split * weight_count + i * OUT + j, total, (i < IN + BIAS_ROWS) & mask)


@triton.jit(do_not_specialize=["split_count"])
def update_weights(
    ring, cursor, word_count, weights, partial_grads, weight_count, split_count, learning_rate,
    BLOCK_SPLITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Sum the splits' gradients, and apply Adam to a tower's flat weights."""
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    split = tl.arange(0, BLOCK_SPLITS)[:, None].to(tl.int64)
    mask = (split < split_count) & (index < weight_count)[None, :]
    grad = tl.sum(tl.load(partial_grads + split * weight_count + index[None, :], mask, 0.0), 0)
    correction = tl.load(locate_batch(ring, cursor + 1, word_count).to(FLOAT_PTR) + CORRECTION_OFFSET)
    apply_optimizer_step(weights + index, weight_count, grad, learning_rate * correction, index < weight_count, True)
