"""Batch Update (BU)."""

import numpy as np

from gradcast.features import Period
from gradcast.native.types import Float64Array
from gradcast.policies.window import WindowPolicy


class BatchUpdate(WindowPolicy):
    """Train for one epoch on the last b periods, weighted equally (Ye et al. 2022, Algorithm 1)."""

    applies_smoothing = False  # BU with b = w already minimizes the loss smoothed over w periods

    def forecast(self, period: Period) -> Float64Array:
        return np.full(self.lags, 1 / self.lags)
