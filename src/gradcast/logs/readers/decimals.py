"""Normalizes locale-formatted numbers in CSV cells: 1.234,5 and 1,234.5 become 1234.5."""

import logging

import polars as pl

from gradcast.config import Settings, normalize_column_name
from gradcast.config.values import ColumnFormat
from gradcast.logs.chunk import SourceChunk, format_value
from gradcast.logs.number_text import (
    GROUP_SPACES,
    PATTERN_BY_MARK,
    UNIT_PATTERN,
    convert_formatted_numbers,
    remove_separators,
)
from gradcast.logs.readers.frames import MAX_OUTLIER_FRACTION, remove_name

logger = logging.getLogger("gradcast")
_SEPARATOR_PATTERN = rf"\d[.,{GROUP_SPACES}]\d"
_MIN_EVIDENCE_FRACTION = 0.01  # of the cells with separators; of numbers rounded to 3 decimals, 10% have fewer
_OTHER_MARK = {"point": "comma", "comma": "point"}


class DecimalNormalizer:
    """Normalizes the numbers of one CSV file.

    1.234 and 1,234 are numbers under either decimal mark. A column's mark is decided in the first chunk in which it
    has separators, by its unambiguous cells, or else those of the file's other columns, or else the mark that
    `settings.column_formats` has from training. "39,68" may be a number or two ids. A semicolon separator implies a
    number; without evidence, an error asks for an option.
    """

    def __init__(self, separator: str, column_names: list[str], settings: Settings) -> None:
        self._settings = settings
        self._uses_semicolons = separator == ";"
        self._is_comma_separated = separator == "," and len(column_names) > 1
        self._comma_indicator = b'"' if separator == "," else b","  # without it, no cell of a block has a comma
        self._mark_by_column: dict[str, str] = {}  # "point", "comma", or "none" if the column is not numeric
        self._stored_formats: dict[str, ColumnFormat] = {}  # of the columns that have a stored "point" or "comma"
        self._evidence: dict[str, str] | None = None  # cache of `_find_evidence` for the current chunk
        for name in () if settings.decimal else column_names:
            stored = settings.get_column_format(normalize_column_name(name))
            if stored.decimal == "none":
                self._mark_by_column[name] = "none"
            elif stored.decimal:
                self._stored_formats[name] = stored
        self._has_stored_commas = any(stored.decimal == "comma" for stored in settings.column_formats.values())

    def is_needed(self, block: bytes) -> bool:
        """Return whether the rows in `block` may have a number to normalize or a decimal mark to infer."""
        has_marks = bool(self._stored_formats) or any(mark != "none" for mark in self._mark_by_column.values())
        return bool(self._settings.decimal) or self._uses_semicolons or has_marks or self._comma_indicator in block

    def normalize_chunk(self, chunk: SourceChunk) -> pl.DataFrame:
        marks, table = self._mark_by_column, chunk.table
        self._evidence = None
        for column in table:
            if column.name not in marks and (has_comma := remove_name(column).str.contains(",", literal=True)).any():
                self._set_mark(column.name, self._infer_mark(chunk, column, has_comma))
        has_decimal_commas = "comma" in marks.values() and (self._uses_semicolons or self._settings.canonical_values)
        for column in table:
            if column.name not in marks:
                self._infer_mark_without_commas(table, column, has_decimal_commas)
        table = table.with_columns(self._normalize_numbers(name) for name in marks if marks[name] != "none")
        for name, stored in self._stored_formats.items():
            if marks.get(name, stored.decimal) != stored.decimal:  # later steps would read €1.234 by the stored mark
                cells = remove_name(table.get_column(name))
                amounts = convert_formatted_numbers(cells, marks[name], is_numeric_column=False)
                has_unit = cells.str.contains(UNIT_PATTERN) & amounts.is_not_null()
                table = table.with_columns(amounts.zip_with(has_unit, cells).alias(name))
        return table

    def _get_kind(self, column_name: str) -> str | None:
        settings, name = self._settings, normalize_column_name(column_name)
        if name in (settings.label, settings.weight, settings.baseline, settings.impressions):
            return "quantity"
        if name == settings.row_id:
            return "id"
        if name in (*settings.ignore, settings.label_time):
            return "ignored"
        kind = settings.get_column_kind(name)
        return "integer" if kind == "id" and settings.learned_kinds.get(name) == "integer" else kind

    def _is_count(self, column_name: str) -> bool:
        """A count has no fraction, so 12,000 and 12.000 both have a thousands separator."""
        settings = self._settings
        is_named = normalize_column_name(column_name) in (settings.label, settings.impressions)
        return bool(settings.impressions) and is_named and not settings.decimal

    def _set_mark(self, column_name: str, mark: str) -> None:
        """Apply `mark` to the rest of the file, and store it for later files if it is the column's first."""
        self._mark_by_column[column_name] = mark
        settings, kind, name = self._settings, self._get_kind(column_name), normalize_column_name(column_name)
        is_numeric = kind in (None, "quantity") or (kind == "integer" and mark != "none")
        if settings.canonical_values and is_numeric and column_name not in self._stored_formats:
            settings.record_column_format(name, decimal=mark, is_comma_separated=self._is_comma_separated)

    def _find_evidence(self, table: pl.DataFrame) -> dict[str, str]:
        """Return the mark of each numeric column that has cells such as 1.41 or 12,5, which fit only one mark."""
        if self._evidence is None:
            self._evidence = {}
            for column in table if self._settings.canonical_values else ():
                kind, is_stored = self._get_kind(column.name), column.name in self._stored_formats
                if is_stored or (kind in (None, "quantity") and self._mark_by_column.get(column.name) != "none"):
                    allows_bare_commas = is_stored or kind == "quantity" or self._uses_semicolons
                    if mark := _detect_unambiguous_mark(remove_name(column), allows_bare_commas):
                        self._evidence[column.name] = mark
        return self._evidence

    def _find_file_mark(self, table: pl.DataFrame) -> str | None:
        """Return the mark that the file's columns show, or None if they show none or both."""
        marks = set(self._find_evidence(table).values())
        return marks.pop() if len(marks) == 1 else None

    def _review_stored_mark(self, table: pl.DataFrame, column_name: str) -> str:
        """Return the stored mark, unless the column's cells, or else the file's, are now written with the other."""
        evidence, stored_mark = self._find_evidence(table), str(self._stored_formats[column_name].decimal)
        if column_name in evidence:
            return evidence[column_name]
        stored_marks = {name: stored.decimal for name, stored in self._stored_formats.items()}
        has_changed = any(mark != stored_marks.get(name) for name, mark in evidence.items())
        return _OTHER_MARK[stored_mark] if has_changed and stored_mark not in evidence.values() else stored_mark

    def _infer_mark_without_commas(self, table: pl.DataFrame, column: pl.Series, has_decimal_commas: bool) -> None:
        """Decide whether 1.234 is 1234. `has_decimal_commas` is whether another column of this file has them."""
        settings, name, kind = self._settings, column.name, self._get_kind(column.name)
        stored = self._stored_formats.get(name)
        is_relevant = stored or has_decimal_commas or self._uses_semicolons or settings.decimal == "comma"
        if not is_relevant or not (stored or kind in (None, "quantity", "integer")):
            return
        cells = remove_name(column)
        if not len(cells := cells.filter(cells.str.contains(_SEPARATOR_PATTERN))):
            return
        if stored:
            is_plain_csv = self._is_comma_separated and not (stored.is_comma_separated or has_decimal_commas)
            self._set_mark(name, "point" if is_plain_csv else self._review_stored_mark(table, name))
            return
        marks = self._find_matching_marks(cells.str.replace(UNIT_PATTERN, "") if settings.canonical_values else cells)
        if "comma" in marks and self._prefers_comma(table, name, has_decimal_commas):
            self._set_mark(name, "comma")
        elif "point" in marks and settings.canonical_values:
            self._set_mark(name, "point")
        else:
            self._mark_by_column[name] = "none"

    def _prefers_comma(self, table: pl.DataFrame, column_name: str, has_decimal_commas: bool) -> bool:
        """Return whether the dots group thousands, in a column that has no commas and no stored mark."""
        if self._settings.decimal == "comma" or self._is_count(column_name):
            return True
        is_integer = self._get_kind(column_name) == "integer"
        if has_decimal_commas:
            return self._uses_semicolons or is_integer or "point" not in self._find_evidence(table).values()
        is_expected = self._has_stored_commas or (is_integer and not self._settings.decimal)
        return is_expected and self._find_file_mark(table) != "point"

    def _infer_mark(self, chunk: SourceChunk, column: pl.Series, has_comma: pl.Series) -> str:
        if column.name in self._stored_formats:
            return self._review_stored_mark(chunk.table, column.name)
        kind, decimal = self._get_kind(column.name), self._settings.decimal
        cells = remove_name(column).filter(has_comma)
        marks = self._find_matching_marks(cells)
        if kind == "integer" and "point" in marks:  # 2,855 is 2855, unless the file has decimal commas
            has_decimal_comma = "comma" in marks and (decimal or self._find_file_mark(chunk.table)) == "comma"
            return "comma" if has_decimal_comma else "point"
        if kind in ("id", "integer"):  # not numeric, unless pandas wrote integer ids as floats
            return "comma" if "comma" in marks and cells.str.ends_with(",0").all() else "none"
        if kind not in (None, "quantity"):
            return "none"
        if "point" in marks and self._is_count(column.name):
            return "point"
        if not marks and self._settings.canonical_values:  # commas beside a unit, as in 12,34 €, are numeric
            marks = self._find_matching_marks(cells.str.replace(UNIT_PATTERN, ""))
            if len(marks) == 1 or (marks and decimal):
                return decimal if decimal in marks else marks[0]
            return (marks and self._find_file_mark(chunk.table)) or "none"
        if not marks or decimal:
            return decimal if decimal in marks else "none"
        is_numeric = kind == "quantity" or self._uses_semicolons
        if len(marks) > 1 and is_numeric and (file_mark := self._find_file_mark(chunk.table)):
            return file_mark
        if self._uses_semicolons and "comma" in marks:
            return "comma"
        if len(marks) == 1 and (kind == "quantity" or cells.str.contains(".", literal=True).any()):
            return marks[0]
        if "point" in marks or len(cells) * 2 > len(column) - column.null_count():
            options = " or ".join(f"--decimal {mark}" for mark in marks)
            advice = f"set {options} if that is a number, or else --multi or --id for this column"
            chunk.raise_on_invalid_row(has_comma, column, "column", advice)
        return "none"

    def _find_matching_marks(self, cells: pl.Series) -> list[str]:
        """Return the decimal marks under which every cell is a number, except for outliers such as "no, thanks"."""
        if self._settings.canonical_values:
            is_text = cells.str.contains(r"\p{L}{2}")
            cells = cells.filter(~is_text) if is_text.sum() <= MAX_OUTLIER_FRACTION * len(cells) else cells
        return [mark for mark, pattern in PATTERN_BY_MARK.items() if cells.str.contains(pattern).all()]

    def _normalize_numbers(self, column_name: str) -> pl.Expr:
        mark = self._mark_by_column[column_name]
        cell = pl.selectors.by_name(column_name).as_expr()
        return pl.when(cell.str.contains(PATTERN_BY_MARK[mark])).then(remove_separators(cell, mark)).otherwise(cell)


