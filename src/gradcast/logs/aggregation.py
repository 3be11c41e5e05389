"""Expands aggregated rows, which count positives and impressions, into the single rows that they stand for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from gradcast.config import LogSettings
from gradcast.errors import InputError
from gradcast.logs import limits
from gradcast.logs.dictionary import DictionaryTable
from gradcast.logs.partitioning import IMPRESSIONS, LABEL, POSITIVES, WEIGHT, PartitionedChunk
from gradcast.logs.readers.arrow import get_chunk_row_count
from gradcast.native.types import Float64Array, Int64Array


class RowExpander:
    """Expands the chunks of one log, in bounded memory, and refuses counts whose rows would not fit in it."""

    def __init__(self, settings: LogSettings) -> None:
        self._settings = settings
        self._added_row_counts: Counter[int] = Counter()  # by period number

    def expand_chunk(self, chunk: PartitionedChunk) -> Iterator[PartitionedChunk]:
        """Yield the single rows in order. Each has the row index of its aggregated row, whose positives come first."""
        table = chunk.table.decode()
        positives, impressions = (table.get_column(name).to_numpy() for name in (POSITIVES, IMPRESSIONS))
        counts = np.column_stack([positives, impressions - positives]).ravel()  # (2 × row_count,)
        repeats = np.minimum(counts, min(self._settings.max_repeats or limits.MAX_IMPRESSIONS, limits.MAX_IMPRESSIONS))
        row_counts = np.array([period.row_count for period in chunk.periods.values()])
        last_indices = 2 * np.cumsum(row_counts) - 1  # of each period, in `repeats`
        self._check_size(chunk, np.add.reduceat(repeats, last_indices + 1 - 2 * row_counts, dtype=np.float64))
        table = table.drop(POSITIVES, IMPRESSIONS)
        weights = self._compute_weights(table, counts, repeats)
        stops = np.cumsum(repeats)
        step = get_chunk_row_count(table.width)
        for start in range(0, int(stops[-1]), step):
            stop = min(start + step, int(stops[-1]))
            indices = np.repeat(np.arange(len(stops)), np.diff(stops.clip(start, stop), prepend=start))
            rows = table[indices // 2].with_columns(pl.Series(LABEL, 1 - indices % 2, pl.Float32))
            if weights is not None:
                rows = rows.with_columns(pl.Series(WEIGHT, weights[indices], pl.Float32))
            period_row_counts = np.diff(stops[last_indices].clip(start, stop), prepend=start).tolist()
            periods = {
                number: replace(period, row_count=row_count)
                for (number, period), row_count in zip(chunk.periods.items(), period_row_counts, strict=True)
                if row_count
            }
            yield PartitionedChunk(DictionaryTable.encode(rows), periods)

    def _compute_weights(self, table: pl.DataFrame, counts: Int64Array, repeats: Int64Array) -> Float64Array | None:
        """Return the weight of each row's positives and negatives, in the order of `counts`."""
        if WEIGHT not in table and not self._settings.max_repeats:
            return None
        weights = table.get_column(WEIGHT).to_numpy() if WEIGHT in table else np.ones(len(table))
        return np.outer(weights, [1, 1 / self._settings.negative_rate]).ravel() * (counts / np.maximum(repeats, 1))

    def _check_size(self, chunk: PartitionedChunk, expanded_counts: Float64Array) -> None:
        """Raise an InputError if the rows that expansion adds exceed a limit, in one period or in the whole log."""
        period_limit = limits.MAX_EXPANDED_CELLS // len(chunk.table.columns) / self._settings.sample
        total = self._added_row_counts.total()
        for (number, period), expanded_count in zip(chunk.periods.items(), expanded_counts, strict=True):
            added_count = max(int(expanded_count) - 2 * period.row_count, 0)
            self._added_row_counts[number] += added_count
            total += added_count
            if self._added_row_counts[number] > period_limit:
                problem = f"the period of row {period.row_index + 1:,} to over {period_limit:,.0f} rows"
            elif total > limits.MAX_EXPANDED_ROWS:
                problem = f"the log to over {limits.MAX_EXPANDED_ROWS:,} rows"
            else:
                continue
            advice = "a lower --max-repeats" if self._settings.max_repeats else "--max-repeats, such as 100"
            raise InputError(
                f'{period.source_name}: the counts in "{self._settings.impressions}" expand {problem}; '
                f"set {advice}, to replace further repeats of a row by weights"
            )
