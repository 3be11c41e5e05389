"""Runs the examples of docs/recipes.md."""

import re
from pathlib import Path

import numpy as np
import polars as pl

import gradcast

PAGE = Path(__file__).parents[2] / "docs/recipes.md"


def test_recipes_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), namespace)

    log = namespace["simulated"]
    learner = gradcast.Learner(time="time", label="label", policy="iu", model="fm", lr=0.1)
    np.testing.assert_allclose(
        gradcast.Learner.load("run/model").predict(log), learner.update(log).predict(log), atol=1e-6
    )

    joined = namespace["joined"].collect()
    assert len(joined) == len(log)
    assert joined.filter(pl.col("time") == log["time"].min())["price"].count() == 0 < joined["price"].count()
    learner = gradcast.Learner(time="time", label="label", policy="iu", model="fm", lr=0.1).update(joined)
    np.testing.assert_allclose(namespace["probabilities"], learner.predict(joined), atol=1e-6)
