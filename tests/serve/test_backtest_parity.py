"""For every policy and model, batch prediction, the server and ONNX reproduce the backtest's predictions."""

import numpy as np
import polars as pl
import pytest

import gradcast
from benchmarks.server_process import run_server
from gradcast.export import to_onnx
from gradcast.store.model_io import get_served_version
from tests.export.onnx_runner import run_onnx
from tests.policies.test_every_policy import (  # noqa: F401
    DAY_COUNT,
    DEPLOYABLE_POLICIES,
    OPTIONS,
    every_model,
    get_date,
    log,
    select_day,
)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("served") / "model"
    learner = gradcast.Learner(time="time", label="label", policy="iu", lr=0.1)
    learner.update(gradcast.simulate(periods=1, rows=50)).save(model_directory)
    return model_directory


@pytest.fixture(scope="module")
def server(model_directory):
    with run_server(model_directory) as client:
        yield client


@every_model
@pytest.mark.parametrize("policy", DEPLOYABLE_POLICIES)
def test_predict_serve_and_onnx_match_the_backtest(log, policy, model, model_directory, server, tmp_path):  # noqa: F811
    options = OPTIONS | {"model": model, "lr": 0.1, "max_ids": 500, "min_count": 2}
    rows = select_day(log, DAY_COUNT - 1).drop("time", "label")
    expected = gradcast.backtest(log, policies=[policy], save_predictions=True, **options).predictions
    expected = expected.sort("row")["p"].tail(len(rows))
    gradcast.Learner(policy=policy, **options).update(log.filter(pl.col("time") < get_date(DAY_COUNT - 1))).save(
        model_directory
    )
    learner = gradcast.Learner.load(model_directory)

    rows.write_csv(tmp_path / "rows.csv")
    gradcast.write_predictions(learner, tmp_path / "rows.csv", tmp_path / "p.csv")
    np.testing.assert_allclose(pl.read_csv(tmp_path / "p.csv")["p"], expected, rtol=0, atol=1e-6)
    server.wait_for_health(version=get_served_version(model_directory))
    np.testing.assert_allclose(server.post_predict(rows.to_dicts())[1]["p"], expected, rtol=0, atol=1e-6)
    np.testing.assert_allclose(run_onnx(to_onnx(learner), rows), expected, rtol=0, atol=1e-5)
