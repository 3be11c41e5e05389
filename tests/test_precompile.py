"""The image recipe of docs/serving.md: after `gradcast compile`, scoring needs no other kernel."""

import subprocess
import sys

import numpy as np
import polars as pl

import gradcast

# A process asks the cache once for each kernel and signature, so a later request would be a compilation in an image.
SCRIPT = """
import polars as pl
import gradcast
from gradcast.cli import app
from gradcast.native.cache import KernelCache
from gradcast.serve import create_app

app(["compile"], standalone_mode=False)
KernelCache.load_overload = lambda cache, signature, _: print(cache._function.__name__, signature)
for name in ("log.csv", "log.parquet"):
    app(["predict", "model", name, "--out", "scored-" + name], standalone_mode=False)
learner = create_app("model").state.reloader.get_model().learner
table = pl.read_parquet("log.parquet").drop("time", "label")
for data in (table, table.head(1).to_dicts(), table.head(50).to_dicts()):
    learner.predict(data)
learner.rank(table[:, :3].row(0, named=True), table[:20, 3:].to_dicts())
"""


def test_scoring_another_model_compiles_nothing(tmp_path):
    log = gradcast.simulate(periods=6, rows=400, seed=3).with_columns(
        pl.col("user").cast(pl.Int32),
        pl.format("d{}", "device").cast(pl.Categorical),
        day=pl.col("time").dt.to_string("%F"),
        score=pl.when(pl.col("item") % 5 > 0).then(pl.Series(np.random.default_rng(0).random(2400), dtype=pl.Float32)),
        history=pl.concat_list("item", "site"),
    )
    log.write_parquet(tmp_path / "log.parquet")
    log.with_columns(pl.col("history").cast(pl.List(pl.String)).list.join("|")).write_csv(tmp_path / "log.csv")
    learner = gradcast.Learner(time="time", label="label", policy="boosted", lr=0.1, hidden=(32,), dim=6).update(log)
    learner.policy.blend.weights[:] = 0.3
    learner.save(tmp_path / "model")
    process = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout) == (0, ""), process.stderr
