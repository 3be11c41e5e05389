"""Pair the rows of two deliveries by hash, and decide whether the pairs are the same impressions or coincidences."""

import numpy as np
from scipy.special import bdtrc

from gradcast.native.types import BoolArray, Int64Array, UInt64Array
from gradcast.store.fingerprint import Fingerprint

MAX_COINCIDENCE_PROBABILITY = 0.02


def match_hashes(first: UInt64Array, second: UInt64Array) -> tuple[Int64Array, Int64Array]:
    """Return the indices of a maximal one-to-one matching of equal hashes; identical rows are separate impressions."""
    first_order, second_order = np.argsort(first, kind="stable"), np.argsort(second, kind="stable")
    first, second = first[first_order], second[second_order]
    occurrence_indices = np.arange(len(first)) - np.searchsorted(first, first)
    partners = np.searchsorted(second, first) + occurrence_indices
    is_matched = partners < np.searchsorted(second, first, "right")
    return first_order[is_matched], second_order[partners[is_matched]]


def match_rows(
    stored: Fingerprint, stored_indices: Int64Array, new: Fingerprint, new_indices: Int64Array
) -> tuple[Int64Array, Int64Array]:
    """Match the given rows by impression, preferring a row with the same label, and return the matched indices."""
    stored_equal, new_equal = match_hashes(stored.row_hashes[stored_indices], new.row_hashes[new_indices])
    stored_rest, new_rest = np.delete(stored_indices, stored_equal), np.delete(new_indices, new_equal)
    stored_restated, new_restated = match_hashes(stored.impression_hashes[stored_rest], new.impression_hashes[new_rest])
    return (
        np.concatenate([stored_indices[stored_equal], stored_rest[stored_restated]]),
        np.concatenate([new_indices[new_equal], new_rest[new_restated]]),
    )


def find_duplicates(hashes: UInt64Array) -> BoolArray:
    """Return whether each hash occurs more than once."""
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return counts[inverse] > 1


def is_redelivery(match_count: int, new_count: int, duplicate_count: int, stored_count: int) -> bool:
    """Return whether more new rows match a stored row than separate impressions would.

    A separate impression matches about as often as a stored row equals another stored row (the Good-Turing estimate).

    Args:
        match_count: The new rows that match a stored row.
        new_count: All new rows.
        duplicate_count: The stored rows that equal another stored row.
        stored_count: All stored rows.
    """
    rate = min(duplicate_count / stored_count, 1)
    rate += min(rate, 1 - rate) / 2  # a margin for the error of the estimate
    return match_count > 0 and bool(bdtrc(match_count - 1, new_count, rate) < MAX_COINCIDENCE_PROBABILITY)
