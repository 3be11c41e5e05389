"""The Numba kernels, compared with autograd on a plain torch model."""

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from gradcast.config import LearningRates, ModelSettings
from gradcast.engine import LogitAdjustment, Parameters, create_model
from gradcast.engine.cpu import model as cpu_model
from gradcast.sparse import find_referenced_ids, schedule_epoch, schedule_sequential
from tests.sparse.dense_reference import FIELDS, IDS_PER_FIELD, TABLE_SIZE, create_random_rows, to_dense

RATES = LearningRates(factors=0.05, weights=0.2, bias=0.1, tower=0.01, fields={"b": 0.4})
for_each_model = pytest.mark.parametrize("model_name", ["fm", "deepfm"])


def create_random_model(**options):
    model = create_model(ModelSettings(rates=RATES, **{"dim": 5, "hidden": (70, 9)} | options))
    ids = np.arange(1, TABLE_SIZE, dtype=np.uint32)
    model.admit_ids(FIELDS, TABLE_SIZE, ids, ids.astype(np.uint64))
    generator = np.random.default_rng(1)
    parameters = model.get_parameters()
    parameters.embeddings[1:] = generator.normal(0, 0.3, parameters.embeddings[1:].shape)
    parameters.linear_weights[:] = generator.normal(0, 0.3, TABLE_SIZE)
    model.set_parameters(parameters)
    return model


def list_arrays(model, parameters):
    """Return the embeddings, the linear weights, and each tower layer's weights and bias."""
    layer_arrays = (array for layer in model.tower.get_layer_views(parameters.tower) for array in layer)
    return [parameters.embeddings, parameters.linear_weights, *layer_arrays]


class ReferenceModel:
    def __init__(self, model):
        arrays = list_arrays(model, model.get_parameters())
        self.tensors = [torch.tensor(array, dtype=float, requires_grad=True) for array in arrays]
        self.embeddings, self.linear_weights, *self.tower = self.tensors

    def compute_logits(self, rows):
        features = torch.tensor(to_dense(rows))
        embeddings = features @ self.embeddings
        pairwise_term = 0.5 * (embeddings.sum(1) ** 2 - (embeddings**2).sum(1)).sum(1)
        logits = self.linear_weights[0] + (features @ self.linear_weights).sum(1) + pairwise_term
        hidden = embeddings.flatten(1)
        for index in range(0, len(self.tower), 2):
            hidden = (hidden.relu() if index else hidden) @ self.tower[index].flatten(0, -2) + self.tower[index + 1]
        return logits + hidden[:, 0] if self.tower else logits

    def compute_loss(self, rows):
        labels, sample_weights = torch.tensor(rows.labels, dtype=float), torch.tensor(rows.sample_weights)
        return binary_cross_entropy_with_logits(self.compute_logits(rows), labels, sample_weights, reduction="sum")


def assert_parameters_close(model, actual, expected_tensors, tolerance):
    for actual_array, expected in zip(list_arrays(model, actual), expected_tensors, strict=True):
        np.testing.assert_allclose(actual_array, expected.detach(), atol=tolerance)


@for_each_model
@pytest.mark.parametrize("dim", [5, 20])
def test_logits_and_gradients_match_autograd(model_name, dim):
    model = create_random_model(model=model_name, dim=dim, dropout=0.5)
    rows = create_random_rows(1301)
    reference = ReferenceModel(model)
    np.testing.assert_allclose(model.compute_logits(rows), reference.compute_logits(rows).detach(), atol=1e-5)
    expected = torch.autograd.grad(reference.compute_loss(rows) / rows.sample_weights.sum(), reference.tensors)
    gradients = model.compute_gradients([create_random_rows(9, seed=5), rows])
    assert_parameters_close(model, Parameters(*(stacked[1] for stacked in gradients)), expected, 1e-6)


