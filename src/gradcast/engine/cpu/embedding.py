"""The kernels that access the embedding tables: the FM's forward pass, and the sparse optimizer step.

They are bound by memory latency. An id's embedding and its optimizer moments are adjacent and aligned to cache
lines, and are prefetched well before use. Their inner loops are `while` loops on unsigned indices, and leave
bags to a second pass: Numba's `range`, negative indices and nested loops would each spill their registers.
"""

from typing import Any, NamedTuple

import numpy as np

from gradcast.engine.cpu.optimizers import ADAM, OptimizerConfig, apply_optimizer_step, compute_adam_correction
from gradcast.native import kernel_helper, kernel_inline, kernel_no_alloc
from gradcast.native.hashing import draw_random_word
from gradcast.native.simd import LANE_WIDTH, Lanes, load, prefetch, prefetch_for_write, reduce_sum, store, zeros
from gradcast.native.types import Float32Array, IndexArray, UInt64Array
from gradcast.sparse import BAG_FLAG, BIAS_ID, Bags

SLOT_COLUMN = 3  # of `linear`: the id's slot in the GradientAccumulator during a step, and 0 at all other times
_GATHER_PREFETCH_IDS = 80
_STEP_PREFETCH_IDS = np.uint64(24)
_ONE = np.uint64(1)


class EmbeddingTables(NamedTuple):
    embeddings: Float32Array  # (capacity, padded_dim × (1 + moment_count)): v, then the optimizer's moments
    linear: Float32Array  # (capacity, 4): w, two moments, SLOT_COLUMN


class OrderedRows(NamedTuple):
    """The features of `SparseRows` in a form that kernels accept, with the order in which to visit the rows."""

    feature_ids: IndexArray
    bags: Bags
    order: IndexArray


class BatchBuffers(NamedTuple):
    """The per-row values of one batch, which the forward and backward passes write and the optimizer step reads.

    Without a tower, the three per-row sums have `row_count` more rows for each field group: see `forward_field_group`.
    """

    feature_ids: IndexArray  # (field_count, row_count): field-major, because the step goes field by field
    embedding_sums: Float32Array  # (row_count, padded_dim): Σ v
    linear_sums: Float32Array  # (row_count,): Σ w
    logits: Float32Array  # (row_count,): the logit without Σ w and the bias; then overwritten with ∂loss/∂logit
    tower_inputs: Float32Array  # each row's concatenated embeddings
    tower_input_grad: Float32Array  # ∂loss/∂tower_inputs
    tower_stride: int  # between rows of those two; 0 without a tower


class GradientAccumulator(NamedTuple):
    """One thread's gradients, summed per distinct id in slots from 1. They are all zero between steps."""

    ids: IndexArray  # (slot_count,)
    embedding_grad: Float32Array  # (slot_count, padded_dim)
    linear_grad: Float32Array  # (slot_count,)


@kernel_inline
def _lookup_bag(tables: EmbeddingTables, bags: Bags, bag: Any, lanes: Lanes) -> Any:
    """Return the weighted sums of the embeddings and of the linear weights in a bag."""
    embedding, linear_weight = zeros(lanes), np.float32(0)
    entry, stop = np.uint64(bags.offsets[bag]), np.uint64(bags.offsets[bag + _ONE])
    while entry < stop:
        member_id, member_weight = bags.indices[entry], bags.per_sample_weights[entry]
        embedding += member_weight * load(tables.embeddings, member_id * tables.embeddings.shape[1], lanes)
        linear_weight += member_weight * tables.linear[member_id, 0]
        entry += _ONE
    return embedding, linear_weight


@kernel_inline
def forward_fm(
    tables: EmbeddingTables, rows: OrderedRows, start: int, stop: int, batch: BatchBuffers, batch_row: int, lanes: Lanes
) -> None:
    """Run the FM on the rows `rows.order[start:stop]`, and write the results to `batch` from `batch_row` on.

    `batch.logits` receives the pairwise term, ½ (‖Σ v‖² − Σ ‖v‖²).
    """
    fields = np.int64(0), rows.feature_ids.shape[1]
    _forward_fields(
        tables, rows, (np.int64(start), np.int64(stop)), fields, batch, np.int64(batch_row), np.int64(0), lanes
    )


