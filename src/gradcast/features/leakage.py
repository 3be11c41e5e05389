"""Statistical tests for columns that must not be features: target leakage, and values unique to each row."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

import numpy as np
import polars as pl

from gradcast.errors import InputError
from gradcast.features.column_values import ColumnValues, read_columns, select_evenly
from gradcast.features.string_hashing import MISSING_TOKEN
from gradcast.logs.dictionary import DictionaryTable
from gradcast.logs.period import RawPeriod
from gradcast.native import kernel
from gradcast.native.hashing import mix64
from gradcast.native.types import Float64Array, UInt64Array

# A column leaks if it explains this share of the labels' entropy. With balanced classes, a binary column that equals
# the label in 80%, 90% or 95% of the rows explains 28%, 53% or 71%.
_MIN_EXPLAINED_SHARE = 0.6
_MARGIN_Z_SCORE = 2.5  # the explained entropy, in nats, has a standard deviation below √(total entropy)
_MIN_SCREENING_SHARE = 0.35  # a column that explains less in a sample is not evaluated on all rows
_MAX_POOL_ENTROPY = 500  # nats; a pool is tested and emptied at about 720 balanced rows, or 70 positives at 0.25%
_MAX_ROWS_PER_CLASS = 1024
_MIN_TOKEN_COUNT = 5
_MIN_TOKEN_SHARE = 0.01
_EDGE_QUANTILES = np.array([0, 0.002, 0.01, 0.03, 0.1, 0.5, 0.9, 0.97, 0.99, 0.998, 1])
_MIN_EVENT_COUNT = 5  # distinct row times, below which a period's known positives may be a few orders' lines
_DATE_PATTERN = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d"

_MAX_SAMPLE_ROWS = 20_000
_MIN_UNIQUENESS_ROWS = 100
_SKETCH_SIZE = 4096


class TargetLeakageError(InputError):
    """A column that predicts the label too well to have been known before it."""

    def __init__(self, message: str, column_name: str = "") -> None:
        super().__init__(message)
        self.column_name = column_name


class LeakageMonitorState(TypedDict):
    columns: list[str]
    classes: list[dict[str, Any]]  # the attributes of each `_ClassSample`
    suspects: list[str]


@dataclass(frozen=True)
class _ClassSample:
    """Each column's values in the rows of one class. Tokens and numbers are sampled separately, so not aligned."""

    row_count: int  # of the rows that the sample represents
    tokens: UInt64Array  # (column_count, sample_size)
    numbers: Float64Array  # (column_count, sample_size)


