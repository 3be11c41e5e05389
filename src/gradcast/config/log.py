"""Settings for reading a log: column roles, periods and file formats."""

import codecs
import re
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gradcast.config.base import AsList, BaseSettings, Column, Columns, CommaSeparated

CRITEO_NUMERIC = tuple(f"integer_feature_{i}" for i in range(1, 14))
CRITEO_CATEGORICAL = tuple(f"categorical_feature_{i}" for i in range(1, 27))
CRITEO_HEADER = ("label", *CRITEO_NUMERIC, *CRITEO_CATEGORICAL)
_CRITEO = {"label": "label", "header": CRITEO_HEADER, "quantity": CRITEO_NUMERIC, "id": CRITEO_CATEGORICAL}
_AVAZU = {"time": "hour", "time_format": "%y%m%d%H", "label": "click", "ignore": ("id",), "time_feature": ("hour",)}

PRESETS: dict[str, dict[str, Any]] = {  # preset → default settings, which the user can override
    "criteo-1tb": _CRITEO | {"sample": 0.1},
    "criteo-kaggle": _CRITEO | {"split": 7},
    "avazu": _AVAZU,
}

NUMBERED_PERIODS = ("number", "file")  # values of `period` that use no calendar
EPOCH_UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}  # in nanoseconds
PERIOD_PATTERN = re.compile(r"([1-9][0-9]{0,3})(m|h|d|w|mo)")
_WINDOW_PATTERN = re.compile(r"([1-9][0-9]{0,4})(m|h|d|w|)")
_WINDOW_UNITS = {"m": 60 * 10**6, "h": 3600 * 10**6, "d": 86_400 * 10**6, "w": 604_800 * 10**6, "": 1}


def _validate_period(text: str) -> str:
    if text not in NUMBERED_PERIODS and not PERIOD_PATTERN.fullmatch(text):
        raise ValueError("expected a duration such as 30m, 4h, 1d, 1w or 1mo, or `number` or `file`")
    return text


def _validate_window(value: Any) -> str:
    if not _WINDOW_PATTERN.fullmatch(str(value)):
        raise ValueError("expected a duration such as 30m, 12h, 7d or 4w, or a count of numbered periods")
    return str(value)


def _validate_timezone(name: str) -> str:
    try:
        return name if name == "UTC" else ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        raise ValueError("expected a time zone such as UTC or America/New_York") from None


def _validate_time_format(text: str) -> str:
    if "%" not in text and text not in EPOCH_UNITS:
        raise ValueError("expected a pattern such as %d/%m/%Y, or a Unix time unit: s, ms, us or ns")
    return text


def _validate_separator(text: str) -> str:
    text = "\t" if text in ("tab", "\\t") else text
    if len(text.encode()) != 1 or text in '"\r\n':
        raise ValueError("expected one character, or `tab`")
    return text


def _validate_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("expected a text encoding such as utf-8, utf-16 or cp1252") from None
    return codecs.lookup(name).name


