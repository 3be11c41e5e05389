"""Custom towers and policies, as in examples/, in a backtest, the daily job, serving and export."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest
from torch import nn

import gradcast
from benchmarks.server_process import run_server
from gradcast import InputError, Learner
from gradcast.cli import main
from gradcast.export import to_onnx
from gradcast.policies import Policy
from gradcast.store.catalog import CATALOG_FILE, Catalog

EXAMPLES = Path(__file__).parents[1] / "examples"
TOWER, WEEKDAY = f"{EXAMPLES}/tower.py:FieldAttention", f"{EXAMPLES}/policy.py:SameWeekday"
OPTIONS = {"time": "time", "label": "label", "warmup": 2, "lr": 0.1}
COLUMNS = ["user", "item", "site"]


@pytest.fixture(scope="module")
def days():
    log = gradcast.simulate(periods=6, rows=200)
    return log.select("time", "label", pl.col(COLUMNS).cast(pl.String)).partition_by("time")


@pytest.fixture
def run_cli(monkeypatch, capsys, caplog):
    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["gradcast", *map(str, arguments)])
        with caplog.at_level("INFO", "gradcast"), pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().err

    return run_main


def predict_with_onnx(model, rows):
    session = onnxruntime.InferenceSession(model)
    return session.run(None, {node.name: rows[node.name].to_numpy() for node in session.get_inputs()})[0]


def test_examples_predict_identically_in_backtest_daily_job_server_and_onnx(days, run_cli, tmp_path):
    policy, trust = f"{WEEKDAY}-3", ("--trust", TOWER, "--trust", WEEKDAY)
    result = gradcast.backtest(
        pl.concat(days), policies=policy, model=TOWER, out=tmp_path / "out", save_predictions=True, **OPTIONS
    )
    assert list(result.summary["policies"][0]["periods"][-1]["lag_weights"]) == [0.5, 0, 0.5]
    model_directory, config = tmp_path / "model", tmp_path / "out" / "config.toml"
    for index, day in enumerate(days):
        day.write_parquet(tmp_path / f"{index}.parquet")
    for index in range(5):
        assert run_cli("update", model_directory, tmp_path / f"{index}.parquet", "--config", config, *trust)[0] == 0
    assert run_cli("predict", model_directory, tmp_path / "5.parquet", "--out", tmp_path / "p.parquet", *trust)[0] == 0
    assert run_cli("export", model_directory, "--out", tmp_path / "model.onnx", *trust)[0] == 0
    with run_server(model_directory, *trust) as server:
        served = server.post_predict(days[5][COLUMNS].to_dicts())[1]["p"]
    expected = result.predictions.sort("row")["p"][-len(days[5]) :]
    exported = predict_with_onnx(tmp_path / "model.onnx", days[5])
    for actual in (pl.read_parquet(tmp_path / "p.parquet")["p"], served, exported):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert b'tower.py"' not in (tmp_path / "model.onnx").read_bytes()  # the file must not contain stack traces


def test_two_passes_example_takes_twice_the_steps_of_iu(days):
    once, twice = (Learner(policy=name, **OPTIONS) for name in ("iu", f"{EXAMPLES}/policy.py:TwoPasses"))
    assert twice.update(days[0]).policy.model.step_count == 2 * once.update(days[0]).policy.model.step_count > 0


def test_dcnv2_needs_no_trust_and_exports_with_a_field_added_later(days, tmp_path):
    learner = Learner(policy="iu", model="dcnv2", hidden=8, **OPTIONS).update(days[0].drop("site")).update(days[1])
    learner.save(tmp_path)
    model = to_onnx(Learner.load(tmp_path)).SerializeToString()
    for rows in (days[2], days[2][:1]):
        np.testing.assert_allclose(predict_with_onnx(model, rows), learner.predict(rows), atol=1e-6)
    assert not np.allclose(learner.predict(days[2]), learner.predict(days[2].with_columns(site=pl.lit("new"))))


def test_classes_are_passed_from_python(days, tmp_path):
    def create_linear_tower(fields, dim):
        return nn.Sequential(nn.Flatten(), nn.Linear(fields * dim, 1))

    class OneEpoch(Policy):
        def learn(self, period):
            self.train(self.model, self.batches(period.index, [period.rows]))

    result = gradcast.backtest(pl.concat(days), policies=[OneEpoch, "iu"], model=create_linear_tower, **OPTIONS)
    assert len({policy["logloss"] for policy in result.summary["policies"]}) == 1
    result.learner.save(tmp_path)
    with pytest.raises(InputError, match="OneEpoch"):
        Learner.load(tmp_path, trust=create_linear_tower)
    loaded = Learner.load(tmp_path, trust=[create_linear_tower, OneEpoch])
    np.testing.assert_array_equal(loaded.predict(days[0]), result.learner.predict(days[0]))


@pytest.fixture
def untrusted_file(tmp_path):
    """A module, not yet imported by this process, that creates a marker file on import."""
    text = (EXAMPLES / "tower.py").read_text() + (EXAMPLES / "policy.py").read_text()
    (tmp_path / "untrusted.py").write_text(f"{text}\nopen({str(tmp_path / 'marker')!r}, 'w').close()\n")
    return tmp_path / "untrusted.py"


@pytest.mark.parametrize(
    ("setting", "name", "lags"), [("model", "FieldAttention", ""), ("policy", "SameWeekday", "-2")]
)
def test_stored_import_paths_are_imported_only_with_trust(days, run_cli, untrusted_file, tmp_path, setting, name, lags):
    trusted_copy, path = shutil.copy(untrusted_file, tmp_path / "trusted_copy.py"), f"{untrusted_file}:{name}"
    learner = Learner(**{"policy": "iu", setting: f"{trusted_copy}:{name}{lags}"} | OPTIONS).update(days[0])
    learner.settings = learner.settings.replace(**{setting: path + lags})
    learner.save(model_directory := tmp_path / "model")
    (config := tmp_path / "config.toml").write_text(learner.settings.to_toml())
    self_trusting_config = tmp_path / "self_trusting.toml"
    self_trusting_config.write_text(f'trust = "{path}"\n{config.read_text()}')
    days[1].write_parquet(data := tmp_path / "day.parquet")
    (marker := tmp_path / "marker").unlink()
    for arguments in (
        ("update", model_directory, data),
        ("update", tmp_path / "new", data, "--config", config),
        ("update", tmp_path / "new", data, "--config", self_trusting_config),
        ("backtest", data, "--config", config),
        ("predict", model_directory, data, "--out", tmp_path / "p.csv"),
        ("predict", model_directory, data, "--out", tmp_path / "p.csv", "--trust", f"{untrusted_file}:Other"),
        ("serve", model_directory, "--port", 0),
        ("export", model_directory, "--out", tmp_path / "model.onnx"),
    ):
        exit_code, message = run_cli(*arguments)
        assert (exit_code, "--trust" in message) == (2, True), arguments
    assert run_cli("status", model_directory)[0] == 0
    assert run_cli("update", model_directory, data, "--trust", f"{trusted_copy}:{name}")[0] == 0
    assert not marker.exists()
    Learner(config, trust=path)
    assert marker.exists()


def test_import_path_in_catalog_setting_changes_is_not_imported(days, untrusted_file, tmp_path):
    Learner(policy="iu", **OPTIONS).update(days[0]).save(model_directory := tmp_path / "model")
    catalog = Catalog.read(model_directory)
    catalog.setting_changes["policy"] = f"{untrusted_file}:TwoPasses"
    (model_directory / CATALOG_FILE).write_text(catalog.to_json())
    with pytest.raises(InputError, match="--trust"):
        gradcast.update(model_directory, days[1])
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "dcn"}, "expected fm, deepfm, dcnv2"),
        ({"model": "missing.py:Tower"}, "cannot import.*missing.py"),
        ({"model": f"{EXAMPLES}/tower.py:Missing"}, "cannot import.*Missing"),
        ({"model": nn.Linear(1, 1)}, "expected a class"),
        ({"model": nn.Identity}, r"has the shape \(5, 3, 8\)"),
        ({"policy": TOWER}, "expected a Policy"),
        ({"policy": WEEKDAY}, "needs a number of periods"),
        ({"policy": f"{WEEKDAY}-0"}, "must be from 1"),
        ({"policy": f"{EXAMPLES}/policy.py:TwoPasses-2"}, "takes no number"),
    ],
)
def test_invalid_tower_or_policy_raises_a_specific_error(days, options, message):
    with pytest.raises(InputError, match=message):
        Learner(**{"policy": "iu"} | OPTIONS | options).update(days[0])