def log_decimal_commas(previous: Settings, current: Settings) -> None:
    """Name the undeclared columns in which reading a log found decimal commas: their 39,68 might be two ids."""
    names = [
        format_value(name)
        for name, column_format in current.column_formats.items()
        if column_format.decimal == "comma" and not (previous.get_column_format(name).decimal or previous.decimal)
        if current.get_column_kind(name) is None
    ]
    if names:
        logger.info("Read with decimal commas: %s; for ids, set --multi.", ", ".join(names))


def _detect_unambiguous_mark(cells: pl.Series, allows_bare_commas: bool) -> str | None:
    """Return the mark that a column's numbers require, if any. Unless `allows_bare_commas`, 39,68 may be two ids."""
    cells = cells.filter(cells.str.contains(_SEPARATOR_PATTERN))
    digits = cells.str.replace(UNIT_PATTERN, "")
    fits_point, fits_comma = (digits.str.contains(PATTERN_BY_MARK[mark]) for mark in ("point", "comma"))
    if (~(fits_point | fits_comma)).sum() > MAX_OUTLIER_FRACTION * len(cells):
        return None
    needs_comma = fits_comma & ~fits_point
    if not allows_bare_commas:
        needs_comma &= (digits != cells) | digits.str.contains(r"\..*,")
    counts = {"point": int((fits_point & ~fits_comma).sum()), "comma": int(needs_comma.sum())}
    mark = max(counts, key=counts.__getitem__)
    is_clear = counts[mark] > _MIN_EVIDENCE_FRACTION * len(cells)
    return mark if is_clear and counts[_OTHER_MARK[mark]] <= MAX_OUTLIER_FRACTION * counts[mark] else None
