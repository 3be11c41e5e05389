"""Infers a CSV file's separator, header and column names from its first lines."""

import csv
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from gradcast.config import LogSettings, normalize_column_name
from gradcast.errors import InputError
from gradcast.logs.chunk import check_column_count, format_value
from gradcast.logs.readers.criteo import is_criteo_header

SAMPLE_LINES = 100
_SEPARATORS = (",", "\t", ";", "|")


@dataclass(frozen=True)
class CsvDialect:
    separator: str
    column_names: list[str]  # one per cell of a data row
    header: list[str]  # the header's raw cells; empty if the file has none
    skipped_line_count: int  # lines before the first data row
    is_padded: bool  # cells are surrounded by spaces


class _DialectCandidate:
    """The first lines of a file, parsed with one separator."""

    def __init__(self, lines: list[str], separator: str, expected_names: set[str]) -> None:
        self.separator = separator
        self.rows: list[list[str]] = []  # without blank rows
        self.line_numbers: list[int] = []  # 1-based number of each row's last line
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
        with suppress(csv.Error):  # read_csv reports the malformed row
            for row in reader:
                if any(map(str.strip, row)):
                    self.rows.append(row)
                    self.line_numbers.append(reader.line_num)
        self.name_match_counts = [len(expected_names & set(map(normalize_column_name, row))) for row in self.rows]
        # `width` is the most common number of cells per row.
        width_counts = Counter(map(len, self.rows)).items()
        self._width_frequency, self.width = max(((count, width) for width, count in width_counts), default=(0, 0))

    @property
    def score(self) -> tuple[int, int, int]:
        """Sort key: the expected names found in one row, then the rows of equal width, then that width."""
        # "|" more often delimits the ids of a multi-valued cell, and in that case the header has none.
        splits_rows = self.width > 1 and (self.separator != "|" or len(self.rows[0]) > 1)
        return max(self.name_match_counts, default=0), self._width_frequency * splits_rows, self.width * splits_rows


def infer_dialect(path: str, lines: list[str], settings: LogSettings) -> CsvDialect | None:
    """Return the dialect, or None for an empty file."""
    role_names = (settings.time, *settings.time_columns, settings.label, settings.label_time, settings.row_id)
    expected_names = {name for name in (*role_names, *settings.header) if name}
    separators = [settings.separator] if settings.separator else _SEPARATORS
    candidates = [_DialectCandidate(lines, separator, expected_names) for separator in separators]
    best = max(candidates, key=lambda candidate: candidate.score)
    if not best.rows:
        if any(len(line) > csv.field_size_limit() for line in lines):
            raise InputError(f"{path}: the first line is too long to be a CSV header; check the file, or set --format")
        return None
    check_column_count(path, best.width)
    if match_count := max(best.name_match_counts):
        header_index = best.name_match_counts.index(match_count)
    elif is_criteo_header(best.rows[0], settings):
        header_index = 0
    elif settings.header:
        names = list(settings.header)
        if best.width == len(names) - 1 and settings.label in names:  # rows to predict have no label
            names.remove(settings.label)
        return CsvDialect(best.separator, names, [], 0, is_padded=False)
    else:  # a title line fills one or two cells; a header fills nearly all
        filled_counts = [sum(map(bool, map(str.strip, row))) for row in best.rows]
        min_filled_count = max(best.width - 1, min(best.width, 2))
        header_index = next((index for index, count in enumerate(filled_counts) if count >= min_filled_count), 0)
    header, line_number = best.rows[header_index], best.line_numbers[header_index]
    names = _infer_column_names(path, header, best.rows[header_index + 1 :])
    is_padded = f"{best.separator} " in lines[line_number - 1] or f" {best.separator}" in lines[line_number - 1]
    return CsvDialect(best.separator, names, header, line_number, is_padded)


def _infer_column_names(path: str, header: list[str], rows: list[list[str]]) -> list[str]:
    names = [cell.strip() for cell in header]
    if rows and all(len(row) == len(header) + 1 for row in rows):
        if not any(row[-1].strip() for row in rows):
            names.append("")  # each row has a trailing separator
        elif len({row[0] for row in rows}) == len(rows) and all(row[0].isdigit() for row in rows):
            names.insert(0, "")  # an index column that the header omits, as R writes it
    names = [name or f"Unnamed: {index}" for index, name in enumerate(names)]
    if duplicates := [format_value(name) for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path}: the header has {duplicates[0]} twice; rename one, or set --header if there is none")
    return names