@dataclass(frozen=True)
class LeakageMonitor:
    """Tests every period for target leakage, and pools the periods that are too small for a sensitive test."""

    column_names: tuple[str, ...] = ()
    pool: tuple[_ClassSample, ...] = ()  # the negative and the positive rows, or nothing
    suspect_names: tuple[str, ...] = ()  # with label times: the columns that failed the last test

    def with_period(self, raw_period: RawPeriod, keep: Collection[str]) -> Self:
        """Test the period's columns, other than `keep`, and return the monitor for the next period.

        Raises:
            TargetLeakageError: A column leaks the label, in this period or in the pool that it completes.
                With label times it must fail two consecutive tests, because the positives that are known early may
                all be one event, such as a cancelled order; and the second period must not have only a few events.
        """
        suspect_names: list[str] = []
        while True:
            try:
                monitor = self._test_period(raw_period, {*keep, *suspect_names})
                break
            except TargetLeakageError as error:
                if raw_period.label_timestamps is None:
                    raise
                if error.column_name in self.suspect_names and not _has_few_events(raw_period):
                    raise
                suspect_names.append(error.column_name)
        if suspect_names:
            return type(self)(suspect_names=tuple(suspect_names))
        if not self.suspect_names:
            return monitor
        positive_count = int(np.count_nonzero(raw_period.labels))
        row_counts = [len(raw_period) - positive_count, positive_count]
        is_tested = all(row_counts) and (not monitor.pool or _compute_threshold(row_counts) < 1)
        return replace(monitor, suspect_names=() if is_tested else self.suspect_names)

    def _test_period(self, raw_period: RawPeriod, keep: Collection[str]) -> Self:
        class_indices = [np.flatnonzero(raw_period.labels <= 0), np.flatnonzero(raw_period.labels > 0)]
        row_counts = [len(indices) for indices in class_indices]
        names = sorted(name for name in raw_period.features.columns if name not in keep)
        if not names or not all(row_counts):  # a single-class period would make every change over time look like a leak
            return self
        if _compute_entropy(*row_counts) >= _MAX_POOL_ENTROPY:
            _check_large_period(raw_period.features.select_columns(names), class_indices)
            return type(self)()
        samples = _sample_small_period([raw_period.features.columns[name].decode() for name in names], class_indices)
        _check_samples(names, samples)
        if self.pool:
            pool_indices = {name: index for index, name in enumerate(self.column_names)}
            column_indices = np.array([pool_indices.get(name, -1) for name in names])
            samples = tuple(_merge_samples(*pair, column_indices) for pair in zip(self.pool, samples, strict=True))
            if _compute_entropy(*(sample.row_count for sample in samples)) >= _MAX_POOL_ENTROPY:
                _check_samples(names, samples)
                return type(self)()
        return type(self)(tuple(names), samples)

    def state_dict(self) -> LeakageMonitorState:
        classes = [dict(vars(sample)) for sample in self.pool]
        return {"columns": list(self.column_names), "classes": classes, "suspects": list(self.suspect_names)}

    @classmethod
    def from_state_dict(cls, state: LeakageMonitorState) -> Self:
        pool = tuple(_ClassSample(**sample) for sample in state["classes"])
        return cls(tuple(state["columns"]), pool, tuple(state["suspects"]))


def _has_few_events(raw_period: RawPeriod) -> bool:
    """Return whether the positives share a few of the period's many row times, as the lines of a few orders do."""
    assert raw_period.timestamps is not None
    event_count = len(np.unique(raw_period.timestamps[raw_period.labels > 0]))
    return event_count < _MIN_EVENT_COUNT and 2 * event_count < len(np.unique(raw_period.timestamps))


def _read_values(column: pl.Series) -> ColumnValues:
    """Also read the digits of a date in text as a number: those of one period then form a range, in any format."""
    values = ColumnValues.from_column(column)
    column = column.alias("")  # Polars reads a name such as "^a.*$" as a pattern
    if column.dtype == pl.String and (is_date := column.str.contains(_DATE_PATTERN)).any():
        numbers = ("0." + column.str.replace_all(r"[^0-9]", "")).cast(pl.Float64, strict=False).to_numpy()
        return ColumnValues(values.tokens, np.where(is_date.fill_null(False).to_numpy(), numbers, values.numbers))
    return values


def _split_values(values: ColumnValues, class_indices: list[np.ndarray]) -> list[ColumnValues]:
    return [ColumnValues(values.tokens[indices], values.numbers[indices]) for indices in class_indices]


def _check_large_period(table: DictionaryTable, class_indices: list[np.ndarray]) -> None:
    """Screen the columns on a sample, and decide on all rows, so that the row order does not affect the result."""
    row_counts = [len(indices) for indices in class_indices]
    negative_indices, positive_indices = (select_evenly(indices, _MAX_ROWS_PER_CLASS) for indices in class_indices)
    sample_rows = np.concatenate([negative_indices, positive_indices])
    sample_indices = np.split(np.arange(len(sample_rows)), [len(negative_indices)])
    samples = read_columns(table.select_rows(sample_rows).decode().get_columns(), _read_values)
    for (name, column), sample in zip(table.columns.items(), samples, strict=True):
        if _compute_explained_share(_split_values(sample, sample_indices), row_counts) > _MIN_SCREENING_SHARE:
            tokens, numbers = _read_values(column.values)
            values = ColumnValues(column.expand_to_rows(tokens), column.expand_to_rows(numbers))
            _check_column(name, _split_values(values, class_indices), row_counts)


