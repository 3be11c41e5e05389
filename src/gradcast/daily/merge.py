"""Decide how new rows of a period relate to its stored rows, and merge them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradcast.daily.row_matching import find_duplicates, is_redelivery, match_rows
from gradcast.logs import RawPeriod
from gradcast.logs.dictionary import DictionaryTable
from gradcast.native.types import BoolArray, Int64Array, UInt64Array
from gradcast.store.fingerprint import Fingerprint

MIN_REEXPORT_FRACTION = 0.9  # of the stored rows: an input that repeats this many is a new export of the period
MAX_COARSE_TIME_COUNT = 200  # distinct timestamps in a period, up to which separate impressions may share one


def merge_periods(stored: RawPeriod, new: RawPeriod) -> RawPeriod | None:
    """Return the merged period, or None if it is ambiguous whether `new` adds to `stored` or replaces it.

    `new` replaces the stored rows within its own time range if it repeats all of them, ignoring labels. That covers
    a growing file, corrected labels, the next hour's file and overlapping exports.
    """
    stored_hashes, new_hashes = _hash_common_columns(stored, new)
    start, end = new.period_fraction.min(), new.period_fraction.max()
    is_in_range = _find_rows_in_range(stored, new)
    overlap = stored_hashes[is_in_range]
    if _is_multiset_subset(overlap, new_hashes):
        return None if _is_doubled(overlap, new_hashes) else concat_periods(_filter_rows(stored, ~is_in_range), new)
    # Consecutive exports may be split within one timestamp.
    is_adjacent = start < end and (stored.period_fraction.max() == start or stored.period_fraction.min() == end)
    return concat_periods(stored, new) if is_adjacent and not np.isin(overlap, new_hashes).any() else None


def upsert_rows(stored: RawPeriod, new: RawPeriod) -> RawPeriod | None:
    """Add `new` to `stored`; a row that is delivered again replaces its stored copy. None if `new` is doubled."""
    stored_hashes, new_hashes = _fingerprint_common_columns(stored, new)
    if _is_doubled(stored_hashes.impression_hashes[_find_rows_in_range(stored, new)], new_hashes.impression_hashes):
        return None
    matched, _ = match_rows(stored_hashes, np.arange(len(stored)), new_hashes, np.arange(len(new)))
    duplicate_count = int(find_duplicates(stored_hashes.impression_hashes).sum()) + _has_coarse_times(stored)
    is_reexport = len(matched) >= MIN_REEXPORT_FRACTION * len(stored)
    if is_reexport or is_redelivery(len(matched), len(new), duplicate_count, len(stored)):
        stored = _filter_rows(stored, ~np.isin(np.arange(len(stored)), matched))
    return concat_periods(stored, new)


def restate_rows(stored: RawPeriod, new: RawPeriod) -> RawPeriod:
    """Replace the stored rows that `new` repeats, and add none."""
    stored_hashes, new_hashes = _fingerprint_common_columns(stored, new)
    stored_indices, new_indices = np.arange(len(stored)), np.arange(len(new))
    stored_matched, new_matched = match_rows(stored_hashes, stored_indices, new_hashes, new_indices)
    if not len(new_matched):
        return stored
    unmatched_rows = _filter_rows(stored, ~np.isin(stored_indices, stored_matched))
    return concat_periods(unmatched_rows, _filter_rows(new, np.isin(new_indices, new_matched)))


def drop_superseded_rows(raw: RawPeriod, file_row_counts: Sequence[int]) -> RawPeriod:
    """Remove the rows that a later file of the same input delivers again. Return `raw` itself if there are none."""
    if len(file_row_counts) < 2:
        return raw
    hashes = Fingerprint.from_period(raw)
    is_candidate = find_duplicates(hashes.impression_hashes)
    has_coarse_times = _has_coarse_times(raw)
    is_kept = np.zeros(len(raw), bool)  # among the rows of the files so far
    for file_indices in np.split(np.argsort(raw.row_indices), np.cumsum(file_row_counts)[:-1]):
        if len(earlier := np.flatnonzero(is_kept & is_candidate)):
            matched, copies = match_rows(hashes, earlier, hashes, file_indices[is_candidate[file_indices]])
            duplicate_count = int(find_duplicates(hashes.impression_hashes[earlier]).sum()) + has_coarse_times
            kept_count = int(is_kept.sum())
            is_copy = len(matched) == len(file_indices) == kept_count
            if is_copy or is_redelivery(len(matched), len(file_indices), duplicate_count, kept_count):
                is_kept[matched] = False
                raw = _inherit_label_times(raw, matched, copies)
        is_kept[file_indices] = True
    return raw if is_kept.all() else _filter_rows(raw, is_kept)


def _inherit_label_times(raw: RawPeriod, sources: Int64Array, targets: Int64Array) -> RawPeriod:
    """Give each of `targets` without a label time that of its source: the later file may be the older export."""
    if raw.label_timestamps is None:
        return raw
    labels, label_timestamps, is_empty = raw.labels.copy(), raw.label_timestamps.copy(), raw.labels[targets] == 0
    for values in (labels, label_timestamps):
        values[targets[is_empty]] = values[sources[is_empty]]
    return replace(raw, labels=labels, label_timestamps=label_timestamps)


def is_repeated_in(stored: RawPeriod, new: RawPeriod) -> bool:
    """Return whether `new` repeats all stored rows, ignoring labels, and they are too distinct for a coincidence."""
    stored_hashes, new_hashes = _hash_common_columns(stored, new)
    return 2 * len(np.unique(stored_hashes)) > len(stored) and _is_multiset_subset(stored_hashes, new_hashes)


def is_full_correction(stored: RawPeriod, new: RawPeriod) -> bool:
    """Return whether `new` is large enough to be the whole period. `stored` may have several copies of each row."""
    stored_count, new_count = (len(np.unique(Fingerprint.from_period(raw).row_hashes)) for raw in (stored, new))
    return 2 * len(new) >= len(stored) or (2 * new_count >= stored_count and 2 * new_count > len(new))


def is_mostly_unchanged(stored: RawPeriod, new: RawPeriod) -> bool:
    """Return whether `new` contains every stored row unchanged, and those are more than half of its rows."""
    row_hashes = (Fingerprint.from_period(raw).row_hashes for raw in (stored, new))
    return 2 * len(stored) > len(new) and _is_multiset_subset(*row_hashes)


def concat_periods(first: RawPeriod, second: RawPeriod) -> RawPeriod:
    if not len(first):
        return second
    parts = first, second
    weights = [np.ones_like(part.labels) if part.sample_weights is None else part.sample_weights for part in parts]
    names = _list_optional_arrays(second)
    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return replace(
        second,
        features=DictionaryTable.concatenate([part.features for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        sample_weights=np.concatenate(weights),
        period_fraction=np.concatenate([part.period_fraction for part in parts]),
        row_indices=np.arange(len(first) + len(second)),
        **arrays,
    )


def _fingerprint_common_columns(*periods: RawPeriod) -> list[Fingerprint]:
    """Hash the columns that every period has values in: a fix may restore a lost column."""
    columns = tuple(set.intersection(*(set(Fingerprint.from_period(raw).non_null_counts) for raw in periods)))
    return [Fingerprint.from_period(raw, columns) for raw in periods]


def _hash_common_columns(*periods: RawPeriod) -> list[UInt64Array]:
    return [fingerprint.impression_hashes for fingerprint in _fingerprint_common_columns(*periods)]


def _find_rows_in_range(stored: RawPeriod, new: RawPeriod) -> BoolArray:
    """Return whether each stored row is within the time range of `new`."""
    return (stored.period_fraction >= new.period_fraction.min()) & (stored.period_fraction <= new.period_fraction.max())


def _has_coarse_times(raw: RawPeriod) -> bool:
    return len(np.unique(raw.period_fraction)) <= min(len(raw) // 2, MAX_COARSE_TIME_COUNT)


def _is_doubled(stored_hashes: UInt64Array, new_hashes: UInt64Array) -> bool:
    """Return whether there are exactly two copies of each stored row, which suggests that a file was passed twice."""
    return len(new_hashes) == 2 * len(stored_hashes) and _is_multiset_subset(np.tile(stored_hashes, 2), new_hashes)


def _is_multiset_subset(subset: UInt64Array, superset: UInt64Array) -> bool:
    """Compare with multiplicity, because identical rows are separate impressions."""
    hashes, counts = np.unique(subset, return_counts=True)
    superset = np.sort(superset)
    return bool((np.searchsorted(superset, hashes, "right") - np.searchsorted(superset, hashes) >= counts).all())


def _filter_rows(raw: RawPeriod, mask: BoolArray) -> RawPeriod:
    return raw.select_rows(np.flatnonzero(mask))


def _list_optional_arrays(raw: RawPeriod) -> list[str]:
    return [name for name in ("timestamps", "label_timestamps", "row_ids") if getattr(raw, name) is not None]
