"""`gradcast update`, `status`, `promote`, `rollback` and `report`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import gradcast
from gradcast.cli import options
from gradcast.cli.options import add_settings, create_flag, create_option, create_range_option
from gradcast.cli.output import print_message
from gradcast.errors import InputError

LockTimeout = Annotated[float, create_option("SECONDS", "How long to wait for another writer's lock.")]


@add_settings()
def update(
    model_directory: options.ModelPath,
    data: Annotated[list[str] | None, typer.Argument(metavar="DATA", help="Files, directories or globs.")] = None,
    labels: Annotated[list[str] | None, create_option("FILE", "Conversions: a row id and a label time.")] = None,
    drop_labels: Annotated[list[str] | None, create_option("FILE", "Withdraw these conversions.")] = None,
    through: Annotated[str | None, create_option("PERIOD", "Treat this period and earlier ones as finished.")] = None,
    skip: options.SkipPeriods = None,
    accept: Annotated[list[str] | None, create_range_option("Learn this stopped or undone period.")] = None,
    drop: Annotated[
        list[str] | None, create_range_option("Discard this period's pending rows; `old` for any too old to learn.")
    ] = None,
    again: Annotated[str | None, create_option("add|replace", "How to merge new rows into a known period.")] = None,
    allow_gaps: Annotated[bool, create_flag("--allow-gaps", "Treat missing periods as empty.")] = False,
    allow_late_labels: Annotated[
        bool, create_flag("--allow-late-labels", "Go on although restatements keep adding positives.")
    ] = False,
    gate: Annotated[bool, create_flag("--gate/--no-gate", "Validate each period before it is served.")] = True,
    promote: Annotated[
        bool, create_flag("--promote/--no-promote", "Serve the new version, or keep it as the candidate.")
    ] = True,
    retain: Annotated[int | None, create_option("N", "Versions to keep, and periods open to late rows.", 7)] = None,
    wait: LockTimeout = 3600,
    config: options.ConfigPath = None,
    **settings: Any,
) -> None:
    """Learn the finished periods that the model has not learned yet, and publish a new version."""
    settings.update(labels=labels or None, drop_labels=drop_labels or None, allow_late_labels=allow_late_labels)
    settings.update(through=through, skip=skip, accept=accept, drop=drop, again=again, allow_gaps=allow_gaps)
    settings.update(promote=promote)
    gradcast.update(model_directory, data or None, gate=gate, retain=retain, wait=wait, config=config, **settings)


@add_settings(options.RUNTIME_SETTINGS)
def status(
    model_directory: options.ModelPath,
    data: Annotated[
        list[str] | None, typer.Argument(metavar="LATER_ROWS", help="Labeled rows to compare the candidate on.")
    ] = None,
    labels: Annotated[list[str] | None, create_option("FILE", "Conversions of LATER_ROWS.")] = None,
    as_json: Annotated[bool, create_flag("--json", "Print the complete status as JSON.")] = False,
    periods: Annotated[int, create_option("N", "How many of the last periods to list.", min=1)] = 14,
    **settings: Any,
) -> None:
    """Show the versions, the periods with their metrics, and whether the candidate is safe to promote."""
    from gradcast.cli.status_output import print_status
    from gradcast.daily.status import ModelStatus

    model_status = gradcast.status(model_directory, data or None, labels=labels or None, **options.drop_unset(settings))
    if as_json:
        typer.echo(json.dumps(model_status, indent=1))
    else:
        print_status(ModelStatus.model_validate(model_status), periods)
    if file_names := ", ".join(model_status["damaged"]):
        is_intact = f"versions/{model_status['version']}.safetensors" not in model_status["damaged"]
        served_text = "the served version is intact" if is_intact else "promote another version"
        raise InputError(f"damaged or missing in {model_directory}: {file_names}; {served_text}")


def promote(
    model_directory: options.ModelPath,
    version: Annotated[int | None, typer.Argument(metavar="VERSION", help="By default, the candidate.")] = None,
    retain_promoted: Annotated[
        int | None, create_option("N", "Keep only the last N promoted versions. It is stored.", "all")
    ] = None,
    wait: LockTimeout = 3600,
) -> None:
    """Serve the candidate that `update --no-promote` left. A promoted version is never pruned."""
    gradcast.promote(model_directory, version, retain_promoted=retain_promoted, wait=wait)


def report(
    model_directory: options.ModelPath, out: Annotated[Path, create_option("FILE.html", "The page to write.")]
) -> None:
    """Write the daily job's history as one offline HTML page."""
    print_message(f"Report: {gradcast.write_report(model_directory, out)}")


def rollback(
    model_directory: options.ModelPath,
    version: Annotated[int | None, typer.Argument(metavar="VERSION", help="By default, the previous one.")] = None,
    wait: LockTimeout = 3600,
) -> None:
    """Serve an earlier version. The undone periods are blocked until you replace, skip or accept them."""
    gradcast.rollback(model_directory, version, wait=wait)
