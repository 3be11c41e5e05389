"""Backtests that the tests run in one process, and also under torchrun by running this module."""

import json
import sys
from pathlib import Path

import polars as pl

import gradcast
from benchmarks.ranks import POLICIES, count_bytes_per_rank

LEARNER_OPTIONS = {"time": "time", "label": "label", "lr": 0.1}
CASES = {
    "fm": {"model": "fm", "policies": [*POLICIES, "constant", "frozen"], "lr": None},
    "deepfm": {"model": "deepfm", "policies": POLICIES, "dropout": 0.1},
    "bags": {"model": "fm", "policies": ["lookahead"], "optimizer": "adam", "lr": 0.01, "ignore": []},
    "eviction": {"policies": ["lookahead"], "ignore": [], "min_count": 2, "max_ids": 400, "label_delay": 1},
    "dcnv2": {"model": "dcnv2", "policies": ["iu"]},
    "wide": {"policies": ["fgd-2"], "hidden": (400, 256), "dropout": 0.1, "ignore": []},
    "wide dcnv2": {"model": "dcnv2", "policies": ["iu"], "hidden": (400, 400), "batch_size": 512},
    "batch norm": {"model": f"{Path(__file__).with_name('towers.py')}:BatchNormTower", "policies": ["fgd-2"]},
    "spmf and asmg": {"model": "fm", "policies": ["spmf-2", "asmg-2"]},
}


def simulate_log():
    rows = gradcast.simulate(periods=7, rows=500)
    tags = pl.format("t{}|t{}", pl.col("user") % 7, pl.col("item") % 11)
    late_tags = pl.when(pl.col("time").rank("dense") > 4).then(tags)  # a field that first appears after warm-up
    return rows.with_columns(tags=tags, late_tags=late_tags, site=pl.format("s{}", "site"))


def run_backtest(case, **options):
    defaults = LEARNER_OPTIONS | {"warmup": 3, "ignore": ["tags", "late_tags"]}
    return gradcast.backtest(simulate_log(), **defaults | CASES[case] | options)


def measure_bytes_per_rank():
    return count_bytes_per_rank(gradcast.Learner(**LEARNER_OPTIONS).update(simulate_log()))


if __name__ == "__main__":
    from gradcast.distributed import model

    model._MIN_IDS_PER_CHUNK = 1500  # so that these small periods are split into several chunks
    gradcast.join_ranks()
    output_directory = Path(sys.argv[1])
    for case in sys.argv[2:]:
        run_backtest(case, out=output_directory / case)
    (output_directory / "bytes.json").write_text(json.dumps(measure_bytes_per_rank()))
