"""The files under `labels/`: the feed's conversions, and the label times that restatements gave to each period.

They belong to no version, so a replay or a rollback loses none. A file's name ends with the hash of its content.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from gradcast.errors import InputError
from gradcast.logs import NO_LABEL_TIME, RawPeriod
from gradcast.native.types import BoolArray, Int64Array, UInt64Array
from gradcast.persistence.state_file import StateDict
from gradcast.store.directory import ModelDirectory, Transaction
from gradcast.store.fingerprint import Fingerprint, hash_pairs

FEED_KEY = "feed"  # the key of any other file is its period number
_PREFIX = "labels/"


@dataclass(frozen=True)
class PeriodLabels:
    """The positives of one period. The field names are the stored keys."""

    row_hashes: UInt64Array  # (positive_count,) `Fingerprint.row_hashes`; identical rows are interchangeable
    label_timestamps: Int64Array  # (positive_count,)

    @classmethod
    def from_period(cls, raw: RawPeriod, row_hashes: UInt64Array | None = None) -> Self:
        """Collect the positives of `raw`, in a canonical order. `row_hashes` saves hashing its rows again."""
        assert raw.label_timestamps is not None
        row_hashes = Fingerprint.from_period(raw).row_hashes if row_hashes is None else row_hashes
        return cls(row_hashes, raw.label_timestamps).select(raw.label_timestamps != NO_LABEL_TIME)

    def __len__(self) -> int:
        return len(self.row_hashes)

    def select(self, mask: BoolArray) -> Self:
        """Return the entries in `mask`, sorted by label time and row hash."""
        row_hashes, label_timestamps = self.row_hashes[mask], self.label_timestamps[mask]
        order = np.lexsort((row_hashes, label_timestamps))
        return type(self)(row_hashes[order], label_timestamps[order])

    @property
    def entry_hashes(self) -> UInt64Array:
        return hash_pairs(self.row_hashes, self.label_timestamps)

    @property
    def digest(self) -> int:
        return int(self.entry_hashes.sum())


@dataclass(frozen=True)
class StoredFeed:
    """The distinct conversions of all feeds, sorted by row id and label time. The field names are the stored keys."""

    row_ids: UInt64Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    label_timestamps: Int64Array = field(default_factory=lambda: np.zeros(0, np.int64))
    states: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))  # each a `MatchState`
    # The digest of the file or table that first delivered each conversion, and those of the latest that were passed.
    source_digests: UInt64Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    delivered_digests: UInt64Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    # Conversions that no stored row can have are only counted. Each row is a label period, then a count per state.
    expired_counts: Int64Array = field(default_factory=lambda: np.zeros((0, 4), np.int64))


def list_label_files(directory: ModelDirectory) -> dict[str, str]:
    """Return the file name for each key."""
    names = (name for name in directory.catalog.checksums if name.startswith(_PREFIX))
    return {name.removeprefix(_PREFIX).partition("_")[0]: name for name in names}


def read_label_file(directory: ModelDirectory, key: str | int) -> StateDict | None:
    """Return the content of the file for `key`, or None if there is none. Raise an InputError if it is damaged."""
    if (name := list_label_files(directory).get(str(key))) is None:
        return None
    if (state := directory.read_file(name)) is None:
        subject = "every recent feed" if key == FEED_KEY else "that period's rows"
        advice = f"restore it from a backup, or delete it and pass {subject} again"
        raise InputError(f"{directory.path / name} is damaged or missing; {advice}")
    return state


def unlist_if_missing(transaction: Transaction, key: str | int) -> None:
    """Remove a deleted file from the catalog, because its content is being delivered again."""
    if (name := list_label_files(transaction).get(str(key))) and not (transaction.path / name).exists():
        del transaction.catalog.checksums[name]


def write_label_file(transaction: Transaction, key: str | int, content: PeriodLabels | StoredFeed) -> None:
    """Replace the file for `key`, unless it has this content."""
    hasher = xxhash.xxh3_64()
    for array in vars(content).values():
        hasher.update(array.tobytes())
    name = f"{_PREFIX}{key}_{hasher.hexdigest()}.safetensors"
    if (previous_name := list_label_files(transaction).get(str(key))) != name:
        transaction.write_file(name, vars(content))
        transaction.catalog.checksums.pop(previous_name or "", None)


def is_label_file_needed(name: str, period_numbers: set[int]) -> bool:
    """Return whether `name` is the feed, or holds the labels of one of the periods."""
    key = name.removeprefix(_PREFIX).partition("_")[0]
    return name.startswith(_PREFIX) and (key == FEED_KEY or int(key) in period_numbers)
