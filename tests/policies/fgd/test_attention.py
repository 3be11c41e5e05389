"""The generator's manual backward pass against torch's autograd."""

import numpy as np
import pytest
import torch

from gradcast.policies.fgd import attention
from gradcast.policies.fgd.gradient_matching import GradientMatchingLoss

LAGS = 5


def compute_reference_weights(network, summaries, softmax):
    x = summaries @ network.embeddings + network.positions
    z = x + torch.nn.functional.scaled_dot_product_attention(x @ network.query, x @ network.key, x @ network.value)
    scores = (torch.relu(z @ network.hidden) @ network.output)[:, 0]
    return scores.softmax(0) if softmax else (1 + scores) / LAGS


@pytest.mark.parametrize("softmax", [True, False])
def test_steps_equal_sgd_on_the_papers_loss(softmax):
    rng = np.random.default_rng(0)
    lag_gradients, target = rng.normal(0, 0.1, (LAGS, 20)), rng.normal(0, 0.1, 20)  # gradients of 20 parameters
    summaries = rng.dirichlet(np.ones(attention.BUCKET_COUNT + 1), LAGS)
    network = attention.initialize_generator(LAGS, seed=1)
    network.output[:] = rng.normal(0, 0.2, network.output.shape)  # at zero, all other gradients are zero
    initial_parameters = [matrix.copy() for matrix in network]

    reference = attention.GeneratorParameters(*(torch.tensor(matrix, requires_grad=True) for matrix in network))
    optimizer = torch.optim.SGD(reference, attention.LEARNING_RATE)
    for _ in range(3):
        optimizer.zero_grad()
        forecast = compute_reference_weights(reference, torch.tensor(summaries), softmax) @ torch.tensor(lag_gradients)
        (forecast - torch.tensor(target)).square().sum().backward()
        optimizer.step()

    loss = GradientMatchingLoss(lag_gradients @ lag_gradients.T, lag_gradients @ target)
    weights = attention.fit_and_generate(network, summaries, softmax, loss, 3)
    np.testing.assert_allclose(
        weights[0], compute_reference_weights(reference, torch.tensor(summaries), softmax).detach(), atol=1e-10
    )
    for initial, actual, expected in zip(initial_parameters, network, reference, strict=True):
        assert np.abs(actual - initial).max() > 1e-8
        np.testing.assert_allclose(actual - initial, expected.detach().numpy() - initial, rtol=1e-6, atol=1e-13)


@pytest.mark.parametrize("lags", [1, 7, 60])
def test_converges_without_softmax_when_all_gradients_are_equal(lags):
    """This loss has the largest possible curvature, which grows with the number of lags."""
    network, summaries = attention.initialize_generator(lags, 0), np.full((lags, attention.BUCKET_COUNT + 1), 1 / 64)
    loss = GradientMatchingLoss(np.ones((lags, lags)), np.full(lags, 1.2))
    weights = attention.fit_and_generate(network, summaries, False, loss, 200)
    assert weights.sum() == pytest.approx(1.2, abs=0.01)
