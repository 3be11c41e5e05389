"""FGD with a linear generator."""

import numpy as np

from gradcast.config import Settings
from gradcast.features import Period
from gradcast.native.types import Float64Array
from gradcast.persistence.state_file import StateDict
from gradcast.policies.fgd.base import FutureGradientBase
from gradcast.policies.fgd.gradient_matching import GradientMatchingLoss

_DECAY_START_STEP = 30  # the learning rate is constant up to this step


class LinearFutureGradient(FutureGradientBase):
    """Learn the lag weights directly, by exponentiated gradient on the simplex (Ye et al. 2022, Algorithm 4).

    a ← a ∘ exp(−η ∇h(a)) / Z, with h(a) = ‖Σ aᵢ ∇r_{t-i}(θ_t) − ∇r_t(θ_t)‖². Theorem 2 requires η ∝ 1/√T, but
    a daily job has no last period T, so η decays as 1/√t.
    """

    def __init__(self, settings: Settings, season: int, lags: int) -> None:
        super().__init__(settings, season, lags)
        self.generator_rate = settings.protocol_options.linear_generator_rate
        self.log_weights = np.zeros(lags)  # log a up to a constant, so that a weight can recover from underflow
        self.step_count = 0

    def generate_weights(self, period: Period, loss: GradientMatchingLoss | None) -> Float64Array:
        from scipy.special import softmax  # slow to import, and scoring does not need it

        if loss:
            self.step_count += 1
            learning_rate = self.generator_rate * min(1, _DECAY_START_STEP / self.step_count) ** 0.5
            self.log_weights -= learning_rate * 2 * (loss.gram @ softmax(self.log_weights) - loss.target)
        return softmax(self.log_weights)

    def state(self) -> StateDict:
        return super().state() | {"logs": self.log_weights, "taken": self.step_count}

    def restore(self, state: StateDict) -> None:
        super().restore(state)
        self.log_weights = state["logs"]
        self.step_count = state["taken"]
