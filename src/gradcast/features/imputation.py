"""Encode a missing value of an optional column as the mean of its usual ids, so that requests may omit it."""

from dataclasses import dataclass, replace

import numpy as np

from gradcast.features.string_hashing import MISSING_TOKEN
from gradcast.features.tokenizer import TokenizedColumn
from gradcast.native.types import Float32Array, IndexArray, UInt64Array

_SAMPLE_TOKEN_COUNT = 32
_MAX_MISSING_FRACTION = 0.05  # above this, the missing value's own id has enough rows to be trained on
_TRANSITION_STEP = 0.25  # per period


@dataclass(frozen=True)
class Imputer:
    """The bag that replaces a missing value: a stratified sample of a recent period's tokens."""

    tokens: UInt64Array
    weights: Float32Array
    missing_weight: float = 0.0  # of the missing value's own id in the bag

    def get_bag(self) -> tuple[UInt64Array, Float32Array]:
        if not self.missing_weight:
            return self.tokens, self.weights
        weights = np.append(self.weights * (1 - self.missing_weight), self.missing_weight)
        return np.append(self.tokens, MISSING_TOKEN), weights.astype(np.float32)


def update_imputer(imputer: Imputer | None, column: TokenizedColumn, row_count: int) -> Imputer | None:
    """Return the imputer for the period after that of `column`, or None if missing values keep their own id.

    When missing values become common, their id takes over gradually, so that it is never served untrained.
    """
    tokens = np.sort(column.tokens[column.tokens != MISSING_TOKEN])
    if len(column.tokens) - len(tokens) > _MAX_MISSING_FRACTION * row_count:
        if imputer is None or imputer.missing_weight + _TRANSITION_STEP >= 1:
            return None
        return replace(imputer, missing_weight=imputer.missing_weight + _TRANSITION_STEP)
    indices = (2 * np.arange(_SAMPLE_TOKEN_COUNT) + 1) * len(tokens) // (2 * _SAMPLE_TOKEN_COUNT)
    sampled, counts = np.unique(tokens[indices], return_counts=True)
    weights = column.per_sample_weights
    row_weight = 1.0 if weights is None else np.sort(weights).sum(dtype=np.float64) / row_count
    return Imputer(sampled, (counts * row_weight / _SAMPLE_TOKEN_COUNT).astype(np.float32))


def impute_ids(
    column: TokenizedColumn, ids: IndexArray, bag_ids: IndexArray, bag_weights: Float32Array
) -> tuple[TokenizedColumn, IndexArray]:
    """Return `column` and the `ids` of its tokens, with each missing token replaced by a bag."""
    is_missing = column.tokens == MISSING_TOKEN
    missing_count = int(is_missing.sum())
    if not missing_count:
        return column, ids
    lengths = np.where(is_missing, len(bag_ids), 1)
    sources = np.repeat(np.arange(len(ids)), lengths)
    weights = np.ones(len(sources), np.float32)
    ids, is_imputed = ids[sources], is_missing[sources]
    ids[is_imputed], weights[is_imputed] = np.tile(bag_ids, missing_count), np.tile(bag_weights, missing_count)
    if column.lengths is not None and column.per_sample_weights is not None:
        weights *= column.per_sample_weights[sources]
        lengths = np.add.reduceat(lengths, np.cumsum(column.lengths) - column.lengths)
    return TokenizedColumn(column.tokens[sources], "multi", None, lengths, weights), ids
