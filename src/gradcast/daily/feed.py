"""The conversions that `--labels` delivered: deduplicate them, join them to rows by id, and count the outcomes."""

from enum import IntEnum

import numpy as np

from gradcast.config import LogSettings
from gradcast.logs import NO_LABEL_TIME, Calendar, RawPeriod
from gradcast.logs.label_feed import LabelFeed
from gradcast.logs.label_times import apply_label_window
from gradcast.native.types import BoolArray, Int64Array, UInt64Array
from gradcast.store.conversion_summary import ConversionCounts
from gradcast.store.conversions import StoredFeed
from gradcast.store.fingerprint import hash_pairs

MAX_SKEW_PERIODS = 1  # a conversion may be dated this many periods before its row's period, as clocks differ
_MAX_DELIVERED_DIGESTS = 10_000


class MatchState(IntEnum):
    """The best outcome that a conversion has had with any row. The values are stored."""

    NO_ROW = 0
    PAST_WINDOW = 1
    MATCHED = 2


class ConversionFeed:
    """The union of all feeds. A row's label time is the earliest conversion with its id."""

    def __init__(self, stored: StoredFeed, settings: LogSettings) -> None:
        self._calendar = calendar = Calendar(settings)
        self._settings = settings
        self._row_ids = stored.row_ids
        self._timestamps = stored.label_timestamps
        self._states = stored.states.copy()
        self._source_digests = stored.source_digests
        self._delivered_digests = stored.delivered_digests
        self._period_numbers = calendar.assign_periods(self._timestamps)[0]
        self._expired_counts = {int(row[0]): row[1:].copy() for row in stored.expired_counts}

    def to_stored(self) -> StoredFeed:
        rows = [[number, *counts] for number, counts in sorted(self._expired_counts.items())]
        expired_counts = np.array(rows, np.int64).reshape(-1, 1 + len(MatchState))
        digests = self._source_digests, self._delivered_digests
        return StoredFeed(self._row_ids, self._timestamps, self._states, *digests, expired_counts)

    def add_conversions(self, feed: LabelFeed) -> int:
        """Add the conversions that are not stored yet, and return their number."""
        previous_count = len(self._row_ids)
        row_ids = np.concatenate([self._row_ids, feed.row_ids])
        timestamps = np.concatenate([self._timestamps, feed.label_times])
        order = np.lexsort((timestamps, row_ids))  # stable, so a stored entry precedes its copy
        self._row_ids, self._timestamps = row_ids[order], timestamps[order]
        self._states = np.append(self._states, np.zeros(len(feed.row_ids), np.uint8))[order]
        digests = _compute_source_digests(feed)
        self._source_digests = np.append(self._source_digests, np.repeat(digests, feed.source_counts))[order]
        new_digests = np.setdiff1d(digests, self._delivered_digests)
        self._delivered_digests = np.append(self._delivered_digests, new_digests)[-_MAX_DELIVERED_DIGESTS:]
        self._period_numbers = np.append(self._period_numbers, self._calendar.assign_periods(feed.label_times)[0])[
            order
        ]
        is_kept = _find_run_starts(self._row_ids) | _find_run_starts(self._timestamps)
        # A cumulative feed repeats its expired conversions, which are counted already.
        is_expired = is_kept & (order >= previous_count) & np.isin(self._period_numbers, list(self._expired_counts))
        for number, count in zip(*np.unique(self._period_numbers[is_expired], return_counts=True), strict=True):
            counts = self._expired_counts[int(number)]
            counts[MatchState.NO_ROW] += max(count - counts.sum(), 0)
        self._filter_entries(is_kept & ~is_expired)
        return len(self._row_ids) - previous_count

    def remove_conversions(self, feed: LabelFeed) -> tuple[int, int]:
        """Remove the conversions that `feed` lists, and return how many were removed and how many were kept.

        A file that was delivered before is undone: the conversions that it only repeated are kept.
        """
        digests = _compute_source_digests(feed)
        is_undone = np.repeat(np.isin(digests, self._delivered_digests), feed.source_counts)
        stored_hashes = hash_pairs(self._row_ids, self._timestamps)
        hashes = hash_pairs(feed.row_ids, feed.label_times)
        is_removed = np.isin(stored_hashes, hashes[~is_undone]) | np.isin(self._source_digests, digests)
        kept_count = int(np.isin(stored_hashes[~is_removed], hashes).sum())
        self._filter_entries(~is_removed)
        return int(is_removed.sum()), kept_count

    def count_in_period(self, period_number: int) -> int:
        """Return the number of conversions that are dated in a period."""
        return int((self._period_numbers == period_number).sum())

    def expire_conversions(self, first_period_number: int) -> None:
        """Keep only the counts of the conversions that precede every row from `first_period_number` on."""
        is_expired = self._period_numbers < first_period_number - MAX_SKEW_PERIODS
        numbers, indices = np.unique(self._period_numbers[is_expired], return_inverse=True)
        counts = np.zeros((len(numbers), len(MatchState)), np.int64)
        np.add.at(counts, (indices, self._states[is_expired]), 1)
        self._expired_counts.update(zip(numbers.tolist(), counts, strict=True))
        self._filter_entries(~is_expired)

    def match_rows(self, raw: RawPeriod) -> Int64Array:
        """Return each row's label time according to the feed, and record the outcome of the conversions involved."""
        label_timestamps = np.full(len(raw), NO_LABEL_TIME)
        entries = np.flatnonzero(self._period_numbers >= raw.period_number - MAX_SKEW_PERIODS)
        if raw.row_ids is None or raw.timestamps is None or not len(entries):
            return label_timestamps
        order = np.argsort(raw.row_ids)
        if not _find_run_starts(raw.row_ids[order]).all():  # several times slower, and needed only for repeated ids
            order = np.lexsort((raw.timestamps, raw.row_ids))
        row_ids, timestamps, entry_ids = raw.row_ids[order], raw.timestamps[order], self._row_ids[entries]

        indices = np.minimum(np.searchsorted(entry_ids, row_ids), len(entries) - 1)  # each id's earliest conversion
        has_entry = entry_ids[indices] == row_ids
        earliest = self._timestamps[entries[indices[has_entry]]]
        label_timestamps[order[has_entry]] = self._apply_window(timestamps[has_entry], earliest)

        indices = np.searchsorted(row_ids, entry_ids, "right") - 1  # each id's latest row
        has_row = row_ids[indices] == entry_ids
        entries = entries[has_row]
        is_in_window = self._apply_window(timestamps[indices[has_row]], self._timestamps[entries]) != NO_LABEL_TIME
        states = np.where(is_in_window, MatchState.MATCHED, MatchState.PAST_WINDOW)
        self._states[entries] = np.maximum(self._states[entries], states)
        return label_timestamps

    def count_conversions(self, last_period_number: int | None) -> ConversionCounts:
        counts = sum(self._expired_counts.values(), np.bincount(self._states, minlength=len(MatchState)))
        is_pending = self._states == MatchState.NO_ROW
        if last_period_number is not None:
            is_pending &= self._period_numbers > last_period_number
        pending_count = int(is_pending.sum())
        return ConversionCounts(
            matched=int(counts[MatchState.MATCHED]),
            pending=pending_count,
            unmatched=int(counts[MatchState.NO_ROW]) - pending_count,
            past_window=int(counts[MatchState.PAST_WINDOW]),
        )

    def _apply_window(self, timestamps: Int64Array, label_timestamps: Int64Array) -> Int64Array:
        return apply_label_window(timestamps, label_timestamps, self._settings)

    def _filter_entries(self, mask: BoolArray) -> None:
        self._row_ids = self._row_ids[mask]
        self._timestamps = self._timestamps[mask]
        self._states = self._states[mask]
        self._source_digests = self._source_digests[mask]
        self._period_numbers = self._period_numbers[mask]


def _compute_source_digests(feed: LabelFeed) -> UInt64Array:
    """Return a digest of each file or table, which depends on neither its format nor its row order."""
    parts = np.split(hash_pairs(feed.row_ids, feed.label_times), np.cumsum(feed.source_counts))[:-1]
    return np.array([hashes.sum() for hashes in parts], np.uint64)


def _find_run_starts(values: Int64Array | UInt64Array) -> BoolArray:
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return is_start