@for_each_model
@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_steps_match_torch_optimizers(model_name, optimizer):
    """Batches of 4 rows omit most ids, which is where lazy Adam differs from Adam."""
    model = create_random_model(model=model_name, optimizer=optimizer)
    rows = create_random_rows(24)
    reference = ReferenceModel(model)
    # These receive the tables' updates at learning rate 1, which are then scaled by each field's rate.
    updates = [torch.zeros(TABLE_SIZE, 5, dtype=float), torch.zeros(TABLE_SIZE, 1, dtype=float)]
    if optimizer == "adam":
        table_optimizer = torch.optim.SparseAdam(updates, 1)
    else:
        table_optimizer = torch.optim.Adagrad(updates, 1, initial_accumulator_value=1, eps=0)
    tower_optimizer = reference.tower and torch.optim.Adam(reference.tower, RATES.tower)
    linear_rates = torch.tensor([RATES.bias, *np.repeat([*map(RATES.get_field_rate, FIELDS)], IDS_PER_FIELD)])
    for step in range(6):
        batch = rows.take(4 * step + np.arange(4))
        grads = torch.autograd.grad(reference.compute_loss(batch), reference.tensors)
        for tensor, grad in zip(reference.tensors, grads, strict=True):
            tensor.grad = grad
        ids = torch.tensor(find_referenced_ids([batch], TABLE_SIZE).astype(int))
        for update, grad in zip(updates, grads, strict=False):
            dense_grad = grad.reshape(update.shape)
            sparse_grad = torch.sparse_coo_tensor(ids[None], dense_grad[ids], update.shape, check_invariants=True)
            update.zero_().grad = sparse_grad if optimizer == "adam" else dense_grad
        table_optimizer.step()
        reference.embeddings.data += RATES.factors * updates[0]
        reference.linear_weights.data += linear_rates * updates[1][:, 0]
        if tower_optimizer:
            tower_optimizer.param_groups[0]["eps"] = 1e-8 / (1 - 0.999 ** (step + 1)) ** 0.5  # as in SparseAdam
            tower_optimizer.step()
    model.train(schedule_sequential(rows, 4))
    assert_parameters_close(model, model.get_parameters(), reference.tensors, 2e-5)


def test_dropout_preserves_the_mean_gradient():
    """With one hidden layer, dropout preserves the tower's mean output, and so nearly preserves the mean gradient."""
    rows = create_random_rows(2).take(np.zeros(20_000, int))

    def compute_first_moment(dropout):
        model = create_random_model(model="deepfm", hidden=(32,), dropout=dropout, optimizer="adam")
        model.train(schedule_sequential(rows, len(rows)))
        return model.state()["tower"][1]

    expected, actual = compute_first_moment(0), compute_first_moment(0.5)
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.1


@for_each_model
def test_results_are_bit_identical_for_any_thread_count(model_name, monkeypatch):
    monkeypatch.setattr(cpu_model, "get_core_count", lambda limit: limit)
    monkeypatch.setattr(cpu_model, "_MIN_STEP_COST_PER_THREAD", 1)
    monkeypatch.setattr(cpu_model, "_MIN_PARTITION_COST", 1)
    monkeypatch.setattr(cpu_model, "count_field_groups", lambda _: 5)  # some threads get an empty partition
    monkeypatch.setattr(cpu_model, "_MIN_EPOCH_COST_PER_THREAD", 1)
    rows = create_random_rows(3000)
    results = []
    for thread_count in (1, 2, 5):
        model = create_random_model(model=model_name, threads=thread_count, dropout=0.2)
        model.train(schedule_epoch([rows], [1], 301, np.uint64(3)))
        results.append(np.concatenate([model.compute_logits(rows), *map(np.ravel, model.get_parameters())]))
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


def test_new_field_preserves_the_logits_of_rows_without_it():
    model = create_random_model(model="deepfm")
    rows = create_random_rows(50)
    expected = model.compute_logits(rows)
    model.admit_ids((*FIELDS, "d"), TABLE_SIZE + 1, np.array([TABLE_SIZE], np.uint32), np.array([9], np.uint64))
    np.testing.assert_allclose(model.compute_logits(rows), expected, atol=1e-6)


def test_adjustment_replaces_the_linear_weights_and_scales_the_other_terms():
    model = create_random_model(model="deepfm")
    rows = create_random_rows(50)
    linear_weights = np.random.default_rng(2).normal(size=TABLE_SIZE).astype(np.float32)
    features = to_dense(rows).sum(axis=1)
    features[:, 0] = 1  # the bias
    expected = 0.8 * (model.compute_logits(rows) - features @ model.get_linear_weights()) + features @ linear_weights
    np.testing.assert_allclose(model.compute_logits(rows, LogitAdjustment(0.8, linear_weights)), expected, atol=1e-5)
