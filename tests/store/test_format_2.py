"""Model directories of format 2 must open in every later release. See stored/format-2/README.md."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import gradcast

STORED_DIRECTORY = Path(__file__).parent / "stored" / "format-2"


@pytest.mark.parametrize("name", ["boosted", "untuned", "candidate", "late-labels"])
def test_stored_directory_predicts_and_learns_as_it_did(name, tmp_path):
    rows, conversions, expected = (
        pl.read_parquet(STORED_DIRECTORY / f"{part}.parquet") for part in ("rows", "conversions", "predictions")
    )
    rows, options = (rows.drop("label"), {"labels": conversions}) if name == "late-labels" else (rows.drop("id"), {})
    model_directory = shutil.copytree(STORED_DIRECTORY / name, tmp_path / "model")
    assert gradcast.status(model_directory)["damaged"] == []
    np.testing.assert_allclose(gradcast.Learner.load(model_directory).predict(rows), expected[name], atol=1e-6)

    assert gradcast.update(model_directory, rows, **options)["waiting"] == []
    actual = gradcast.Learner.load(model_directory).predict(rows)
    np.testing.assert_allclose(actual, expected[f"{name} later"], atol=1e-4)

    gradcast.rollback(model_directory)
    np.testing.assert_allclose(gradcast.Learner.load(model_directory).predict(rows), expected[name], atol=1e-6)
