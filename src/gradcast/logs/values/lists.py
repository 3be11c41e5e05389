"""Parses lists that were written as text: JSON, Postgres arrays, and as Python, NumPy and Spark print them."""

import ast
import json
import re
from contextlib import suppress

import polars as pl

from gradcast.logs.number_text import format_floats
from gradcast.logs.readers.frames import split_into_lists

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_LITERAL = rf"{_QUOTED}|[-+]?[0-9.]+(?:[eE][-+]?[0-9]+)?|-?inf|nan|null|None|[Tt]rue|[Ff]alse"
_UNQUOTED = r"""[^\s,"'{}\[\]](?:[^,"{}\[\]]*[^\s,"{}\[\]])?"""
_ITEM = f"{_QUOTED}|{_UNQUOTED}"
_ITEMS = rf"\s*(?:(?:{_ITEM})\s*(?:,\s*(?:{_ITEM})\s*)*)?"
_TUPLE = rf"\((?:{_LITERAL})(?:,|(?:, (?:{_LITERAL}))+)\)"  # not (1,234), which is a negative amount
_COMMA_SEPARATED = rf"^(?:\[{_ITEMS}\]|\{{{_ITEMS}\}}|{_TUPLE})$"
_SPACE_SEPARATED = rf"^\[\s*(?:{_LITERAL})(?:\s+(?:{_LITERAL}))+\s*\]$"
_FLOAT = r"^[-+]?(?:[0-9]*\.[0-9]*(?:[eE][-+]?[0-9]+)?|[0-9][eE][-+][0-9]+)$"
# One unquoted word in brackets, such as [deleted] or a GUID in braces, is no evidence of a list column.
_BRACKETED_WORD = rf"^\s*(?:\{{{_UNQUOTED}\}}|\[[A-Za-z][^,]*\])\s*$"


def parse_lists(cells: pl.Series) -> pl.Series:
    """Return the elements of each cell as a list of strings, and null for a cell that is not a list."""
    cell = pl.col("cell")
    content = cell.str.slice(1).str.head(-1)
    expression = (
        pl.when(cell.str.contains(_SPACE_SEPARATED))
        .then(content.str.extract_all(_LITERAL))
        .when(cell.str.contains(_COMMA_SEPARATED))
        .then(content.str.extract_all(_ITEM))
    )
    lists = cells.str.strip_chars().to_frame("cell").select(expression).to_series()
    return replace_elements(lists, _decode_items(get_elements(lists)))


def count_list_cells(cells: pl.Series, lists: pl.Series) -> int:
    """Count the cells that suggest a list column. `lists` is `parse_lists(cells)`."""
    return int((lists.is_not_null() & ~cells.str.contains(_BRACKETED_WORD)).sum())


def has_unquoted_floats(cells: pl.Series) -> bool:
    return cells.str.contains(r"""^[^"']*[0-9](?:\.|[eE]-)[^"']*$""").any()


def get_elements(lists: pl.Series) -> pl.Series:
    """Return the elements of all lists. Empty and null lists contribute none."""
    return lists.explode(empty_as_null=False, keep_nulls=False)


def replace_elements(lists: pl.Series, elements: pl.Series) -> pl.Series:
    """Return lists of the same lengths that hold `elements`."""
    return split_into_lists(elements, lists.list.len().cast(pl.Int64)).alias(lists.name)


def wrap_in_lists(cells: pl.Series) -> pl.Series:
    """Return each cell as a list of one element. A null stays null."""
    return split_into_lists(cells.drop_nulls(), cells.is_not_null().cast(pl.Int64).replace(0, None))


def _decode_items(items: pl.Series) -> pl.Series:
    is_quoted = items.str.contains("^[\"']")
    decoded = items.str.slice(1).str.head(-1).zip_with(is_quoted, items.replace("None", None))
    floats = items.cast(pl.Float64, strict=False)
    if (is_float := items.str.contains(_FLOAT) & floats.is_not_null()).any():
        decoded = format_floats(floats).zip_with(is_float, decoded)
    if (is_escaped := is_quoted & items.str.contains("\\", literal=True)).any():
        escaped = items.filter(is_escaped).unique()
        decoded = items.replace(escaped, pl.Series(map(_unescape_item, escaped))).zip_with(is_escaped, decoded)
    return decoded


def _unescape_item(item: str) -> str:
    with suppress(ValueError, SyntaxError):
        text: str = json.loads(item) if item.startswith('"') else ast.literal_eval(item)
        return text.encode().decode()  # raises on a lone surrogate, which Polars cannot hold
    return re.sub(r"\\(.)", r"\1", item[1:-1])
