"""`gradcast paper`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gradcast.cli.options import ConfigPath, DataPaths, JobCount, RayAddress, add_settings, create_option
from gradcast.cli.output import print_message
from gradcast.errors import escape_control_characters


@add_settings(exclude=("policy", "generator_at", "lag_weights", "baseline", "group", "slice"))
def paper(
    data: DataPaths,
    out: Annotated[Path, create_option("DIR", "Where to write tables.md, figure3.svg and paper.json.")],
    lags: Annotated[list[int] | None, create_option("B", "Window size of each method. Repeatable.", "2, 3, 5")] = None,
    seeds: Annotated[int | None, create_option("N", "Runs of each policy.", "1; 3 with --protocol paper")] = None,
    jobs: JobCount = None,
    ray: RayAddress = None,
    config: ConfigPath = None,
    **settings: Any,
) -> None:
    """Produce Tables 1 to 4 and Figure 3 of Ye et al. 2022 on a log, with FM and DeepFM or only --model."""
    from gradcast.paper import experiment, format_markdown

    settings.update(lags=lags, seeds=seeds, out=out, jobs=jobs, ray=ray, config=config)
    lines = format_markdown(experiment(data, progress=True, **settings)).split("\n")
    typer.echo("\n".join(map(escape_control_characters, lines)))
    print_message(f"Written to {out}: tables.md, figure3.svg, paper.json.")