def _sample_small_period(columns: list[pl.Series], class_indices: list[np.ndarray]) -> tuple[_ClassSample, ...]:
    """Sample the sorted values, which do not depend on the row order."""
    tokens: list[list[UInt64Array]] = [[], []]
    numbers: list[list[Float64Array]] = [[], []]
    for column_values in read_columns(columns, _read_values):
        for label, values in enumerate(_split_values(column_values, class_indices)):
            tokens[label].append(select_evenly(np.sort(values.tokens), _MAX_ROWS_PER_CLASS))
            numbers[label].append(select_evenly(np.sort(values.numbers), _MAX_ROWS_PER_CLASS))
    return tuple(
        _ClassSample(len(indices), np.array(tokens[label]), np.array(numbers[label]))
        for label, indices in enumerate(class_indices)
    )


def _merge_samples(pool: _ClassSample, new: _ClassSample, column_indices: np.ndarray) -> _ClassSample:
    """Combine two samples in proportion to their rows. Column i of `new` is `column_indices[i]` of `pool`, or -1."""
    row_count = pool.row_count + new.row_count
    sample_size = min(row_count, _MAX_ROWS_PER_CLASS)
    new_size = round(sample_size * new.row_count / row_count)

    def merge_arrays(pool_values: np.ndarray, new_values: np.ndarray, missing_value: Any) -> np.ndarray:
        aligned = np.where(column_indices[:, None] < 0, missing_value, pool_values[column_indices])
        parts = [select_evenly(aligned.T, sample_size - new_size), select_evenly(new_values.T, new_size)]
        return np.concatenate(parts).T

    tokens = merge_arrays(pool.tokens, new.tokens, MISSING_TOKEN)
    return _ClassSample(row_count, tokens, merge_arrays(pool.numbers, new.numbers, np.nan))


def _check_samples(names: list[str], samples: tuple[_ClassSample, ...]) -> None:
    row_counts = [sample.row_count for sample in samples]
    if _compute_threshold(row_counts) < 1:
        for index, name in enumerate(names):
            values = [ColumnValues(sample.tokens[index], sample.numbers[index]) for sample in samples]
            _check_column(name, values, row_counts)


def _check_column(name: str, class_values: list[ColumnValues], row_counts: list[int]) -> None:
    if (share := _compute_explained_share(class_values, row_counts)) > _compute_threshold(row_counts):
        negative_rate, positive_rate = (np.mean(values.tokens != MISSING_TOKEN) for values in class_values)
        advice = f'. If it is the time at which a positive became known, pass --label-time "{name}" and --label-window'
        raise TargetLeakageError(
            f'column "{name}" has target leakage: its value alone explains {share:.0%} of the label entropy in '
            f'{sum(row_counts):,} rows. If it is recorded after the outcome, pass --ignore "{name}" or correct the '
            f'rows; if it is known at prediction time, pass --keep "{name}"'
            + (advice if negative_rate < 0.5 < positive_rate else ""),
            name,
        )


def _compute_threshold(row_counts: list[int]) -> float:
    """Return the explained share that exceeds _MIN_EXPLAINED_SHARE by more than the sampling error."""
    return _MIN_EXPLAINED_SHARE + _MARGIN_Z_SCORE / math.sqrt(_compute_entropy(*row_counts))


def _compute_entropy(first_counts: Any, second_counts: Any) -> Any:
    """Return the total label entropy, in nats, of each group that has these numbers of rows of the two classes."""
    from scipy.special import xlogy  # slow to import, and scoring does not need it

    totals = first_counts + second_counts
    return xlogy(totals, totals) - xlogy(first_counts, first_counts) - xlogy(second_counts, second_counts)


def _compute_explained_share(class_values: list[ColumnValues], row_counts: list[int]) -> float:
    """Return the share of the label entropy that a column explains, as categories or as a range of numbers.

    Args:
        class_values: The column's values in a sample of the negative rows, and in one of the positive rows.
        row_counts: The number of rows that each sample represents.
    """
    order = slice(None, None, 1 if row_counts[0] >= row_counts[1] else -1)
    majority, minority = class_values[order]
    majority_count, minority_count = row_counts[order]
    majority_weight, minority_weight = majority_count / len(majority.tokens), minority_count / len(minority.tokens)
    residual_entropy = min(
        _compute_entropy(majority_weight * majority_counts, minority_weight * minority_counts).sum(axis=0).min()
        for majority_counts, minority_counts in (
            _count_by_category(majority.tokens, minority.tokens),
            _count_by_range(majority.numbers, minority.numbers),
        )
    )
    return float(1 - residual_entropy / _compute_entropy(*row_counts))


