"""Format the experiment's results as the paper's Tables 1 to 4, in Markdown."""

from collections.abc import Sequence
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from gradcast.evaluation.statistics import paired
from gradcast.native.types import Float64Array
from gradcast.paper.results import ExperimentResults

type Metric = Literal["auc", "logloss"]
METRICS: dict[Metric, str] = {"auc": "AUC", "logloss": "logloss"}
METHODS = ("bu", "spmf", "asmg", "fgd")
RANDOM_GENERATOR = "fgd at random models"  # the name of Table 3's run with `generator_at="random"`
WINDOW_SIZES = (8, 16)  # Table 1 averages over this many final periods
LEGEND = (
    "AUC and logloss are times 100: means over periods, then over seeds, ± the standard deviation over seeds where "
    "there are several. Bold is the best in its group of rows (the same b), and \\* marks a lead over the second "
    "best with p < 0.05 in a paired t-test over periods."
)


def format_model_name(model: str) -> str:
    return {"fm": "FM", "deepfm": "DeepFM"}.get(model, model)


class MetricColumn(NamedTuple):
    model: str
    metric: Metric
    window_size: int | None = None  # the number of final periods; None for all scored periods

    @property
    def heading(self) -> str:
        suffix = f"-{self.window_size}" if self.window_size else ""
        return f"{format_model_name(self.model)} {METRICS[self.metric]}{suffix}"

    def get_values(self, results: ExperimentResults, policy: str) -> Float64Array:
        """Return the (seeds, periods) metric times 100, without the periods in which it is undefined."""
        policy_results = results["models"][self.model][policy]
        values = 100 * np.array(policy_results[self.metric], np.float64)
        in_window = np.array(policy_results["numbers"]) > results["last"] - (self.window_size or results["periods"])
        return values[:, in_window & ~np.isnan(values).any(axis=0)]

    def format_cells(self, results: ExperimentResults, policies: Sequence[str]) -> list[str]:
        """Return a cell for each policy. The best is bold, and starred if its lead is significant."""
        by_policy = [self.get_values(results, policy) for policy in policies]
        if not all(values.size for values in by_policy):
            return ["–"] * len(policies)
        cells = [
            f"{values.mean():.2f}" + (f" ± {values.mean(axis=1).std(ddof=1):.2f}" if len(values) > 1 else "")
            for values in by_policy
        ]
        if len(policies) > 1:
            best, second, *_ = np.argsort([values.mean() * (-1 if self.metric == "auc" else 1) for values in by_policy])
            is_significant = paired(by_policy[best].mean(axis=0), by_policy[second].mean(axis=0)).significant
            cells[best] = f"**{cells[best]}**" + "\\*" * is_significant
        return cells


def format_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table, padded to be readable in a terminal. All columns but the first are right-aligned."""
    widths = [max(3, *map(len, column)) for column in zip(headings, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in (headings, rule, *rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_metrics(results: ExperimentResults, groups: list[list[str]], window_sizes: Sequence[int | None]) -> str:
    """Return a table with a row for each policy. Policies are ranked within their group."""
    keys = product(results["models"], window_sizes, METRICS)
    columns = [MetricColumn(model, metric, window_size) for model, window_size, metric in keys]
    rows: list[Sequence[str]] = []
    for policies in groups:
        rows += zip(policies, *(column.format_cells(results, policies) for column in columns), strict=True)
    return format_table(["policy", *(column.heading for column in columns)], rows)


def _format_training_times(results: ExperimentResults) -> str:
    rows = []
    for model, by_policy in results["models"].items():
        for b in results["lags"]:
            bu, fgd = (1000 * by_policy[f"{method}-{b}"]["seconds_a_period"] for method in ("bu", "fgd"))
            rows.append([format_model_name(model), str(b), f"{bu:,.2f}", f"{fgd:,.2f}", f"{fgd / bu - 1:+.0%}"])
    return format_table(["model", "b", "BU, ms", "FGD, ms", "overhead"], rows)


def format_tables(results: ExperimentResults) -> dict[str, str]:
    """Return Tables 1 to 4, by title."""
    scored_count = results["periods"] - results["warmup"]
    sizes = [size for size in WINDOW_SIZES if size <= scored_count]
    groups = [["iu"], *([f"{method}-{b}" for method in METHODS] for b in results["lags"])]
    notice = f"This needs {WINDOW_SIZES[0]} periods after warm-up, and the log has {scored_count}. Reduce --warmup."
    table_1 = _format_metrics(results, groups, sizes) if sizes else notice
    table_3 = _format_metrics(results, [[results["studied"], RANDOM_GENERATOR]], sizes or [None])
    return {
        f"Table 1: the last {' and '.join(map(str, sizes or WINDOW_SIZES))} periods": table_1,
        f"Table 2: all periods after warm-up ({scored_count})": _format_metrics(results, groups, [None]),
        "Table 3: the generator trained on the trajectory, or at random models": table_3,
        "Table 4: training time per period": _format_training_times(results),
    }


def format_markdown(results: ExperimentResults) -> str:
    """Return the contents of `tables.md`."""
    header = "{rows:,} rows in {periods} periods, {warmup} of them warm-up; seeds: {seeds}.".format(**results)
    sections = [f"## {title}\n\n{table}" for title, table in format_tables(results).items()]
    return "\n\n".join([f"{header} {LEGEND}", *sections]) + "\n"
