"""Print a backtest's results in the terminal."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from gradcast.errors import escape_control_characters
from gradcast.evaluation.formatting import format_cadence, format_percent
from gradcast.evaluation.statistics import PairedTestResult
from gradcast.evaluation.summary import BacktestSummary, CadenceComparison, PolicySummary

type Cell = str | int | float | None
_MAX_GATE_LINES = 10


def print_text(console: Console, text: str, style: str | None = None, *, is_paragraph: bool = False) -> None:
    """Print one line, after an empty one if `is_paragraph`. Names in it cannot inject terminal escape sequences."""
    console.print("\n" * is_paragraph + escape_control_characters(text), style=style, soft_wrap=True)


def print_results(summary: BacktestSummary, output_directory: Path | None) -> None:
    """Print the table of policies, the verdict, and the periods that the gate would have stopped."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    scored_text = f"{len(summary.policies[0].closed_periods)} scored, after {summary.warmup} of warm-up"
    console.print(f"{summary.rows:,} rows in {summary.periods} periods; {scored_text}.\n")
    table = _create_results_table(summary)
    # Exceed the terminal's width if necessary: Rich would truncate digits to fit.
    console.width = max(console.width, console.measure(table, options=console.options.update_width(1000)).maximum)
    console.print(table, "")
    policies = sorted(summary.policies, key=lambda policy: policy.logloss)
    name_width = max(len(policy.name) for policy in policies)
    for policy in policies:
        print_text(console, f"{policy.name:{name_width}}  {policy.description}", "dim")
    print_text(console, summary.verdict.sentence, "bold", is_paragraph=True)
    for caveat in summary.verdict.caveats:
        print_text(console, caveat)
    if summary.late_labels:
        print_text(console, summary.late_labels.describe())
    if summary.verdict.cost:
        print_text(console, summary.verdict.cost)
    if summary.cadence:
        console.print("", _create_cadence_table(summary.cadence, summary.settings["period"]))
        print_text(console, summary.cadence.sentence, "bold", is_paragraph=True)
    if summary.gate:
        console.print("\nThe daily job's gate would have stopped at:")
    for stop in summary.gate[:_MAX_GATE_LINES]:
        print_text(console, f"  {stop.start}  {stop.message}")
    if len(summary.gate) > _MAX_GATE_LINES:
        console.print(f"  and {len(summary.gate) - _MAX_GATE_LINES} more, which the report lists.")
    if output_directory is not None:
        print_text(console, f"Report: {output_directory / 'report.html'}", is_paragraph=True)


def _create_results_table(summary: BacktestSummary) -> Table:
    has_groups = "group" in summary.settings
    gain_heading = (
        f"gain over\n{escape_control_characters(against)}" if (against := summary.verdict.against) else "gain"
    )
    metric_headings = ["logloss", "AUC", *["group AUC", f"NDCG@{summary.ndcg_k}", "MRR"] * has_groups, "calibration"]
    table = create_table(["policy", gain_heading, *metric_headings, "train s"])
    for result in summary.rank_by_logloss():
        policy = result if isinstance(result, PolicySummary) else None
        table.add_row(
            _format_cell(result.display_name) + (" (sees the future)" if policy and policy.sees_future else ""),
            _format_gain(result.gain),
            _format_cell(result.logloss) + ("" if result.logloss_std is None else f" (sd {result.logloss_std:.4f})"),
            *map(
                _format_cell,
                [result.auc, *[result.group_auc, result.ndcg, result.mrr] * has_groups, result.calibration],
            ),
            f"{policy.train_seconds:.2f}" if policy else "–",
            style="bold" if policy and policy.name == summary.winner else None,
        )
    return table


def _create_cadence_table(comparison: CadenceComparison, period: str) -> Table:
    headings = ["retrain", f"gain over\n{format_cadence(period)}", "logloss", "retrainings", "train s"]
    rows = [
        (format_cadence(row.period), _format_gain(row.gain), row.logloss, row.retrainings, f"{row.train_seconds:.2f}")
        for row in comparison.periods
    ]
    return create_table(headings, rows)


def create_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]] = ()) -> Table:
    """Return a table. The first column and any without a heading hold text; the others are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index and heading else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_format_cell, row))
    return table


def _format_cell(value: Cell) -> str:
    if isinstance(value, str):
        return escape_control_characters(value)
    return "–" if value is None else f"{value:.4f}" if isinstance(value, float) else f"{value:,}"


def _format_gain(gain: PairedTestResult | None) -> str:
    if gain is None or gain.mean is None:
        return "–"
    return format_percent(gain.mean, "+") + ("" if gain.high is None else f" ± {format_percent(gain.high - gain.mean)}")
