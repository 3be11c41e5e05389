"""Forked children either work or raise at once. The parent is a new interpreter, because pytest's has used Polars."""

import json
import subprocess
import sys

import pytest

import gradcast

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
SCRIPT = """
import asyncio, json, os, signal, sys, time
import gradcast
from gradcast.serve import create_app

def run_in_child(function):
    if pid := os.fork():
        return os.waitpid(pid, 0)
    signal.alarm(120)
    try:
        print(json.dumps(function()), flush=True)
    except RuntimeError as error:
        print(json.dumps(str(error)), flush=True)
    os._exit(0)

def predict_file():
    return learner.predict("rows.csv").tolist()

async def wait_for_reload():
    async with app.router.lifespan_context(app):
        version = learner.update("next.csv").save("model")
        while app.state.reloader.get_model().version != version:
            time.sleep(0.01)
        return version

app = create_app("model", poll=0.01, threads=1)
learner = gradcast.Learner.load("model", threads=1)
run_in_child(predict_file)
run_in_child(lambda: asyncio.run(wait_for_reload()))
predict_file()
run_in_child(predict_file)
run_in_child(lambda: asyncio.run(wait_for_reload()))
"""


def test_child_predicts_and_reloads_unless_the_parent_has_used_polars(tmp_path):
    log = gradcast.simulate(periods=3, rows=200)
    log = log.with_columns(user="u" + log["user"].cast(str), price=log["item"] / 7)
    learner = gradcast.Learner(time="time", label="label", model="fm", policy="iu", lr=0.1, threads=1)
    learner.update(log.head(400)).save(tmp_path / "model")
    log.tail(200).write_csv(tmp_path / "next.csv")
    log.head(5).write_csv(tmp_path / "rows.csv")
    process = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=True)
    probabilities, version, *errors = map(json.loads, process.stdout.splitlines())
    assert probabilities == pytest.approx(learner.predict(log.head(5)))
    assert version == 2
    assert ['"spawn"' in error for error in errors] == [True, True]
