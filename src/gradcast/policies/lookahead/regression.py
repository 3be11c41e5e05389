"""Online logistic regression for the coefficients of the offset."""

import numpy as np

from gradcast.native.linalg import solve_positive_definite
from gradcast.native.types import BoolArray, Float64Array

_DECAY = 0.995  # per period: a daily shock affects all rows of the day, so it takes many days to average out
_RIDGE = 0.3  # times the number of coefficients, so that the offset's prior variance does not grow with the fields
_RELATIVE_RIDGE = 0.003  # times the Hessian's diagonal
_SHRINKAGE_DECAY = 0.9


class OnlineNewtonRegression:
    """Minimize the decayed sum of each period's logloss, expanded to second order at the served coefficients c:

        A ← 0.995 A + H,    b ← 0.995 b + H c − g,    solution = (A + R)⁻¹ b.

    The served coefficients are `shrinkage · solution`. The shrinkage factor, in [0, 1], is the multiple of the earlier
    solutions that minimizes the loss on the periods after them. If nothing is predictable it tends to 0, which is IU.
    """

    def __init__(self) -> None:
        self.hessian: Float64Array = np.zeros((0, 0))  # A
        self.rhs: Float64Array = np.zeros(0)  # b
        self.solution: Float64Array = np.zeros(0)
        self.shrinkage_sums = np.zeros(2)  # negative slope and curvature of the loss along the earlier solutions

    def pad_coefficients(self, coefficient_count: int) -> None:
        if padding := coefficient_count - len(self.solution):
            self.hessian = np.pad(self.hessian, (0, padding))
            self.rhs = np.pad(self.rhs, (0, padding))
            self.solution = np.pad(self.solution, (0, padding))

    @property
    def coefficients(self) -> Float64Array:
        return self.solution * self.shrinkage

    @property
    def shrinkage(self) -> float:
        slope, curvature = self.shrinkage_sums
        return float(np.clip((slope + 1) / (curvature + 2), 0, 1)) if curvature else 0.0

    def solve_subset(self, is_kept: BoolArray) -> Float64Array:
        """Return the coefficients that would be served if those outside `is_kept` were fixed at 0."""
        solution = np.zeros(len(is_kept))
        hessian = self.hessian[np.ix_(is_kept, is_kept)]
        solution[is_kept] = solve_positive_definite(hessian, self._compute_ridge()[is_kept], self.rhs[is_kept])
        return solution * self.shrinkage

    def _compute_ridge(self) -> Float64Array:
        return _RIDGE * max(len(self.rhs), 100) + _RELATIVE_RIDGE * np.diag(self.hessian)

    def reset_shrinkage(self) -> None:
        """Serve zero coefficients, as at the start, until a period has validated the solution."""
        self.shrinkage_sums = np.zeros(2)

    def add_period(self, hessian: Float64Array, gradient: Float64Array, coefficients: Float64Array) -> None:
        """Update the solution with the derivatives of one period's summed logloss at `coefficients`."""
        if padding := len(self.solution) - len(gradient):  # fields were added after `coefficients` were served
            hessian, gradient, coefficients = (np.pad(term, (0, padding)) for term in (hessian, gradient, coefficients))
        rhs = _matvec(hessian, coefficients) - gradient
        curvature = _matvec(hessian, self.solution) @ self.solution
        self.shrinkage_sums = _SHRINKAGE_DECAY * self.shrinkage_sums + [rhs @ self.solution, curvature]
        self.hessian *= _DECAY
        self.hessian += hessian
        self.rhs = _DECAY * self.rhs + rhs
        self.solution = solve_positive_definite(self.hessian, self._compute_ridge(), self.rhs)

    def state_dict(self) -> list[Float64Array]:
        return [self.hessian, self.rhs, self.solution, self.shrinkage_sums]

    def load_state_dict(self, state: list[Float64Array]) -> None:
        self.hessian, self.rhs, self.solution, self.shrinkage_sums = state


def _matvec(matrix: Float64Array, vector: Float64Array) -> Float64Array:
    return np.einsum("ij,j->i", matrix, vector)  # avoids BLAS, whose spinning threads compete with the kernels' threads
