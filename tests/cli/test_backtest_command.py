import json
import os
import subprocess
import sys
import tomllib

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss

import gradcast

BACKTEST_COMMAND = "backtest log.csv --time time --label label"


@pytest.fixture(autouse=True)
def write_log(tmp_path):
    gradcast.simulate(periods=9, rows=300).sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "log.csv")


def test_results_predictions_config_and_model_are_consistent(run_command, tmp_path):
    options = "--policy iu --policy FGD-2 --seeds 2 --seed 5 --hidden 8,8 --out run --save-predictions"
    exit_code, stdout, _ = run_command(f"{BACKTEST_COMMAND} {options}")
    assert exit_code == 0
    results, log = json.loads((tmp_path / "run/results.json").read_text()), pl.read_csv("log.csv")
    assert results["rows"] == len(log)
    predictions = pl.read_parquet("run/predictions.parquet")
    scored = predictions.hstack(log[predictions["row"]])
    assert len(scored) == 2 * 2 * 6 * 300
    for policy in results["policies"]:
        days = scored.filter(policy=policy["name"]).partition_by("seed", "time")
        assert policy["logloss"] == pytest.approx(np.mean([log_loss(day["label"], day["p"]) for day in days]))
        assert [period["start"] for period in policy["periods"]] == [f"2024-01-0{day}" for day in range(4, 10)]
    assert sum(results["policies"][1]["periods"][-1]["lag_weights"]) == pytest.approx(1)

    winner = min(results["policies"], key=lambda policy: policy["logloss"])["name"]
    assert winner in stdout
    assert tomllib.loads((tmp_path / "run/config.toml").read_text())["policy"] == winner
    retrained = gradcast.Learner("run/config.toml").update("log.csv")
    np.testing.assert_array_equal(retrained.predict(log), gradcast.Learner.load("run/model").predict(log))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("missing.csv --time time --label label", "missing.csv"),
        ("log.csv --time time --label click", '"click"'),
        ("log.csv --time time --label item", "expected 0/1"),
        ("bad.csv --time time --label label", "someday"),
        ("log.csv --time time --label label --warmup 9", "too few periods"),
        ("log.csv --time time --label label --period 1mo", "too few periods"),
        ("log.csv --time time --label label --policy bu", 'no policy "bu"'),
        ("log.csv --time time --label label --policy bu-0", "from 1 to"),
        ("log.csv --time time --label label --policy fixed", "--lag-weights"),
        ("log.csv --time time --label label --dim many", "dim"),
        ("log.csv --time time --label label --lr -1", "lr"),
        ("log.csv --time time --label label --config missing.toml", "missing.toml"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_2(run_command, tmp_path, arguments, expected_message):
    (tmp_path / "bad.csv").write_text("time,label,item\n2024-01-01,0,a\nsomeday,1,b\n")
    exit_code, stdout, stderr = run_command(f"backtest {arguments}")
    assert (exit_code, stdout, stderr.count("\n")) == (2, "", 1)
    assert expected_message in stderr


def test_simulate_writes_true_probabilities_that_beat_every_policy(run_command):
    assert run_command("simulate --out=sim.parquet --drift=weekly --periods=9 --rows=500 --truth")[0] == 0
    summary = gradcast.backtest("sim.parquet", time="time", label="label", baseline="true_p", lr=0.1).summary
    assert summary["baseline"]["calibration"] == pytest.approx(1, abs=0.1)
    assert summary["baseline"]["logloss"] < min(policy["logloss"] for policy in summary["policies"])


@pytest.mark.parametrize("policy", ["iu", "lookahead"])
def test_negative_rate_calibrates_predictions_of_a_downsampled_log(policy):
    log = gradcast.simulate(drift="none", periods=24, rows=30_000, label_rate=0.05, truth=True)
    downsampled = log.filter((pl.col("label") == 1) | (np.random.default_rng(0).random(len(log)) < 0.1))
    learner = gradcast.Learner(time="time", label="label", ignore="true_p", negative_rate=0.1, policy=policy)
    days = list(zip(downsampled.partition_by("time"), log.partition_by("time")[1:], strict=False))
    means = [learner.update(today).predict(tomorrow).mean() for today, tomorrow in days]
    assert np.mean(means[8:]) == pytest.approx(log["true_p"].mean(), rel=0.03)


def test_table_is_printed_as_utf8_in_an_ascii_locale(tmp_path):
    options = f"{BACKTEST_COMMAND} --policy iu --policy frozen --lr 0.1".split()
    arguments = [sys.executable, "-m", "gradcast", *options]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, check=True)
    assert "±" in process.stdout.decode()
