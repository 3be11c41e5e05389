"""Logloss on final labels when positives arrive late: --label-time against an oracle and the usual alternatives.

python -m benchmarks.late_labels [--logs DIRECTORY] [--policy lookahead] [--model fm]
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

import gradcast
from benchmarks.real_logs import LOG_OPTIONS, compute_logloss, find_logs
from benchmarks.timing import print_row

SIMULATED_OPTIONS = {"time": "time", "label": "label", "period": "1d", "warmup": 20}
METHODS = ("all labels known at once", "labels as first seen", "--label-delay", "--label-time")


def predict_log(log: pl.DataFrame, options: dict, policy: str) -> np.ndarray:
    """Return each row's prediction by the model that was served in its period, or NaN during warm-up."""
    result = gradcast.backtest(log, policies=policy, lr=0.1, save_predictions=True, **options)
    probabilities = np.full(len(log), np.nan)
    probabilities[result.predictions["row"].to_numpy()] = result.predictions["p"].to_numpy()
    return probabilities


def compare_methods(log: pl.DataFrame, options: dict, policy: str, label_time: str, window_days: int) -> list[str]:
    """Return a cell for each of METHODS, and the share of the gap from waiting to the oracle that the last closes."""
    label, period = options["label"], options["period"]
    delay = -(-window_days // {"1d": 1, "1w": 7}[period])
    starts = log[options["time"]].dt.truncate(period)
    is_known = log[label_time].dt.truncate(period) == starts
    rows = log.drop(label_time)
    first_seen = rows.with_columns(is_known.fill_null(False).alias(label))  # one cancelled order can look like leakage
    predictions = [
        predict_log(rows, options, policy),
        predict_log(first_seen, options | {"keep": rows.drop(label, options["time"]).columns}, policy),
        predict_log(rows, options | {"label_delay": delay}, policy),
        predict_log(log, options | {"label_time": label_time, "label_window": f"{window_days}d"}, policy),
    ]
    closed_starts = starts.unique().sort()[options["warmup"] : -delay]
    masks = [(starts == start).to_numpy() for start in closed_starts]
    labels, is_scored = log[label].to_numpy(), np.any(masks, axis=0)
    losses = [np.mean([compute_logloss(labels[mask], p[mask]) for mask in masks]) for p in predictions]
    calibrations = [p[is_scored].sum() / labels[is_scored].sum() for p in predictions]
    oracle, _, waiting, reweighted = losses
    cells = [f"{loss:.4f} ({calibration:.2f})" for loss, calibration in zip(losses, calibrations, strict=True)]
    return [*cells, f"{(waiting - reweighted) / (waiting - oracle):.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, help="the directory that has retail.parquet")
    parser.add_argument("--policy", default="lookahead")
    parser.add_argument("--model", default="deepfm")
    arguments = parser.parse_args()
    print_row("log", *METHODS, "gap closed")
    for drift in ("gradual", "churn", "weekly", "abrupt", "none"):
        log = gradcast.simulate(drift=drift, max_delay=6).drop("row_id")
        options = SIMULATED_OPTIONS | {"model": arguments.model}
        print_row(drift, *compare_methods(log, options, arguments.policy, "label_time", 6))
    if path := find_logs(arguments.logs).get("retail"):
        options = LOG_OPTIONS["retail"] | {"ignore": [], "model": arguments.model}
        print_row("retail", *compare_methods(pl.read_parquet(path), options, arguments.policy, "outcome_time", 30))


if __name__ == "__main__":
    main()
