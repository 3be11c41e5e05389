"""The generator's loss, Σ_θ ‖Σ aᵢ ∇r_{t-i}(θ) − ∇r_t(θ)‖², and the snapshots of θ that it sums over."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from gradcast.config import Settings
from gradcast.engine import Model, Parameters, create_model
from gradcast.engine.gradients import compute_inner_products
from gradcast.native.types import Float64Array, IndexArray
from gradcast.sparse import SparseRows, compact_ids


class GradientMatchingLoss(NamedTuple):
    """The loss as aᵀGa − 2aᵀc + constant. The gradients are computed once, and only b² + b numbers are kept."""

    gram: Float64Array  # G: (b, b) inner products of the lag gradients
    target: Float64Array  # c: (b,) inner products of the lag gradients with the new period's gradient


class ParameterSnapshot(NamedTuple):
    """An intermediate θ of the last epoch: the tower, and only the table rows that the lag samples reference."""

    ids: IndexArray
    parameters: Parameters

    def remove_ids(self, ids: IndexArray) -> "ParameterSnapshot":
        kept = ~np.isin(self.ids, ids)
        embeddings, linear_weights, tower = self.parameters
        return ParameterSnapshot(self.ids[kept], Parameters(embeddings[kept], linear_weights[kept], tower))

    def state_dict(self) -> list[np.ndarray]:
        return [self.ids, self.parameters.embeddings, self.parameters.linear_weights, self.parameters.tower]

    @classmethod
    def from_state_dict(cls, state: list[np.ndarray]) -> Self:
        return cls(state[0], Parameters(embeddings=state[1], linear_weights=state[2], tower=state[3]))


def compute_matching_loss(
    model: Model, trajectory: Sequence[ParameterSnapshot | None], samples: Sequence[SparseRows], settings: Settings
) -> GradientMatchingLoss | None:
    """Sum the gradient-matching loss over a trajectory.

    Gradients are divided by the square root of the optimizer's accumulator; otherwise a few frequent ids dominate the
    norm. G and c are divided by the mean of G's diagonal, so that the generator's learning rate suits every log.

    Args:
        model: θ_t. It is not modified.
        trajectory: The θ to sum over. None stands for `model` itself.
        samples: A sample of each of the b lagged periods, newest first, then one of the period to forecast.
        settings: Select the preconditioning and `generator_at`.

    Returns:
        The loss, or None if a sample is empty or all lag gradients are zero.
    """
    if not all(map(len, samples)):
        return None
    ids, compact_samples = compact_ids(samples, model.table_size)
    submodel = model.extract_submodel(ids)
    scales = submodel.compute_step_scales() if settings.protocol_options.precondition_gradients else None
    products = np.zeros((len(samples), len(samples)))
    if settings.generator_at == "random":
        submodel = _create_untrained_model(submodel, settings)
        trajectory = [None]
    for snapshot in sorted(trajectory, key=bool):  # None first, because a snapshot overwrites the submodel
        if snapshot:
            if snapshot.parameters.tower.shape != submodel.get_parameters(ids[:0]).tower.shape:
                continue  # a field was added after the snapshot
            submodel.set_parameters(snapshot.parameters, np.searchsorted(ids, snapshot.ids).astype(np.uint32))
        products += compute_inner_products(submodel.compute_gradients(compact_samples), scales)
    gram, target = products[:-1, :-1], products[:-1, -1]
    mean_diagonal = np.trace(gram) / len(gram)
    return GradientMatchingLoss(gram / mean_diagonal, target / mean_diagonal) if mean_diagonal > 0 else None


def _create_untrained_model(template: Model, settings: Settings) -> Model:
    """Return a random model in the shape of `template`, with a new seed each period (the paper's Table 3)."""
    model = create_model(settings.replace(seed=settings.seed + template.step_count))
    ids = np.arange(1, template.table_size, dtype=np.uint32)
    keys = ids.astype(np.uint64)
    model.admit_ids(template.fields[: template.tower_field_count], 1, ids[:0], keys[:0])  # fixes the tower's shape
    model.admit_ids(template.fields, template.table_size, ids, keys)
    return model
