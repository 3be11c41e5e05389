"""Incremental Update (IU)."""

from gradcast.features import Period
from gradcast.policies.base import Policy


class IncrementalUpdate(Policy):
    """Train the latest model for one epoch on the newest period (Ye et al. 2022, Algorithm 1 with b = 1)."""

    def learn(self, period: Period) -> None:
        self.train(self.model, self.batches(period.index, [period.rows]))
