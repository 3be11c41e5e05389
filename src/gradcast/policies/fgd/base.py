"""The loop that both forms of FGD share: evaluate the last forecast on the new period, then forecast again."""

from abc import abstractmethod

from gradcast.config import Settings
from gradcast.features import Period
from gradcast.native.types import Float64Array
from gradcast.persistence.state_file import StateDict
from gradcast.policies.fgd.gradient_matching import GradientMatchingLoss, ParameterSnapshot, compute_matching_loss
from gradcast.policies.window import WindowPolicy
from gradcast.sparse import SparseRows, sample_period


class FutureGradientBase(WindowPolicy):
    """A window policy that learns its lag weights. With a label delay d, it learns to forecast d + 1 periods ahead."""

    def __init__(self, settings: Settings, season: int, lags: int) -> None:
        super().__init__(settings, season, lags)
        self.samples: list[SparseRows] = []  # of the last b + d periods, newest first
        self.trajectory: list[ParameterSnapshot | None] = [None]  # None stands for θ_t

    @abstractmethod
    def generate_weights(self, period: Period, loss: GradientMatchingLoss | None) -> Float64Array:
        """Train the generator on `loss`, if any, then return the lag weights of the window that ends at `period`."""

    def forecast(self, period: Period) -> Float64Array:
        sample = sample_period(period.rows)
        lag_samples = self.samples[self.settings.label_delay :]
        self.samples = [sample, *self.samples[: self.lags + self.settings.label_delay - 1]]
        loss = None
        if len(lag_samples) == self.lags and (self.lags > 1 or not self.settings.softmax):  # softmax of one lag is 1
            loss = compute_matching_loss(self.model, self.trajectory, [*lag_samples, sample], self.settings)
        return self.generate_weights(period, loss)

    def forget(self, period: Period) -> None:
        super().forget(period)
        self.samples = [rows.remove_ids(period.evicted, period.table_size) for rows in self.samples]
        self.trajectory = [snapshot and snapshot.remove_ids(period.evicted) for snapshot in self.trajectory]

    def state(self) -> StateDict:
        trajectory = [snapshot and snapshot.state_dict() for snapshot in self.trajectory]
        return super().state() | {"samples": [rows.state_dict() for rows in self.samples], "trajectory": trajectory}

    def restore(self, state: StateDict) -> None:
        super().restore(state)
        self.samples = [SparseRows.from_state_dict(rows_state) for rows_state in state["samples"]]
        self.trajectory = [arrays and ParameterSnapshot.from_state_dict(arrays) for arrays in state["trajectory"]]
