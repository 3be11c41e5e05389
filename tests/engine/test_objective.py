"""The objective's formulas, compared with autograd."""

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from gradcast.engine import objective


def test_loss_and_its_derivatives_match_autograd():
    logits, labels, sample_weights = np.float32([[-4, -0.5, 0, 3], [0, 1, 1, 0], [1, 0.5, 2, 3]])
    leaf = torch.tensor(logits, dtype=float, requires_grad=True)
    losses = binary_cross_entropy_with_logits(leaf, torch.tensor(labels, dtype=float), reduction="none")
    (grad,) = torch.autograd.grad(losses @ torch.tensor(sample_weights, dtype=float), leaf, create_graph=True)
    (hessian,) = torch.autograd.grad(grad.sum(), leaf)
    probabilities = objective.compute_probabilities(logits)
    np.testing.assert_allclose(objective.compute_logloss(labels, probabilities), losses.detach())
    np.testing.assert_allclose(objective.compute_logit_grad(probabilities, labels, sample_weights), grad.detach())
    np.testing.assert_allclose(objective.compute_logit_hessian(probabilities, sample_weights), hessian)


def test_extreme_logits_give_a_finite_loss_and_sigmoid_keeps_their_dtype():
    logits, labels = np.float32([[-1e4, 1e4], [1, 0]])
    np.testing.assert_allclose(objective.compute_logloss(labels, objective.compute_probabilities(logits)), 30, 1e-3)
    assert objective.sigmoid(logits).dtype == np.float32
