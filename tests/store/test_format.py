"""Model directories that a release stored must open in every later release. See stored/README.md."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.config.model import LearningRates

STORED_DIRECTORY = Path(__file__).parent / "stored"
NAMES = sorted(path.parent.name for path in STORED_DIRECTORY.glob("*/catalog.json"))
UPDATE_OPTIONS = {"rolled-back": {"accept": "2024-01-09", "retain": 4}}
# The rates that the release's search selects when the `untuned` directory completes its warm-up.
RELEASED_RATES = {"factors": 0.03, "weights": 0.2, "bias": 0.1, "tower": 0.001}
RELEASED_FIELD_RATES = {"user": 0.0125, "tags": 0.4, "site": 0.025}


def read_rows_and_predictions(name):
    table = pl.read_parquet(STORED_DIRECTORY / "next_rows.parquet")
    if name in table:
        return table.select("label", "time", "user", "site", "tags", "price"), table
    return (pl.read_parquet(STORED_DIRECTORY / f"more_{part}.parquet") for part in ("rows", "predictions"))


def use_released_warmup(monkeypatch):
    """Replay the stored history as the release does: with its rates, and from a bias of 0."""
    rates = LearningRates(**RELEASED_RATES, fields=RELEASED_FIELD_RATES)
    monkeypatch.setattr(
        "gradcast.learner.period_learner.tune_settings", lambda _, __, settings, ___: settings.replace(rates=rates)
    )
    monkeypatch.setattr("gradcast.policies.label_prior.LabelPrior.update_biases", lambda *_: None)


def test_no_stored_directory_is_missing():
    assert len(NAMES) == 15


@pytest.mark.parametrize("name", NAMES)
def test_stored_directory_predicts_and_learns_as_it_did(name, tmp_path, monkeypatch):
    if name == "untuned":
        use_released_warmup(monkeypatch)
    rows, expected = read_rows_and_predictions(name)
    model_directory = shutil.copytree(STORED_DIRECTORY / name, tmp_path / "model")
    assert gradcast.status(model_directory)["damaged"] == []
    np.testing.assert_allclose(gradcast.Learner.load(model_directory).predict(rows), expected[name], atol=1e-6)

    assert gradcast.update(model_directory, rows, **UPDATE_OPTIONS.get(name, {}))["waiting"] == []
    actual = gradcast.Learner.load(model_directory).predict(rows)
    np.testing.assert_allclose(actual, expected[f"{name} later"], atol=1e-4)

    gradcast.rollback(model_directory)
    np.testing.assert_allclose(gradcast.Learner.load(model_directory).predict(rows), expected[name], atol=1e-6)


def test_untuned_directory_completes_its_warmup_with_the_current_search(tmp_path):
    rows, expected = read_rows_and_predictions("untuned")
    model_directory = shutil.copytree(STORED_DIRECTORY / "untuned", tmp_path / "model")
    assert not gradcast.Learner.load(model_directory).settings.is_tuned
    gradcast.update(model_directory, rows)
    learner = gradcast.Learner.load(model_directory)
    assert learner.settings.is_tuned
    assert np.corrcoef(learner.predict(rows), expected["untuned later"])[0, 1] > 0.8
