"""Two custom policies.

gradcast backtest clicks.parquet --time date --label click --policy iu \
    --policy examples/policy.py:TwoPasses --policy examples/policy.py:SameWeekday-7
"""

import numpy as np

from gradcast.features import Period
from gradcast.policies import Policy, WindowPolicy


class TwoPasses(Policy):
    """Incremental update with two epochs on each period."""

    def learn(self, period: Period) -> None:
        for _ in range(2):
            self.train(self.model, self.batches(period.index, [period.rows]))


class SameWeekday(WindowPolicy):
    """Half of the weight on the newest period, and half on the oldest: with 7 lags, tomorrow's weekday."""

    def forecast(self, period: Period) -> np.ndarray:
        lag_weights = np.zeros(self.lags)  # newest first
        lag_weights[0] += 0.5
        lag_weights[-1] += 0.5
        return lag_weights