def _join_time_columns(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


class LogSettings(BaseSettings):
    time: Annotated[Column, BeforeValidator(_join_time_columns)] | None = Field(
        None, description="Timestamp column, or year,month,day[,hour] columns. Without one, each file is a period."
    )
    label: Column | None = Field(None, description="Label column, 0 or 1.")
    impressions: Column | None = Field(
        None, description="Column of impression counts in aggregated rows; --label then counts the positives."
    )
    max_repeats: int | None = Field(
        None, ge=1, description="With --impressions, repeat a row at most this often per label, and weight the rest."
    )
    label_time: Column | None = Field(
        None, description="Column of the time at which a positive became known; empty in other rows."
    )
    label_window: Annotated[str, BeforeValidator(_validate_window)] | None = Field(
        None, description="With --label-time, how long after a row's time a positive still counts: 12h, 7d, 4w."
    )
    row_id: Column | None = Field(None, description="Column that identifies a row, for a feed of --labels.")
    period: Annotated[str, AfterValidator(_validate_period)] = Field(
        "1d",
        description="How often the model is retrained: 30m, 4h, 1d, 1w, 1mo. "
        "`number` if times are period numbers; `file` to count files in the order given.",
    )
    timezone: Annotated[str, AfterValidator(_validate_timezone)] = Field(
        "UTC", description="Time zone of the period boundaries, and of timestamps with no UTC offset."
    )
    outlier_times: Literal["refuse", "drop", "keep"] = Field(
        "refuse", description="What to do with a few rows that are dated far from the rest of the log."
    )
    weight: Column | None = Field(None, description="Sample weight column.")
    negative_rate: float = Field(1.0, ge=1e-9, le=1, description="Fraction of negatives kept by downsampling.")
    baseline: Column | None = Field(None, description="Column of production predictions; scored, not a feature.")
    group: Column | None = Field(None, description="Column to group by for group AUC, usually the user id.")
    slice: Columns = Field((), description="Column to break the metrics down by.")
    ignore: Columns = Field((), description="Column to exclude from the features.")
    time_feature: Annotated[tuple[Literal["hour", "weekday"], ...], AsList] = Field(
        (), description="Feature to derive from the time column: hour or weekday."
    )
    sample: float = Field(1.0, gt=0, le=1, description="Fraction of each period's rows to read.")
    split: int | None = Field(
        None, ge=1, le=100_000, description="Split each file with no time column into this many equal periods."
    )
    preset: Literal["criteo-1tb", "criteo-kaggle", "avazu"] | None = Field(
        None, description="Default settings for a public data set in its published format."
    )
    format: Literal["parquet", "arrow", "csv", "jsonl", "vw", "libffm", "libsvm"] | None = Field(
        None, description="File format, if the extension does not identify it."
    )
    time_format: Annotated[str, AfterValidator(_validate_time_format)] | None = Field(
        None, description="Timestamp format, such as %d/%m/%Y, or a Unix time unit: s, ms, us, ns."
    )
    header: Annotated[tuple[Column, ...], CommaSeparated] = Field(
        (), description="Comma-separated column names, for a CSV with no header row."
    )
    separator: Annotated[str, AfterValidator(_validate_separator)] | None = Field(
        None, description="CSV delimiter: one character, or `tab`. Detected by default."
    )
    decimal: Literal["point", "comma"] | None = Field(
        None, description="CSV decimal mark. The other mark is then the thousands separator."
    )
    encoding: Annotated[str, AfterValidator(_validate_encoding)] = Field("utf-8", description="Encoding of text files.")

    @property
    def time_columns(self) -> tuple[str, ...]:
        """The columns that `time` names: none, one, or the year, month, day and perhaps hour."""
        parts = tuple(name.strip() for name in self.time.split(",")) if self.time else ()
        return parts if not self.time or len(parts) in (3, 4) else (self.time,)

    @property
    def label_window_length(self) -> int:
        """`label_window` in the unit of timestamps: microseconds, or periods if they are numbered. 0 if it is unset."""
        match = _WINDOW_PATTERN.fullmatch(self.label_window or "")
        return int(match[1]) * _WINDOW_UNITS[match[2]] if match else 0

    def list_referenced_columns(self) -> set[str]:
        """Return the columns that a setting gives a role or a feature kind, or that the model has learned."""
        names = {self.time, self.label, self.weight, self.baseline, self.group, *self.slice, *self.ignore}
        names |= {*self.time_columns, self.impressions, self.label_time, self.row_id}
        for option in (
            "id",
            "quantity",
            "multi",
            "keep",
            "learned_kinds",
        ):  # `Settings` has these; `LogSettings` alone does not
            names.update(getattr(self, option, ()))
        return {name for name in names if name}

    @model_validator(mode="after")
    def _validate_column_roles(self) -> Self:
        roles: dict[str, str] = {}
        for role in ("time", "label", "label-time", "row-id", "impressions", "weight", "baseline"):
            if (column := getattr(self, role.replace("-", "_"))) and roles.setdefault(column, role) != role:
                raise ValueError(f'column "{column}" cannot be both --{roles[column]} and --{role}')
        if self.time and (self.split or self.period == "file"):
            raise ValueError("--split and --period file are for logs with no time column; omit --time")
        if self.impressions and (self.label_time or self.row_id):
            raise ValueError("--label-time and --row-id describe single rows; they cannot be used with --impressions")
        if self.max_repeats and not self.impressions:
            raise ValueError("--max-repeats requires --impressions")
        if bool(self.label_time) != bool(self.label_window):
            raise ValueError("--label-time and --label-window require each other, as in --label-window 7d")
        if self.label_time and self.negative_rate < 1:
            raise ValueError(
                "--negative-rate cannot be used with --label-time, because a pending row may still become a positive; "
                "sample rows whatever their label, with --sample or --weight"
            )
        if self.label_time and (self.split or self.period == "file"):
            raise ValueError("--label-time requires a time for each row; pass --time, without --split or --period file")
        return self
