"""One rank's shard of the vocabulary and of the token strings: the ids whose table rows it holds."""

from typing import Any

import numpy as np
import polars as pl

from gradcast.distributed.shard import get_local_shard
from gradcast.features.token_strings import TokenStrings, TokenStringsState
from gradcast.features.vocabulary import Vocabulary, VocabularyState
from gradcast.logs.codes import NO_COUNTS
from gradcast.native.hashing import GOLDEN_GAMMA
from gradcast.native.types import Float64Array, IndexArray, Int64Array, UInt64Array
from gradcast.sparse import BIAS_ID


class ShardedVocabulary(Vocabulary):
    """The base class stores local indices; the public methods take and return global ids.

    Every rank looks up every token, so an id may be on any rank, as it is after a model is loaded on a different
    number of ranks. In a lookup's local result, BIAS_ID means that this rank does not hold the token.
    """

    def __init__(self, min_count: int) -> None:
        super().__init__(min_count)
        self.shard = get_local_shard()
        self._global_table_size = 1

    @property
    def table_size(self) -> int:
        return self._global_table_size

    def allocate_oov_index(self) -> int:
        local_index = super().allocate_oov_index() if self.shard.rank == 0 else BIAS_ID
        self._equalize_shard_sizes()
        return int(self._merge_lookups(np.array([local_index], np.uint32), BIAS_ID)[0])

    def lookup_tokens(self, tokens: UInt64Array, fields: list[tuple[np.uint64, int]]) -> IndexArray:
        local_indices = super().lookup_tokens(tokens, [(salt, BIAS_ID) for salt, _ in fields])
        oov_indices = np.repeat([oov_index for _, oov_index in fields], len(tokens) // len(fields))
        return self._merge_lookups(local_indices, oov_indices)

    def add_tokens(
        self, tokens: UInt64Array, salt: np.uint64, oov_index: int, period_index: int, counts: IndexArray = NO_COUNTS
    ) -> tuple[IndexArray, Int64Array]:
        is_local = self._lookup_with_min_count(tokens, [(salt, BIAS_ID)], 1) != BIAS_ID
        is_new = self.shard.merge_disjoint(is_local.astype(np.int32)) == 0
        assigned_ranks = (tokens * GOLDEN_GAMMA >> np.uint64(32)) % self.shard.world_size
        positions = np.flatnonzero(is_local | (is_new & (assigned_ranks == self.shard.rank)))
        local_indices = np.zeros(len(tokens), np.uint32)
        counts = counts[positions] if len(counts) else counts
        local_indices[positions], admitted = super().add_tokens(tokens[positions], salt, BIAS_ID, period_index, counts)
        self._equalize_shard_sizes()
        ids = self._merge_lookups(local_indices, oov_index)
        return ids, np.sort(np.concatenate(self.shard.all_gather_objects(positions[admitted])))

    def get_keys(self, ids: IndexArray) -> UInt64Array:
        return self.shard.fetch_values(self.keys, ids)

    def evict(self, period_index: int, max_ids: int, max_age: int | None) -> IndexArray:
        return np.sort(self._gather_ids(super().evict(period_index, max_ids, max_age)))

    def state_dict(self) -> VocabularyState:
        return super().state_dict() | {"free": self._gather_ids(self.free_indices)}

    def load_state_dict(self, state: VocabularyState) -> None:
        super().load_state_dict(state | {"free": self.shard.select_local(state["free"])[0]})
        self._global_table_size = self.shard.count_global_rows(self.size)

    def _sum_over_shards(self, count: int) -> int:
        return self.shard.all_reduce_count(count)

    def _find_kth_smallest(self, scores: Float64Array, k: int) -> float:
        """Bisect on the bit patterns, which have the same order as the non-negative floats that they encode."""
        sorted_bits = np.sort(scores).view(np.int64)
        low, high = 0, 2**63 - 1
        while low < high:
            middle = (low + high) // 2
            count = self._sum_over_shards(int(np.searchsorted(sorted_bits, middle, "right")))
            low, high = (low, middle) if count >= k else (middle + 1, high)
        return float(np.int64(low).view(np.float64))

    def _merge_lookups(self, local_indices: IndexArray, default: Any) -> IndexArray:
        """Return each token's id from the rank that holds it, or `default` if no rank does."""
        ids = self.shard.merge_disjoint(self.shard.to_global_ids(local_indices))
        return np.where(ids == BIAS_ID, default, ids).astype(np.uint32)

    def _gather_ids(self, local_indices: IndexArray) -> IndexArray:
        return np.concatenate(self.shard.all_gather_objects(self.shard.to_global_ids(local_indices)))

    def _equalize_shard_sizes(self) -> None:
        """Pad every shard to the size of the largest. The padding rows join the free list, and are used first."""
        size = max(self.shard.all_gather_objects(self.size))
        self._reserve_rows(size - self.size)
        self.free_indices = np.concatenate([self.free_indices, np.arange(self.size, size, dtype=np.uint32)])
        self.size = size
        self._global_table_size = 1 + self.shard.world_size * (size - 1)


class ShardedTokenStrings(TokenStrings):
    """Holds the strings of this rank's ids. Its saved state has those of all ranks."""

    def add_strings(self, ids: IndexArray, strings: pl.Series) -> None:
        positions = np.flatnonzero(get_local_shard().is_local(ids))
        if len(positions):
            super().add_strings(ids[positions], strings.gather(positions))

    def state_dict(self) -> TokenStringsState:
        states = get_local_shard().all_gather_objects(super().state_dict())
        return [np.concatenate(arrays) for arrays in zip(*states, strict=True)]

    def load_state_dict(self, state: TokenStringsState) -> None:
        super().load_state_dict(state)
        self._filter_entries(get_local_shard().is_local(state[0]))
