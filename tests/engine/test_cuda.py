"""Compare the Triton kernels with the CPU engine: on a GPU if there is one, otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton", reason="Triton is built for Linux only")

import gradcast  # noqa: E402
from gradcast.config import Settings  # noqa: E402
from gradcast.engine import LogitAdjustment, create_model  # noqa: E402
from gradcast.engine.cuda import prefetch, towers  # noqa: E402
from gradcast.sparse import BY_ID, SparseRows  # noqa: E402
from tests.engine.model_fixtures import FIELDS, RATES, admit_fields, create_rows, train_models  # noqa: E402

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def use_full_precision(monkeypatch):
    """Adam turns TF32's rounding of a gradient near 0 into a full-size step, which would mask a real bug."""
    monkeypatch.setattr(towers, "TRAINING_PRECISION", "ieee")


def create_cpu_and_gpu_models(fields=FIELDS, **options):
    settings = Settings(**{"dim": 5, "hidden": (20, 6), "rates": RATES} | options)
    return [admit_fields(create_model(settings.replace(device=device)), fields) for device in ("cpu", "cuda")]


def flatten_state(model):
    state = model.state()
    return state.pop(BY_ID) | state


def assert_states_close(cpu, gpu, tolerance=1e-4):
    expected, actual = flatten_state(cpu), flatten_state(gpu)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, np.ndarray):
            np.testing.assert_allclose(actual[name], value, rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            assert actual[name] == value


@pytest.mark.parametrize(
    ("options", "bags"),
    [
        ({"model": "fm"}, False),
        ({"model": "fm", "optimizer": "adam", "dim": 20}, True),
        ({"model": "deepfm", "dropout": 0.3}, True),
        ({"model": "deepfm", "optimizer": "adam"}, False),
        ({"model": "dcnv2"}, True),
    ],
    ids=str,
)
def test_training_and_scoring_match_cpu(options, bags):
    cpu, gpu = models = create_cpu_and_gpu_models(**options)
    train_models(models, create_rows(110, bags))
    assert_states_close(cpu, gpu)
    rows = create_rows(50, bags, seed=1)
    adjustment = LogitAdjustment(0.7, np.linspace(-1, 1, cpu.table_size, dtype=np.float32))
    np.testing.assert_allclose(gpu.compute_logits(rows), cpu.compute_logits(rows), atol=1e-4)
    np.testing.assert_allclose(gpu.compute_logits(rows, adjustment), cpu.compute_logits(rows, adjustment), atol=1e-4)


@pytest.mark.parametrize("model", ["deepfm", "dcnv2"])
def test_model_grows_and_moves_between_devices(model):
    cpu, gpu = models = create_cpu_and_gpu_models(FIELDS[:2], model=model, hidden=(8,))
    train_models(models, create_rows(40, field_count=2))
    cpu, gpu = models = create_model(cpu.settings, gpu.state()), create_model(gpu.settings, cpu.state())
    gpu_copy, cpu_copy = gpu.copy(), cpu.copy()
    for restored in models:
        admit_fields(restored, FIELDS).evict_ids(np.array([2, 5], np.uint32))
    train_models(models, create_rows(40, seed=1))
    assert_states_close(cpu, gpu)
    assert_states_close(cpu_copy, gpu_copy)


def test_parameter_and_gradient_accessors_match_cpu():
    cpu, gpu = models = create_cpu_and_gpu_models(model="deepfm", hidden=(8,))
    rows, ids = create_rows(40), np.array([0, 3, 14], np.uint32)
    train_models(models, rows)
    values = cpu.get_parameters(ids[::-1])
    for model in models:
        model.set_parameters(values, ids)
    assert_states_close(cpu.extract_submodel(ids), gpu.extract_submodel(ids))
    for read in (
        lambda m: m.get_parameters(),
        lambda m: m.compute_step_scales(),
        lambda m: m.compute_gradients([rows]),
    ):
        for actual, expected in zip(read(gpu), read(cpu), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_allclose(gpu.get_linear_weights(), cpu.get_linear_weights(), atol=1e-4)


def test_epoch_longer_than_ring_buffer(monkeypatch):
    monkeypatch.setattr(prefetch, "_WORDS_PER_CHUNK", 1500)  # two steps
    models = create_cpu_and_gpu_models()
    train_models(models, create_rows(90), batch_size=10)
    assert_states_close(*models)


@pytest.mark.parametrize("weight", [1e-6, 1e9])
def test_fixed_point_sums_scale_with_sample_weights(weight):
    models, rows = create_cpu_and_gpu_models(optimizer="adam"), create_rows(40)
    train_models(models, SparseRows(rows.feature_ids, rows.labels, rows.sample_weights * np.float32(weight)))
    assert_states_close(*models)


def test_model_without_fields_learns_bias():
    cpu, gpu = models = create_cpu_and_gpu_models((), model="deepfm", hidden=(8,))
    train_models(models, rows := create_rows(40, field_count=0))
    np.testing.assert_allclose(gpu.compute_logits(rows), cpu.compute_logits(rows), atol=1e-5)
    assert gpu.get_linear_weights()[0] != 0


def test_backtest_predictions_match_cpu():
    log = gradcast.simulate(periods=3, rows=40)
    options = {"time": "time", "label": "label", "lr": 0.1, "policies": ["bu-2"], "save_predictions": True}
    cpu, gpu = (gradcast.backtest(log, device=device, **options) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.predictions["p"], cpu.predictions["p"], atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("options", [{"model": "fm"}, {"model": "deepfm", "dropout": 0.1}], ids=str)
def test_cuda_graph_replay_matches_cpu_and_is_deterministic(options, monkeypatch):
    monkeypatch.setattr(prefetch, "_WORDS_PER_CHUNK", 50_000)
    rates = RATES.model_copy(update={"tower": 1e-4})
    cpu, gpu = create_cpu_and_gpu_models(rates=rates, **options)
    _, repeated_gpu = create_cpu_and_gpu_models(rates=rates, **options)
    train_models([cpu, gpu, repeated_gpu], rows := create_rows(50_000, bags=True), batch_size=300)
    np.testing.assert_allclose(gpu.compute_logits(rows), cpu.compute_logits(rows), atol=5e-3)
    assert_states_close(gpu, repeated_gpu, tolerance=0)


@needs_gpu
@pytest.mark.parametrize(("dim", "hidden", "batch_size"), [(24, (400, 400), 20_000), (256, (70,), 3000)])
def test_large_tile_gradients_match_cpu(dim, hidden, batch_size):
    cpu, gpu = models = create_cpu_and_gpu_models(model="deepfm", dim=dim, hidden=hidden)
    train_models(models, create_rows(batch_size), batch_size)
    for name, moment in (("tower", np.s_[1]), ("factors", np.s_[:, dim:])):
        actual, expected = flatten_state(gpu)[name][moment], flatten_state(cpu)[name][moment]
        assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


def test_command_reports_missing_gpu(tmp_path):
    gradcast.simulate(periods=3, rows=10).write_csv(log := tmp_path / "log.csv")
    command = [sys.executable, "-m", "gradcast", "backtest", log, "--time", "time", "--label", "label"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command += ["--policy", "iu", "--device", "cuda"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 2
    assert "needs an NVIDIA GPU" in process.stderr
    assert "Traceback" not in process.stderr