@kernel_inline
def get_group_count(batch: BatchBuffers) -> int:
    return len(batch.logits) // batch.feature_ids.shape[1] - 1


@kernel_inline
def get_group_fields(batch: BatchBuffers, group: int) -> tuple[int, int]:
    """Return the start and stop of a field group."""
    field_count, group_count = len(batch.feature_ids), get_group_count(batch)
    return field_count * group // group_count, field_count * (group + 1) // group_count


@kernel_inline
def forward_field_group(
    tables: EmbeddingTables, rows: OrderedRows, positions: Any, group: int, batch: Any, lanes: Lanes
) -> None:
    """Run the FM on one group of fields, for the range `positions` of `rows.order`. See `combine_field_groups`."""
    sum_offset = (group + 1) * batch.feature_ids.shape[1]
    _forward_fields(tables, rows, positions, get_group_fields(batch, group), batch, np.int64(0), sum_offset, lanes)


@kernel_helper
def combine_field_groups(batch: BatchBuffers, start: int, stop: int, lanes: Lanes) -> None:
    """Compute the result of `forward_fm` for a range of the batch's rows, from that of every field group.

    The pairs of fields in different groups are those of an FM whose embeddings are the groups' sums.
    """
    padded_dim, capacity = LANE_WIDTH * len(lanes), batch.feature_ids.shape[1]
    group_count = get_group_count(batch)
    for row in range(start, stop):
        embedding_sum, square_sum, linear_sum, logit = zeros(lanes), zeros(lanes), np.float32(0), np.float32(0)
        for group in range(group_count):
            group_row = np.uint64((group + 1) * capacity + row)
            group_sum = load(batch.embedding_sums, np.int64(group_row) * padded_dim, lanes)
            embedding_sum += group_sum
            square_sum += group_sum * group_sum
            linear_sum += batch.linear_sums[group_row]
            logit += batch.logits[group_row]
        _store_sums(batch, row, embedding_sum, square_sum, linear_sum, lanes)
        batch.logits[row] += logit


@kernel_inline
def _store_sums(batch: Any, row: int, embedding_sum: Any, square_sum: Any, linear_sum: Any, lanes: Lanes) -> None:
    store(batch.embedding_sums, row * (LANE_WIDTH * len(lanes)), embedding_sum)
    batch.logits[np.uint64(row)] = np.float32(0.5) * reduce_sum(embedding_sum * embedding_sum - square_sum)
    batch.linear_sums[np.uint64(row)] = linear_sum


@kernel_helper
def _forward_fields(
    tables: Any, rows: Any, positions: Any, fields: Any, batch: Any, batch_row: int, sum_offset: int, lanes: Lanes
) -> None:
    """Run the FM on a range of `fields`. A row's sums are written `sum_offset` rows after its ids."""
    feature_ids, bags, order = rows
    embeddings, linear = tables
    padded_dim, stride = LANE_WIDTH * len(lanes), embeddings.shape[1]
    first_field, stop_field = np.uint64(fields[0]), np.uint64(fields[1])
    prefetch_rows, last = 1 + _GATHER_PREFETCH_IDS // max(fields[1] - fields[0], 1), len(order) - 1
    position = positions[0]
    while position < positions[1]:
        row_ids = feature_ids[order[np.uint64(position)]]
        upcoming_ids = feature_ids[order[np.uint64(min(position + prefetch_rows, last))]]
        distant_ids = feature_ids[order[np.uint64(min(position + 3 * prefetch_rows, last))]]
        input_offset = batch_row * batch.tower_stride
        embedding_sum, square_sum, linear_sum = zeros(lanes), zeros(lanes), np.float32(0)
        field, has_bags = first_field, False
        while field < stop_field:
            prefetch(distant_ids, field)
            upcoming_id = upcoming_ids[field] & ~BAG_FLAG
            prefetch(linear, upcoming_id * linear.shape[1])
            for line in range(0, padded_dim, 16):  # a cache line holds 16 floats
                prefetch(embeddings, upcoming_id * stride + line)
            batch.feature_ids[field, np.uint64(batch_row)] = feature_id = row_ids[field]
            if feature_id < BAG_FLAG:
                embedding = load(embeddings, feature_id * stride, lanes)
                embedding_sum += embedding
                square_sum += embedding * embedding
                linear_sum += linear[feature_id, 0]
                if batch.tower_stride:
                    store(batch.tower_inputs, input_offset + np.int64(field) * padded_dim, embedding)
            else:
                has_bags = True
            field += _ONE
        field = first_field
        while has_bags and field < stop_field:
            if row_ids[field] >= BAG_FLAG:
                embedding, linear_weight = _lookup_bag(tables, bags, np.uint64(row_ids[field] - BAG_FLAG), lanes)
                embedding_sum += embedding
                square_sum += embedding * embedding
                linear_sum += linear_weight
                if batch.tower_stride:
                    store(batch.tower_inputs, input_offset + np.int64(field) * padded_dim, embedding)
            field += _ONE
        _store_sums(batch, sum_offset + batch_row, embedding_sum, square_sum, linear_sum, lanes)
        batch_row += 1
        position += 1


