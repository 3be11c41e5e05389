"""Packs a validated chunk into one table sorted by period, and unpacks one period's rows into a RawPeriod."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import polars as pl

from gradcast.config import LogSettings, Settings
from gradcast.logs.chunk import SourceChunk
from gradcast.logs.columns import check_cell_sizes, select_features
from gradcast.logs.dictionary import DictionaryColumn, DictionaryTable
from gradcast.logs.labels import ChunkLabels, parse_baseline, parse_sample_weights
from gradcast.logs.limits import MAX_CELL_BYTES
from gradcast.logs.period import RawPeriod
from gradcast.logs.period_assignment import PeriodAssignment
from gradcast.logs.readers.frames import create_frame, remove_name
from gradcast.logs.row_ids import hash_row_ids
from gradcast.logs.values.canonical import convert_columns
from gradcast.native.types import Int64Array

# Metadata columns of a packed table. They cannot collide with feature names, which are lower case.
LABEL, WEIGHT, FRACTION, ROW_INDEX, BASELINE = "LABEL", "WEIGHT", "FRACTION", "ROW_INDEX", "BASELINE"
TIMESTAMP, LABEL_TIMESTAMP, ROW_ID = "TIMESTAMP", "LABEL_TIMESTAMP", "ROW_ID"
POSITIVES, IMPRESSIONS = "POSITIVES", "IMPRESSIONS"  # only until aggregated rows are expanded
_SEGMENT_PREFIX = "SEGMENT:"
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 are a low-discrepancy sequence, even on periodic input


@dataclass
class PeriodSummary:
    """The row count of a non-empty period, and its first row, for error messages."""

    source_name: str
    row_index: int  # of the first row, within its source
    raw_time: object  # of the first row, unparsed
    row_count: int


@dataclass(frozen=True)
class PartitionedChunk:
    table: DictionaryTable  # feature and metadata columns, stably sorted by period
    periods: dict[int, PeriodSummary]  # by period number, in ascending order
    early_label_count: int = 0  # label times that preceded their row's time

    def iter_partitions(self) -> Iterator[tuple[int, DictionaryTable]]:
        """Yield (period number, rows) in ascending order."""
        offset = 0
        for period_number, period in self.periods.items():
            is_whole = period.row_count == len(self.table)
            rows = slice(offset, offset + period.row_count)
            yield period_number, self.table if is_whole else self.table.select_rows(rows)
            offset += period.row_count

    def sample_rows(self, fraction: float, previous_row_counts: list[int]) -> "PartitionedChunk":
        """Keep `fraction` of the rows, chosen by their index within their period.

        A file that holds one period therefore gives the same sample as the whole log does.

        Args:
            previous_row_counts: For each period, the number of its rows in earlier chunks.
        """
        row_counts = np.array([period.row_count for period in self.periods.values()])
        offsets = np.cumsum(row_counts) - row_counts
        indices_in_period = np.arange(len(self.table)) + np.repeat(previous_row_counts - offsets, row_counts)
        is_kept = indices_in_period * _GOLDEN_RATIO % 1 < fraction
        kept_counts = dict(zip(self.periods, np.add.reduceat(is_kept, offsets, dtype=np.int64).tolist(), strict=True))
        periods = {number: replace(period, row_count=kept_counts[number]) for number, period in self.periods.items()}
        return PartitionedChunk(DictionaryTable.concatenate([self.table.select_rows(np.flatnonzero(is_kept))]), periods)


def partition_chunk(
    chunk: SourceChunk, assignment: PeriodAssignment, labels: ChunkLabels, first_row_index: int, settings: Settings
) -> PartitionedChunk:
    """Pack a chunk. `first_row_index` is the index of its first row in the whole input."""
    metadata = {
        LABEL: labels.labels,
        WEIGHT: parse_sample_weights(chunk, labels.labels, settings),
        FRACTION: pl.Series(assignment.period_fraction),
        ROW_INDEX: pl.int_range(first_row_index, first_row_index + len(chunk.table), eager=True),
        BASELINE: parse_baseline(chunk, settings.baseline) if settings.baseline else None,
        TIMESTAMP: pl.Series(assignment.times) if settings.label_time else None,
        LABEL_TIMESTAMP: pl.Series(labels.label_timestamps) if settings.label_time else None,
        ROW_ID: pl.Series(hash_row_ids(chunk, settings.row_id)) if settings.row_id else None,
        POSITIVES: labels.positive_counts,
        IMPRESSIONS: labels.impression_counts,
    }
    for name in _list_segment_columns(settings):
        text = remove_name(chunk.get_scalar_column(name, "group" if name == settings.group else "slice")).cast(
            pl.String
        )
        metadata[_SEGMENT_PREFIX + name] = text.str.strip_chars().str.replace(r"^(-?\d+)\.0+$", "$1").replace("", None)
    features = select_features(chunk, settings, assignment.timestamps)
    columns = _encode_features(chunk, features, settings, assignment.period_numbers)
    columns |= {name: DictionaryColumn(values.alias(name)) for name, values in metadata.items() if values is not None}
    table = DictionaryTable(columns, len(chunk.table))

    period_numbers, order = assignment.period_numbers, np.arange(len(table))
    if (period_numbers[1:] < period_numbers[:-1]).any():
        order = np.argsort(period_numbers, kind="stable")
        table, period_numbers = table.select_rows(order), period_numbers[order]
    offsets = np.append(0, np.flatnonzero(period_numbers[1:] != period_numbers[:-1]) + 1)
    first_rows = order[offsets]
    raw_times = remove_name(assignment.raw_times).gather(first_rows).to_list()
    row_counts = np.diff(offsets, append=len(table)).tolist()
    periods = {
        int(period_numbers[offset]): PeriodSummary(chunk.source_name, chunk.row_offset + row, raw_time, row_count)
        for offset, row, raw_time, row_count in zip(offsets, first_rows.tolist(), raw_times, row_counts, strict=True)
    }
    return PartitionedChunk(table, periods, labels.early_count)


def _encode_features(
    chunk: SourceChunk, features: pl.DataFrame, settings: Settings, period_numbers: Int64Array
) -> dict[str, DictionaryColumn]:
    """Encode, check and canonicalize the features. Most columns pass on their distinct values alone."""
    columns = DictionaryTable.encode(features).columns
    distinct_values = [column.values for column in columns.values()]
    may_be_too_large = [each.estimated_size() > MAX_CELL_BYTES or each.dtype == pl.List for each in distinct_values]
    check_cell_sizes(chunk, pl.DataFrame(list(compress(features, may_be_too_large))))
    converted = pl.DataFrame(convert_columns(features, settings, period_numbers, distinct_values))
    return columns | DictionaryTable.encode(converted).columns


def unpack_period(period_number: int, table: DictionaryTable, settings: LogSettings) -> RawPeriod:
    columns = {name: column.decode() for name, column in table.columns.items() if name != name.lower()}
    features = table.select_columns([name for name in table.columns if name not in columns])
    labels, fractions, indices = (columns.pop(name).to_numpy(writable=True) for name in (LABEL, FRACTION, ROW_INDEX))
    weights, baseline = columns.pop(WEIGHT, None), columns.pop(BASELINE, None)
    timestamps, label_timestamps, row_ids = (
        columns.pop(name).to_numpy(writable=True) if name in columns else None
        for name in (TIMESTAMP, LABEL_TIMESTAMP, ROW_ID)
    )
    segments = [columns.pop(_SEGMENT_PREFIX + name).alias(name) for name in _list_segment_columns(settings)]
    return RawPeriod(
        period_number=period_number,
        features=features,
        labels=labels,
        # A Vowpal Wabbit row without an importance weight is null.
        sample_weights=None if weights is None else weights.fill_null(1).to_numpy(writable=True),
        period_fraction=fractions,
        row_indices=indices,
        baseline=None if baseline is None else baseline.to_numpy(writable=True),
        segments=create_frame(segments, len(table)),
        timestamps=timestamps,
        label_timestamps=label_timestamps,
        row_ids=row_ids,
    )


def _list_segment_columns(settings: LogSettings) -> list[str]:
    return list(dict.fromkeys(filter(None, (settings.group, *settings.slice))))
