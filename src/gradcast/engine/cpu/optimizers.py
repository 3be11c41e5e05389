"""Adagrad and Adam updates, for a scalar or a SIMD vector alike. Both moments start at zero."""

from typing import Any, NamedTuple

import numpy as np

from gradcast.native import kernel_inline
from gradcast.native.simd import sqrt
from gradcast.native.types import Float32Array

ADAGRAD, ADAM, ACCUMULATE = 0, 1, 2  # ACCUMULATE changes no parameter, and sums the gradient in the first moment
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
DENORMAL_GUARD = np.float32(1e-20)


class OptimizerConfig(NamedTuple):
    optimizer: int  # of the tables; the tower uses Adam, unless this is ACCUMULATE
    embedding_rate: float
    tower_rate: float
    linear_rates: Float32Array  # (field_count + 1,): by field, then the bias
    dropout: float
    first_step: int  # steps taken before this epoch
    dropout_seed: np.uint64


@kernel_inline
def compute_adam_correction(step: int) -> np.float32:
    """Return Adam's bias correction at the 1-based `step`, as a factor of the learning rate."""
    return np.float32(np.sqrt(1.0 - BETA2 ** float(step)) / (1.0 - BETA1 ** float(step)))


@kernel_inline
def get_tower_optimizer(config: OptimizerConfig, step: int) -> tuple[int, np.float32]:
    """Return the tower's optimizer and its learning rate at the 0-based `step` of the epoch."""
    learning_rate = np.float32(config.tower_rate) * compute_adam_correction(config.first_step + step + 1)
    return ACCUMULATE if config.optimizer == ACCUMULATE else ADAM, learning_rate


@kernel_inline
def apply_optimizer_step(optimizer: int, value: Any, moment1: Any, moment2: Any, grad: Any, learning_rate: Any) -> Any:
    """Return the updated (value, moment1, moment2).

    Adagrad: moment1 += g²; value −= learning_rate · g / √(1 + moment1).
    Adam: the moments are moving averages of g and g²; value −= learning_rate · moment1 / (√moment2 + ε).
    """
    if optimizer == ADAGRAD:
        moment1 = moment1 + grad * grad
        value = value - learning_rate * grad / sqrt(moment1 + np.float32(1))
    elif optimizer == ADAM:
        # Adding and subtracting the guard rounds a decaying moment to 0 before it becomes denormal, which is slow.
        moment1 = np.float32(BETA1) * moment1 + np.float32(1 - BETA1) * grad + DENORMAL_GUARD - DENORMAL_GUARD
        moment2 = np.float32(BETA2) * moment2 + np.float32(1 - BETA2) * grad * grad + DENORMAL_GUARD - DENORMAL_GUARD
        value = value - learning_rate * moment1 / (sqrt(moment2) + np.float32(EPSILON))
    else:
        moment1 = moment1 + grad
    return value, moment1, moment2
