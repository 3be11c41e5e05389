"""Rows that share the values of some fields, as the candidates of one request share its context."""

from typing import NamedTuple

import numpy as np

from gradcast.native.types import Int64Array
from gradcast.sparse import EMPTY_BAG, Bags, SparseRows


class PartialRows(NamedTuple):
    """Rows with a subset of the model's inputs."""

    rows: SparseRows
    field_indices: Int64Array  # of `rows.feature_ids` among all fields, ascending
    dense_indices: Int64Array  # of `rows.dense_features` among all dense features


def expand_candidates(context: PartialRows, candidates: PartialRows) -> SparseRows:
    """Return a full row for each candidate. `context` has one row, with the inputs that `candidates` lack."""
    rows, context_ids, bags = candidates.rows, context.rows.feature_ids, candidates.rows.bags
    if context.rows.has_bags:  # they are appended, and all rows refer to the one copy
        offsets, indices, weights = context.rows.bags
        context_ids = np.where(context_ids > EMPTY_BAG, context_ids + np.uint32(len(bags.offsets) - 2), context_ids)
        bags = Bags(
            np.concatenate([bags.offsets, offsets[2:] + bags.offsets[-1]]),
            np.concatenate([bags.indices, indices]),
            np.concatenate([bags.per_sample_weights, weights]),
        )
    feature_ids = _merge_columns(context_ids, context.field_indices, rows.feature_ids, candidates.field_indices)
    dense_features = _merge_columns(
        context.rows.dense_features, context.dense_indices, rows.dense_features, candidates.dense_indices
    )
    return SparseRows(feature_ids, rows.labels, rows.sample_weights, bags, dense_features)


def _merge_columns(
    shared: np.ndarray, shared_indices: Int64Array, own: np.ndarray, own_indices: Int64Array
) -> np.ndarray:
    template = np.zeros((1, len(shared_indices) + len(own_indices)), own.dtype)
    template[0, shared_indices] = shared[0]
    merged = template.repeat(len(own), axis=0)
    merged[:, own_indices] = own
    return merged
