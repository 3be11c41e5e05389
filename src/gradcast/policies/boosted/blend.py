"""The weights with which other forecasts correct look-ahead's logit."""

import numpy as np

from gradcast.engine.objective import compute_logit_grad, compute_logit_hessian, sigmoid
from gradcast.native.types import Float32Array, Float64Array
from gradcast.persistence.state_file import StateDict
from gradcast.sparse import SparseRows

_DECAY = 0.99  # per period
_RIDGE = 4  # pulls the weights to 0, which is look-ahead
_MIN_WEIGHT = 0.12  # a part with less is not worth the time that it takes to score
_SHOCK_VARIANCE = 0.1  # of a period's log odds
_SWEEPS = 20  # of coordinate descent


class OnlineBlend:
    """served logit = z + Σ cᵢ · dᵢ, with each cᵢ in [0, 1] and dᵢ a part's difference from z.

    c minimizes the decayed sum of each period's logloss, expanded to second order at the c that was served.
    """

    def __init__(self, part_count: int) -> None:
        self.hessian = np.zeros((part_count, part_count))
        self.rhs = np.zeros(part_count)
        self.weights = np.zeros(part_count)

    def compute_logits(self, logits: Float32Array, differences: Float32Array) -> Float32Array:
        """Blend `differences`, of shape (part_count, row_count), into `logits`."""
        for weight, difference in zip(self.weights.astype(np.float32), differences, strict=True):
            logits = logits + weight * difference
        return logits

    def add_period(self, rows: SparseRows, logits: Float32Array, differences: Float32Array) -> None:
        probabilities = sigmoid(self.compute_logits(logits, differences).astype(np.float64))
        logit_grad = compute_logit_grad(probabilities, rows.labels, rows.sample_weights)
        curvature = compute_logit_hessian(probabilities, rows.sample_weights)
        # A shock to the period's label rate is one observation, not one for each row: the mean of a difference counts
        # as it does in generalized least squares with a random intercept.
        means = np.average(differences, axis=1, weights=curvature)
        centered, mean_weight = differences - means[:, None], 1 / (1 + _SHOCK_VARIANCE * curvature.sum())
        hessian = np.einsum("ir,jr->ij", centered * curvature, centered)
        hessian += mean_weight * curvature.sum() * np.outer(means, means)
        gradient = np.einsum("ir,r->i", centered, logit_grad) + mean_weight * logit_grad.sum() * means
        self.hessian = _DECAY * self.hessian + hessian
        self.rhs = _DECAY * self.rhs + hessian @ self.weights - gradient
        weights = _solve_in_unit_box(self.hessian + _RIDGE * np.eye(len(self.rhs)), self.rhs, self.weights)
        self.weights = np.where(weights < _MIN_WEIGHT, 0, weights)

    def suspend_part(self, part: int) -> None:
        """Give `part` no weight until the next call of `add_period`."""
        self.weights = np.where(np.arange(len(self.weights)) == part, 0, self.weights)

    def state_dict(self) -> StateDict:
        return {"hessian": self.hessian, "rhs": self.rhs, "weights": self.weights}

    def load_state_dict(self, state: StateDict) -> None:
        self.hessian, self.rhs, self.weights = state["hessian"], state["rhs"], state["weights"]


def _solve_in_unit_box(matrix: Float64Array, rhs: Float64Array, start: Float64Array) -> Float64Array:
    """Minimize ½ cᵀ · matrix · c − rhs · c over 0 ≤ c ≤ 1, by coordinate descent."""
    solution = start.copy()
    for index in [*range(len(rhs))] * _SWEEPS:
        step = (rhs[index] - matrix[index] @ solution) / matrix[index, index]
        solution[index] = min(max(solution[index] + step, 0), 1)
    return solution
