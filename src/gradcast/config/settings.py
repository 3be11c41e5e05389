"""All settings together, resolved from options, a TOML file, a protocol and a preset."""

import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field, ValidationError, model_validator

from gradcast.config.base import AsList
from gradcast.config.log import PRESETS, LogSettings
from gradcast.config.model import FeatureSettings, ModelSettings, PolicySettings
from gradcast.config.values import ValueSettings
from gradcast.errors import InputError
from gradcast.plugins import collect_trusted_paths, resolve_trusted_paths

_EXTRA_SEPARATORS = ("^", "\x01", "\x02")  # Hive writes the control characters
_RUNTIME_SETTINGS = ("threads", "device", "trust")
_NON_MODEL_SETTINGS = (*FeatureSettings.model_fields, *_RUNTIME_SETTINGS)
_PAPER_SETTINGS = ("smooth", "start", "delta", "max_steps", "replay_share", "softmax", "generator_at", "protocol")
_SETTINGS_BY_HELP_GROUP: dict[str, Collection[str]] = {  # a setting belongs to the last group that lists it
    "Log": LogSettings.model_fields,
    "File format": ("preset", "format", "time_format", "header", "separator", "decimal", "encoding"),
    "Features": (*FeatureSettings.model_fields, "multi_separator"),
    "Model": [name for name in ModelSettings.model_fields if name not in _NON_MODEL_SETTINGS],
    "Policy": PolicySettings.model_fields,
    "Runtime": _RUNTIME_SETTINGS,
    "Paper reproduction": _PAPER_SETTINGS,
}
# Setting → title of its section in --help, in display order.
HELP_GROUPS = {name: title for title, names in _SETTINGS_BY_HELP_GROUP.items() for name in names}

# `--protocol paper` changes these defaults, which the user can override, and selects _PAPER_PROTOCOL.
PAPER_DEFAULTS = {
    "optimizer": "adam",
    "hidden": (400, 400, 400),
    "dropout": 0.2,
    "dim": 24,
    "batch_size": 1024,
    "min_count": 10,
}


@dataclass(frozen=True)
class ProtocolOptions:
    """The values that depend on `protocol` and have no setting of their own."""

    seed_count: int = 1  # default number of runs per policy
    use_paper_buckets: bool = False  # bucket a number x > 2 by ⌊(ln x)²⌋ instead of four buckets per octave
    use_adam_rate_grid: bool = False  # tune one Adam learning rate on a grid instead of by coordinate search
    precondition_gradients: bool = True  # FGD matches gradients after scaling them as the optimizer does
    generator_steps: int = 50  # FGD's neural generator, per period; on raw gradients, over 5 can lose to BU
    linear_generator_rate: float = 0.3  # FGD's linear generator; raw gradients are noisier and need a lower rate


_DEFAULT_PROTOCOL = ProtocolOptions()
_PAPER_PROTOCOL = ProtocolOptions(
    seed_count=3,
    use_paper_buckets=True,
    use_adam_rate_grid=True,
    precondition_gradients=False,
    generator_steps=5,
    linear_generator_rate=0.03,
)


class Settings(PolicySettings, ModelSettings, ValueSettings, LogSettings):
    """Every setting of a run. Each is also a command-line option, a keyword argument and a TOML key.

    Example:
        >>> import gradcast
        >>> settings = gradcast.Settings(time="Day", label="click", dim=16)
        >>> settings.time, settings.dim, settings.policy
        ('day', 16, 'lookahead')
    """

    protocol: Literal["default", "paper"] = Field(
        "default", description="`paper` uses the optimizer, model sizes and tuning grid of Ye et al. 2022."
    )
    compare_period: Annotated[tuple[str, ...], AsList] = Field(
        (), exclude=True, description="For `backtest`: another retraining period to compare with `period`."
    )
    ndcg_k: int = Field(10, ge=1, exclude=True, description="For `backtest` with `group`: the cutoff of NDCG.")

    @model_validator(mode="after")
    def _validate_label_options(self) -> Self:
        if self.label_time and self.label_delay:
            raise ValueError("--label-time learns labels as they arrive, and --label-delay waits for all; omit one")
        return self

    @classmethod
    def resolve(cls, config: str | Path | None = None, **options: Any) -> Self:
        """Merge and validate settings. In order of precedence: options, config file, preset, protocol.

        Args:
            config: Path of a TOML file.
            options: Settings by name. A value of None counts as not provided.

        Returns:
            The validated settings.

        Raises:
            InputError: A setting is unknown or invalid, or the file names an import path that is not trusted.

        Example:
            >>> import gradcast
            >>> settings = gradcast.Settings.resolve(protocol="paper", dim=4)
            >>> settings.optimizer, settings.dim
            ('adam', 4)
        """
        stored = _read_toml(Path(config)) if config else {}
        options = {name: value for name, value in options.items() if value is not None}
        if "lr" in options:
            stored.pop("rates", None)
        if trusted_paths := collect_trusted_paths(options):
            options["trust"] = trusted_paths
        stored = {name: value for name, value in stored.items() if name not in options}
        provided = resolve_trusted_paths(stored, trusted_paths, str(config)) | options
        defaults: dict[str, Any] = PAPER_DEFAULTS if provided.get("protocol") == "paper" else {}
        try:
            return cls(**defaults | PRESETS.get(str(provided.get("preset")), {}) | provided)
        except ValidationError as error:
            details = error.errors()[0]
            name = ".".join(part for part in details["loc"] if isinstance(part, str))
            if details["type"] == "extra_forbidden":
                raise InputError(f'there is no setting "{name}"; `gradcast backtest --help` lists them') from None
            reason = details["msg"].removeprefix("Value error, ")
            if name == "policy" and isinstance(details["input"], list | tuple):
                reason = "expected one policy; `backtest` takes several as `policies=[...]`"
            raise InputError(f'setting "{name}" is {details["input"]!r}: {reason}' if name else reason) from None

    @property
    def protocol_options(self) -> ProtocolOptions:
        return _PAPER_PROTOCOL if self.protocol == "paper" else _DEFAULT_PROTOCOL

    def get_column_kind(self, column_name: str) -> str | None:
        """Return the kind that an option declares for a column, or else the one that the model has learned."""
        declared = (kind for kind in ("id", "quantity", "multi") if column_name in getattr(self, kind))
        learned = self.learned_kinds.get(column_name)
        return next(declared, None) or ("id" if learned == "integer" else learned)

    def get_extra_separators(self, column_name: str) -> list[str]:
        """Return what separates the values of a multi-valued cell, besides | , and ;."""
        if not self.canonical_values or column_name not in self.multi:
            return []
        space = " " if self.get_column_format(column_name).is_space_separated else None
        return [*_EXTRA_SEPARATORS, *filter(None, [self.multi_separator, space])]

    def to_portable_dict(self) -> dict[str, Any]:
        """Return the settings that determine the model as JSON values, without the machine-specific ones."""
        return self.model_dump(mode="json", exclude_none=True, exclude=set(_RUNTIME_SETTINGS))

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_portable_dict())


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read these settings: {error}") from None
    return {name.replace("-", "_"): value for name, value in table.items()}
