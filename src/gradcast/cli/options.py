"""Options that several commands share, and an option for each field of `Settings`."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from rich.markup import escape

from gradcast.config import HELP_GROUPS, Settings
from gradcast.config.base import CommaSeparated

RUNTIME_SETTINGS = ("threads", "device", "trust")
_CONFIG_ONLY_SETTINGS = {"rates"}
_MAX_CHOICES_WIDTH = 12  # characters; longer lists of choices go in the help text, to keep the metavar column narrow
_SETTINGS_BY_METAVAR = {
    "COL": "time label weight baseline group slice ignore id quantity multi keep label_time row_id impressions",
    "N": "split min_count max_ids dim batch_size seed threads smooth max_steps max_repeats",
    "PERIODS": "max_age warmup label_delay",
    "FRACTION": "negative_rate sample dropout replay_share",
    "FLOAT": "lr delta",
    "A,B,...": "header hidden lag_weights",
    "DURATION": "period label_window",
    "PATTERN": "time_format",
    "CHAR": "separator multi_separator",
}
_METAVARS = {name: metavar for metavar, names in _SETTINGS_BY_METAVAR.items() for name in names.split()}


def create_option(metavar: str, description: str, default_text: object = None, **options: Any) -> Any:
    """Return a Typer option. `default_text` documents a default that the Python API applies, not Typer."""
    suffix = "" if default_text in (None, "") else f" [default: {default_text}]"
    return typer.Option(metavar=metavar, help=escape(description + suffix), **options)


def create_flag(name: str, description: str, **options: Any) -> Any:
    return typer.Option(name, metavar="", help=description, **options)


def drop_unset(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def create_range_option(description: str) -> Any:
    return create_option("PERIOD", f"{description} Also takes FIRST..LAST. Repeatable.")


DataPaths = Annotated[list[str], typer.Argument(metavar="DATA", help="Files, directories or globs.")]
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL_DIR", help="The model directory.")]
ModelVersion = Annotated[int | None, create_option("N", "Use this version.", "the served one", min=1)]
OutputTable = Annotated[Path, create_option("FILE", "The .parquet, .csv or .tsv file to write.")]
Overwrite = Annotated[bool, create_flag("--overwrite", "Replace --out, whatever it holds.")]
ConfigPath = Annotated[Path | None, create_option("FILE.toml", "Settings to start from; options override them.")]
SkipPeriods = Annotated[list[str] | None, create_range_option("Treat this period as empty.")]
JobCount = Annotated[int | None, create_option("N", "Worker processes.", "chosen from CPU count and dataset size")]
RayAddress = Annotated[str | None, create_option("ADDRESS", "Run the workers on this Ray cluster.")]


def _create_setting_parameter(name: str) -> inspect.Parameter:
    """Return the parameter for a setting. Values stay strings, for pydantic to parse; an omitted option is None."""
    field = Settings.model_fields[name]
    types = (field.annotation, *get_args(field.annotation))
    choices = "|".join(next((get_args(type_) for type_ in types if get_origin(type_) is Literal), ()))
    is_repeatable = get_origin(field.annotation) is tuple and CommaSeparated not in field.metadata
    value_type = bool if field.annotation is bool else list[str] if is_repeatable else str
    description = f"{field.description}{' Repeatable.' * is_repeatable}"
    if len(choices) > _MAX_CHOICES_WIDTH:
        description += f" One of: {choices.replace('|', ', ')}."
        choices = ""
    metavar = "" if value_type is bool else choices or _METAVARS.get(name, "NAME")
    default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    option = create_option(metavar, description, default, rich_help_panel=HELP_GROUPS[name])
    annotation: Any = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def add_settings[Command: Callable[..., None]](
    include: Collection[str] = HELP_GROUPS, exclude: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `**settings` by one option for each setting.

    Args:
        include: Names of the settings to add; all by default.
        exclude: Names to omit. Parameters that the command declares itself are always omitted.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        omitted = {*_CONFIG_ONLY_SETTINGS, *signature.parameters, *exclude}
        parameters = [value for value in signature.parameters.values() if value.kind is not value.VAR_KEYWORD]
        parameters += [_create_setting_parameter(name) for name in HELP_GROUPS if name in set(include) - omitted]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
