"""Maps the column names that copies of the Criteo data sets use to those of the presets."""

import re

import polars as pl

from gradcast.config import LogSettings, normalize_column_name
from gradcast.config.log import CRITEO_CATEGORICAL, CRITEO_HEADER, CRITEO_NUMERIC

_FEATURES = (*CRITEO_NUMERIC, *CRITEO_CATEGORICAL)
_PRESET_NAME_BY_ALIAS = {
    f"{prefix}{number}": name
    for prefix, names in (("i", CRITEO_NUMERIC), ("c", CRITEO_CATEGORICAL))
    for number, name in enumerate(names, 1)
}


def is_criteo_header(row: list[str], settings: LogSettings) -> bool:
    """Return whether a Criteo preset applies and `row` has names where the data has integers."""
    if settings.header != CRITEO_HEADER or len(row) < len(_FEATURES):
        return False
    return all(re.search(r"[^-+.\de\s]", cell) for cell in row[-len(_FEATURES) :][: len(CRITEO_NUMERIC)])


def rename_criteo_columns(table: pl.DataFrame, settings: LogSettings) -> pl.DataFrame:
    """Rename I1 to I13 and C1 to C26, or else 39 features in their published order, if a Criteo preset applies."""
    if settings.header != CRITEO_HEADER:
        return table
    names = {normalize_column_name(name): name for name in table.columns}
    if not names.keys().isdisjoint(_FEATURES):
        return table
    renames = {alias: name for alias, name in _PRESET_NAME_BY_ALIAS.items() if alias in names}
    other_names = [name for name in names if name not in (settings.label, settings.time, "id")]
    if len(renames) < len(_FEATURES) and len(other_names) in (len(_FEATURES), len(CRITEO_HEADER)):
        renames = dict(zip(other_names[-len(_FEATURES) :], _FEATURES, strict=True))
    if settings.label and settings.label not in names and len(names) == len(CRITEO_HEADER) and "id" not in names:
        renames.setdefault(next(iter(names)), settings.label)
    referenced = settings.list_referenced_columns()
    return table.rename(
        {names[old]: new for old, new in renames.items() if old not in referenced and new in referenced}
    )
