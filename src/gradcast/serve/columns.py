"""Reduce a request's rows to the columns that the model reads, before any table is built.

A table has a cell for each row and each distinct key at every depth, so its size can be quadratic in the body's.
"""

from itertools import chain
from typing import Any

from gradcast.config import normalize_column_name
from gradcast.errors import InputError
from gradcast.learner import Learner
from gradcast.logs.chunk import create_row_error, create_value_error, format_value
from gradcast.serve.request import RequestRows

_NESTED_TYPES = frozenset({list, dict})
_WEIGHTED_ID_KEYS = ({"id", "value"}, {"key", "value"})
_EXPECTED_ITEMS = 'expected a list of values, or of {"id": …, "value": …}'


def has_nested_values(rows: RequestRows) -> bool:
    return not _NESTED_TYPES.isdisjoint(map(type, chain.from_iterable(map(dict.values, rows))))


class RequestColumns:
    """The input columns of one model.

    Attributes:
        kinds: The kind of each column that the model reads, by normalized name.
        required_names: The columns without which a request is rejected.
    """

    def __init__(self, learner: Learner) -> None:
        encoder, settings = learner.encoder, learner.settings
        self.kinds: dict[str, str] = dict(encoder.column_kinds)
        self.required_names = set(encoder.required_columns)
        for part in settings.time_feature:
            self.kinds.pop(f"time.{part}", None)
            self.kinds.update(dict.fromkeys(settings.time_columns, "time"))
            self.required_names.update(settings.time_columns)
        # A row's time shows whether the forecast has expired. It is never required, and never an error.
        self._horizon_names = set(settings.time_columns if learner.policy.can_expire else ())
        self._weighted_names = {field.column for field in encoder.fields if field.is_weighted}
        parent_names = {name[:index] for name in self.kinds for index, mark in enumerate(name) if mark == "."}
        # The column "a.b.c" is a member of "a" and of "a.b".
        self._members_by_parent = {
            parent: [name for name in self.kinds if name == parent or name.startswith(f"{parent}.")]
            for parent in parent_names
        }

    def select_cells(self, rows: RequestRows, source_name: str = "the request") -> RequestRows:
        """Return the rows with their objects flattened to dotted names, and only the cells that the model reads."""
        keys = set[str]().union(*rows)
        if keys <= self.kinds.keys() and not has_nested_values(rows):
            return rows
        names_by_key = {key: name for key in keys if self._is_used(name := normalize_column_name(key))}
        selected_rows = [{key: row[key] for key in row if key in names_by_key} for row in rows]
        if self._members_by_parent.keys().isdisjoint(names_by_key.values()) and not has_nested_values(selected_rows):
            return selected_rows
        return [self._flatten_row(row, source_name, row_index) for row_index, row in enumerate(selected_rows)]

    def _is_used(self, name: str) -> bool:
        return name in self.kinds or name in self._members_by_parent or name in self._horizon_names

    def _flatten_row(self, row: dict[str, Any], source_name: str, row_index: int) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        keys_by_name: dict[str, str] = {}
        null_parents = []
        queue = list(row.items())
        for key, value in queue:
            name = key if key in self.kinds else normalize_column_name(key)
            if type(value) is dict and name in self._members_by_parent:
                queue += [(f"{key}.{member_key}", member) for member_key, member in value.items()]
            elif value is None and name in self._members_by_parent:
                null_parents.append(name)
            elif name in self.kinds:
                if name in cells:
                    raise _create_clash_error(source_name, row_index, keys_by_name[name], key)
                keys_by_name[name] = key
                is_nested = type(value) in _NESTED_TYPES
                cells[name] = self._check_nested_cell(name, value, source_name, row_index) if is_nested else value
            elif name in self._horizon_names and type(value) not in _NESTED_TYPES:
                cells[name] = value
        for parent_name in null_parents:  # as in a table, the members of a null object are null
            cells = dict.fromkeys(self._members_by_parent[parent_name]) | cells
        return cells

    def _check_nested_cell(self, name: str, cell: Any, source_name: str, row_index: int) -> list[Any]:
        """Return a list or a map as a flat list. Any other shape is rejected here, in time linear in its size."""
        is_weighted = name in self._weighted_names
        if type(cell) is dict and is_weighted:
            cell = [{"id": key, "value": value} for key, value in cell.items()]
        if self.kinds[name] in ("quantity", "time") and not is_weighted:
            advice = "expected one number" if self.kinds[name] == "quantity" else "expected one time"
        elif type(cell) is dict:
            advice = "expected a value or a list, not an object"
        elif _NESTED_TYPES.isdisjoint(map(type, cell)) or all(map(_is_weighted_id, cell)):
            return cell
        else:
            advice = _EXPECTED_ITEMS
        raise create_value_error(source_name, row_index, f'column "{name}"', cell, advice)


def _is_weighted_id(item: Any) -> bool:
    if type(item) is not dict:
        return item is None
    has_known_keys = any(item.keys() <= keys for keys in _WEIGHTED_ID_KEYS)
    return has_known_keys and _NESTED_TYPES.isdisjoint(map(type, item.values()))


def _create_clash_error(source_name: str, row_index: int, first_key: str, second_key: str) -> InputError:
    if first_key == second_key:
        problem = f"column {format_value(first_key)} is given both by a dotted key and in an object"
    else:
        problem = f"columns {format_value(first_key)} and {format_value(second_key)} differ only in case or spaces"
    return create_row_error(source_name, row_index, f"{problem}; send only one")