@kernel_inline
def _compute_embedding_grad(batch: BatchBuffers, row: Any, field: int, embedding: Any, lanes: Lanes) -> Any:
    """Return ∂loss/∂`embedding`, which is that of `field` in the batch's `row`."""
    padded_dim = LANE_WIDTH * len(lanes)
    grad = batch.logits[row] * (load(batch.embedding_sums, np.int64(row) * padded_dim, lanes) - embedding)
    if batch.tower_stride:
        grad += load(batch.tower_input_grad, np.int64(row) * batch.tower_stride + field * padded_dim, lanes)
    return grad


@kernel_inline
def _accumulate_grad(
    slots: IndexArray, sums: GradientAccumulator, count: int, feature_id: Any, grad: Any, linear_grad: Any, lanes: Lanes
) -> int:
    """Add to an id's gradients, and return the new `count` of slots in use.

    The id's slot is stored beside its linear weight, so finding it needs no search and no branch.
    """
    existing_slot = slots[feature_id, SLOT_COLUMN]
    slot = np.uint32(existing_slot if existing_slot else count + 1)
    slots[feature_id, SLOT_COLUMN] = slot
    sums.ids[slot] = feature_id
    offset = slot * (LANE_WIDTH * len(lanes))
    store(sums.embedding_grad, offset, load(sums.embedding_grad, offset, lanes) + grad)
    sums.linear_grad[slot] += linear_grad
    return count + (existing_slot == 0)


