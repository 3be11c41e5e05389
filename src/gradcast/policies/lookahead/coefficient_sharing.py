"""Which coefficients α each field uses.

All bin fields share theirs: a bin has many rows in every period, so coefficients of its own would fit the periods'
shocks. On a wide log other fields share too, so that the Hessian's size is bounded.
"""

import numpy as np

from gradcast.features import Period, is_bin_field
from gradcast.native.types import Float32Array, Float64Array, Int32Array

MAX_UNSHARED_FIELDS = 40
_VOCABULARY_SIZE_BOUNDS = (16, 128, 1024, 8192)  # fields between the same two bounds share their α


def extend_alpha_indices(alpha_indices: Int32Array, period: Period, relevances: Float64Array) -> Int32Array:
    """Assign an α to each field that is new in `period`. The assignment of the other fields never changes.

    Args:
        alpha_indices: The index of each known field's α.
        period: Its new ids give the vocabulary size of each new field.
        relevances: (field_count,) the most relevant new fields, then the largest, get the remaining unshared α.
    """
    known_count = len(alpha_indices)
    if known_count == len(period.fields):
        return alpha_indices
    id_counts = np.bincount(period.field_indices, minlength=len(period.fields))
    indices = np.pad(alpha_indices, (0, len(period.fields) - known_count), constant_values=-1)
    is_binned = np.array([is_bin_field(name) for name in period.fields])
    for field in sorted(range(known_count, len(indices)), key=lambda field: (-relevances[field], -id_counts[field])):
        binned_indices = indices[is_binned & (indices >= 0)]
        if is_binned[field] and len(binned_indices):
            indices[field] = binned_indices[0]
        elif indices.max() + 1 < MAX_UNSHARED_FIELDS:
            indices[field] = indices.max() + 1
        else:
            indices[field] = MAX_UNSHARED_FIELDS + np.searchsorted(_VOCABULARY_SIZE_BOUNDS, id_counts[field])
    return indices


def compute_field_shares(alpha_indices: Int32Array) -> Float32Array:
    """Return each field's weight in its α's regressor, which is the mean over the fields that share that α."""
    return (1 / np.bincount(alpha_indices)[alpha_indices]).astype(np.float32)
