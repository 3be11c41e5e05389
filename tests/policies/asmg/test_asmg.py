"""ASMG's GRUs against `torch.nn.GRU`, and the model that it serves."""

import numpy as np
import pytest
import torch

from gradcast.engine.objective import compute_logloss, compute_probabilities
from gradcast.policies.asmg import gru
from tests.policies.policy_fixtures import (
    compute_progressive_logits,
    create_named_policy,
    simulate_dataset,
    train_policy,
)


def test_output_matches_torch_gru_on_the_full_history_with_only_b_checkpoints_kept(monkeypatch):
    monkeypatch.setattr(gru, "_CHUNK_SIZE", 6)
    rng, units = np.random.default_rng(0), gru.HIDDEN_DIM
    history = rng.normal(size=(6, 3, 5)).astype(np.float32)  # checkpoints, GRUs, scalars
    grus = gru.BatchedGru.from_checkpoints([history[0]], np.uint64(0))
    grus.weights[0] = rng.normal(0, 0.5, grus.weights[0].shape)
    generated = [grus.append_checkpoint(checkpoint, max_count=2) for checkpoint in history[1:]][-1]
    assert len(grus.checkpoints) == 2

    for gru_index, weights in enumerate(torch.tensor(grus.weights[0].T)):
        w, u, c, o = weights.split([3 * units, 3 * units**2, 2 * units, units])
        reference = torch.nn.GRU(1, units).requires_grad_(False)
        reference.weight_ih_l0[:], reference.weight_hh_l0[:] = w[:, None], u.reshape(units, -1).T
        reference.bias_ih_l0[:], reference.bias_hh_l0[:] = torch.cat([c, torch.zeros(units)]), 0
        inputs = torch.tensor(history[:, gru_index])
        expected = inputs[-1] + reference(inputs[..., None])[0][-1] @ o
        np.testing.assert_allclose(generated[gru_index], expected, atol=1e-5)


def test_optimizer_step_matches_torch_adam():
    grus = gru.BatchedGru.from_checkpoints([np.zeros((2, 1), np.float32)], np.uint64(0))
    expected = torch.tensor(grus.weights[0], requires_grad=True)
    optimizer = torch.optim.Adam([expected], gru.LEARNING_RATE)
    for gradient in np.random.default_rng(0).normal(size=(3, *expected.shape)).astype(np.float32):
        expected.grad = torch.tensor(gradient)
        optimizer.step()
        grus.apply_adam_step(expected.grad)
    np.testing.assert_allclose(grus.weights[0], expected.detach(), atol=1e-6)


@pytest.mark.parametrize("model", ["fm", "deepfm"])
def test_untrained_grus_serve_iu_and_training_them_does_not_change_the_trunk(model, monkeypatch):
    dataset, options = simulate_dataset("gradual", 6, 500), {"model": model, "hidden": (16,)}
    iu, asmg = create_named_policy("iu", **options), create_named_policy("asmg-3", **options)
    expected = compute_progressive_logits(iu, dataset)
    assert not np.array_equal(compute_progressive_logits(asmg, dataset), expected)
    np.testing.assert_array_equal(asmg.model.compute_logits(dataset[5].rows), iu.compute_logits(dataset[5].rows))
    monkeypatch.setattr(gru, "LEARNING_RATE", 0)
    np.testing.assert_array_equal(
        compute_progressive_logits(create_named_policy("asmg-3", **options), dataset), expected
    )


def test_grus_learn_to_smooth_a_trunk_that_overfits_each_day():
    dataset = simulate_dataset("weekly", 35, 1500)
    labels = np.concatenate([dataset[index].rows.labels for index in range(21, 35)])
    losses = {}
    for name in ("iu", "asmg-3"):
        logits = compute_progressive_logits(create_named_policy(name, lr=0.3), dataset, first_index=21)
        losses[name] = compute_logloss(labels, compute_probabilities(logits)).mean()
    assert losses["asmg-3"] < losses["iu"] - 0.005


def test_torch_thread_count_does_not_affect_logits_and_is_restored():
    dataset = simulate_dataset("gradual", 3, 4000)
    original_thread_count = torch.get_num_threads()
    logits = []
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        policy = train_policy(create_named_policy("asmg-2", model="deepfm", hidden=(16,), dim=32), dataset)
        logits.append(policy.compute_logits(dataset[2].rows))
        assert torch.get_num_threads() == thread_count
    torch.set_num_threads(original_thread_count)
    np.testing.assert_array_equal(*logits)
