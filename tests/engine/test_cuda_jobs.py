"""Whole backtests and updates on a GPU, against the same jobs on the CPU."""

import numpy as np
import polars as pl
import pytest
import torch

import gradcast
from gradcast.engine.objective import compute_logloss

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; Triton's interpreter is too slow")
COLUMNS = {"time": "time", "label": "label"}
LATE_LABELS = {"label_time": "label_time", "label_window": "2d", "row_id": "row_id"}


def simulate_log(**options):
    """Return a log with ids, a numeric column, a dense vector and a multi-valued column."""
    log = gradcast.simulate(periods=9, rows=3000, label_rate=0.1, **options)
    generator, labels = np.random.default_rng(0), log["label"].to_numpy()
    return log.with_columns(
        price=generator.normal(0.5 * labels, 1),
        vector=generator.normal(0.3 * labels[:, None], 1, (len(log), 4)).astype(np.float32),
        tags=pl.format("{}|{}", pl.col("item") % 7, pl.col("user") % 11),
    )


def compute_mean_logloss(log, probabilities):
    return compute_logloss(log["label"].to_numpy().astype(np.float32), probabilities).mean()


@pytest.mark.parametrize("has_late_labels", [False, True])
@pytest.mark.parametrize("model", ["fm", "deepfm"])
def test_default_policies_match_cpu(model, has_late_labels):
    log, options = (simulate_log(max_delay=2), LATE_LABELS) if has_late_labels else (simulate_log(), {})
    options = options | COLUMNS | {"model": model, "multi": "tags", "lr": 0.03, "seeds": 1, "jobs": 1}
    results = [gradcast.backtest(log, device=device, **options) for device in ("cpu", "cuda")]
    expected, actual = ({entry["name"]: entry["logloss"] for entry in result.summary["policies"]} for result in results)
    assert "boosted" in actual
    assert actual == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("policy", ["lookahead", "boosted"])
def test_updates_equal_backtest_and_serve_on_both_devices(policy, tmp_path):
    log = simulate_log()
    options = COLUMNS | {"model": "deepfm", "multi": "tags", "lr": 0.03, "device": "cuda"}
    *days, last_day = log.partition_by("time")
    result = gradcast.backtest(log, policies=policy, seeds=1, save_predictions=True, **options)
    gradcast.update(tmp_path, pl.concat(days[:-2]), policy=policy, **options)
    for day in days[-2:]:
        gradcast.update(tmp_path, day, device="cuda")
    gpu, cpu = (gradcast.Learner.load(tmp_path, device=device) for device in ("cuda", "cpu"))
    probabilities = gpu.predict(last_day)
    np.testing.assert_allclose(probabilities, result.predictions["p"][-len(last_day) :], atol=1e-6)
    assert compute_mean_logloss(last_day, probabilities) == pytest.approx(
        compute_mean_logloss(last_day, cpu.predict(last_day)), rel=1e-4
    )
    rows = last_day.drop("label")[:20]
    np.testing.assert_allclose(gpu.explain(rows).sum_horizontal(), cpu.explain(rows).sum_horizontal(), atol=1e-3)
    context, candidates = rows.drop("item").row(0, named=True), rows.select("item").to_dicts()
    np.testing.assert_allclose(gpu.rank(context, candidates)["p"], cpu.rank(context, candidates)["p"], atol=1e-4)