def _count_by_category(majority: UInt64Array, minority: UInt64Array) -> list[np.ndarray]:
    """Return each class's (group_count,) rows per category, with the infrequent ones in one group.

    The categories are the missing value, the majority class's frequent values and the minority class's mode. So a
    value that is set only in one class is detected, but an id whose few rows share a label is not.
    """
    majority, minority = np.sort(majority), np.sort(minority)
    min_count = max(_MIN_TOKEN_COUNT, int(_MIN_TOKEN_SHARE * len(majority)))
    run_ends = majority[min_count - 1 :]
    frequent = run_ends[run_ends == majority[: len(run_ends)]]
    minority_mode = minority[len(minority) // 2]  # if any value has more than half of the rows
    categories = np.unique(np.concatenate([frequent, [MISSING_TOKEN, minority_mode]]))
    class_counts = []
    for tokens in (majority, minority):
        counts = tokens.searchsorted(categories, "right") - tokens.searchsorted(categories)
        class_counts.append(np.append(counts, len(tokens) - counts.sum()))
    return class_counts


def _count_by_range(majority: Float64Array, minority: Float64Array) -> list[np.ndarray]:
    """Return each class's (3, range_count) rows inside each candidate range, outside it, and without a number."""
    class_numbers = [np.sort(numbers[~np.isnan(numbers)]) for numbers in (majority, minority)]
    if not all(map(len, class_numbers)):  # any range that holds all numbers is then optimal
        edges = np.array([-np.inf, np.inf])
    else:
        edges = np.concatenate([each[(_EDGE_QUANTILES * (len(each) - 1)).astype(int)] for each in class_numbers])
    class_counts = []
    for numbers, row_count in zip(class_numbers, (len(majority), len(minority)), strict=True):
        inside = np.maximum(numbers.searchsorted(edges, "right") - numbers.searchsorted(edges)[:, None], 0).ravel()
        class_counts.append(np.array([inside, len(numbers) - inside, np.full_like(inside, row_count - len(numbers))]))
    return class_counts


def is_unique_per_row(tokens: UInt64Array) -> bool:
    """Return whether a column is like a request id. The subsample rejects most columns without a full sort."""
    return len(tokens) >= _MIN_UNIQUENESS_ROWS and _are_distinct(_subsample_rows(tokens)) and _are_distinct(tokens)


def update_unique_sketch(sketch: UInt64Array, tokens: UInt64Array) -> UInt64Array | None:
    """Return a unique column's sketch with `tokens` added, or None if its values have started to repeat.

    The sketch is bottom-k: the smallest hashes so far, which are a uniform sample of the distinct values.
    """
    hashes = _hash_in_place(tokens[tokens != MISSING_TOKEN])
    if len(sketch) == _SKETCH_SIZE:
        hashes = hashes[hashes <= sketch[-1]]
    merged = np.unique(np.concatenate([sketch, hashes]))
    repeat_count = len(sketch) + len(hashes) - len(merged)
    return None if repeat_count > max(1, len(hashes) // 50) else merged[:_SKETCH_SIZE]


def _subsample_rows(values: np.ndarray) -> np.ndarray:
    return values[:: 1 + len(values) // _MAX_SAMPLE_ROWS]


def _are_distinct(tokens: UInt64Array) -> bool:
    """Allow 1% duplicates, because a log may contain a row twice."""
    sorted_tokens = np.sort(tokens)
    return 100 * int((sorted_tokens[1:] == sorted_tokens[:-1]).sum()) <= len(tokens)


@kernel
def _hash_in_place(tokens: UInt64Array) -> UInt64Array:
    for index in range(len(tokens)):
        tokens[index] = mix64(tokens[index])
    return tokens
