"""Settings that determine how feature values are converted to their canonical form."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from gradcast.config.base import BaseSettings, Column

DEFAULT_SEPARATORS = "|,;"


class ColumnFormat(BaseSettings):
    """What training inferred about one column's text, where a single cell is ambiguous. None is undecided."""

    decimal: Literal["point", "comma", "none"] | None = None  # "none": a comma is not part of a number
    is_comma_separated: bool | None = None  # whether `decimal` was inferred from a comma-separated file
    is_boolean: bool | None = None  # whether t, f, yes and no mean true and false
    has_datetimes: bool | None = None  # whether an exported model must parse ISO 8601 text
    is_datetime: bool | None = None  # whether a large number is an epoch time in milli-, micro- or nanoseconds
    date_order: Literal["day", "month", "none"] | None = None  # first part of 01/02/2024; "none" keeps it as text
    is_space_separated: bool | None = None  # whether a space separates the values of a --multi column
    has_commas_in_ids: bool | None = None  # whether only | separates the values of a multi-valued cell
    has_rounded_ids: bool | None = None  # whether the warning about ids stored as floats was logged


def _validate_multi_separator(text: str) -> str:
    if not text:
        raise ValueError("expected at least one character, `space` or `tab`")
    return {"space": " ", "tab": "\t"}.get(text, text)


class ValueSettings(BaseSettings):
    multi_separator: Annotated[str, AfterValidator(_validate_multi_separator)] | None = Field(
        None, description="Separator of the values in --multi columns, besides | , ; and ^. A space is detected."
    )
    column_formats: dict[Column, ColumnFormat] = Field(
        default_factory=dict, description="Formats that training inferred, by column."
    )
    canonical_values: bool = Field(
        True, description="Convert feature values to their canonical form. False in models of storage format 1."
    )
    learned_kinds: dict[str, str] = Field(
        default_factory=dict, exclude=True, description="Kind of each column that a learner uses, for its readers."
    )

    def fork_column_formats(self) -> Self:
        """Return a copy for one read of the input. The readers add what they infer to its `column_formats`."""
        return self.replace(column_formats=dict(self.column_formats))

    def get_column_format(self, column_name: str) -> ColumnFormat:
        return self.column_formats.get(column_name, _UNDECIDED_FORMAT)

    def get_separators(self, column_name: str) -> str:
        """Return the characters at which a canonical multi-valued cell is split."""
        return "|" if self.get_column_format(column_name).has_commas_in_ids else DEFAULT_SEPARATORS

    def record_column_format(self, column_name: str, **decisions: str | bool) -> None:
        """Add to `column_formats` in place. Call it only on the result of `fork_column_formats`."""
        self.column_formats[column_name] = self.get_column_format(column_name).replace(**decisions)


_UNDECIDED_FORMAT = ColumnFormat()
