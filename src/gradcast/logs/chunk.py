"""A chunk of consecutive rows of one source, and errors that identify a row of it."""

import difflib
import json
from dataclasses import dataclass

import polars as pl

from gradcast.errors import InputError
from gradcast.logs.limits import MAX_COLUMNS

WEIGHTED_IDS = pl.List(pl.Struct({"id": pl.String, "value": pl.Float64}))  # dtype of a column of (id, value) lists
_MAX_LISTED_COLUMNS = 30


@dataclass(frozen=True)
class SourceChunk:
    source_name: str
    row_offset: int  # number of rows of the source that precede this chunk
    table: pl.DataFrame

    def get_scalar_column(self, name: str, option_name: str) -> pl.Series:
        """Return the column `name`, which the option `option_name` selects and which must have one value per row."""
        if name not in (names := self.table.columns):
            problem = f'there is no column "{name}" for --{option_name}'
            raise InputError(f"{self.source_name}: {problem}. {_suggest_columns(name, names)}")
        values = self.table.get_column(name)
        if values.dtype == WEIGHTED_IDS:
            lists = values.alias("")  # Polars reads a name such as ^a$ as a pattern
            self.raise_on_invalid_row(lists.list.len() > 1, values, option_name, "expected one value")
            return lists.list.first().struct.field("id").alias(name)
        if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Object, pl.Duration):
            raise InputError(f'{self.source_name}: {option_name} "{name}" has type {values.dtype}; use another column')
        return values

    def raise_on_invalid_row(self, is_invalid: pl.Series, values: pl.Series, role: str, advice: str) -> None:
        """Raise an InputError for the first row where `is_invalid` is true, if there is one."""
        if is_invalid.any():
            index = is_invalid.arg_true()[0]
            subject = f'{role} "{values.name}"'
            raise create_value_error(self.source_name, self.row_offset + index, subject, values[index], advice)


def _suggest_columns(name: str, names: list[str]) -> str:
    listing = ", ".join(map(format_value, names[:_MAX_LISTED_COLUMNS])) + ", …" * (len(names) > _MAX_LISTED_COLUMNS)
    close_matches = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean {format_value(close_matches[0])}? " if close_matches else ""
    return f"{hint}The columns are {listing}"


def check_column_count(source_name: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{source_name}: there are {count:,} columns, and the limit is {MAX_COLUMNS:,}; drop some")


def create_row_error(source_name: str, row_index: int, message: str) -> InputError:
    """`row_index` is 0-based, and is printed 1-based. It excludes headers and blank lines."""
    return InputError(f"{source_name}, row {row_index + 1:,}: {message}")


def create_value_error(source_name: str, row_index: int, subject: str, value: object, advice: str) -> InputError:
    return create_row_error(source_name, row_index, f"{subject} is {format_value(value)}; {advice}")


def format_value(value: object) -> str:
    """Quote a value for a message: truncated, on one line, with control characters escaped."""
    if value is None:
        return "empty"
    text = str(value.head(20).to_list() if isinstance(value, pl.Series) else value)
    return json.dumps(text if len(text) <= 60 else text[:60] + "…", ensure_ascii=False)


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error message. The other lines are hints for programmers."""
    return str(error).strip().partition("\n")[0][:200]
