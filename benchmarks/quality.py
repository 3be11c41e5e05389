"""Next-period logloss: gradcast with its defaults, against peers with their best settings in hindsight.

python -m benchmarks.quality [--logs DIRECTORY] [--only LOG]... [--seeds N] [policies] [peers] [parts] [offset] [drifts]
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import gradcast
from benchmarks import numeric_logs
from benchmarks.real_logs import LOG_OPTIONS, find_logs, read_periods
from benchmarks.timing import print_row
from gradcast.policies.boosted.policy import DIRECT_TREES, RESIDUAL_TREES, SECOND_TRUNK, Boosted
from gradcast.policies.lookahead import offset_features
from gradcast.policies.lookahead.policy import LookAhead

SIMULATED_DRIFTS = {
    **{f"drift: {drift}": {"drift": drift} for drift in ("none", "gradual", "weekly", "abrupt", "churn")},
    "50 rows a period": {"rows": 50, "periods": 120},
    "50 rows a period, no drift": {"drift": "none", "rows": 50, "periods": 120},
    "label rate 0.5%": {"label_rate": 0.005},
    "label rate 0.5%, no drift": {"drift": "none", "label_rate": 0.005},
    "39 fields, no drift": {"drift": "none", "shape": "criteo", "periods": 15},
    "a day of zeros": {},
    "a day of zeros, no drift": {"drift": "none"},
}


class LevelOnly(LookAhead):
    feature_groups = ()


class GradientsOnly(LookAhead):
    feature_groups = (offset_features.GRADIENT_FEATURES,)


class WithoutGradients(LookAhead):
    feature_groups = tuple(group for group in LookAhead.feature_groups if group != offset_features.GRADIENT_FEATURES)


class WithoutSecondTrunk(Boosted):
    parts = (RESIDUAL_TREES, DIRECT_TREES)


class WithoutResidualTrees(Boosted):
    parts = (SECOND_TRUNK, DIRECT_TREES)


class WithoutDirectTrees(Boosted):
    parts = (SECOND_TRUNK, RESIDUAL_TREES)


POLICIES = ("boosted", "lookahead", "iu")
BOOSTED_ABLATION = ("boosted", WithoutSecondTrunk, WithoutResidualTrees, WithoutDirectTrees, "lookahead")
OFFSET_ABLATION = ("iu", LevelOnly, GradientsOnly, "lookahead", WithoutGradients)


def compute_losses(data, policies, **options) -> list[float]:
    summary = gradcast.backtest(data, policies=list(policies), jobs=1, **options).summary
    return [policy["logloss"] for policy in summary["policies"]]


def compare_policies(policies, logs, seeds):
    """Print the mean and standard deviation over seeds. Each seed has its own tuning."""
    print_row("log", *(getattr(policy, "__name__", policy) for policy in policies))
    for name, (data, options) in logs.items():
        losses = np.array([compute_losses(data, policies, seed=seed, **options) for seed in seeds])
        print_row(name, *(f"{column.mean():.5f} ± {column.std():.5f}" for column in losses.T))


def compare_peers(logs, _):
    from benchmarks.baselines import boosted_trees, vowpal_wabbit

    print_row("log", "LightGBM", "CatBoost", "Vowpal Wabbit")
    for name, (data, options) in logs.items():
        periods, warmup = read_periods(data, options), options["warmup"]
        losses = [
            min(boosted_trees.run_backtest(periods, warmup, setting, 1) for setting in settings)
            for settings in (boosted_trees.LIGHTGBM_SETTINGS, boosted_trees.CATBOOST_SETTINGS)
        ]
        losses.append(min(loss for _, loss in vowpal_wabbit.run_backtests(periods, warmup)))
        print_row(name, *(f"{loss:.4f}" for loss in losses))


def compare_drifts(_, seeds):
    print_row("log", "iu", "lookahead / iu", "boosted / lookahead")
    for name, options in SIMULATED_DRIFTS.items():
        losses = []
        for seed in seeds:
            log = gradcast.simulate(seed=100 + seed, **options)
            if "zeros" in name:
                log = log.with_columns(label=pl.col("label") * (pl.col("time").rank("dense") != 35))
            losses.append(compute_losses(log, POLICIES, time="time", label="label", seed=seed))
        boosted, lookahead, iu = np.mean(losses, axis=0)
        print_row(name, f"{iu:.4f}", f"{lookahead / iu - 1:+.2%}", f"{boosted / lookahead - 1:+.2%}")


def load_logs(directory: Path | None, names: list[str] | None) -> dict:
    """Return the data and options of each real and simulated log, or of those in `names`."""
    logs = {name: (path, LOG_OPTIONS[name]) for name, path in find_logs(directory).items()}
    logs |= {name: (numeric_logs.simulate_numeric_log(name), numeric_logs.OPTIONS) for name in numeric_logs.SIMULATORS}
    return {name: logs[name] for name in names or logs}


PARTS = {
    "policies": partial(compare_policies, POLICIES),
    "peers": compare_peers,
    "parts": partial(compare_policies, BOOSTED_ABLATION),
    "offset": partial(compare_policies, OFFSET_ABLATION),
    "drifts": compare_drifts,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, help="a directory with kuairand.parquet and the other public logs")
    parser.add_argument("--only", action="append", metavar="LOG", help="a log to use; all by default")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](load_logs(arguments.logs, arguments.only), range(arguments.seeds))
