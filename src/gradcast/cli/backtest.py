"""`gradcast backtest` and `gradcast demo`."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import gradcast
from gradcast.cli import options
from gradcast.cli.options import add_settings, create_flag, create_option
from gradcast.cli.output import print_message
from gradcast.errors import InputError

OutputDirectory = Annotated[Path | None, create_option("DIR", "Where to write the results and the winning model.")]


@add_settings()
def backtest(
    data: options.DataPaths,
    policy: Annotated[
        list[str] | None,
        create_option("NAME", "A policy to run. Repeatable.", "boosted, lookahead, iu, bu-3, fgd-3, frozen"),
    ] = None,
    seeds: Annotated[int | None, create_option("N", "Runs of each policy.", 1)] = None,
    compare_period: Annotated[
        list[str] | None, create_option("DURATION", "Another retraining period to score on the same rows. Repeatable.")
    ] = None,
    ndcg_k: Annotated[int | None, create_option("N", "With --group, the cutoff of NDCG.", 10)] = None,
    out: OutputDirectory = None,
    save_predictions: Annotated[bool, create_flag("--save-predictions", "Also write every prediction.")] = False,
    diagnostics: Annotated[bool, create_flag("--diagnostics", "Also write gradient diagnostics.")] = False,
    skip: options.SkipPeriods = None,
    jobs: options.JobCount = None,
    ray: options.RayAddress = None,
    config: options.ConfigPath = None,
    **settings: Any,
) -> None:
    """Replay a log under several retraining policies, and report which predicts the next period best."""
    from gradcast.cli.terminal import print_results
    from gradcast.evaluation.summary import BacktestSummary

    if out is None and (save_predictions or diagnostics):
        option = "--save-predictions" if save_predictions else "--diagnostics"
        raise InputError(f"{option} requires an output directory; add --out DIR")
    settings.update(save_predictions=save_predictions, diagnostics=diagnostics, skip=skip, jobs=jobs, ray=ray)
    settings.update(compare_period=compare_period or None, ndcg_k=ndcg_k)
    result = gradcast.backtest(data, policies=policy, seeds=seeds, out=out, progress=True, config=config, **settings)
    print_results(BacktestSummary.model_validate(result.summary), out)


def demo(out: OutputDirectory = Path("gradcast-demo")) -> None:
    """Backtest on a year of flights from New York: will tomorrow's be late?"""
    print_message("327,346 flights of 2013, from nycflights13 (US Bureau of Transportation Statistics, CC0).")
    flights_path = str(files("gradcast") / "data" / "flights.parquet")
    policies = ["lookahead", "iu", "bu-3", "fgd-3", "frozen"]  # `boosted` would double the time, and gains little here
    backtest([flights_path], policies, out=out, time="date", label="late", warmup=60)
