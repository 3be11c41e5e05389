"""The meta future gradient generator (MFGG): a self-attention network from period summaries to lag weights.

    X = H E + P                          H: (b, buckets + 1) period summaries; E: embeddings; P: lag embeddings
    Z = X + softmax(X Wq (X Wk)ᵀ / √d) X Wv
    a = softmax(relu(Z W1) w2)           or, without the softmax, (1 + relu(Z W1) w2) / b

Dividing by b gives both forms the same initial slope. Without it, SGD diverges where the lags' gradients agree.

The backward pass is manual, so FGD needs no torch; the tests compare it with autograd. The matrix operations are
explicit loops: with `@`, `.T` and `+` the kernel runs about as fast but takes twice as long to compile, and `@` calls
BLAS, whose rounding depends on the library and the CPU.
"""

from typing import NamedTuple

import numpy as np

from gradcast.native import kernel
from gradcast.native.hashing import derive_seed
from gradcast.native.types import Float64Array
from gradcast.policies.fgd.gradient_matching import GradientMatchingLoss

BUCKET_COUNT = 64  # ids are hashed to this many embeddings; the label has one more
LEARNING_RATE = 0.01
_DIM = 16
_HIDDEN_DIM = 32


class GeneratorParameters(NamedTuple):
    embeddings: Float64Array  # E: (BUCKET_COUNT + 1, d)
    positions: Float64Array  # P: (b, d)
    query: Float64Array  # Wq, Wk, Wv: (d, d)
    key: Float64Array
    value: Float64Array
    hidden: Float64Array  # W1: (d, _HIDDEN_DIM)
    output: Float64Array  # w2: (_HIDDEN_DIM, 1)


def initialize_generator(lags: int, seed: int) -> GeneratorParameters:
    """Draw P from N(0, 1), as smaller values barely learn. Set w2 to zero, so that the lag weights start equal."""
    normal = np.random.Generator(np.random.PCG64(derive_seed(seed, "generator"))).standard_normal
    query, key, value = (normal((_DIM, _DIM)) / _DIM**0.5 for _ in range(3))
    hidden = normal((_DIM, _HIDDEN_DIM)) / (2 * _DIM) ** 0.5
    embeddings = normal((BUCKET_COUNT + 1, _DIM))
    return GeneratorParameters(embeddings, normal((lags, _DIM)), query, key, value, hidden, np.zeros((_HIDDEN_DIM, 1)))


@kernel
def _matmul(left: Float64Array, right: Float64Array) -> Float64Array:
    product = np.zeros((left.shape[0], right.shape[1]))
    for i in range(left.shape[0]):
        for k in range(left.shape[1]):
            for j in range(right.shape[1]):
                product[i, j] += left[i, k] * right[k, j]
    return product


@kernel
def _transpose(matrix: Float64Array) -> Float64Array:
    transposed = np.empty((matrix.shape[1], matrix.shape[0]))
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            transposed[j, i] = matrix[i, j]
    return transposed


@kernel
def _add_scaled(target: Float64Array, scale: float, addend: Float64Array) -> Float64Array:
    """target += scale · addend."""
    for i in range(target.shape[0]):
        for j in range(target.shape[1]):
            target[i, j] += scale * addend[i, j]
    return target


@kernel
def _apply_softmax(scores: Float64Array, scale: float) -> Float64Array:
    """Replace each row with softmax(scale · row)."""
    for row in scores:
        maximum, total = max(row), 0.0
        for j in range(len(row)):
            row[j] = np.exp((row[j] - maximum) * scale)
            total += row[j]
        for j in range(len(row)):
            row[j] /= total
    return scores


@kernel
def _backpropagate_softmax(grad: Float64Array, outputs: Float64Array, scale: float) -> Float64Array:
    """Replace the gradient with respect to the outputs of `_apply_softmax` with that for its scores."""
    for i in range(len(grad)):
        mean = 0.0
        for j in range(grad.shape[1]):
            mean += grad[i, j] * outputs[i, j]
        for j in range(grad.shape[1]):
            grad[i, j] = scale * outputs[i, j] * (grad[i, j] - mean)
    return grad


@kernel
def fit_and_generate(
    network: GeneratorParameters, summaries: Float64Array, softmax: bool, loss: GradientMatchingLoss, step_count: int
) -> Float64Array:
    """Take `step_count` SGD steps on `loss`, in place, then return the lag weights a: (1, b)."""
    scale = _DIM**-0.5
    for step in range(step_count + 1):
        x = _add_scaled(_matmul(summaries, network.embeddings), 1.0, network.positions)  # (b, d)
        q, k, v = _matmul(x, network.query), _matmul(x, network.key), _matmul(x, network.value)
        attention = _apply_softmax(_matmul(q, _transpose(k)), scale)  # (b, b)
        z = _add_scaled(_matmul(attention, v), 1.0, x)
        hidden = np.maximum(_matmul(z, network.hidden), 0.0)
        a = _transpose(_matmul(hidden, network.output))
        a = _apply_softmax(a, 1.0) if softmax else _add_scaled(np.full(a.shape, 1 / len(x)), 1 / len(x), a)
        if step == step_count:
            break

        # Each d_NAME is half of ∂loss/∂NAME.
        d_a = _add_scaled(_matmul(a, loss.gram), -1.0, loss.target.reshape(a.shape))
        d_a = _backpropagate_softmax(d_a, a, 1.0) if softmax else _add_scaled(np.zeros(a.shape), 1 / len(x), d_a)
        d_output = _transpose(d_a)
        d_hidden = _matmul(d_output, _transpose(network.output)) * (hidden > 0)
        d_z = _matmul(d_hidden, _transpose(network.hidden))
        d_scores = _backpropagate_softmax(_matmul(d_z, _transpose(v)), attention, scale)
        d_q, d_k, d_v = _matmul(d_scores, k), _matmul(_transpose(d_scores), q), _matmul(_transpose(attention), d_z)
        d_x = d_z  # the residual connection
        step_size = -2 * LEARNING_RATE
        for projection, grad in ((network.query, d_q), (network.key, d_k), (network.value, d_v)):
            _add_scaled(d_x, 1.0, _matmul(grad, _transpose(projection)))
            _add_scaled(projection, step_size, _matmul(_transpose(x), grad))
        _add_scaled(network.output, step_size, _matmul(_transpose(hidden), d_output))
        _add_scaled(network.hidden, step_size, _matmul(_transpose(z), d_hidden))
        _add_scaled(network.positions, step_size, d_x)
        _add_scaled(network.embeddings, step_size, _matmul(_transpose(summaries), d_x))
    return a
