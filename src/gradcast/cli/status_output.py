"""Print a model directory's status in the terminal."""

from rich.console import Console

from gradcast.cli.terminal import create_table, print_text
from gradcast.daily.candidate_verdict import CandidateComparison
from gradcast.daily.status import ModelStatus
from gradcast.evaluation.formatting import format_date, format_percent


def print_status(status: ModelStatus, period_count: int) -> None:
    """Print the versions, the last `period_count` periods, the pending periods, and the verdict on a candidate."""
    console = Console(markup=False, highlight=False, emoji=False)
    for sentence in status.describe_versions():
        print_text(console, sentence)
    version_rows = [
        (v.version, v.learned_through, v.rows_learned, format_date(v.published), ", ".join(status.list_roles(v)))
        for v in status.versions
    ]
    period_rows = [
        (p.start, p.rows, p.label_rate, p.logloss, p.auc, p.calibration, p.format_notes())
        for p in status.periods[-period_count:]
    ]
    pending_rows = [(period.start, period.rows, period.ruling or period.state) for period in status.waiting]
    for table in (
        create_table(["version", "learned through", "rows learned", "published, UTC", ""], version_rows),
        create_table(["period", "rows", "label rate", "logloss", "AUC", "calibration", ""], period_rows),
        create_table(["waiting", "rows", ""], pending_rows),
    ):
        if table.rows:
            console.print("", table)
    for period in status.waiting:
        if period.state == "stopped":
            stop_text = f'The gate stopped {period.start}, at "{period.check}": {period.message}.'
            print_text(console, stop_text, is_paragraph=True)
    if status.missing:
        console.print(f"\nNever delivered: {', '.join(status.missing)}.", soft_wrap=True)
    if status.conversions and status.conversions.total:
        print_text(console, f"Conversions: {status.conversions.describe()}.", is_paragraph=True)
    if status.comparison:
        _print_comparison(console, status.comparison)


def _print_comparison(console: Console, comparison: CandidateComparison) -> None:
    headings = ["on later rows", "rows", "logloss", "calibration", "candidate's gain", "95% interval"]
    if served := comparison.served:
        rows = [("candidate", served.rows, served.candidate_logloss, served.candidate_calibration, "", "")]
        for name, scores in (("served", served), ("baseline", comparison.baseline)):
            if scores:
                gain = format_percent(scores.gain, "+")
                rows.append((name, scores.rows, scores.logloss, scores.calibration, gain, scores.format_interval()))
        console.print("", create_table(headings, rows))
    print_text(console, comparison.sentence, "bold", is_paragraph=True)
    for caveat in comparison.caveats:
        print_text(console, caveat)
