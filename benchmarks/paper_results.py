"""Run the paper's experiment on four real logs and two simulated ones, and rewrite docs/paper-results.md's tables.

python -m benchmarks.paper_results --logs DIRECTORY [--seeds N] [--no-times]

DIRECTORY holds kuairand.parquet, movietweetings.parquet and globo.parquet.
"""

import argparse
import platform
from pathlib import Path

import numpy as np

import gradcast
from benchmarks.real_logs import LOG_OPTIONS, find_logs
from gradcast.evaluation.statistics import paired
from gradcast.native.threads import get_core_count
from gradcast.paper import experiment
from gradcast.paper.figure import render_figure
from gradcast.paper.tables import LEGEND, RANDOM_GENERATOR, MetricColumn, format_model_name, format_table, format_tables

LOG_NAMES = ("kuairand", "movietweetings", "flights", "globo")
PAGE_PATH = Path(__file__).parents[1] / "docs" / "paper-results.md"
MARKER = "<!-- benchmarks/paper_results.py writes the rest of this page -->\n"


def format_change(losses, reference_losses):
    """Return the relative change in logloss, starred if it is significant."""
    if losses is reference_losses:
        return "–"
    difference = paired(losses, reference_losses)
    return f"{difference.mean / np.mean(reference_losses):+.2%}".replace("-", "−") + "\\*" * difference.significant


def format_overview(results_by_log):
    pairs = [*((f"fgd-{b}", f"bu-{b}") for b in (2, 3, 5)), ("fgd-3", "iu"), (RANDOM_GENERATOR, "fgd-3")]
    rows = []
    for log_name, results in results_by_log.items():
        for model, policies in results["models"].items():
            losses = {name: MetricColumn(model, "logloss").get_values(results, name).mean(axis=0) for name in policies}
            best = min((name for name in losses if name != RANDOM_GENERATOR), key=lambda name: losses[name].mean())
            changes = [format_change(losses[name], losses[reference]) for name, reference in [(best, "iu"), *pairs]]
            rows.append([f"{log_name}, {format_model_name(model)}", best, *changes])
    return format_table(["log", "best", "best / iu", *map(" / ".join, pairs[:-1]), "random / fgd-3"], rows)


def run_simulated_logs(seed_count):
    policies = ["bu-7", "fgd-7", "fgd-linear-7", "decay-7", "iu"]
    rows = []
    for drift in ("weekly", "none"):
        log = gradcast.simulate(drift=drift)
        result = gradcast.backtest(log, time="time", label="label", model="fm", policies=policies, seeds=seed_count)
        all_losses = [[period["logloss"] for period in policy["periods"]] for policy in result.summary["policies"]]
        for policy, losses in zip(result.summary["policies"], all_losses, strict=True):
            weights = np.mean([period.get("lag_weights", [1]) for period in policy["periods"]], axis=0)
            weights_text = " ".join(f"{weight:.2f}" for weight in weights)
            rows.append(
                [drift, policy["name"], f"{policy['logloss']:.4f}", format_change(losses, all_losses[0]), weights_text]
            )
    return format_table(["drift", "policy", "logloss", "/ bu-7", "mean weights, from lag 1"], rows)


def format_log_section(log_name, results, include_times):
    options = " ".join(f"--{name} {value}" for name, value in LOG_OPTIONS[log_name].items())
    paragraphs = [
        f"## {log_name}",
        f"    gradcast paper {log_name}.parquet {options} --seeds {results['seeds']} --out {log_name}",
    ]
    for title, table in format_tables(results).items():
        if not title.startswith("Table 4"):
            paragraphs.append(f"**{title}**\n\n{table}")
        elif include_times:
            paragraphs.append(f"**{title}** ({platform.machine()}, cores: {get_core_count()})\n\n{table}")
    return "\n\n".join([*paragraphs, f"![Figure 3 on {log_name}](figures/paper-{log_name}.svg)"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, required=True, metavar="DIRECTORY")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--no-times", action="store_true", help="omit Table 4, on a busy machine")
    arguments = parser.parse_args()
    paths = find_logs(arguments.logs)
    if missing_names := [name for name in LOG_NAMES if name not in paths]:
        parser.error(f"{arguments.logs} has no .parquet file for: {', '.join(missing_names)}")
    results_by_log = {
        name: experiment(paths[name], seeds=arguments.seeds, progress=True, **LOG_OPTIONS[name]) for name in LOG_NAMES
    }
    paragraphs = [
        "## Overview",
        "`a / b` is the change in logloss from b to a, over all periods after warm-up: below zero, a is better. "
        "\\* marks p < 0.05 in a paired t-test over periods. `random` is `fgd-3` with `--generator-at random`.",
        format_overview(results_by_log),
        "On `gradcast simulate --drift weekly` and `--drift none`, with FM:",
        run_simulated_logs(arguments.seeds),
        f"In the tables below, {LEGEND}",
    ]
    for name, results in results_by_log.items():
        (PAGE_PATH.parent / "figures" / f"paper-{name}.svg").write_text(render_figure(results), encoding="utf-8")
        paragraphs.append(format_log_section(name, results, not arguments.no_times))
    introduction = PAGE_PATH.read_text(encoding="utf-8").partition(MARKER)[0]
    PAGE_PATH.write_text(introduction + "\n\n".join([MARKER.strip(), *paragraphs]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
