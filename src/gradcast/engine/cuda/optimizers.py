# mypy: allow-untyped-defs
"""The optimizers of `engine.cpu.optimizers`, as a Triton function."""

import triton
import triton.language as tl

from gradcast.engine.cpu import optimizers

BETA1, BETA2, EPSILON = map(tl.constexpr, (optimizers.BETA1, optimizers.BETA2, optimizers.EPSILON))


@triton.jit
def apply_optimizer_step(parameters, moment_stride, grad, learning_rate, mask, ADAM: tl.constexpr):
    """Apply Adam or Adagrad at the pointers `parameters`. Moment m is at `parameters + m * moment_stride`."""
    value, moment1 = tl.load(parameters, mask, 0.0), tl.load(parameters + moment_stride, mask, 0.0)
    if ADAM:
        moment1 = BETA1 * moment1 + (1 - BETA1) * grad
        moment2 = BETA2 * tl.load(parameters + 2 * moment_stride, mask, 0.0) + (1 - BETA2) * grad * grad
        value -= learning_rate * moment1 / (tl.sqrt(moment2) + EPSILON)
        tl.store(parameters + 2 * moment_stride, moment2, mask)
    else:
        moment1 += grad * grad
        value -= learning_rate * grad / tl.sqrt(moment1 + 1)
    tl.store(parameters, value, mask)
    tl.store(parameters + moment_stride, moment1, mask)
