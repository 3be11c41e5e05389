"""Map tokens to ids (embedding table rows): a hash table that grows as tokens appear and evicts stale ones."""

from functools import partial
from typing import Any, TypedDict

import numpy as np
from numba import types

from gradcast.logs.codes import NO_COUNTS
from gradcast.native import intrinsic, kernel_inline, kernel_no_alloc
from gradcast.native.hashing import mix64
from gradcast.native.simd import emit_address, prefetch
from gradcast.native.threads import get_core_count, parallel_for_ranges
from gradcast.native.types import Float64Array, IndexArray, Int64Array, UInt64Array
from gradcast.sparse import BIAS_ID

COUNT_COLUMN, LAST_SEEN_COLUMN = 0, 1  # of `Vocabulary.usage`: occurrence count, and last period index
_MAX_INT32 = np.iinfo(np.int32).max
_PREFETCH_DISTANCE = 16
_MIN_IDS_PER_THREAD = 200_000


type FieldLookups = list[tuple[np.uint64, int]]  # (salt, oov_index) of each field


class VocabularyState(TypedDict):
    by_id: list[np.ndarray]  # [keys, usage]; under the key `sparse.BY_ID`, so they are sharded by id
    free: IndexArray


class Vocabulary:
    """A key is a token hashed with its field's salt. All 64 bits are compared, so different keys never share an id."""

    def __init__(self, min_count: int) -> None:
        self.min_count = min_count
        self.size = 1  # ids allocated so far, including the bias and freed ids
        self.keys = np.zeros(1, np.uint64)  # by id
        self.usage = np.array([[0, _MAX_INT32]], np.int32)  # by id
        self.free_indices = np.zeros(0, np.uint32)
        self._rebuild_slots()

    def __len__(self) -> int:
        return self.size - len(self.free_indices)

    @property
    def table_size(self) -> int:
        """The number of rows that the embedding table needs, over all shards."""
        return self.size

    def get_keys(self, ids: IndexArray) -> UInt64Array:
        return self.keys[ids]

    def _rebuild_slots(self, extra_count: int = 0) -> None:
        """Build `slots`, a linear-probing table of (key, id), at most half full after `extra_count` insertions."""
        self.slots = np.zeros((1 << (2 * (len(self) + extra_count)).bit_length(), 2), np.uint64)
        fill_range = partial(_fill_slots, self.slots, self.keys, self.usage)
        parallel_for_ranges(fill_range, self.size, get_core_count(), _MIN_IDS_PER_THREAD)

    def _reserve_rows(self, extra_count: int) -> None:
        if 2 * (len(self) + extra_count) >= len(self.slots):
            self._rebuild_slots(2 * extra_count + len(self) // 2)
        if self.size + extra_count > len(self.keys):
            keys, usage = self.keys[: self.size], self.usage[: self.size]
            self.keys = np.zeros(2 * (self.size + extra_count), np.uint64)
            self.usage = np.zeros((len(self.keys), 2), np.int32)
            self.keys[: self.size], self.usage[: self.size] = keys, usage

    def allocate_oov_index(self) -> int:
        """Allocate a new field's out-of-vocabulary id. No key maps to it, and it is never evicted."""
        self._reserve_rows(1)
        self.usage[self.size, LAST_SEEN_COLUMN] = _MAX_INT32
        self.size += 1
        return self.size - 1

    def lookup_tokens(self, tokens: UInt64Array, fields: FieldLookups) -> IndexArray:
        """Return each token's id, or its field's out-of-vocabulary id if it is unknown or below `min_count`.

        Args:
            tokens: The tokens of one or more fields, concatenated; the same number for each field.
            fields: (salt, oov_index) of each field.
        """
        return self._lookup_with_min_count(tokens, fields, self.min_count)

    def _lookup_with_min_count(self, tokens: UInt64Array, fields: FieldLookups, min_count: int) -> IndexArray:
        ids = np.empty(len(tokens), np.uint32)
        _lookup_ids(self.slots, self.usage, min_count, tokens, np.array(fields, np.uint64), ids)
        return ids

    def add_tokens(
        self, tokens: UInt64Array, salt: np.uint64, oov_index: int, period_index: int, counts: IndexArray = NO_COUNTS
    ) -> tuple[IndexArray, Int64Array]:
        """Count one field's tokens. Return their ids, and the indices into `tokens` where an id reached `min_count`.

        Each token occurs once, or `counts` times.
        """
        self._reserve_rows(len(tokens))
        ids = np.empty(len(tokens), np.uint32)
        self.size, free_count = _insert_keys(self.slots, self.keys, self.free_indices, self.size, tokens, salt, ids)
        self.free_indices = self.free_indices[:free_count]
        admitted = np.empty(len(tokens), np.int64)
        admitted_count = _count_occurrences(self.usage, ids, counts, self.min_count, period_index, admitted)
        if self.min_count > 1:
            ids[self.usage[ids, COUNT_COLUMN] < self.min_count] = oov_index
        return ids, admitted[:admitted_count]

    def evict(self, period_index: int, max_ids: int, max_age: int | None) -> IndexArray:
        """Free and return the ids older than `max_age` and, above `max_ids`, those with the lowest scores."""
        id_count = 1 + self._sum_over_shards(len(self) - 1)
        if max_age is None and id_count <= max_ids:
            return np.zeros(0, np.uint32)
        live_ids = np.flatnonzero(self.usage[: self.size, COUNT_COLUMN])
        counts, last_seen = self.usage[live_ids].T
        is_stale = last_seen <= period_index - max_age if max_age else np.zeros(len(live_ids), np.bool_)
        if id_count - self._sum_over_shards(int(is_stale.sum())) > max_ids:
            # Each doubling of an id's count is worth one period of recency. The key breaks ties, so that the result
            # does not depend on the order of the ids.
            scores = np.where(counts < self.min_count, 0, last_seen + 1 + np.log2(counts))
            scores += self.keys[live_ids] / 2.0**74
            scores[is_stale] = 0
            # Evict down to 90% of the limit, so that eviction does not run in every period.
            excess_count = min(id_count - max_ids * 9 // 10, self._sum_over_shards(len(live_ids)))
            is_stale = scores <= self._find_kth_smallest(scores, excess_count) if excess_count else is_stale
        evicted_ids = live_ids[is_stale].astype(np.uint32)
        if len(evicted_ids):
            self.usage[evicted_ids] = 0
            self.free_indices = np.concatenate([self.free_indices, evicted_ids[::-1]])
            self._rebuild_slots()
        return evicted_ids

    def _sum_over_shards(self, count: int) -> int:
        """A sharded vocabulary overrides this with an all-reduce."""
        return count

    def _find_kth_smallest(self, scores: Float64Array, k: int) -> float:
        """Return the k-th smallest score over all shards, with k from 1."""
        return float(np.partition(scores, k - 1)[k - 1])

    def state_dict(self) -> VocabularyState:
        return {"by_id": [self.keys[: self.size], self.usage[: self.size]], "free": self.free_indices}

    def load_state_dict(self, state: VocabularyState) -> None:
        self.keys, self.usage = state["by_id"]
        self.free_indices = state["free"]
        self.size = len(self.keys)
        self._rebuild_slots()


@kernel_inline
def compute_key(token: Any, salt: np.uint64) -> Any:
    return mix64(token ^ salt)


@kernel_inline
def _find_slot(slots: Any, key: Any) -> Any:
    """Return the key's slot, or the empty slot where it belongs. A slot is empty if its id is BIAS_ID."""
    mask = np.uint64(len(slots) - 1)
    slot = key & mask
    while slots[slot, 0] != key and slots[slot, 1] != BIAS_ID:
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel_inline
def _prefetch_slot(slots: Any, key: Any) -> None:
    prefetch(slots, 2 * np.int64(key & np.uint64(len(slots) - 1)))


@intrinsic
def _claim_slot(_: Any, slots: Any, index: Any, feature_id: Any) -> Any:
    """Atomically set `slots.flat[index]` to `feature_id` if it is BIAS_ID, and return whether it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, empty = emit_address(context, builder, signature, args), context.get_constant(types.uint64, BIAS_ID)
        return builder.extract_value(builder.cmpxchg(address, empty, args[2], "monotonic"), 1)

    return types.boolean(slots, index, feature_id), generate


@kernel_no_alloc
def _fill_slots(slots: Any, keys: UInt64Array, usage: Any, start: int, stop: int) -> None:
    """Insert the live ids in start..stop, while other threads insert others. Keys are distinct, so none is compared."""
    mask = np.uint64(len(slots) - 1)
    for feature_id in range(start, stop):
        _prefetch_slot(slots, keys[min(feature_id + _PREFETCH_DISTANCE, stop - 1)])
        if usage[feature_id, COUNT_COLUMN]:
            slot = keys[feature_id] & mask
            while not _claim_slot(slots, 2 * np.int64(slot) + 1, np.uint64(feature_id)):
                slot = (slot + np.uint64(1)) & mask
            slots[slot, 0] = keys[feature_id]


@kernel_no_alloc
def _lookup_ids(slots: Any, usage: Any, min_count: int, tokens: UInt64Array, fields: Any, ids: IndexArray) -> None:
    tokens_per_field = len(tokens) // len(fields)
    for field in range(len(fields)):
        salt, oov_index = fields[field, 0], np.uint32(fields[field, 1])
        for index in range(field * tokens_per_field, (field + 1) * tokens_per_field):
            _prefetch_slot(slots, compute_key(tokens[min(index + _PREFETCH_DISTANCE, len(tokens) - 1)], salt))
            feature_id = np.uint32(slots[_find_slot(slots, compute_key(tokens[index], salt)), 1])
            is_known = feature_id != BIAS_ID and (min_count == 1 or usage[feature_id, COUNT_COLUMN] >= min_count)
            ids[index] = feature_id if is_known else oov_index


@kernel_no_alloc
def _insert_keys(
    slots: Any, keys: Any, free_indices: IndexArray, size: int, tokens: UInt64Array, salt: np.uint64, ids: IndexArray
) -> tuple[int, int]:
    """Fill `ids`, giving a new key a free id or else the next one. Return the new size and number of free ids."""
    free_count = len(free_indices)
    for index in range(len(tokens)):
        _prefetch_slot(slots, compute_key(tokens[min(index + _PREFETCH_DISTANCE, len(tokens) - 1)], salt))
        key = compute_key(tokens[index], salt)
        slot = _find_slot(slots, key)
        if slots[slot, 1] == BIAS_ID:
            if free_count:
                free_count -= 1
                slots[slot, 1] = free_indices[free_count]
            else:
                slots[slot, 1] = size
                size += 1
            slots[slot, 0] = keys[slots[slot, 1]] = key
        ids[index] = slots[slot, 1]
    return size, free_count


@kernel_no_alloc
def _count_occurrences(
    usage: Any, ids: IndexArray, counts: IndexArray, min_count: int, period_index: int, admitted: Int64Array
) -> int:
    """Update `usage`, write the indices where an id reaches `min_count` to `admitted`, and return their number."""
    admitted_count = 0
    for index in range(len(ids)):
        prefetch(usage, 2 * ids[min(index + _PREFETCH_DISTANCE, len(ids) - 1)])
        old_count = usage[ids[index], COUNT_COLUMN]
        count = min(old_count + (counts[index] if len(counts) else np.uint32(1)), _MAX_INT32)
        usage[ids[index], COUNT_COLUMN], usage[ids[index], LAST_SEEN_COLUMN] = count, period_index
        admitted[admitted_count] = index  # written unconditionally, to avoid a branch
        admitted_count += (old_count < min_count) & (count >= min_count)
    return admitted_count
