"""Run the code of docs/conversions.md exactly as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl

import gradcast

PAGE = (Path(__file__).parents[2] / "docs" / "conversions.md").read_text()


def join_code_blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL))


def test_documented_commands_promote_the_model_of_the_joined_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(join_code_blocks("python"), variables)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    result = subprocess.run(["sh", "-ec", join_code_blocks("sh")], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    status = gradcast.status("run/model")
    assert (status["learned_through"], status["candidate"]) == ("2024-01-17", None)
    assert f"{status['conversions']['matched']:,} matched" in result.stdout
    log = variables["log"].drop("label")
    rows = log.tail(100).with_columns(pl.col("time") + pl.duration(days=1))
    expected = gradcast.Learner("run/config.toml").update(log).predict(rows)
    np.testing.assert_allclose(gradcast.Learner.load("run/model").predict(rows), expected, atol=1e-6)
