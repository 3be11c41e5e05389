"""A bounded summary of a period's raw rows, independent of their order and file format, to compare periods with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import safetensors.numpy
from numpy.typing import NDArray

from gradcast.features.column_values import read_columns, select_evenly
from gradcast.features.row_hashing import argsort_hashes
from gradcast.features.string_hashing import MISSING_TOKEN
from gradcast.features.vectors import project_vectors
from gradcast.logs import RawPeriod
from gradcast.logs.codes import NO_COUNTS
from gradcast.logs.dictionary import DictionaryColumn
from gradcast.native import kernel
from gradcast.native.hashing import mix64
from gradcast.native.types import Float32Array, Float64Array, IndexArray, UInt64Array
from gradcast.store.fingerprint import Fingerprint, find_final_positives

MAX_SAMPLE_ROWS = 2048
QUANTILE_COUNT = 32
_MAX_DISTINCT_VALUES = 256
_SLOT_COUNT = 4 * _MAX_DISTINCT_VALUES  # a power of two
_MAX_HASH = 2**32 - 1
_MAGNITUDE_QUANTILES = np.array([0.1, 0.5, 0.9])
_MIN_MAGNITUDE_COUNT = 20


class DistinctSample(NamedTuple):
    """All distinct values whose hash is at most `max_hash`. A value that two periods share is in both or in neither."""

    hashes: NDArray[np.uint32]  # sorted
    counts: NDArray[np.uint32]  # the rows that have each value
    max_hash: int

    @classmethod
    def from_words(cls, words: UInt64Array, row_counts: IndexArray | None = None) -> Self:
        """Each word stands for one row, or for `row_counts` rows."""
        hashes, counts, max_hash = _sample_distinct_values(words, NO_COUNTS if row_counts is None else row_counts)
        slots = np.flatnonzero(counts)
        slots = slots[np.argsort(hashes[slots])]
        return cls(hashes[slots], counts[slots], max_hash)

    def restrict_to(self, max_hash: int) -> Self:
        size = self.hashes.searchsorted(max_hash, "right")
        return type(self)(self.hashes[:size], self.counts[:size], max_hash)


@dataclass(frozen=True, eq=False)
class ArrayRecord:
    """Base of the dataclasses whose attributes are all arrays. The attribute names are the stored keys."""

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in vars(self).items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**safetensors.numpy.load(data))


@dataclass(frozen=True, eq=False)
class PeriodSketch(ArrayRecord):
    """Per-column arrays follow `PeriodRecord.columns`. A `DistinctSample` of each column precedes one of the rows."""

    hashes: NDArray[np.uint32]  # those of all samples, concatenated
    counts: NDArray[np.uint32]
    offsets: NDArray[np.int64]  # (column_count + 2,) each sample's start in `hashes`, then the end
    max_hashes: NDArray[np.uint32]  # (column_count + 1,)
    top_shares: Float32Array  # (column_count,) share of the most frequent value among the non-null ones
    quantiles: Float32Array  # (column_count, QUANTILE_COUNT); NaN unless the column has numbers or vectors
    is_continuous: NDArray[np.bool_]  # (column_count,) whether its numbers have fractions, and so are not ids
    magnitudes: Float32Array  # (column_count + 1, 3) from `_compute_magnitudes`; the last row is the sample weights'
    duplication: NDArray[np.int64]  # (rows that occur exactly once, distinct rows, GCD of the rows' multiplicities)

    def get_sample(self, index: int) -> DistinctSample:
        """Return the distinct values of column `index` or, for the index after the last column, the distinct rows."""
        entries = slice(self.offsets[index], self.offsets[index + 1])
        return DistinctSample(self.hashes[entries], self.counts[entries], int(self.max_hashes[index]))


def summarize_period(raw: RawPeriod, names: Sequence[str] | None = None) -> tuple[Fingerprint, PeriodSketch | None]:
    """Return a period's fingerprint and, unless it is empty, its sketch. Both come from one pass over the columns.

    Args:
        raw: The period's rows.
        names: The columns to sketch, which `raw` may lack; by default those that have values, in order of name.
    """
    column_samples: dict[str, DistinctSample] = {}

    def add_column(column: DictionaryColumn, words: UInt64Array) -> None:
        column_samples[column.values.name] = DistinctSample.from_words(words, column.counts)

    fingerprint = Fingerprint.from_period(raw, on_column=add_column)
    if not len(raw):
        return fingerprint, None
    names = list(fingerprint.non_null_counts) if names is None else names
    row_sample = DistinctSample.from_words(fingerprint.feature_hashes + find_final_positives(raw))  # without the time
    empty_sample = DistinctSample.from_words(np.zeros(0, np.uint64))
    samples = [*(column_samples.get(name, empty_sample) for name in names), row_sample]
    order = argsort_hashes(fingerprint.row_hashes)
    multiplicities = _count_runs(fingerprint.row_hashes[order])
    sample_indices = np.sort(select_evenly(order, MAX_SAMPLE_ROWS))
    sampled_rows = (raw.features.select_rows(sample_indices) if len(raw) > MAX_SAMPLE_ROWS else raw.features).decode()
    absent_column = pl.Series(dtype=pl.Float64).clear(len(sample_indices))
    sampled_columns = [sampled_rows.get_column(name, default=absent_column) for name in names]
    top_shares, quantiles, is_continuous, magnitudes = [], [], [], []
    for column, (tokens, numbers) in zip(sampled_columns, read_columns(sampled_columns), strict=True):
        tokens, numbers = tokens[tokens != MISSING_TOKEN], numbers[~np.isnan(numbers)]
        numbers = numbers if 2 * len(numbers) > len(tokens) else numbers[:0]  # a text column has no statistics
        top_shares.append(_count_runs(np.sort(tokens)).max() / len(tokens) if len(tokens) else np.nan)
        quantiles.append(_compute_quantiles(project_vectors(column) if column.dtype == pl.List else numbers))
        is_continuous.append((numbers != np.rint(numbers)).any())
        magnitudes.append(_compute_magnitudes(numbers))
    weights = np.ones(len(sample_indices)) if raw.sample_weights is None else raw.sample_weights[sample_indices]
    return fingerprint, PeriodSketch(
        hashes=np.concatenate([sample.hashes for sample in samples]),
        counts=np.concatenate([sample.counts for sample in samples]),
        offsets=np.cumsum([0, *(len(sample.hashes) for sample in samples)], dtype=np.int64),
        max_hashes=np.array([sample.max_hash for sample in samples], np.uint32),
        top_shares=np.array(top_shares, np.float32),
        quantiles=np.array(quantiles, np.float32).reshape(len(names), QUANTILE_COUNT),
        is_continuous=np.array(is_continuous, bool),
        magnitudes=np.array([*magnitudes, _compute_magnitudes(weights.astype(np.float64))], np.float32),
        duplication=np.array([(multiplicities == 1).sum(), len(multiplicities), np.gcd.reduce(multiplicities)]),
    )


def _count_runs(sorted_values: UInt64Array) -> np.ndarray:
    """Return the number of occurrences of each distinct value."""
    boundaries = np.flatnonzero(np.concatenate([[True], sorted_values[1:] != sorted_values[:-1], [True]]))
    return boundaries[1:] - boundaries[:-1]


def _compute_quantiles(numbers: Float64Array) -> Float64Array:
    if not len(numbers):
        return np.full(QUANTILE_COUNT, np.nan)
    limit = np.finfo(np.float32).max
    return np.sort(numbers)[np.linspace(0, len(numbers) - 1, QUANTILE_COUNT).astype(int)].clip(-limit, limit)


def _compute_magnitudes(numbers: Float64Array) -> Float64Array:
    """Return the 10th, 50th and 90th percentile of log |x| over nonzero x. A change of unit shifts all three alike."""
    magnitudes = np.sort(np.abs(numbers[numbers != 0]))
    if len(magnitudes) < _MIN_MAGNITUDE_COUNT:
        return np.full(len(_MAGNITUDE_QUANTILES), np.nan)
    return np.log(magnitudes[(_MAGNITUDE_QUANTILES * len(magnitudes)).astype(int)])


@kernel
def _sample_distinct_values(
    words: UInt64Array, row_counts: IndexArray
) -> tuple[NDArray[np.uint32], NDArray[np.uint32], int]:
    """Return a hash table's hashes, counts and `max_hash`, which halves whenever it is full (Wegman's sampling)."""
    max_hash = _MAX_HASH
    hashes = np.zeros(_SLOT_COUNT, np.uint32)  # an open-addressing table, in which a count of 0 marks a free slot
    counts = np.zeros(_SLOT_COUNT, np.uint32)
    size = 0
    for index, word in enumerate(words):
        hash_value = np.int64(mix64(word) >> np.uint64(32))
        if hash_value > max_hash or word == MISSING_TOKEN:
            continue
        slot = hash_value & (_SLOT_COUNT - 1)
        while counts[slot] and hashes[slot] != hash_value:
            slot = (slot + 1) & (_SLOT_COUNT - 1)
        size += counts[slot] == 0
        hashes[slot] = hash_value
        counts[slot] += row_counts[index] if len(row_counts) else np.uint32(1)
        while size > _MAX_DISTINCT_VALUES:
            max_hash >>= 1
            old_hashes, old_counts = hashes.copy(), counts.copy()
            counts.fill(0)
            size = 0
            for old_slot in range(_SLOT_COUNT):
                if old_counts[old_slot] and old_hashes[old_slot] <= max_hash:
                    slot = np.int64(old_hashes[old_slot]) & (_SLOT_COUNT - 1)
                    while counts[slot]:
                        slot = (slot + 1) & (_SLOT_COUNT - 1)
                    hashes[slot] = old_hashes[old_slot]
                    counts[slot] = old_counts[old_slot]
                    size += 1
    return hashes, counts, max_hash
