"""Training on a weighted window of past periods: the shared part of BU, FGD and the fixed-weight policies."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from gradcast.config import Settings
from gradcast.engine import Model, create_model
from gradcast.features import Period
from gradcast.native.types import Float64Array
from gradcast.persistence.state_file import StateDict
from gradcast.policies.base import Policy
from gradcast.sparse import SparseRows


class WindowPolicy(Policy):
    """Train for one epoch on a weighted loss with gradient m(θ) = Σ aᵢ ∇r_{t-i}(θ) (Ye et al. 2022, Algorithm 3).

    A subclass defines `forecast`, which returns the lag weights a. θ_t starts from θ_{t-b}, which was trained on no
    period of the window. There are thus b interleaved chains of models, and each chain sees each row once. Until b
    periods exist, the policy is IU.

    Args:
        settings: The resolved settings of the run.
        season: The number of periods after which the calendar repeats: 7 for daily periods.
        lags: b, the number of weighted periods. It comes from the suffix of the policy name, as in "file.py:Name-7".

    Example:
        >>> import numpy as np
        >>> import gradcast
        >>> class FavorNewest(WindowPolicy):
        ...     def __init__(self, settings, season):
        ...         super().__init__(settings, season, lags=2)
        ...
        ...     def forecast(self, period):
        ...         return np.array([0.75, 0.25])
        >>> learner = gradcast.Learner(time="time", label="label", model="fm", lr=0.1, policy=FavorNewest)
        >>> learner.update(gradcast.simulate(periods=4, rows=200)).policy.get_lag_weights()
        array([0.75, 0.25])
    """

    applies_smoothing: ClassVar[bool] = True  # whether the setting `smooth` (Algorithm 5) changes the mixture weights

    def __init__(self, settings: Settings, season: int, lags: int) -> None:
        super().__init__(settings, season)
        self.lags = lags
        self.smoothing_width = settings.smooth if self.applies_smoothing else 1  # w
        self.window_size = max(lags, self.smoothing_width - 1)
        self.window: list[SparseRows] = []  # the rows of the last `window_size` periods, newest first
        self.chains: list[Model] = []  # θ_{t-b} … θ_{t-1}; θ_t is `model`
        self.lag_weights: Float64Array = np.eye(lags)[0]  # the a that θ_t was trained with

    @abstractmethod
    def forecast(self, period: Period) -> Float64Array:
        """Choose the lag weights for the next epoch. Called once per period.

        Args:
            period: The newest period, which is lag 1. Its rows are already in the window.

        Returns:
            (self.lags,) the weight of each of the last periods, newest first.
        """

    def learn(self, period: Period) -> None:
        self.window = [period.rows, *self.window[: self.window_size - 1]]
        lag_weights = self.forecast(period)
        is_window_full = len(self.window) == self.window_size
        if self.settings.start == "unseen":
            self.chains.append(self.model)
            self.model = self.chains.pop(0) if is_window_full else self.model.copy()
        if is_window_full:
            self.lag_weights = lag_weights
            self.train(self.model, self.batches(period.index, self.window, self.compute_mixture_weights()))
        else:
            self.train(self.model, self.batches(period.index, self.window[:1]))

    def compute_mixture_weights(self) -> Float64Array:
        """Return the weight of each period of the window in the smoothed gradient m̄ = (m + Σ_{i<w} ∇r_{t-i}) / w."""
        mixture_weights = np.zeros(self.window_size)
        mixture_weights[: self.lags] = self.lag_weights
        mixture_weights[: self.smoothing_width - 1] += 1
        return mixture_weights / self.smoothing_width

    def models(self) -> list[Model]:
        return [*self.chains, self.model]

    def forget(self, period: Period) -> None:
        super().forget(period)
        self.window = [rows.remove_ids(period.evicted, period.table_size) for rows in self.window]

    def get_lag_weights(self) -> Float64Array:
        return self.lag_weights

    def state(self) -> StateDict:
        return super().state() | {
            "window": [rows.state_dict() for rows in self.window],
            "chains": [model.state() for model in self.chains],
            "weights": self.lag_weights,
        }

    def restore(self, state: StateDict) -> None:
        super().restore(state)
        self.window = [SparseRows.from_state_dict(rows_state) for rows_state in state["window"]]
        self.chains = [create_model(self.settings, model_state) for model_state in state["chains"]]
        self.lag_weights = state["weights"]
