"""The original string of each id that came from a string. Hashes are not invertible, and ONNX export needs them."""

import numpy as np
import polars as pl

from gradcast.logs.packed_values import pack_strings, unpack_strings
from gradcast.native.types import BoolArray, IndexArray

# [ids (uint32), byte length of each string (int32), concatenated UTF-8 bytes (uint8)]
type TokenStringsState = list[np.ndarray]


class TokenStrings:
    def __init__(self) -> None:
        # Appended in chunks, and concatenated only when all entries are needed.
        self.chunks: list[TokenStringsState] = [[np.zeros(0, dtype) for dtype in (np.uint32, np.int32, np.uint8)]]

    def add_strings(self, ids: IndexArray, strings: pl.Series) -> None:
        self.chunks.append([ids, *pack_strings(strings)])

    def evict(self, evicted_ids: IndexArray) -> None:
        self._filter_entries(~np.isin(self._concatenate_chunks()[0], evicted_ids, kind="table"))

    def to_frame(self) -> pl.DataFrame:
        """Return the columns `id` and `text`."""
        ids, lengths, data = self.state_dict()
        return pl.DataFrame({"id": ids, "text": unpack_strings(lengths, data)})

    def _filter_entries(self, keep_mask: BoolArray) -> None:
        ids, lengths, data = self._concatenate_chunks()
        self.chunks = [[ids[keep_mask], lengths[keep_mask], data[np.repeat(keep_mask, lengths)]]]

    def _concatenate_chunks(self) -> TokenStringsState:
        if len(self.chunks) > 1:
            self.chunks = [[np.concatenate(arrays) for arrays in zip(*self.chunks, strict=True)]]
        return self.chunks[0]

    def state_dict(self) -> TokenStringsState:
        return self._concatenate_chunks()

    def load_state_dict(self, state: TokenStringsState) -> None:
        self.chunks = [state]
