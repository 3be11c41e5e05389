"""Fill the kernel cache with no model or data at hand, as when a container image is built."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from gradcast.batch_prediction import write_predictions
from gradcast.daily.update import update
from gradcast.learner import Learner
from gradcast.logs.writer import write_tables
from gradcast.simulation import simulate


def compile_kernels(policy: str, dim: int) -> None:
    """Run the daily job and every kind of scoring on a small simulated log, which has each kind of column."""
    log = _simulate_log()
    rows = log.drop("time", "label").tail(200)
    with TemporaryDirectory(prefix="gradcast-compile-") as directory_name:
        directory = Path(directory_name)
        paths = [directory / "log.csv", directory / "log.parquet"]
        for path, model_name in zip(paths, ("from-csv", "model"), strict=True):
            write_tables([log], path)
            update(directory / model_name, path, time="time", label="label", policy=policy, dim=dim, lr=0.1, gate=False)
        learner = Learner.load(directory / "model")
        for path in paths:
            write_predictions(learner, path, directory / f"scored{path.suffix}")
    for table in (rows, rows.head(1)):
        learner.predict(table)
    learner.rank({}, [dict.fromkeys(rows.columns)] * 2)


def _simulate_log() -> pl.DataFrame:
    log = simulate(periods=8, rows=500)
    rng = np.random.default_rng(0)
    return log.with_columns(
        page=pl.format("https://example.com/{}", "item"),
        price=pl.Series(rng.lognormal(size=len(log))),
        tags=pl.format("a{}|b{}", "site", "slot"),
        embedding=pl.Series(rng.normal(size=(len(log), 4)).tolist()),
    )
