"""The wrapper that lets any policy learn from labels that arrive late."""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradcast.engine import LogitAdjustment, Model
from gradcast.features import Period
from gradcast.features.label_times import LabelTimes
from gradcast.native.types import Float32Array, Float64Array
from gradcast.persistence.state_file import StateDict
from gradcast.policies.base import Policy, PolicyExplanation
from gradcast.policies.delayed_feedback.known_fractions import KnownFractions, LagHistogram
from gradcast.policies.delayed_feedback.open_period import OpenPeriod
from gradcast.policies.delayed_feedback.reweighting import censor_rows, compute_completeness, discount_rows
from gradcast.sparse import SparseRows

_DISPERSION_RATE = 0.1  # of an exponential moving average over periods


class DelayedFeedback(Policy):
    """Serve a copy of a mature policy that has also learned the open periods, with the labels known so far.

    The mature policy learns each period once, when its label window has closed. The served copy depends only on that
    policy, the open periods and the current time, and is trained when it is first needed. So the result does not
    depend on when a label was delivered, and a window of any length costs two copies of the model.

    Args:
        create_policy: Returns an untrained instance of the wrapped policy.
    """

    def __init__(self, create_policy: Callable[[], Policy]) -> None:
        self._create_policy = create_policy
        self.mature_policy = create_policy()
        self.settings, self.season = self.mature_policy.settings, self.mature_policy.season
        vars(self).update(is_control=self.mature_policy.is_control, can_expire=self.mature_policy.can_expire)
        self.open_periods: list[OpenPeriod] = []  # oldest first
        self.now = 0  # the end timestamp of the last period
        self._mature_histogram = LagHistogram.from_settings(self.settings)  # of the closed periods' delays
        self.dispersion = 1.0  # of the closed periods' early positive counts, relative to independent delays
        self._served_policy: Policy | None = None

    @property
    def model(self) -> Model:  # type: ignore[override]
        return self.get_served_policy().model

    def process_period(self, period: Period) -> None:
        """Add an open period, and train the mature policy on each period whose window closes with it."""
        self._served_policy = None
        if period.label_times is None:  # tuning has already censored its labels
            self.mature_policy.process_period(period)
            return
        self.now = period.label_times.end_timestamp
        self.open_periods.append(OpenPeriod(period))
        while self.open_periods[0].closing_timestamp <= self.now:
            closed_period = self.open_periods.pop(0)
            self._mature_histogram.add_period(closed_period.positives, self.now)
            self._add_to_dispersion(closed_period)
            self.mature_policy.process_period(replace(closed_period.load()[0], label_times=None))

    def learn(self, period: Period) -> None:
        self.process_period(period)

    def load_open_period(self, index: int) -> tuple[Period, Float32Array | None]:
        """Return the open period with this `Period.index`, and its served logits."""
        return self.open_periods[self.get_open_indices().index(index)].load()

    def get_open_indices(self) -> list[int]:
        return [period.index for period in self.open_periods]

    def get_closing_indices(self, now: int) -> list[int]:
        """Return the indices of the open periods whose labels are final at the timestamp `now`."""
        return [period.index for period in self.open_periods if period.closing_timestamp <= now]

    def set_served_logits(self, index: int, logits: Float32Array | None) -> None:
        """Keep an open period's logits, so that they can be evaluated on its final labels."""
        position = self.get_open_indices().index(index)
        self.open_periods[position] = OpenPeriod(self.open_periods[position].load()[0], logits)

    def set_label_times(self, index: int, label_times: LabelTimes) -> None:
        """Replace the label times of an open period."""
        position = self.get_open_indices().index(index)
        period, served_logits = self.open_periods[position].load()
        self.open_periods[position] = OpenPeriod(period.with_label_times(label_times), served_logits)
        assert period.label_times is not None
        old, new = (np.minimum(times.label_timestamps, self.now) for times in (period.label_times, label_times))
        if not np.array_equal(old, new):  # later label times do not affect the served copy yet
            self._served_policy = None

    def estimate_delays(self) -> KnownFractions:
        """Return F, estimated from the positives that are known now."""
        histogram = replace(self._mature_histogram, sums=self._mature_histogram.sums.copy())
        for open_period in self.open_periods:
            histogram.add_period(open_period.positives, self.now)
        return histogram.estimate_fractions()

    def _add_to_dispersion(self, closed_period: OpenPeriod) -> None:
        """It uses closed periods only, so that it does not depend on when open periods' labels were delivered."""
        delays = self._mature_histogram.estimate_fractions()
        residual = delays.compute_pearson_residual(closed_period.positives, closed_period.end_timestamp)
        if residual is not None:
            self.dispersion += _DISPERSION_RATE * (residual**2 - self.dispersion)

    def train_served_policy(self) -> None:
        """Train the served copy, unless it is current. Threads that do so concurrently compute equal copies."""
        if self._served_policy is not None or not self.open_periods:
            return
        copied_models = {id(model): model.copy() for model in self.mature_policy.models()}  # without spare capacity
        policy, delays = copy.deepcopy(self.mature_policy, copied_models), self.estimate_delays()
        remaining_count = sum(open_period.row_count > 0 for open_period in self.open_periods)
        for open_period in self.open_periods:
            period, _ = open_period.load()
            remaining_count -= open_period.row_count > 0
            assert period.label_times is not None
            can_predict = policy.model.step_count and len(period.rows)
            logits = policy.compute_logits(period.mask_new_ids(period.rows)) if can_predict else None
            rows = censor_rows(period.rows, period.label_times, self.now, delays, logits)
            rows = discount_rows(rows, period.rows, self.dispersion)
            completeness = compute_completeness(rows, period.rows)
            period = replace(period, rows=rows, completeness=completeness, remaining_count=remaining_count)
            policy.process_period(replace(period, label_times=None))
        self._served_policy = policy

    def get_served_policy(self) -> Policy:
        self.train_served_policy()
        return self._served_policy or self.mature_policy

    def served(self) -> tuple[Model, LogitAdjustment | None]:
        return self.get_served_policy().served()

    def served_at(self, horizon: int) -> tuple[Model, LogitAdjustment | None]:
        return self.get_served_policy().served_at(horizon)

    def compute_logits(self, rows: SparseRows) -> Float32Array:
        return self.get_served_policy().compute_logits(rows)

    def compute_logits_at(self, rows: SparseRows, horizon: int) -> Float32Array:
        return self.get_served_policy().compute_logits_at(rows, horizon)

    def refine_logits(self, rows: SparseRows, logits: Float32Array, horizon: int = 0) -> Float32Array:
        return self.get_served_policy().refine_logits(rows, logits, horizon)

    def models(self) -> list[Model]:
        return self.get_served_policy().models()

    def get_lag_weights(self) -> Float64Array | None:
        return self.get_served_policy().get_lag_weights()

    def get_explanation(self) -> PolicyExplanation:
        return self.get_served_policy().get_explanation()

    def state(self) -> StateDict:
        """The served copy is stored, so that loading a model trains nothing."""
        return {
            "mature": self.mature_policy.state(),
            "served": self.get_served_policy().state() if self.open_periods else None,
            "open_periods": [period.state_dict() for period in self.open_periods],
            "now": self.now,
            "delay_histogram": self._mature_histogram.sums.copy(),
            "dispersion": self.dispersion,
        }

    def restore(self, state: StateDict) -> None:
        self.mature_policy.restore(state["mature"])
        self._served_policy = None if state["served"] is None else self._create_policy()
        if self._served_policy is not None:
            self._served_policy.restore(state["served"])
        self.open_periods = list(map(OpenPeriod.from_state_dict, state["open_periods"]))
        self.now = state["now"]
        self._mature_histogram.sums = state["delay_histogram"].copy()
        self.dispersion = state["dispersion"]
