"""Stream-centered replay from a reservoir (SPMF; Wang et al. 2018)."""

from typing import ClassVar

import numpy as np

from gradcast.config import Settings
from gradcast.features import Period
from gradcast.native.hashing import derive_seed
from gradcast.native.types import Float64Array, Int64Array
from gradcast.persistence.state_file import StateDict
from gradcast.policies.base import Policy, PolicyExplanation
from gradcast.sparse import SparseRows

DEFAULT_REPLAY_FRACTION = 0.1  # if the setting `replay_share` is neither given nor tuned


class ReservoirReplay(Policy):
    """Train for one epoch on the newest period plus a fraction q of a reservoir of older rows.

    The reservoir's capacity is b times the mean period size. Each row draws a uniform random priority on arrival,
    and the reservoir keeps the lowest priorities, so it is a uniform sample of all past rows of both classes.
    """

    search_space: ClassVar = {"replay_share": (0.01, 0.03, 0.1, 0.25, 0.5)}

    def __init__(self, settings: Settings, season: int, capacity_periods: int) -> None:
        super().__init__(settings, season)
        self.capacity_periods = capacity_periods
        self.reservoir = SparseRows(np.zeros((0, 0), np.uint32), np.zeros(0, np.float32), np.zeros(0, np.float32))
        self.priorities = np.zeros(0)
        self.row_count = self.period_count = 0  # totals over the non-empty periods so far

    def learn(self, period: Period) -> None:
        if not len(period.rows):
            return
        rng = np.random.Generator(np.random.PCG64(derive_seed(self.settings.seed, "reservoir", period.index)))
        rows = SparseRows.concatenate([period.rows, self.reservoir.take(self.sample_replay_indices(rng))])
        self.train(self.model, self.batches(period.index, [rows]))

        self.row_count += len(period.rows)
        self.period_count += 1
        priorities = np.concatenate([self.priorities, rng.random(len(period.rows))])
        kept_indices = _find_smallest(priorities, self.capacity_periods * self.row_count // self.period_count)
        self.reservoir = SparseRows.concatenate([self.reservoir, period.rows]).take(kept_indices)
        self.priorities = priorities[kept_indices]

    def sample_replay_indices(self, rng: np.random.Generator) -> Int64Array:
        """Sample a fraction q of each class without replacement: negatives uniformly, positives ∝ exp(rank / N).

        Rank 1 is the highest logit, so the positives that the model fits worst are the most likely to be replayed.
        """
        negatives, positives = (np.flatnonzero(self.reservoir.labels == label) for label in (0, 1))
        keys = rng.exponential(size=len(self.reservoir))  # the smallest values of Exp(1) / p are a sample ∝ p
        if len(positives):
            logits = self.model.compute_logits(self.reservoir.take(positives))
            ranked_positives = positives[np.argsort(-logits, kind="stable")]
            keys[ranked_positives] /= np.exp(np.arange(1, len(positives) + 1) / len(positives))
        fraction = self.settings.replay_share or DEFAULT_REPLAY_FRACTION
        samples = [group[_find_smallest(keys[group], round(fraction * len(group)))] for group in (negatives, positives)]
        return np.concatenate(samples)

    def forget(self, period: Period) -> None:
        super().forget(period)
        self.reservoir = self.reservoir.remove_ids(period.evicted, period.table_size)

    def get_explanation(self) -> PolicyExplanation:
        return {"replay_share": self.settings.replay_share or DEFAULT_REPLAY_FRACTION}

    def state(self) -> StateDict:
        counts = [self.row_count, self.period_count]
        return super().state() | {"reservoir": self.reservoir.state_dict(), "tickets": self.priorities, "seen": counts}

    def restore(self, state: StateDict) -> None:
        super().restore(state)
        self.reservoir = SparseRows.from_state_dict(state["reservoir"])
        self.priorities = state["tickets"]
        self.row_count, self.period_count = state["seen"]


def _find_smallest(values: Float64Array, count: int) -> Int64Array:
    """Return the indices of the `count` smallest values, in ascending order of index."""
    return np.sort(np.argpartition(values, count)[:count]) if count < len(values) else np.arange(len(values))
