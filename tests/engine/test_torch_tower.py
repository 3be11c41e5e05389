"""Torch towers on the CPU: compared with DeepFM's compiled tower, and run under every policy."""

import copy
import pickle
import sys

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import gradcast
from gradcast.config import ModelSettings
from gradcast.engine import LogitAdjustment, create_model
from gradcast.engine.torch_tower import model as torch_tower_model
from gradcast.engine.torch_tower.dcnv2 import DCNv2
from gradcast.policies.registry import POLICIES
from tests.engine.model_fixtures import FIELDS, RATES, admit_fields, create_rows, train_models


def create_mlp(fields, dim):
    return nn.Sequential(nn.Flatten(), nn.Linear(fields * dim, 7), nn.ReLU(), nn.Linear(7, 1))


def create_stateful_tower(fields, dim):
    """Return a module that draws random numbers, keeps running statistics and has a lazy layer."""
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))


def build_model(model, **options):
    return admit_fields(create_model(ModelSettings(model=model, dim=5, hidden=(7,), rates=RATES, **options)), FIELDS)


@pytest.fixture
def split_small_batches(monkeypatch):
    monkeypatch.setattr(torch_tower_model, "_MIN_PART_PRODUCTS", 1)
    monkeypatch.setattr(torch_tower_model, "_MIN_PART_ROWS", 10)


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_torch_mlp_trains_like_deepfm(optimizer, split_small_batches):
    deepfm, model = build_model("deepfm", optimizer=optimizer), build_model(create_mlp, optimizer=optimizer)
    views = iter(model.tower.template.get_views(torch.from_numpy(model.tower.weights[0])).values())
    for weights, bias in deepfm.tower.get_layer_views(deepfm.tower.weights[0]):
        next(views).copy_(torch.tensor(weights.reshape(-1, len(bias)).T))
        next(views).copy_(torch.tensor(bias))
    rows = create_rows(200, bags=True)
    train_models([deepfm, model], rows)
    for adjustment in (None, LogitAdjustment(0.7, np.linspace(-1, 1, model.table_size, dtype=np.float32))):
        expected_logits = deepfm.compute_logits(rows, adjustment)
        np.testing.assert_allclose(model.compute_logits(rows, adjustment), expected_logits, atol=1e-4)
    actual, expected = model.compute_gradients([rows]), deepfm.compute_gradients([rows])
    np.testing.assert_allclose(actual.embeddings, expected.embeddings, atol=1e-5)
    assert np.linalg.norm(actual.tower) == pytest.approx(np.linalg.norm(expected.tower), rel=1e-3)


def test_dcnv2_cross_layers_match_their_equation():
    tower = DCNv2(2, 3, (4,), 0.0)
    x0 = torch.linspace(-1, 1, 6)
    x1 = x0 * (tower.cross[0].weight @ x0 + tower.cross[0].bias) + x0
    x2 = x0 * (tower.cross[1].weight @ x1 + tower.cross[1].bias) + x1
    torch.testing.assert_close(tower(x0.view(1, 2, 3))[0], tower.deep(x2))


@pytest.mark.parametrize("tower", [create_mlp, create_stateful_tower])
def test_result_depends_only_on_the_seed_setting(tower, split_small_batches):
    def train_and_score(global_seed, **options):
        rng_state = torch.manual_seed(global_seed).get_state()
        model, rows = build_model(tower, **options), create_rows(200)
        train_models([model], rows)
        assert torch.equal(torch.get_rng_state(), rng_state)
        return model.compute_logits(rows)

    np.testing.assert_array_equal(train_and_score(1, threads=1), train_and_score(2, threads=2))
    assert not np.array_equal(train_and_score(1), train_and_score(1, seed=1))


def test_running_statistics_change_only_in_training_and_are_saved():
    def get_running_mean(model):
        return model.tower.template.get_views(torch.tensor(model.get_parameters().tower))["2.running_mean"]

    model, rows = build_model(create_stateful_tower), create_rows(80)
    model.compute_logits(rows)
    model.compute_gradients([rows])
    train_models([model], create_rows(1))
    assert not get_running_mean(model).any()
    train_models([model], rows)
    assert get_running_mean(model).all()
    assert torch.equal(get_running_mean(create_model(model.settings, model.state())), get_running_mean(model))


def test_restore_rejects_a_module_with_different_shapes():
    state = build_model(create_mlp).state()
    with pytest.raises(gradcast.InputError, match="has changed since it was trained"):
        create_model(build_model(create_stateful_tower).settings, state)


@pytest.mark.parametrize("options", [{"model": "dcnv2"}, {"device": "cuda"}], ids=str)
def test_missing_torch_raises_an_error_that_names_the_extra(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    for module_name in ("gradcast.engine.torch_tower.model", "gradcast.engine.cuda.device"):
        monkeypatch.delitem(sys.modules, module_name, raising=False)
    with pytest.raises(gradcast.InputError, match=r"needs the package torch.*\[torch\]"):
        create_model(ModelSettings(**options))


@pytest.mark.parametrize(
    "options",
    [{"policy": name.replace("-b", "-2")} for name in POLICIES if name != "ideal"]
    + [{"policy": "fgd-2", "generator_at": "random"}],
    ids=str,
)
def test_resumed_learner_matches_the_backtest_under_every_policy(options):
    days = gradcast.simulate(periods=6, rows=120).partition_by("time")
    days = [day.with_columns(late=pl.when(index > 1).then(pl.col("user") % 3)) for index, day in enumerate(days)]
    options = options | {"time": "time", "label": "label", "warmup": 3, "lr": 0.1, "lag_weights": (0.7, 0.3)}
    options |= {"model": create_stateful_tower}
    expected = gradcast.backtest(pl.concat(days), save_predictions=True, **options).predictions.sort("row")["p"]
    learner = gradcast.Learner(**options)
    for day in days[:-1]:
        learner = gradcast.Learner.from_state_dict(learner.update(day).state_dict(), trust=create_stateful_tower)
    assert np.isfinite(expected.to_numpy()).all()
    np.testing.assert_allclose(learner.predict(days[-1]), expected[-len(days[-1]) :], atol=1e-6)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda learner: pickle.loads(pickle.dumps(learner))])
def test_a_copied_learner_learns_like_the_original(clone):
    log = gradcast.simulate(periods=3, rows=300)
    learner = gradcast.Learner(time="time", label="label", model="dcnv2", lr=0.1, policy="iu").update(log[:300])
    learner.predict(log[:10])
    copied = clone(learner)
    np.testing.assert_array_equal(copied.update(log[300:]).predict(log), learner.update(log[300:]).predict(log))
