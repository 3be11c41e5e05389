"""`gradcast simulate`."""

from typing import Annotated, Any

from gradcast.cli.options import OutputTable, Overwrite, create_flag, create_option
from gradcast.cli.output import print_message
from gradcast.cli.overwrite import protect_log


def simulate(
    out: OutputTable,
    drift: Annotated[str, create_option("KIND", "none, gradual, weekly, abrupt or churn.")] = "gradual",
    periods: Annotated[int, create_option("N", "Number of days.")] = 60,
    rows: Annotated[int, create_option("N", "Rows per day.")] = 5000,
    shape: Annotated[str, create_option("small|criteo", "5 fields, or 39 with millions of ids.")] = "small",
    label_rate: Annotated[float, create_option("FRACTION", "The first day's fraction of positives.")] = 0.25,
    truth: Annotated[bool, create_flag("--truth", "Add the column true_p, for --baseline.")] = False,
    seed: Annotated[int, create_option("N", "The random seed.")] = 0,
    max_delay: Annotated[int, create_option("DAYS", "Make half of the positives known up to this late.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write a click log with a known kind of drift."""
    from gradcast.logs.writer import write_tables
    from gradcast.simulation import simulate_periods

    choices: dict[str, Any] = {
        "drift": drift,
        "shape": shape,
        "max_delay": max_delay,
    }  # `simulate_periods` validates them
    tables = simulate_periods(periods=periods, rows=rows, label_rate=label_rate, truth=truth, seed=seed, **choices)
    with protect_log(out, overwrite):
        write_tables(tables, out)
    baseline_option = " --baseline true_p" if truth else ""
    delay_options = f" --label-time label_time --label-window {max_delay}d --row-id row_id" if max_delay else ""
    print_message(f"Next: gradcast backtest {out} --time time --label label{baseline_option}{delay_options}")
