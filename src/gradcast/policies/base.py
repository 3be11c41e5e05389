"""The base class of every retraining policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, TypedDict

from numpy.typing import ArrayLike

from gradcast.config import Settings
from gradcast.engine import LogitAdjustment, Model, create_model
from gradcast.engine.model import train_until_stationary
from gradcast.engine.partial_rows import PartialRows, expand_candidates
from gradcast.features import Period
from gradcast.native.hashing import derive_seed
from gradcast.native.types import Float32Array, Float64Array
from gradcast.persistence.state_file import StateDict
from gradcast.policies.field_screening import FieldScreening
from gradcast.policies.label_prior import LabelPrior
from gradcast.sparse import BatchSchedule, SparseRows, schedule_epoch


class PolicyExplanation(TypedDict, total=False):
    """Policy-specific entries of results.json."""

    replay_share: float
    reliance: dict[str, list[Any]]  # see `evaluation.summary.FeatureAttribution`


class Policy(ABC):
    """Decides which rows to train on, with which weights, and which model to serve.

    A subclass defines `learn`, and overrides `state`, `restore`, `forget`, `models` and `served` as it needs.
    Users' policies depend on these names: renaming one silently disables their overrides.

    Args:
        settings: The resolved settings of the run.
        season: The number of periods after which the calendar repeats: 7 for daily periods.

    Example:
        >>> import gradcast
        >>> class TwoEpochs(Policy):
        ...     def learn(self, period):
        ...         for _ in range(2):
        ...             self.train(self.model, self.batches(period.index, [period.rows]))
        >>> log = gradcast.simulate(periods=4, rows=200)
        >>> learner = gradcast.Learner(time="time", label="label", model="fm", lr=0.1, policy=TwoEpochs)
        >>> learner.update(log).predict(log).shape
        (800,)
    """

    is_control: ClassVar[bool] = False  # a reference policy: deployed only if the backtest has no other kind
    sees_future: ClassVar[bool] = False  # trains on a period before it is scored on it, so it is never deployed
    can_expire: bool = False  # whether what it serves depends on the horizon; if not, rows' times are never parsed
    tuned_as: ClassVar[str | None] = None  # the name of the policy whose tuned learning rates this one reuses
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {}  # setting name → the values to try if it is None

    def __init__(self, settings: Settings, season: int) -> None:
        self.settings = settings
        self.season = season
        self.model = create_model(settings)  # the served model, or the one that the served model is derived from
        self._label_prior = LabelPrior()
        self._field_screening = FieldScreening()
        self.before_epoch: Callable[[Model, BatchSchedule], None] | None = None  # callback for gradient diagnostics

    @abstractmethod
    def learn(self, period: Period) -> None:
        """Train on a period whose labels are now known. Called once per period, including empty periods.

        Args:
            period: The encoded period. Its new ids already have table rows in every model of `models()`.
        """

    def process_period(self, period: Period) -> None:
        """Prepare the models for `period`, call `learn`, then call `forget` if the period evicts ids."""
        for model in self.models():
            model.admit_ids(period.fields, period.table_size, period.new_ids, period.keys)
        self._label_prior.update_biases(self.models(), period.rows)
        if self._field_screening.is_applicable(period):
            self._field_screening.add_period(period)
            rates = self._field_screening.scale_rates(self.settings.get_initial_rates(), period.fields)
            for model in self.models():
                model.rates = rates
        self.learn(period)
        if len(period.evicted):
            self.forget(period)

    def served(self) -> tuple[Model, LogitAdjustment | None]:
        """Select what scores the next period.

        Returns:
            The model, and an adjustment of its logits or None. The default is `(self.model, None)`.
        """
        return self.model, None

    def compute_logits(self, rows: SparseRows) -> Float32Array:
        """Return the served logit of each row."""
        model, adjustment = self.served()
        return self.refine_logits(rows, model.compute_logits(rows, adjustment))

    def served_at(self, horizon: int) -> tuple[Model, LogitAdjustment | None]:
        """Select what scores the period `horizon` after the next one, for when that many retrainings are missed."""
        return self.served()

    def compute_logits_at(self, rows: SparseRows, horizon: int) -> Float32Array:
        """Return the served logit of each row of the period `horizon` after the next one."""
        if not (horizon and self.can_expire):
            return self.compute_logits(rows)
        model, adjustment = self.served_at(horizon)
        return self.refine_logits(rows, model.compute_logits(rows, adjustment), horizon)

    def refine_logits(self, rows: SparseRows, logits: Float32Array, horizon: int = 0) -> Float32Array:
        """Return the served logits of `rows`, given their `logits` under `served_at(horizon)`."""
        return logits

    def refine_candidate_logits(
        self, context: PartialRows, candidates: PartialRows, logits: Float32Array, horizon: int
    ) -> Float32Array:
        """Return `refine_logits` of the expanded rows, up to rounding. An override may use the shared context."""
        if type(self).refine_logits is Policy.refine_logits:
            return logits
        return self.refine_logits(expand_candidates(context, candidates), logits, horizon)

    def compute_candidate_logits(self, context: PartialRows, candidates: PartialRows, horizon: int) -> Float32Array:
        """Return `compute_logits_at` of the expanded rows, up to rounding."""
        policy = self.get_served_policy()
        if _has_custom_scoring(type(policy)):
            return self.compute_logits_at(expand_candidates(context, candidates), horizon)
        model, adjustment = policy.served_at(horizon) if horizon else policy.served()
        logits = model.compute_candidate_logits(context, candidates, adjustment)
        return policy.refine_candidate_logits(context, candidates, logits, horizon)

    def get_served_policy(self) -> "Policy":
        """Return the policy whose model is served: this one, unless it wraps another."""
        return self

    def models(self) -> list[Model]:
        """List the models whose embedding tables must follow the vocabulary.

        Returns:
            The models in which new ids are admitted and evicted ids are cleared. The default is `[self.model]`.
        """
        return [self.model]

    def forget(self, period: Period) -> None:
        """Delete all data about evicted ids, whose table rows will be reused. An override must call `super()`.

        Args:
            period: The period just learned. `period.evicted` holds the evicted ids.
        """
        for model in self.models():
            model.evict_ids(period.evicted)

    def get_lag_weights(self) -> Float64Array | None:
        """Return the weight of each past period in the served model, from lag 1, or None if the policy has none."""
        return None

    def get_explanation(self) -> PolicyExplanation:
        """Return the policy-specific entries of results.json."""
        return {}

    def state(self) -> StateDict:
        """Export everything that the policy keeps between periods. An override extends `super().state()`.

        Returns:
            The input of `restore`: nested dicts and lists of arrays, numbers and strings.
        """
        return {
            "model": self.model.state(),
            "label_prior": self._label_prior.sums,
            "field_screening": [self._field_screening.is_enabled, self._field_screening.sums],
        }

    def restore(self, state: StateDict) -> None:
        """Load a saved state into a newly constructed policy. An override must call `super()`.

        Args:
            state: The result of `state()`. Tuples are read back from disk as lists.
        """
        self.model.restore(state["model"])
        self._label_prior.sums = state["label_prior"]
        self._field_screening.is_enabled, self._field_screening.sums = state["field_screening"]

    def batches(self, index: int, periods: Sequence[SparseRows], shares: ArrayLike = (1,)) -> BatchSchedule:
        """Schedule one shuffled epoch on the loss Σ shares[i] · (mean logloss of periods[i]).

        Args:
            index: `period.index`. It seeds the shuffle, so all policies shuffle a period identically.
            periods: The rows of each period to train on.
            shares: The mixture weight of each element of `periods`.

        Returns:
            The batches to pass to `train`. Each step takes one batch from every period.
        """
        seed = derive_seed(self.settings.seed, "shuffle", index)
        return schedule_epoch(periods, shares, self.settings.batch_size, seed)

    def train(self, model: Model, batches: BatchSchedule) -> None:
        """Train for one epoch or, if the setting `delta` is given, until the full-batch gradient norm is below it.

        Args:
            model: The model to update in place.
            batches: The result of `batches()`.
        """
        if self.before_epoch:
            self.before_epoch(model, batches)
        if self.settings.delta is None:
            model.train(batches)
        elif batches.step_count:
            train_until_stationary(model, batches, self.settings.delta, self.settings.max_steps)


@cache
def _has_custom_scoring(policy_class: type[Policy]) -> bool:
    """Return whether the class overrides a scoring method in a way that `refine_candidate_logits` may not reproduce."""
    compute_depth, refine_depth, candidate_depth = (
        next(depth for depth, base in enumerate(policy_class.__mro__) if name in vars(base))
        for name in ("compute_logits", "refine_logits", "refine_candidate_logits")
    )
    inherits_shortcut = policy_class.refine_candidate_logits is not Policy.refine_candidate_logits
    return compute_depth < refine_depth or (inherits_shortcut and refine_depth < candidate_depth)
