"""Progressive validation: score a period, then learn it. Backtests, tuning and `Learner` all use this one step."""

import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import cast

from gradcast.native.threads import raise_if_cancelled
from gradcast.native.types import Float32Array
from gradcast.policies import Policy
from gradcast.policies.delayed_feedback import DelayedFeedback
from gradcast.sparse import SparseRows
from gradcast.training.dataset import PeriodStep


class ProgressiveValidator:
    """Advances a policy step by step, and accumulates its training time."""

    def __init__(self, policy: Policy, train_seconds: float = 0.0) -> None:
        self.policy = policy
        self.train_seconds = train_seconds

    def score_then_learn[Result](
        self, step: PeriodStep, evaluate: Callable[[PeriodStep, Float32Array], Result] | None = None
    ) -> Result | None:
        """Score the step's rows, then learn its period. A policy that sees the future learns first.

        Args:
            step: The step after the last one that the policy has learned.
            evaluate: Called with `step` and its logits, while the policy is in the state that computed them.

        Returns:
            The result of `evaluate`; None, with no scoring, if `evaluate` is None or the step has no rows.
        """
        raise_if_cancelled()
        result, logits, sees_future = None, None, self.policy.sees_future
        has_label_times = bool(step.period and step.period.label_times)
        if sees_future:
            self._learn_period(step)
        if evaluate and len(step.positions):
            rows = step.period.rows if sees_future and step.period else step.rows
            logits = self._compute_logits(rows, is_deferred=has_label_times and not sees_future)
            result = evaluate(step, logits)
        if not sees_future:
            self._learn_period(step)
            if logits is not None and step.period and has_label_times:
                cast(DelayedFeedback, self.policy).set_served_logits(step.period.index, logits)
        return result

    def score_steps(
        self, steps: Iterable[PeriodStep], scored_indices: Container[int]
    ) -> Iterator[tuple[PeriodStep, Float32Array]]:
        """Learn every step. Yield those in `scored_indices` that have rows, with the logits from before learning."""
        for index, step in enumerate(steps):
            if scored := self.score_then_learn(step, (lambda *pair: pair) if index in scored_indices else None):
                yield scored

    def learn_steps(self, steps: Iterable[PeriodStep]) -> Policy:
        for step in steps:
            self.score_then_learn(step)
        return self.policy

    def _compute_logits(self, rows: SparseRows, is_deferred: bool) -> Float32Array:
        if is_deferred:  # `DelayedFeedback` trains its served copy only when it is needed
            start_time = time.perf_counter()
            cast(DelayedFeedback, self.policy).train_served_policy()
            self.train_seconds += time.perf_counter() - start_time
        return self.policy.compute_logits(rows)

    def _learn_period(self, step: PeriodStep) -> None:
        if step.period:
            start_time = time.perf_counter()
            self.policy.process_period(step.period)
            self.train_seconds += time.perf_counter() - start_time
