"""The base class and the field types that all settings classes share."""

from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict


class BaseSettings(BaseModel):
    """An immutable group of settings. A field's description is its help text on the command line."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied. They are not validated."""
        return self.model_copy(update=changes)


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return the canonical form of a column name: lower case, with whitespace trimmed and collapsed."""
    return " ".join(name.split()).lower()


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple | set) else [value]


def _split_at_commas(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else _wrap_in_list(value)


AsList = BeforeValidator(_wrap_in_list)  # accepts a single item as a list of one
CommaSeparated = BeforeValidator(_split_at_commas)
Column = Annotated[str, AfterValidator(normalize_column_name)]
Columns = Annotated[tuple[Column, ...], AsList]
