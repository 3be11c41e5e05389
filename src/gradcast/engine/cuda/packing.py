"""Pack a batch for the GPU into one array of 32-bit words, whose size is the same for every step of an epoch.

    header | labels, sample weights (rows each) | ids (rows × fields + members) | parents, weights (members each)

An entry is a position in `ids`: first one per row and field, then one per member of a bag. A multi-valued field's
entry holds BAG_FLAG + the index of its first member. Each member has its parent entry and its per-sample weight.
Padding entries hold EMPTY_BAG, so they reference no table row.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from gradcast.engine.cpu.optimizers import compute_adam_correction
from gradcast.native import kernel_no_alloc
from gradcast.native.hashing import draw_random_word
from gradcast.native.simd import prefetch, round_up
from gradcast.native.types import Float32Array, IndexArray, Int64Array
from gradcast.sparse import BAG_FLAG, EMPTY_BAG, Bags, BatchSchedule

HEADER_SIZE = 16
# Offsets in the header: Adam's bias correction, the scale of the fixed-point gradient sums, the dropout seed (2 words).
CORRECTION_OFFSET, SCALE_OFFSET, SEED_OFFSET = 0, 1, 2
_FIXED_POINT_BITS = 48  # of an int64's 63; the rest allow ∂logit/∂embedding up to 2¹⁵ on every row at once
_PREFETCH_DISTANCE = 16  # in rows

# The rows' feature_ids, bags, labels and sample_weights, and the order in which an epoch visits the rows.
type EpochArrays = tuple[IndexArray, Bags, Float32Array, Float32Array, IndexArray]


class PackedBatchShape(NamedTuple):
    """The capacity of a packed batch, padding included."""

    row_count: int
    field_count: int
    member_count: int

    @classmethod
    def from_batches(cls, batches: BatchSchedule) -> Self:
        rows = batches.rows
        count = _count_max_members(rows.feature_ids, rows.bags, batches.order, batches.offsets) if rows.has_bags else 0
        # One member more than any batch has, so that the kernels' scan of the last bag stops inside the array.
        return cls(round_up(batches.max_batch_size, 128), rows.field_count, round_up(count + 1, 128) if count else 0)

    @property
    def entry_count(self) -> int:
        return self.row_count * self.field_count + self.member_count

    @property
    def word_count(self) -> int:
        return HEADER_SIZE + 2 * self.row_count + self.entry_count + 2 * self.member_count


@kernel_no_alloc
def _count_max_members(feature_ids: IndexArray, bags: Bags, order: IndexArray, offsets: Int64Array) -> int:
    """Return the largest number of bag members in one batch."""
    max_count = 0
    for step in range(len(offsets) - 1):
        count = 0
        for row in order[offsets[step] : offsets[step + 1]]:
            for feature_id in feature_ids[row]:
                if feature_id > BAG_FLAG:
                    count += bags.offsets[feature_id - BAG_FLAG + 1] - bags.offsets[feature_id - BAG_FLAG]
        max_count = max(max_count, count)
    return max_count


@kernel_no_alloc
def pack_batches(
    output: IndexArray, shape: PackedBatchShape, arrays: EpochArrays, offsets: Int64Array, first_step: int, seed: Any
) -> None:
    """Write one batch to each row of `output`. `first_step` is the model's step count before the first of them."""
    feature_ids, bags, labels, sample_weights, order = arrays
    field_count = shape.field_count
    weights_offset = HEADER_SIZE + shape.row_count
    for step in range(len(output)):
        words, floats = output[step], output[step].view(np.float32)
        ids = words[HEADER_SIZE + 2 * shape.row_count :]
        start, row_count = offsets[step], offsets[step + 1] - offsets[step]
        total_weight = 0.0
        for row in range(row_count):
            upcoming_row = order[min(start + row + _PREFETCH_DISTANCE, len(order) - 1)]
            for line_offset in range(0, field_count + 15, 16):  # 16 ids per cache line
                prefetch(feature_ids, upcoming_row * field_count + line_offset)
            prefetch(labels, upcoming_row)
            prefetch(sample_weights, upcoming_row)
            source_row = order[start + row]
            floats[HEADER_SIZE + row], floats[weights_offset + row] = labels[source_row], sample_weights[source_row]
            total_weight += abs(sample_weights[source_row])
            target, source = ids[row * field_count :], feature_ids[source_row]
            for field in range(field_count):
                target[field] = source[field]
        for row in range(row_count, shape.row_count):
            floats[HEADER_SIZE + row] = floats[weights_offset + row] = 0
        for entry in range(row_count * field_count, shape.row_count * field_count + shape.member_count):
            ids[entry] = EMPTY_BAG
        if shape.member_count:
            total_weight *= _pack_bags(ids, shape, bags, row_count)
        floats[CORRECTION_OFFSET] = compute_adam_correction(first_step + step + 1)
        floats[SCALE_OFFSET] = 2.0 ** (_FIXED_POINT_BITS - np.ceil(np.log2(max(total_weight, 1e-20))))
        words[SEED_OFFSET : SEED_OFFSET + 2].view(np.uint64)[0] = draw_random_word(seed, first_step + step)


@kernel_no_alloc
def _pack_bags(ids: IndexArray, shape: PackedBatchShape, bags: Bags, row_count: int) -> float:
    """Write the members of each bag. Return the largest factor by which one bag can scale a gradient."""
    members = ids[shape.row_count * shape.field_count :]
    parent_entries = members[shape.member_count :]
    weights = parent_entries[shape.member_count :].view(np.float32)
    count, max_norm = 0, 1.0
    for entry in range(row_count * shape.field_count):
        if ids[entry] >= BAG_FLAG:
            bag, norm = ids[entry] - BAG_FLAG, 0.0
            ids[entry] = BAG_FLAG + count
            for index in range(bags.offsets[bag], bags.offsets[bag + 1]):
                members[count], weights[count] = bags.indices[index], bags.per_sample_weights[index]
                parent_entries[count] = entry
                norm += abs(bags.per_sample_weights[index])
                count += 1
            max_norm = max(max_norm, norm)
    for index in range(count, shape.member_count):
        parent_entries[index] = EMPTY_BAG
    return max_norm
