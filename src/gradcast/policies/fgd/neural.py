"""FGD with the paper's self-attention generator."""

import numpy as np

from gradcast.config import Settings
from gradcast.engine import Model
from gradcast.features import Period
from gradcast.native.types import Float64Array
from gradcast.persistence.state_file import StateDict
from gradcast.policies.fgd.attention import BUCKET_COUNT, GeneratorParameters, fit_and_generate, initialize_generator
from gradcast.policies.fgd.base import FutureGradientBase
from gradcast.policies.fgd.gradient_matching import GradientMatchingLoss, ParameterSnapshot
from gradcast.sparse import BAG_FLAG, BatchSchedule, SparseRows, find_referenced_ids

SEGMENT_COUNT = 3  # an epoch is split into this many segments, and the trajectory is θ at the end of each
_NO_LOSS = GradientMatchingLoss(np.zeros((0, 0)), np.zeros(0))  # for a forward pass only
_STORED_PARAMETER_ORDER = ("embeddings", "positions", "query", "key", "value", "hidden", "output")


class FutureGradient(FutureGradientBase):
    """Train on a forecast of the next period's gradient (Ye et al. 2022, Algorithm 2).

    m(θ) = Σ aᵢ ∇r_{t-i}(θ), where a network generates a from a summary of each period. The network is trained at
    three evenly spaced θ of the epoch that produced θ_t; if periods are subsampled, at one of them, in rotation.
    """

    def __init__(self, settings: Settings, season: int, lags: int) -> None:
        super().__init__(settings, season, lags)
        self.generator_steps = settings.protocol_options.generator_steps
        self.network = initialize_generator(lags, settings.seed)
        self.buckets = np.zeros(0, np.uint8)  # (table_size,) the index of each id's generator embedding
        self.summaries = np.zeros((lags + settings.label_delay, BUCKET_COUNT + 1))  # newest period first
        self.segment_index = 0  # the one segment in the trajectory if the period is subsampled

    def generate_weights(self, period: Period, loss: GradientMatchingLoss | None) -> Float64Array:
        if loss:
            lag_summaries = self.summaries[self.settings.label_delay :]
            fit_and_generate(self.network, lag_summaries, self.settings.softmax, loss, self.generator_steps)
        self.buckets = np.pad(self.buckets, (0, period.table_size - len(self.buckets)))
        self.buckets[period.new_ids] = period.keys % BUCKET_COUNT
        self.summaries = np.vstack([self._summarize_rows(self.samples[0]), self.summaries[:-1]])
        self.segment_index = period.index % SEGMENT_COUNT
        return fit_and_generate(self.network, self.summaries[: self.lags], self.settings.softmax, _NO_LOSS, 0)[0]

    def _summarize_rows(self, rows: SparseRows) -> Float64Array:
        """Return each bucket's relative frequency, then the positive rate. Times E, this is the mean embedding."""
        ids = np.concatenate([rows.feature_ids[rows.feature_ids < BAG_FLAG], rows.bags.indices])
        bucket_counts = np.bincount(self.buckets[ids], minlength=BUCKET_COUNT)
        return np.append(bucket_counts / max(len(ids), 1), rows.labels.sum() / max(len(rows), 1))

    def train(self, model: Model, batches: BatchSchedule) -> None:
        """Train as usual, and record the trajectory for the next period's gradient-matching loss."""
        self.trajectory = [None]
        recorded_segments = [self.segment_index] if len(self.samples[0]) < len(self.window[0]) else range(SEGMENT_COUNT)
        if self.settings.delta is not None or recorded_segments == [SEGMENT_COUNT - 1]:
            return super().train(model, batches)
        if self.before_epoch:
            self.before_epoch(model, batches)
        ids = find_referenced_ids(self.samples[self.settings.label_delay :], model.table_size)
        self.trajectory = []
        for index, segment in enumerate(batches.split_steps(SEGMENT_COUNT)):
            model.train(segment)
            if index in recorded_segments:
                is_last = index == SEGMENT_COUNT - 1
                self.trajectory.append(None if is_last else ParameterSnapshot(ids, model.get_parameters(ids)))

    def state(self) -> StateDict:
        network = [getattr(self.network, name) for name in _STORED_PARAMETER_ORDER]
        return super().state() | {"network": network, "buckets": self.buckets, "contents": self.summaries}

    def restore(self, state: StateDict) -> None:
        super().restore(state)
        self.network = GeneratorParameters(**dict(zip(_STORED_PARAMETER_ORDER, state["network"], strict=True)))
        self.buckets = state["buckets"]
        self.summaries = state["contents"]
