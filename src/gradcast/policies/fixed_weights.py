"""Window policies with constant lag weights (Ye et al. 2022, Algorithm 3)."""

import numpy as np

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.features import Period
from gradcast.native.types import Float64Array
from gradcast.policies.window import WindowPolicy


class FixedWeights(WindowPolicy):
    """Use the setting `lag_weights`, normalized to sum to 1."""

    def __init__(self, settings: Settings, season: int) -> None:
        if not any(settings.lag_weights):
            raise InputError("the policy `fixed` needs a weight for each lag, from lag 1: --lag-weights 0.5,0.3,0.2")
        super().__init__(settings, season, len(settings.lag_weights))

    def forecast(self, period: Period) -> Float64Array:
        return np.array(self.settings.lag_weights) / sum(self.settings.lag_weights)


class ExponentialDecay(WindowPolicy):
    """Use the lag weights aᵢ ∝ 2⁻ⁱ: a baseline for the policies that learn them."""

    def forecast(self, period: Period) -> Float64Array:
        lag_weights = 0.5 ** np.arange(self.lags)
        return lag_weights / lag_weights.sum()
