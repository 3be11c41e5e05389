"""Row hashes that identify a period's content independently of row order, column order and file format."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched
from typing import Self

import numpy as np
import polars as pl

from gradcast.features.row_hashing import COLUMNS_PER_PASS, hash_rows
from gradcast.features.string_hashing import MISSING_TOKEN
from gradcast.features.tokenizer import tokenize_column
from gradcast.logs import RawPeriod
from gradcast.logs.codes import Codes
from gradcast.logs.dictionary import DictionaryColumn
from gradcast.logs.threads import map_slices
from gradcast.native import kernel_no_alloc
from gradcast.native.hashing import derive_seed, mix64
from gradcast.native.types import BoolArray, IndexArray, Int64Array, UInt64Array

_NO_SALT = np.uint64(0)


@dataclass(frozen=True)
class Fingerprint:
    """Hashes of a period's rows. A null adds nothing to a hash, so an absent column equals an all-null one.

    With --label-time no hash covers the labels, which go on changing after a period is learned.
    """

    impression_hashes: UInt64Array  # (row_count,) of the time, the row id and the features
    feature_hashes: UInt64Array  # (row_count,) of the features alone
    row_hashes: UInt64Array  # (row_count,) of the time, the features, the label and the sample weight
    non_null_counts: dict[str, int]  # by column name, sorted; all-null columns are omitted

    @classmethod
    def from_period(
        cls,
        raw: RawPeriod,
        columns: tuple[str, ...] | None = None,
        on_column: Callable[[DictionaryColumn, UInt64Array], None] | None = None,
    ) -> Self:
        """Hash the rows of `raw`.

        Args:
            columns: The feature columns to use; all by default.
            on_column: Called with each column and the word of each of its values, possibly on several threads.
        """
        counts: dict[str, int] = {}

        def hash_column(column: DictionaryColumn) -> tuple[UInt64Array, Codes | None]:
            name, words = column.values.name, _encode_values(column.values, column.counts)
            if on_column:
                on_column(column, words)
            hashes = np.zeros_like(words)
            counts[name] = _accumulate_hashes(hashes, words, derive_seed("column", name))
            if column.counts is not None:
                counts[name] = len(column) - int(column.counts[words == MISSING_TOKEN].sum())
            return hashes, column.codes

        names = [name for name in raw.features.columns if len(raw) and (columns is None or name in columns)]
        batches = map(raw.features.select_columns, batched(names, COLUMNS_PER_PASS))
        hashed_columns = (hashed for batch in batches for hashed in batch.map_columns(hash_column))
        feature_hashes = hash_rows(hashed_columns, len(raw), is_chained=False)
        impression_hashes = feature_hashes + _to_float32_bits(raw.period_fraction)
        if raw.row_ids is not None:
            impression_hashes += raw.row_ids
        sample_weights = np.ones_like(raw.labels) if raw.sample_weights is None else raw.sample_weights
        outcome_words = _to_float32_bits(sample_weights) << np.uint64(1) | find_final_positives(raw)
        _accumulate_hashes(outcome_words, impression_hashes, _NO_SALT)
        non_null_counts = {name: count for name, count in sorted(counts.items()) if count}
        return cls(impression_hashes, feature_hashes, _hash_words(outcome_words), non_null_counts)

    @property
    def digest(self) -> int:
        """The sum of the row hashes modulo 2⁶⁴: the digest of a concatenation is the sum of its parts' digests."""
        return int(self.row_hashes.sum())


def find_final_positives(raw: RawPeriod) -> BoolArray:
    """Return the labels that are part of each row's identity: none, if labels arrive late."""
    return raw.labels > 0 if raw.label_timestamps is None else np.zeros(len(raw), bool)


def hash_pairs(hashes: UInt64Array, timestamps: Int64Array) -> UInt64Array:
    return _hash_words(hashes + _hash_words(timestamps.astype(np.uint64)))


def _to_float32_bits(values: np.ndarray) -> UInt64Array:
    return values.astype(np.float32).view(np.uint32).astype(np.uint64)


def _encode_values(column: pl.Series, counts: IndexArray | None = None) -> UInt64Array:
    """Return a 64-bit word per value. Non-integers are rounded to float32, so their precision in text is irrelevant."""
    if column.dtype.is_float():
        numbers = column.cast(pl.Float64).to_numpy()
        is_integer = (np.rint(numbers) == numbers) & (np.abs(numbers) < 2.0**63)
        integer_words = np.where(is_integer, numbers, 0).astype(np.int64).view(np.uint64)
        float_words = _to_float32_bits(column.cast(pl.Float32).to_numpy()) << np.uint64(31)
        return np.where(is_integer, integer_words, np.where(np.isnan(numbers), MISSING_TOKEN, float_words))
    if isinstance(column.dtype, pl.List):
        return np.concatenate(map_slices(_encode_lists, column))
    tokenized = tokenize_column(column, "id", use_paper_buckets=False, counts=counts)
    if tokenized.inferred_kind == "quantity":
        numeric_words = _encode_values(column.cast(pl.Float64, strict=False))
        return np.where(numeric_words == MISSING_TOKEN, tokenized.tokens, numeric_words)
    return tokenized.tokens


def _encode_lists(column: pl.Series) -> UInt64Array:
    tokenized = tokenize_column(column, "id", use_paper_buckets=False)
    assert tokenized.lengths is not None and tokenized.per_sample_weights is not None
    weighted_hashes = _hash_words(tokenized.tokens) * _to_float32_bits(tokenized.per_sample_weights)
    bag_words = np.add.reduceat(weighted_hashes, np.cumsum(tokenized.lengths) - tokenized.lengths)
    return np.where(bag_words == 0, MISSING_TOKEN, bag_words)


def _hash_words(words: UInt64Array) -> UInt64Array:
    hashes = np.zeros_like(words)
    _accumulate_hashes(hashes, words, _NO_SALT)
    return hashes


@kernel_no_alloc
def _accumulate_hashes(hashes: UInt64Array, words: UInt64Array, salt: np.uint64) -> int:
    """Add the salted hash of each non-missing word to `hashes`, and return the number of such words."""
    non_null_count = 0
    for row in range(len(hashes)):
        if words[row] != MISSING_TOKEN:
            hashes[row] += mix64(words[row] ^ salt)
            non_null_count += 1
    return non_null_count
