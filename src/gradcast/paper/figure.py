"""The paper's Figure 3, as an SVG file."""

import numpy as np

from gradcast.paper.results import ExperimentResults
from gradcast.paper.tables import format_model_name
from gradcast.report.plot import Axis, Plot, create_environment

FIGURE_PERIOD_COUNT = 24  # the last periods to draw: as many as Criteo has, since more lines would overlap


def render_figure(results: ExperimentResults) -> str:
    """Return the SVG. Each period's line follows the epoch that leads to θ_t, and ends in a marker at θ_t."""
    periods = [period for period in results["figure3"]["periods"] if period["relative_errors"]]
    t_range = range(max(1, results["periods"] - FIGURE_PERIOD_COUNT), results["periods"] + 1)
    ticks = [(t, str(t)) for t in t_range if t % 2 == 0 or len(t_range) < 12]
    x_axis = Axis(t_range[0], t_range[-1], ticks, "period t")
    norms = [norm for period in periods for norm in period["gradient_norms"]] or [1.0]
    errors = [error for period in periods for error in period["relative_errors"]]
    error_axis = Axis.fit_linear([0, 1, *errors], title="‖m(θ) − ∇rₜ(θ)‖² / ‖∇rₜ(θ)‖²")
    plots = {
        "gradient_norms": Plot(x_axis, Axis.fit_logarithmic(norms, "‖∇rₜ(θ)‖²"), "The next period's gradient"),
        "relative_errors": Plot(x_axis, error_axis, "Forecast error"),
    }
    for period in periods:
        t = period["number"] - results["last"] + results["periods"]  # counted from 1
        for key, plot in plots.items():
            plot.add_line(np.linspace(t - 1, t, len(period[key])), period[key], "epoch")
            plot.add_marker(t, period[key][-1], "served", f"period {t}: {period[key][-1]:.3g}")
    title = f"{results['studied']} with {format_model_name(results['figure3']['model'])}"
    return create_environment("gradcast.paper").get_template("figure.svg").render(title=title, plots=plots.values())
