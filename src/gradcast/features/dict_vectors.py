"""Encode the vector cells of Python dicts. Each becomes a bag of the same ids, so only its weights are computed."""

from itertools import chain
from typing import Any

import numpy as np

from gradcast.features.dict_kernel import MISSING_COUNT, UNKNOWN_COUNT
from gradcast.features.lookup import RowLookup
from gradcast.features.vocabulary import Vocabulary
from gradcast.native.types import Float32Array, IndexArray
from gradcast.sparse import BAG_FLAG, Bags

_NUMBER_TYPES = frozenset({float, int})


class VectorField:
    """The field at `index` of `lookup`, whose cells have the dict key `key`."""

    def __init__(self, key: str, index: int, lookup: RowLookup, vocabulary: Vocabulary) -> None:
        field = lookup.fields[index]
        assert field.source.scaler
        self.key = key
        self._index = index
        self._lookup = lookup
        self._scaler = field.source.scaler
        self._ids = vocabulary.lookup_tokens(self._scaler.get_tokens(), [(field.salt, field.oov_index)])
        self._has_unknown_id = field.oov_index in self._ids
        self._missing_vector = [np.nan] * self._scaler.dimension

    def read_weights(self, cells: list[Any]) -> Float32Array | None:
        """Return the bags' weights, concatenated, or None unless each cell is None or a vector of this length."""
        vectors: list[Any] = [self._missing_vector if cell is None else cell for cell in cells]
        if all(type(cell) is np.ndarray for cell in vectors):
            is_valid = all(cell.dtype.kind == "f" and cell.shape == self._ids.shape for cell in vectors)
        else:
            is_valid = all(type(cell) is list and len(cell) == len(self._ids) for cell in vectors)
            is_valid = is_valid and _NUMBER_TYPES.issuperset(map(type, chain.from_iterable(vectors)))
        if not is_valid:
            return None
        try:
            with np.errstate(over="ignore"):
                values = np.array(vectors, np.float32)
        except OverflowError:  # an integer beyond float64
            return None
        values[np.isinf(values)] = np.nan
        return self._scaler.tokenize_vectors(values).per_sample_weights

    def append_bags(self, feature_ids: IndexArray, bags: Bags, weights: Float32Array) -> Bags:
        """Return `bags` with one more for each row, and refer to those in `feature_ids`."""
        row_count, dimension = len(feature_ids), len(self._ids)
        bag_numbers = np.arange(row_count)
        feature_ids[:, self._index] = bag_numbers + (int(BAG_FLAG) + len(bags.offsets) - 1)
        if (counts := self._lookup.cell_counter.counts) is not None:  # the kernel has counted every cell as missing
            field_counts = counts[self._lookup.field_indices[self._index]]
            field_counts[MISSING_COUNT] -= np.count_nonzero(weights.reshape(row_count, dimension).any(axis=1))
            field_counts[UNKNOWN_COUNT] += row_count * self._has_unknown_id
        return Bags(
            np.concatenate([bags.offsets, bag_numbers * dimension + (len(bags.indices) + dimension)]),
            np.concatenate([bags.indices, *[self._ids] * row_count]),
            np.concatenate([bags.per_sample_weights, weights]),
        )
