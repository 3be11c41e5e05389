"""`gradcast.write_report`: a model directory's history as one self-contained HTML page."""

from pathlib import Path

from gradcast.daily.status import ModelStatus, status
from gradcast.errors import InputError
from gradcast.evaluation.formatting import format_date, format_number, format_percent
from gradcast.persistence.state_file import write_atomically
from gradcast.report import history_charts
from gradcast.report.plot import create_environment

_MAX_PERIOD_ROWS = 30


def write_report(model_directory: str | Path, out: str | Path) -> Path:
    """Write the daily job's history: metrics by period, versions, stops, the candidate, and the columns' drift.

    Args:
        model_directory: A directory that `update`, `backtest` or `Learner.save` wrote.
        out: The .html file to write. The page has no scripts, and loads nothing from the network.

    Returns:
        The path of the page.

    Example:
        >>> import gradcast
        >>> log = gradcast.simulate(periods=4, rows=200)
        >>> _ = gradcast.update("model", log, time="time", label="label", policy="iu", model="fm", lr=0.1)
        >>> gradcast.write_report("model", "history.html").name
        'history.html'
    """
    path = Path(out)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--out is {path}; expected the name of a file that ends in .html")
    page = render_history(ModelStatus.model_validate(status(model_directory)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:  # a web server may be reading the previous page
        temporary_path.write_text(page, encoding="utf-8")
    return path


def render_history(model_status: ModelStatus) -> str:
    """Return the page's HTML. The template escapes all text that comes from the user's log."""
    environment = create_environment("gradcast.report")
    environment.filters |= {"percent": format_percent, "number": format_number, "date": format_date}
    comparison = model_status.comparison
    return environment.get_template("history.html").render(
        status=model_status,
        comparison=comparison,
        gain_axis=history_charts.create_gain_axis(comparison) if comparison else None,
        gain_plot=history_charts.plot_candidate_gains(comparison) if comparison else None,
        metric_plots=history_charts.plot_metrics(model_status),
        columns=history_charts.summarize_columns(model_status),
        latest_periods=model_status.periods[::-1][:_MAX_PERIOD_ROWS],
        stops=[event for event in reversed(model_status.events) if event.kind == "stop"],
        releases=[event for event in reversed(model_status.events) if event.kind != "stop"],
    )
