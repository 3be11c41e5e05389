"""Chooses and applies the conversions of each feature column.

Most rules depend on the cell alone. The others are decided in the first period that needs them, and are recorded in
`settings.column_formats`, so that later periods and scoring use the same decision.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.logs.chunk import format_value
from gradcast.logs.number_text import convert_exponents, convert_formatted_numbers
from gradcast.logs.readers.frames import MAX_OUTLIER_FRACTION, remove_name, split_into_lists
from gradcast.logs.string_views import MISSING_STRINGS
from gradcast.logs.threads import get_thread_count, map_slices
from gradcast.logs.values import lists, screening
from gradcast.logs.values.screening import Flags, screen_strings
from gradcast.logs.values.temporal import (
    DATETIME_DTYPES,
    convert_datetimes,
    convert_epoch_units,
    convert_temporal_text,
    find_dates,
    find_regional_dates,
    has_datetimes,
    infer_date_order,
)
from gradcast.native.threads import parallel_map
from gradcast.native.types import Int64Array

BOOLEAN_SPELLINGS = {"true": ("t", "y", "yes"), "false": ("f", "n", "no")}  # in a column of booleans, in any case
_MAX_CONCATENATED_ROWS = 1000  # below this, the per-call overhead of screening exceeds the cost of a copy
_BOOLEAN_BY_WORD = {word: name for name, words in BOOLEAN_SPELLINGS.items() for word in (name, *words)}
_MAX_PROBED_CELLS = 64
_MAX_EXACT_INTEGERS = {pl.Float32: 2**24, pl.Float64: 2**53}
_EPOCH_DTYPES = {pl.String, pl.Int64, pl.UInt64, pl.Float64}
_CONVERTED_DTYPES = {pl.Categorical, pl.Enum, pl.List, *DATETIME_DTYPES}  # strings are screened first
_INSPECTED_DTYPES = {pl.Boolean, pl.Float32, pl.Float64}  # never converted, but training records their format
logger = logging.getLogger("gradcast")


def canonicalize_table(features: pl.DataFrame, settings: Settings, period_numbers: Int64Array | None) -> pl.DataFrame:
    """Return `features` with every value in canonical form.

    Args:
        period_numbers: (row_count,) period of each row to learn from, or None for rows to score, which decide nothing.
    """
    converted = {column.name: column for column in convert_columns(features, settings, period_numbers)}
    return pl.DataFrame([converted.get(column.name, column) for column in features]) if converted else features


def convert_columns(
    features: pl.DataFrame,
    settings: Settings,
    period_numbers: Int64Array | None,
    distinct_values: list[pl.Series] | None = None,
) -> list[pl.Series]:
    """Return the columns that `canonicalize_table` replaces. Each column's `distinct_values` are screened for it."""
    if not settings.canonical_values:
        return _cast_times_to_text(features)
    columns, dtypes = features.get_columns(), list(map(type, features.dtypes))
    string_indices = [index for index, dtype in enumerate(dtypes) if dtype is pl.String]
    is_flagged = _screen_columns([(distinct_values or columns)[index] for index in string_indices], len(features))
    indices = {index for index, has_flags in zip(string_indices, is_flagged, strict=True) if has_flags}
    converted_dtypes = _CONVERTED_DTYPES if period_numbers is None else _CONVERTED_DTYPES | _INSPECTED_DTYPES
    for index, (name, dtype) in enumerate(zip(features.columns, dtypes, strict=True)):
        column_format = settings.get_column_format(name)
        is_converted = dtype in converted_dtypes or name in settings.multi
        is_converted |= bool(column_format.is_datetime) and dtype in _EPOCH_DTYPES
        if dtype is pl.String and column_format.is_boolean is None and period_numbers is not None:
            is_converted |= _may_be_boolean(remove_name(columns[index]))
        if is_converted or (dtype is pl.String and column_format.is_boolean):
            indices.add(index)
    return [
        _ColumnConverter(column.name, settings, period_numbers).convert_column(remove_name(column)).alias(column.name)
        for column in map(columns.__getitem__, sorted(indices))
    ]


def _cast_times_to_text(features: pl.DataFrame) -> list[pl.Series]:
    """Models of format 1 learned a time of day as its text."""
    text_dtypes = {pl.Time(): pl.String(), pl.List(pl.Time): pl.List(pl.String)}
    if text_dtypes.keys().isdisjoint(features.dtypes):
        return []
    return [column.cast(text_dtypes[column.dtype]) for column in features if column.dtype in text_dtypes]


