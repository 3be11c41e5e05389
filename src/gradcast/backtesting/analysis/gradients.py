"""The quantities of the paper's theory (Ye et al. 2022, Section 4) and Figure 3, measured along a run.

With u = the mean of r_t … r_{t-w+1}, and m = Σ aᵢ ∇r_{t-i} the forecast that θ_t was trained on:

    smoothed_logloss     u(θ_t)
    local_regret         ‖∇u(θ_t)‖²
    optimization_error   ‖m̄(θ_t)‖², which is below δ² wherever δ-stopping converged
    gradient_variation   ‖∇r_t(θ) − ∇r_{t-w}(θ)‖², maximized over the training trajectory that ends at θ_t
    forecast_error       ‖∇r_t(θ) − m(θ)‖², maximized likewise
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradcast.config import Settings
from gradcast.engine import LogitAdjustment, Model
from gradcast.engine.gradients import compute_inner_products
from gradcast.engine.objective import compute_probabilities
from gradcast.evaluation.metrics import average_defined, compute_mean_logloss
from gradcast.evaluation.summary import GradientDiagnostics, PeriodDiagnostics
from gradcast.features import Period
from gradcast.native.types import Float32Array, Float64Array
from gradcast.policies import Policy, WindowPolicy, create_local_policy
from gradcast.sparse import BatchSchedule, SparseRows, compact_ids, redistribute_weights
from gradcast.training.dataset import EncodedDataset, PeriodStep
from gradcast.training.progress import ProgressCallback, ignore_progress
from gradcast.training.progressive_validation import ProgressiveValidator

DIAGNOSTIC_NAMES = ("smoothed_logloss", "local_regret", "optimization_error", "gradient_variation", "forecast_error")
SEGMENT_COUNT = 4  # an epoch is measured before each of this many segments, and after the last


def compute_diagnostics(
    dataset: EncodedDataset, settings: Settings, season: int, on_progress: ProgressCallback = ignore_progress
) -> GradientDiagnostics:
    """Measure every scored period in a separate run, so that no reported training time includes the measuring."""
    policy = create_local_policy(settings, season)
    recorder, validator = _TrajectoryRecorder(policy), ProgressiveValidator(policy)
    periods = []
    for index, step in enumerate(dataset):
        is_scored = index >= (settings.warmup or 0) and step.rows.sample_weights.any()
        if diagnostics := validator.score_then_learn(step, recorder.measure_step if is_scored else None):
            periods.append(diagnostics)
        if step.period:
            recorder.add_period(step.period)
        on_progress(1)
    means = {name: average_defined(getattr(period, name) for period in periods) for name in DIAGNOSTIC_NAMES}
    return GradientDiagnostics(window=settings.smooth, periods=periods, **means)


class _TrajectoryRecorder:
    """Keeps the policy's most recent periods, and the model and batches with which its last epoch began."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._max_lag = max(policy.settings.smooth, policy.window_size if isinstance(policy, WindowPolicy) else 1)
        self._past_rows: list[SparseRows] = []  # newest first
        self._last_epoch: tuple[Model, BatchSchedule] | None = None
        policy.before_epoch = self._record_epoch

    def _record_epoch(self, model: Model, batches: BatchSchedule) -> None:
        self._last_epoch = model.copy(), batches

    def add_period(self, period: Period) -> None:
        self._past_rows = [period.rows, *self._past_rows[: self._max_lag - 1]]
        if len(period.evicted):
            self._past_rows = [rows.remove_ids(period.evicted, period.table_size) for rows in self._past_rows]

    def _iter_trajectory(self) -> Iterator[tuple[Model, LogitAdjustment | None]]:
        """Repeat the last epoch segment by segment, then yield the served model. With δ-stopping, only the two ends."""
        if self._last_epoch:
            model, batches = self._last_epoch
            self._last_epoch = None
            yield model, None
            for segment in batches.split_steps(SEGMENT_COUNT)[:-1] if self._policy.settings.delta is None else ():
                model.train(segment)
                yield model, None
        yield self._policy.served()

    def measure_step(self, step: PeriodStep, _logits: Float32Array) -> PeriodDiagnostics:
        policy, window = self._policy, self._policy.settings.smooth
        current_rows = step.period.rows if policy.sees_future and step.period else step.rows
        padding = [current_rows.take(np.arange(0))] * (self._max_lag - len(self._past_rows))
        parts = [current_rows, *self._past_rows, *padding]  # by lag, from 0
        gram_matrices = np.array([compute_gradient_gram(*point, parts) for point in self._iter_trajectory()])

        def compute_squared_norms(mixture: Float64Array) -> Float64Array:
            """‖Σ mixture[lag] · ∇r_{t-lag}(θ)‖² at each θ of the trajectory."""
            return np.maximum(gram_matrices @ mixture @ mixture, 0)

        def build_mixture(weights: Float64Array, first_lag: int) -> Float64Array:
            return redistribute_weights(np.pad(weights, (first_lag, len(parts) - first_lag - len(weights))), parts)

        one_hot, smoothing = np.eye(len(parts)), build_mixture(np.full(window, 1 / window), 0)
        norms = compute_squared_norms(one_hot[0])
        values: dict[str, Any] = dict.fromkeys((*DIAGNOSTIC_NAMES, "relative_errors"))
        values["smoothed_logloss"] = sum(
            float(weight) * compute_mean_logloss(rows.labels, policy.compute_logits(rows), rows.sample_weights)
            for weight, rows in zip(smoothing, parts, strict=True)
            if weight
        )
        values["local_regret"] = compute_squared_norms(smoothing)[-1]
        if parts[window].sample_weights.any():
            values["gradient_variation"] = compute_squared_norms(one_hot[0] - one_hot[window]).max()
        if isinstance(policy, WindowPolicy):
            errors = compute_squared_norms(one_hot[0] - build_mixture(policy.lag_weights, 1))
            values["forecast_error"] = errors.max()
            values["relative_errors"] = (errors / norms).tolist() if norms.all() else None
            values["optimization_error"] = compute_squared_norms(build_mixture(policy.compute_mixture_weights(), 1))[-1]
        return PeriodDiagnostics(number=step.period_number, gradient_norms=norms.tolist(), **values)


def compute_gradient_gram(
    model: Model, adjustment: LogitAdjustment | None, parts: Sequence[SparseRows]
) -> Float64Array:
    """Return the Gram matrix of the gradients of each part's mean logloss."""
    # `take` also drops the bags of fields that the model does not have yet.
    parts = [rows.resize_fields(len(model.fields)).take(np.arange(len(rows))) for rows in parts]
    if adjustment:  # the engine multiplies ∇z by p − y, so shift each label by the adjustment's effect on its p
        for index, rows in enumerate(parts):
            plain, adjusted = (compute_probabilities(model.compute_logits(rows, x)) for x in (None, adjustment))
            parts[index] = replace(rows, labels=rows.labels + (plain - adjusted).astype(np.float32))
    ids, parts = compact_ids(parts, model.table_size)
    gradients = model.extract_submodel(ids).compute_gradients(parts)
    for array in (gradients.embeddings, gradients.tower):
        array *= adjustment.scale if adjustment else 1
    return compute_inner_products(gradients)
