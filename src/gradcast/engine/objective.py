"""The objective: logistic link, logloss, and its derivatives with respect to the logit.

Training, the metrics and the policies take these formulas from here. Triton cannot compile these functions, so
`engine.cuda.embedding.compute_batch_logit_grad` repeats the logit gradient: change both together.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradcast.native import kernel_compatible, kernel_no_alloc
from gradcast.native.types import Float32Array, Float64Array

MAX_LOGIT = 30.0  # clipping to this keeps a float64 probability strictly between 0 and 1, and its loss finite


@kernel_compatible
def logistic(logits: Any) -> Any:
    """Return 1 / (1 + e⁻ᶻ) without clipping, for a NumPy array or for a float32 inside a kernel."""
    return np.float32(1) / (np.float32(1) + np.exp(-logits))


def sigmoid[Float: np.floating[Any]](logits: NDArray[Float]) -> NDArray[Float]:
    """Return the probabilities of `logits` clipped to ±MAX_LOGIT, in the dtype of `logits`."""
    return logistic(np.clip(logits, -MAX_LOGIT, MAX_LOGIT))


def compute_probabilities(logits: Float32Array) -> Float64Array:
    """Return the float64 probabilities that are served and evaluated."""
    probabilities = np.array(logits, np.float64, order="C")
    _apply_sigmoid(probabilities.ravel())
    return probabilities


@kernel_no_alloc
def _apply_sigmoid(values: Float64Array) -> None:
    """One call in place of NumPy's five, which would take longer than scoring a row. NaN stays NaN."""
    for index in range(len(values)):
        value = values[index]
        values[index] = logistic(MAX_LOGIT if value > MAX_LOGIT else -MAX_LOGIT if value < -MAX_LOGIT else value)


def compute_logloss(labels: Float32Array, probabilities: Float64Array) -> Float64Array:
    """Return each row's loss, −log(p if y else 1 − p). It is finite even where p is exactly 0 or 1."""
    return -np.log(np.maximum(np.abs(1 - labels - probabilities), np.exp(-MAX_LOGIT - 1)))


@kernel_compatible
def compute_logit_grad(probabilities: Any, labels: Any, sample_weights: Any) -> Any:
    """Return ∂(weighted logloss)/∂logit. Operators only, so that NumPy, Numba and torch can all run it."""
    return sample_weights * (probabilities - labels)


def compute_logit_hessian(probabilities: Any, sample_weights: Any = 1.0) -> Any:
    """Return ∂²(weighted logloss)/∂logit²."""
    return sample_weights * probabilities * (1 - probabilities)