def _screen_columns(columns: list[pl.Series], row_count: int) -> list[bool]:
    """Return whether each string column has a cell that may need a conversion."""
    lengths = list(map(len, columns))
    if len(columns) > 1 and 0 < row_count < _MAX_CONCATENATED_ROWS:
        flags = screen_strings(reduce(pl.Series.append, columns[1:], columns[0].clone()))
        return list(np.maximum.reduceat(flags, np.cumsum(lengths) - lengths) > 0)
    thread_count = get_thread_count(sum(lengths) // max(len(columns), 1), len(columns))
    return parallel_map(lambda column: bool(screen_strings(column).any()), columns, thread_count)


def _may_be_boolean(strings: pl.Series) -> bool:
    """Return whether one of the first non-null cells spells a boolean. Screening does not flag plain words."""
    start = strings.is_not_null().arg_max() if strings.has_nulls() else 0
    cells = strings.slice(start or 0, _MAX_PROBED_CELLS).to_list()
    return any(cell.lower() in _BOOLEAN_BY_WORD for cell in cells if cell)


@dataclass(frozen=True)
class _ColumnConverter:
    name: str
    settings: Settings
    period_numbers: Int64Array | None

    @property
    def kind(self) -> str | None:
        return self.settings.get_column_kind(self.name)

    def convert_column(self, column: pl.Series) -> pl.Series:
        if column.dtype in (pl.Categorical, pl.Enum):
            column = column.cast(pl.String)
        if self.period_numbers is not None:
            self._infer_formats_from_dtype(column)
        elif isinstance(column.dtype, pl.List) and not column.dtype.inner.is_nested():
            self._check_single_numbers(column)
        if column.dtype in DATETIME_DTYPES:
            return convert_datetimes(column, self.settings.timezone)
        if self.settings.get_column_format(self.name).is_datetime and type(column.dtype) in _EPOCH_DTYPES:
            column = convert_epoch_units(column)
        if column.dtype == pl.String:
            flags = screen_strings(column)
            if self.period_numbers is not None:
                self._infer_formats_from_text(column, flags)
            if self.settings.get_column_format(self.name).is_boolean and self.name not in self.settings.multi:
                column = _convert_distinct(column, _convert_booleans)
                flags &= ~np.uint8(screening.BOOLEAN_LETTER)
            column = self._convert_list_text(self._convert_scalars(column, flags), flags)
        if isinstance(column.dtype, pl.List):
            if self.period_numbers is not None:
                self._infer_separators(column)
            return self._convert_elements(column)
        return self._replace_separators(column) if column.dtype == pl.String else column

    def _check_single_numbers(self, column: pl.Series) -> None:
        """Reject a list of several values in a learned numeric column, which would score as a missing number."""
        is_numeric = self.kind == "quantity" and self.name not in self.settings.quantity
        if is_numeric and len(cells := column.filter(column.list.len() > 1)):
            raise InputError(f"column {format_value(self.name)} is {format_value(cells[0])}; expected one number")

    def _convert_scalars(self, strings: pl.Series, flags: Flags) -> pl.Series:
        """Only --multi keeps "5%" and "t" as text: a backtest reads its log before any kind is inferred."""
        column_format = self.settings.get_column_format(self.name)
        converters: dict[int, Callable[[pl.Series], pl.Series]] = {
            screening.TEMPORAL: partial(
                convert_temporal_text, timezone=self.settings.timezone, date_order=column_format.date_order
            ),
            screening.EXPONENT: convert_exponents,
        }
        if self.name not in self.settings.multi:
            if column_format.is_boolean is not False:
                converters[screening.BOOLEAN_LETTER] = _convert_booleans
            if self.name not in self.settings.id:
                converters[screening.FORMATTED_NUMBER] = partial(
                    convert_formatted_numbers,
                    mark=(self.settings.decimal if column_format.decimal != "none" else None) or column_format.decimal,
                    is_numeric_column=self.kind == "quantity",
                )
        for flag, convert in converters.items():
            if len(indices := np.flatnonzero(flags & flag)):
                strings = _replace_rows(strings, indices, _convert_distinct(strings.gather(indices), convert))
        return strings

    def _convert_list_text(self, strings: pl.Series, flags: Flags) -> pl.Series:
        """Return a list column, unless lists are outliers. Those are joined with |, which scores the same."""
        if not len(indices := np.flatnonzero(flags & screening.LIST)):
            return strings
        cells = strings.gather(indices)
        parsed = pl.concat(map_slices(lists.parse_lists, cells), rechunk=True)
        if parsed.null_count() == len(parsed):
            return strings
        is_missing = _find_missing(strings)
        is_outlier = lists.count_list_cells(cells, parsed) <= MAX_OUTLIER_FRACTION * int((~is_missing).sum())
        if is_outlier and self.kind != "vector" and self.name not in self.settings.multi:
            joined = self._convert_elements(parsed).list.join("|")
            return _replace_rows(strings, indices, joined.fill_null(cells))
        column = _replace_rows(
            lists.wrap_in_lists(strings.set(is_missing, None)), indices, _wrap_unparsed(parsed, cells)
        )
        if self.kind not in ("id", "multi") and lists.has_unquoted_floats(cells):
            elements = lists.get_elements(column)
            floats = elements.cast(pl.Float64, strict=False)
            if (~_find_missing(elements.filter(floats.is_null()))).sum() <= MAX_OUTLIER_FRACTION * len(floats):
                return lists.replace_elements(column, floats)
        return column

    def _convert_elements(self, column: pl.Series) -> pl.Series:
        inner_dtype = getattr(column.dtype, "inner", None)
        if inner_dtype in DATETIME_DTYPES:
            return lists.replace_elements(column, convert_datetimes(lists.get_elements(column), self.settings.timezone))
        if inner_dtype not in (pl.String, pl.Categorical, pl.Enum):
            return column
        elements = lists.get_elements(column).cast(pl.String)
        flags = screen_strings(elements)
        if not flags.any() and self.name not in self.settings.multi:
            return column
        if flags.any() and self.kind not in ("id", "quantity"):
            # The values of a cell that has several are ids, as they are in "5%|t", unless they are dates or floats.
            lengths = column.list.len().fill_null(0).to_numpy().astype(np.int64)
            flags[np.repeat(lengths > 1, lengths)] &= ~np.uint8(screening.BOOLEAN_LETTER | screening.FORMATTED_NUMBER)
        elements = self._convert_scalars(elements, flags)
        if (flags & screening.LIST).any():  # a string cell among list cells arrives as a list of one
            column = _flatten_nested_lists(column, _wrap_unparsed(lists.parse_lists(elements), elements))
            elements = lists.get_elements(column)
        return lists.replace_elements(column, self._replace_separators(elements))

    def _replace_separators(self, strings: pl.Series) -> pl.Series:
        separators = self.settings.get_extra_separators(self.name)
        return strings.str.replace_many(separators, ["|"] * len(separators)) if separators else strings

    def _is_undecided(self, format_name: str) -> bool:
        """Return whether a format is unset and the column is new: it would change values that were learned."""
        is_unset = getattr(self.settings.get_column_format(self.name), format_name) is None
        return is_unset and self.name not in self.settings.learned_kinds

    def _infer_separators(self, column: pl.Series) -> None:
        """Decide whether an id may have a comma, as in ["Paris, TX", "Rome, IT"]. A list of one may be joined ids."""
        if column.dtype != pl.List(pl.String) or not self._is_undecided("has_commas_in_ids"):
            return
        assert self.period_numbers is not None
        lengths = column.list.len().fill_null(0).to_numpy()
        if lengths.any():
            is_evidence = (lengths > 1) & (self.period_numbers == self.period_numbers[lengths > 0].min())
            has_commas = lists.get_elements(column.filter(is_evidence)).str.contains("[,;]").any()
            self.settings.record_column_format(self.name, has_commas_in_ids=has_commas)

    def _infer_formats_from_dtype(self, column: pl.Series) -> None:
        if column.dtype in DATETIME_DTYPES:
            self.settings.record_column_format(self.name, has_datetimes=True)
            if column.dtype != pl.Time and self._is_undecided("is_datetime"):
                self.settings.record_column_format(self.name, is_datetime=True)
        elif column.dtype == pl.Boolean and self.settings.get_column_format(self.name).is_boolean is None:
            self.settings.record_column_format(self.name, is_boolean=True)
        elif column.dtype in (pl.Float32, pl.Float64):
            self._warn_of_rounded_ids(column)

    def _infer_formats_from_text(self, strings: pl.Series, flags: Flags) -> None:
        column_format = self.settings.get_column_format(self.name)
        if (flags & screening.TEMPORAL).any():
            self._infer_date_formats(strings)
        if column_format.is_boolean is None and ((flags & screening.BOOLEAN_LETTER).any() or _may_be_boolean(strings)):
            is_boolean = _convert_booleans(strings).is_not_null().to_numpy()
            words = _convert_booleans(self._select_first_period(strings, is_boolean))
            self.settings.record_column_format(
                self.name, is_boolean=words.null_count() <= MAX_OUTLIER_FRACTION * len(words)
            )
        if self.name in self.settings.multi and column_format.is_space_separated is None:
            separator_pattern = r"[|,;^\x01\x02\[{]"
            has_separator = strings.str.contains(rf"\S \S|{separator_pattern}").fill_null(False).to_numpy()
            if has_separator.any() and not self.settings.multi_separator:
                cells = self._select_first_period(strings, has_separator)
                space_count, other_count = (cells.str.contains(regex).sum() for regex in (r"\S \S", separator_pattern))
                is_space_separated = other_count <= MAX_OUTLIER_FRACTION * int(space_count)
                self.settings.record_column_format(self.name, is_space_separated=is_space_separated)
        if (flags & screening.EXPONENT).any():
            self._warn_of_rounded_ids(strings.cast(pl.Float64, strict=False))

    def _infer_date_formats(self, strings: pl.Series) -> None:
        column_format = self.settings.get_column_format(self.name)
        if not column_format.has_datetimes and has_datetimes(strings):
            self.settings.record_column_format(self.name, has_datetimes=True)
            if self._is_undecided("is_datetime") and (is_date := find_dates(strings)).any():
                is_date = find_dates(self._select_first_period(strings, is_date.to_numpy()))
                is_datetime = (~is_date).sum() <= MAX_OUTLIER_FRACTION * len(is_date)
                self.settings.record_column_format(self.name, is_datetime=is_datetime)
        if column_format.date_order is None and (is_regional := find_regional_dates(strings)).any():
            cells = self._select_first_period(strings, is_regional.to_numpy()).unique()
            self.settings.record_column_format(self.name, date_order=infer_date_order(cells, self.settings.time_format))

    def _select_first_period(self, strings: pl.Series, is_evidence: NDArray[np.bool_]) -> pl.Series:
        """Return the non-missing cells of the first period that has evidence, so that no later row has a say."""
        assert self.period_numbers is not None
        cells = strings.filter(self.period_numbers == self.period_numbers[is_evidence].min())
        return cells.filter(~_find_missing(cells))

    def _warn_of_rounded_ids(self, numbers: pl.Series) -> None:
        if self.kind not in (None, "id") or self.settings.get_column_format(self.name).has_rounded_ids:
            return
        values = np.abs(numbers.to_numpy())
        is_rounded = (values > _MAX_EXACT_INTEGERS[type(numbers.dtype)]) & np.isfinite(values)  # type: ignore[index]
        if is_rounded.any() and not (np.floor(values) < values).any():
            self.settings.record_column_format(self.name, has_rounded_ids=True)
            logger.warning(
                "Column %s holds integers as floats, which have lost precision, so distinct ids may be merged; "
                "write it as integers or text, or pass --quantity if it is numeric.",
                format_value(self.name),
            )


def _convert_distinct(cells: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Apply `convert` once to each distinct cell. Where it returns null, the cell stays."""
    distinct = cells.unique()
    converted = convert(distinct).fill_null(distinct)
    return cells if converted.equals(distinct) else cells.replace_strict(distinct, converted)


def _convert_booleans(cells: pl.Series) -> pl.Series:
    """Return "true" or "false" for each cell that spells a boolean, and null for other cells."""
    return cells.str.strip_chars().str.to_lowercase().replace_strict(_BOOLEAN_BY_WORD, default=None)


def _find_missing(strings: pl.Series) -> pl.Series:
    return strings.str.strip_chars().str.to_lowercase().is_in(MISSING_STRINGS).fill_null(True)


def _replace_rows(column: pl.Series, indices: Int64Array, replacements: pl.Series) -> pl.Series:
    if len(indices) == len(column):
        return replacements
    sources = np.arange(len(column))
    sources[indices] = np.arange(len(column), len(column) + len(indices))
    return pl.concat([column, replacements]).gather(sources)


def _wrap_unparsed(parsed: pl.Series, cells: pl.Series) -> pl.Series:
    """Return `parsed`, with a list of one element for each of `cells` that is not a list."""
    indices = np.flatnonzero(parsed.is_null().to_numpy())
    return _replace_rows(parsed, indices, lists.wrap_in_lists(cells.gather(indices).fill_null("")))


def _flatten_nested_lists(column: pl.Series, element_lists: pl.Series) -> pl.Series:
    """Replace each element of the list column by the elements of the corresponding row of `element_lists`."""
    element_offsets = np.append(0, element_lists.list.len().to_numpy().cumsum(dtype=np.int64))
    row_offsets = np.append(0, column.list.len().fill_null(0).to_numpy().cumsum(dtype=np.int64))
    return split_into_lists(lists.get_elements(element_lists), pl.Series(np.diff(element_offsets[row_offsets])))
