"""A validated log, iterated one period at a time."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import polars as pl

from gradcast.config import Settings
from gradcast.errors import InputError
from gradcast.logs.aggregation import RowExpander
from gradcast.logs.buffering import PeriodBuffer
from gradcast.logs.chunk import create_value_error
from gradcast.logs.columns import normalize_columns
from gradcast.logs.dictionary import DictionaryColumn, DictionaryTable
from gradcast.logs.discovery import find_sources
from gradcast.logs.labels import LabelParser
from gradcast.logs.limits import MAX_GAP_PERIODS, MAX_GAP_YEARS, MAX_PERIODS
from gradcast.logs.outliers import find_outlier_periods
from gradcast.logs.partitioning import PartitionedChunk, PeriodSummary, partition_chunk, unpack_period
from gradcast.logs.period import RawPeriod
from gradcast.logs.period_assignment import PeriodAssigner
from gradcast.logs.readers.decimals import log_decimal_commas
from gradcast.logs.sources import Data, Source
from gradcast.logs.time.calendar import Calendar
from gradcast.logs.time.period_ranges import format_period_ranges

_MAX_LISTED_RANGES = 5
logger = logging.getLogger("gradcast")


class OnlyOutliersError(InputError):
    """Every row of the input was dropped as an outlier."""


@dataclass(frozen=True)
class SourceSummary:
    """One file or table of a log."""

    name: str
    row_counts: Counter[int]  # by period number; non-empty periods only


class Log:
    """A labeled log. The constructor reads and validates every row, so bad input fails before any training.

    Use it as a context manager, since it may hold a temporary file.

    Args:
        data: Paths, directories, globs, URLs or tables.
        settings: The log settings, plus the feature kinds, which resolve decimal commas in CSV files.
        first_period_number: The number of the first file's period with `period="file"`.
        known_row_counts: Period number → row count of the periods that a model already has. A few rows far from
            both these and the log's other rows are outliers.
        exempt_numbers: Returns the periods that the caller handles itself, which are neither refused nor dropped.
    """

    def __init__(
        self,
        data: Data,
        settings: Settings,
        first_period_number: int = 0,
        known_row_counts: Mapping[int, int] | None = None,
        exempt_numbers: Callable[[Calendar], set[int]] | None = None,
    ) -> None:
        given_settings, settings = settings, settings.fork_column_formats()
        if not settings.label and not settings.label_time:
            raise InputError("name the column that holds the 0/1 label with --label")
        sources = find_sources(data, settings)
        self.transform_period: Callable[[RawPeriod], RawPeriod] | None = None  # applied to each non-empty period
        self._expander = RowExpander(settings)
        self._early_label_count = 0
        self._assigner = PeriodAssigner(sources, settings, first_period_number)
        self._buffer = PeriodBuffer()
        self._periods: dict[int, PeriodSummary] = {}  # non-empty periods, before --sample
        self._unseen_ignored_columns = set(settings.ignore)
        self._feature_names: dict[str, None] = {}  # an ordered set; metadata columns are upper case
        self._input_row_count = 0  # before --sample
        try:
            self.sources = [self._ingest_source(source) for source in sources]
            if not self._periods:
                advice = "; a stream that was read before is empty" if sources[0].is_stream else ""
                raise InputError(f"{sources[0].name}: there are no rows{advice}")
            self._assigner.day_of_month_check.check_order()
            self._handle_outlier_periods(
                known_row_counts or {}, exempt_numbers(self.calendar) if exempt_numbers else set()
            )
            self._check_period_range()
            if first_period_number == 0 and not known_row_counts:  # a model's later logs may lack a column
                self._check_declared_columns()
        except BaseException:
            self.close()
            raise
        self.first_period_number, self.last_period_number = min(self._periods), max(self._periods)
        self.row_count = sum(source.row_counts.total() for source in self.sources)
        self.is_date_only = self._assigner.is_date_only
        latest_timestamp = self._assigner.latest_timestamp
        self.latest_time = None if latest_timestamp is None else self.calendar.to_datetime(latest_timestamp)
        log_decimal_commas(given_settings, settings)
        if first_period_number == 0 and not known_row_counts:
            self.warn_of_absent_columns(settings.ignore)
        if count := self._early_label_count:
            message = 'In %s rows, "%s" is earlier than the row\'s own time, which is used instead'
            logger.warning(message, f"{count:,}", settings.label_time)

    def warn_of_absent_columns(self, ignored_names: Iterable[str]) -> None:
        """Log a warning for each of these names in `ignore` that no source has."""
        for name in sorted(self._unseen_ignored_columns.intersection(ignored_names)):
            logger.warning('There is no column "%s" to ignore', name)

    @property
    def settings(self) -> Settings:
        """The given settings, with the `time`, `period` and `time_format` that were inferred from the input."""
        return self._assigner.settings

    @property
    def calendar(self) -> Calendar:
        return Calendar(self.settings)

    def __len__(self) -> int:
        """Return the number of periods, including empty ones."""
        return self.last_period_number - self.first_period_number + 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._buffer.close()

    def iter_periods(self) -> Iterator[RawPeriod]:
        """Yield every period, including empty ones. Once a column has appeared, it stays, with nulls if absent."""
        template = DictionaryTable({}, 0)  # no rows, and every column seen so far
        for period_number in range(self.first_period_number, self.last_period_number + 1):
            table = self._buffer.read_period(period_number) if period_number in self._periods else template
            if list(table.columns) != list(template.columns):
                absent = {
                    name: each.values.dtype for name, each in template.columns.items() if name not in table.columns
                }
                nulls = {name: DictionaryColumn.create_null(name, len(table), absent[name]) for name in absent}
                table = replace(table, columns=template.columns | nulls | table.columns)
                empty = {name: DictionaryColumn(column.values.clear()) for name, column in table.columns.items()}
                template = DictionaryTable(empty, 0)
            period = unpack_period(period_number, table, self.settings)
            yield self.transform_period(period) if self.transform_period and len(period) else period
            del table, period  # free its memory before the next period is read

    def _read_chunks(self, source: Source, first_row_index: int) -> Iterator[PartitionedChunk]:
        label_parser = LabelParser()
        for chunk in map(normalize_columns, source.read_chunks(self.settings)):
            if len(chunk.table):
                self._unseen_ignored_columns.difference_update(chunk.table.columns)
                assignment = self._assigner.assign_periods(chunk, source)
                chunk = self._assigner.drop_time_partitions(chunk, source, assignment)
                labels = label_parser.parse(chunk, self.settings, assignment.times)
                yield partition_chunk(chunk, assignment, labels, first_row_index + chunk.row_offset, self.settings)

    def _ingest_source(self, source: Source) -> SourceSummary:
        row_counts: Counter[int] = Counter()
        for chunk in self._read_chunks(source, self._input_row_count):
            self._input_row_count += len(chunk.table)
            self._feature_names.update((name, None) for name in chunk.table.columns if name == name.lower())
            self._early_label_count += chunk.early_label_count
            for rows in self._expander.expand_chunk(chunk) if self.settings.impressions else [chunk]:
                row_counts.update(self._buffer_chunk(rows, source))
        return SourceSummary(source.name, +row_counts)  # unary plus drops the zero counts

    def _buffer_chunk(self, chunk: PartitionedChunk, source: Source) -> dict[int, int]:
        """Sample the rows, keep them for `iter_periods`, and return their counts by period number."""
        settings = self.settings
        previous_row_counts = self._add_row_counts(chunk)
        if settings.sample < 1:
            chunk = chunk.sample_rows(settings.sample, previous_row_counts)
        self._buffer.add_chunk(chunk, is_resident=isinstance(source.table, pl.DataFrame) and not settings.impressions)
        return {number: period.row_count for number, period in chunk.periods.items()}

    def _add_row_counts(self, chunk: PartitionedChunk) -> list[int]:
        """Add the chunk's rows to the row counts of its periods, and return the previous counts."""
        previous_row_counts = []
        for period_number, period in chunk.periods.items():
            total = self._periods.setdefault(period_number, replace(period, row_count=0))
            previous_row_counts.append(total.row_count)
            total.row_count += period.row_count
        if len(self._periods) > MAX_PERIODS:  # fail without reading the rest
            self._check_period_range()
        return previous_row_counts

    def _check_declared_columns(self) -> None:
        """Raise an InputError if --id, --quantity, --multi or --keep names a column that no source has."""
        for option in ("id", "quantity", "multi", "keep"):
            for name in getattr(self.settings, option):
                if name not in self._feature_names and name not in self.settings.ignore:
                    listing = ", ".join(self._feature_names)
                    raise InputError(f'--{option} names "{name}", which is not among the features: {listing}')

    def _handle_outlier_periods(self, known_row_counts: Mapping[int, int], exempt_numbers: set[int]) -> None:
        """Refuse, drop or keep the few rows that are dated far from the rest, as `outlier_times` says."""
        settings, calendar = self.settings, self.calendar
        if settings.outlier_times == "keep" or settings.period == "file":
            return
        known = {number: round(count / settings.sample) for number, count in known_row_counts.items() if count}
        row_counts = known | {
            number: max(period.row_count, known.get(number, 0)) for number, period in self._periods.items()
        }
        distant_numbers = find_outlier_periods(row_counts, known, calendar.periods_per_day)
        if not (outliers := [number for number in distant_numbers if number not in exempt_numbers]):
            return
        ranges = format_period_ranges(outliers, calendar)
        listing = ", ".join(ranges[:_MAX_LISTED_RANGES]) + ", …" * (len(ranges) > _MAX_LISTED_RANGES)
        row_count = sum(row_counts[number] for number in outliers)
        rest = row_counts.keys() - distant_numbers
        problem = (
            f"{row_count:,} {'row' if row_count == 1 else 'rows'} in {listing}, far from the rest of the log "
            f"({calendar.format_period(min(rest))} to {calendar.format_period(max(rest))})"
        )
        if settings.outlier_times == "refuse":
            advice = "fix the times, or set --outlier-times drop to omit such rows (or keep, if the times are right)"
            raise self._create_time_error(outliers[0], f"that leaves {problem}; {advice}")
        if len(outliers) == len(self._periods):
            raise OnlyOutliersError(
                f"{self._periods[outliers[0]].source_name}: no rows remain after dropping {problem}"
            )
        logger.warning("Dropped %s", problem)
        self._assigner.drop_periods(set(outliers))
        for number in outliers:
            del self._periods[number]
        for source in self.sources:
            for number in source.row_counts.keys() - self._periods.keys():
                del source.row_counts[number]

    def _create_time_error(self, period_number: int, advice: str) -> InputError:
        """Return an error that names the first row of a period."""
        period = self._periods[period_number]
        subject = f'time "{self.settings.time}"' if self.settings.time else "the file's period"
        return create_value_error(period.source_name, period.row_index, subject, period.raw_time, advice)

    def _check_period_range(self) -> None:
        """Raise an InputError for a gap above the limit, or for more than MAX_PERIODS periods."""
        periods, calendar = self._periods, self.calendar
        numbers = sorted(periods)
        if len(numbers) < 2:
            return
        before, after = max(pairwise(numbers), key=lambda pair: pair[1] - pair[0])  # the periods around the largest gap
        gap_start, gap_end = calendar.get_end_time(before), calendar.get_end_time(after - 1)
        gap_years = (gap_end - gap_start).days / 365 if gap_start and gap_end else 0
        if gap_years > MAX_GAP_YEARS or (calendar.is_numbered and after - before > MAX_GAP_PERIODS):
            rows_before = sum(periods[number].row_count for number in numbers if number <= before)
            rows_after = sum(periods[number].row_count for number in numbers if number >= after)
            outlier, nearest = (before, after) if rows_before < rows_after else (after, before)
            gap = f"{gap_years:.0f} years" if gap_years else f"{after - before:,} periods"
            advice = f"that is {gap} from the rest of the log ({calendar.format_period(nearest)}); fix or remove it"
            raise self._create_time_error(outlier, advice)
        if (period_count := numbers[-1] - numbers[0] + 1) > MAX_PERIODS:
            first, last = calendar.format_period(numbers[0]), calendar.format_period(numbers[-1])
            problem = f"{first} to {last} is {period_count:,} periods, and the limit is {MAX_PERIODS:,}"
            raise InputError(f"{periods[numbers[-1]].source_name}: {problem}; set a longer --period")