@kernel_helper
def _step_field(
    tables: EmbeddingTables,
    bags: Bags,
    batch: BatchBuffers,
    row_count: int,
    field: int,
    accumulator: GradientAccumulator,
    optimizer: int,
    embedding_rate: np.float32,
    linear_rate: np.float32,
    lanes: Lanes,
) -> None:
    """Sum the batch's gradient for each distinct id of `field`, then update each id once."""
    embeddings, slots = tables.embeddings, tables.linear.view(np.uint32)
    padded_dim, stride = LANE_WIDTH * len(lanes), embeddings.shape[1]
    field_ids = batch.feature_ids[field]
    count, has_bags = 0, False
    row, stop_row = np.uint64(0), np.uint64(row_count)
    while row < stop_row:
        upcoming_id = field_ids[min(row + _STEP_PREFETCH_IDS, stop_row - _ONE)] & ~BAG_FLAG
        prefetch_for_write(slots, upcoming_id * slots.shape[1])
        for line in range(0, 2 * padded_dim, 16):
            prefetch_for_write(embeddings, upcoming_id * stride + line)
        feature_id = field_ids[row]
        if feature_id < BAG_FLAG:
            grad = _compute_embedding_grad(batch, row, field, load(embeddings, feature_id * stride, lanes), lanes)
            count = _accumulate_grad(slots, accumulator, count, feature_id, grad, batch.logits[row], lanes)
        else:
            has_bags = True
        row += _ONE
    row = np.uint64(0)
    while has_bags and row < stop_row:
        if field_ids[row] > BAG_FLAG:  # bag 0 is empty
            bag, logit_grad = np.uint64(field_ids[row] - BAG_FLAG), batch.logits[row]
            grad = _compute_embedding_grad(batch, row, field, _lookup_bag(tables, bags, bag, lanes)[0], lanes)
            entry, stop_entry = np.uint64(bags.offsets[bag]), np.uint64(bags.offsets[bag + _ONE])
            while entry < stop_entry:
                member, weight = bags.indices[entry], bags.per_sample_weights[entry]
                count = _accumulate_grad(slots, accumulator, count, member, weight * grad, weight * logit_grad, lanes)
                entry += _ONE
        row += _ONE

    slot = _ONE
    while slot <= np.uint64(count):
        feature_id = accumulator.ids[slot]
        offset = feature_id * stride
        embedding, moment1 = load(embeddings, offset, lanes), load(embeddings, offset + padded_dim, lanes)
        moment2 = load(embeddings, offset + 2 * padded_dim, lanes) if optimizer == ADAM else moment1
        grad = load(accumulator.embedding_grad, np.int64(slot) * padded_dim, lanes)
        embedding, moment1, moment2 = apply_optimizer_step(optimizer, embedding, moment1, moment2, grad, embedding_rate)
        store(embeddings, offset, embedding)
        store(embeddings, offset + padded_dim, moment1)
        if optimizer == ADAM:
            store(embeddings, offset + 2 * padded_dim, moment2)
        _step_linear_weight(tables.linear, feature_id, accumulator.linear_grad[slot], optimizer, linear_rate)
        store(accumulator.embedding_grad, np.int64(slot) * padded_dim, zeros(lanes))
        accumulator.linear_grad[slot] = 0
        tables.linear[feature_id, SLOT_COLUMN] = 0
        slot += _ONE


@kernel_inline
def _step_linear_weight(linear: Float32Array, feature_id: Any, grad: Any, optimizer: int, learning_rate: Any) -> None:
    linear[feature_id, 0], linear[feature_id, 1], linear[feature_id, 2] = apply_optimizer_step(
        optimizer, linear[feature_id, 0], linear[feature_id, 1], linear[feature_id, 2], grad, learning_rate
    )


@kernel_inline
def step_field_or_bias(
    tables: EmbeddingTables,
    bags: Bags,
    batch: BatchBuffers,
    row_count: int,
    field: int,
    accumulator: GradientAccumulator,
    config: OptimizerConfig,
    step: int,
    lanes: Lanes,
) -> None:
    """Take the optimizer step for one field's ids, or for the bias if `field` is the field count.

    `step` counts from the start of the epoch. No id is in two fields, so concurrent calls need no locks.
    """
    optimizer = config.optimizer
    correction = compute_adam_correction(config.first_step + step + 1) if optimizer == ADAM else np.float32(1)
    linear_rate = config.linear_rates[field] * correction
    if field < len(batch.feature_ids):
        embedding_rate = np.float32(config.embedding_rate) * correction
        _step_field(tables, bags, batch, row_count, field, accumulator, optimizer, embedding_rate, linear_rate, lanes)
    else:
        bias_grad = np.float32(0)
        for row in range(row_count):
            bias_grad += batch.logits[row]
        _step_linear_weight(tables.linear, BIAS_ID, bias_grad, optimizer, linear_rate)


@kernel_no_alloc
def initialize_embeddings(table: Float32Array, ids: IndexArray, keys: UInt64Array, dim: int, seed: np.uint64) -> None:
    """Draw v ≈ N(0, 0.01²) from `seed` and each id's hash key, so that neither its table row nor its age matters."""
    for index in range(len(ids)):
        stream = draw_random_word(seed, keys[index])
        for column in range(dim):
            bits = np.int64(draw_random_word(stream, column))
            # The sum of four uniform variates is close enough to normal here, and much cheaper.
            uniform_sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48 & 0xFFFF)
            table[ids[index], column] = (uniform_sum / 0xFFFF - 2) * 0.01 * 3**0.5
