"""Control policies: reference points for the others."""

import numpy as np

from gradcast.config import Settings
from gradcast.engine import Model
from gradcast.errors import InputError
from gradcast.features import Period
from gradcast.persistence.state_file import StateDict
from gradcast.policies.base import Policy
from gradcast.policies.iu import IncrementalUpdate
from gradcast.sparse import BIAS_ID


class Constant(Policy):
    """Predict the cumulative positive rate for every row."""

    is_control = True

    def __init__(self, settings: Settings, season: int) -> None:
        super().__init__(settings.replace(model="fm"), season)
        self.label_counts = np.zeros(2)  # weighted counts of negatives and positives

    def models(self) -> list[Model]:
        return []  # no id is admitted, so the model has only a bias

    def learn(self, period: Period) -> None:
        self.label_counts += np.bincount(period.rows.labels.astype(np.intp), period.rows.sample_weights, minlength=2)
        negative_count, positive_count = np.where(self.label_counts > 0, self.label_counts, 0.5)
        parameters = self.model.get_parameters()
        parameters.linear_weights[BIAS_ID] = np.log(positive_count / negative_count)
        self.model.set_parameters(parameters)

    def state(self) -> StateDict:
        return super().state() | {"counts": self.label_counts}

    def restore(self, state: StateDict) -> None:
        super().restore(state)
        self.label_counts = state["counts"]


class Frozen(IncrementalUpdate):
    """IU that stops training after warm-up. It measures the cost of not retraining."""

    is_control = True
    tuned_as = "iu"

    def __init__(self, settings: Settings, season: int) -> None:
        if settings.warmup is None:
            raise InputError("the policy `frozen` stops learning after warm-up, so it needs --warmup")
        super().__init__(settings, season)
        self.warmup = settings.warmup

    def process_period(self, period: Period) -> None:
        if period.index < self.warmup:
            return super().process_period(period)
        # Grow the table without initializing the new ids or adding fields, so that neither affects a logit.
        self.model.admit_ids(self.model.fields, period.table_size, period.new_ids[:0], period.keys[:0])
        self.forget(period)


class Oracle(IncrementalUpdate):
    """IU that trains on each period before it is scored on it: the ideal update of Ye et al. 2022, Figure 2."""

    is_control = True
    sees_future = True
    tuned_as = "iu"

    def __init__(self, settings: Settings, season: int) -> None:
        if settings.label_delay:
            raise InputError("the policy `ideal` needs a period's labels before it is scored; omit --label-delay")
        super().__init__(settings, season)
