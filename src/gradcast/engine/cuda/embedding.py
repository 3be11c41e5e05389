# mypy: allow-untyped-defs
"""The kernels on the embedding tables: look up ids with the FM, sum the gradients by id, and update each id once.

A batch's distinct ids are found without sorting. In `gather_embeddings`, every entry writes its own index to its id's
SLOT_COLUMN. The last write wins, and selects the entry that will update the id. `scatter_gradients` adds to that
entry's sums. The sums are 64-bit integers, whose addition is associative: the order of the atomics changes no bit.

A captured CUDA graph cannot take new arguments, so a step reads its batch's index in `ring` from `cursor`:
`gather_embeddings` copies cursor[0] to cursor[1] for the later kernels, and `update_tables` advances cursor[0].

`packing` defines entries and the batch layout. As in the FM equation, v is an embedding and w is a linear weight.
The compile-time parameters are:
    FIELDS: The number of fields.
    DIM, LANES: The padded embedding dimension, and that rounded up to a power of 2.
    STRIDE, LINEAR_STRIDE: The row lengths of `table` (embeddings) and `linear` (weights), optimizer state included.
    POOLED_STRIDE: The row length of `pooled`, which holds one embedding per field; 0 if it is not needed.
"""

import triton
import triton.language as tl

from gradcast.engine.cpu import embedding
from gradcast.engine.cuda import packing
from gradcast.engine.cuda.optimizers import apply_optimizer_step

SLOT_COLUMN, HEADER_SIZE = tl.constexpr(embedding.SLOT_COLUMN), tl.constexpr(packing.HEADER_SIZE)
CORRECTION_OFFSET, SCALE_OFFSET = tl.constexpr(packing.CORRECTION_OFFSET), tl.constexpr(packing.SCALE_OFFSET)
FLOAT_PTR, INT_PTR = tl.constexpr(tl.pointer_type(tl.float32)), tl.constexpr(tl.pointer_type(tl.int32))


@triton.jit
def locate_batch(ring, cursor, word_count):
    return ring + tl.load(cursor).to(tl.int64) * word_count


@triton.jit
def compute_batch_logit_grad(batch, row_count, row, logit):
    """Return `engine.objective.compute_logit_grad` for the rows `row` of a packed batch.

    The formula is repeated here because Triton can only run a function whose module imports `triton.language`.
    """
    labels = batch.to(FLOAT_PTR) + HEADER_SIZE
    return tl.load(labels + row_count + row) * (tl.sigmoid(logit) - tl.load(labels + row))


@triton.jit
def _load_ids(table, linear, id, entry, mask, column, DIM, STRIDE, LINEAR_STRIDE, TRAINING):
    """Return the embeddings v (rows, fields, LANES) and the linear weights w (rows, fields) of a tile of ids."""
    id = id.to(tl.int64)
    v = tl.load(table + id[:, :, None] * STRIDE + column, mask[:, :, None] & (column < DIM), 0.0)
    w = tl.load(linear + id * LINEAR_STRIDE, mask, 0.0)
    if TRAINING:
        slots = linear.to(INT_PTR) + id * LINEAR_STRIDE + SLOT_COLUMN
        # Writing only to an empty slot avoids thousands of writes to one address for a frequent id.
        tl.store(slots, entry + 1, tl.load(slots, mask, 1) == 0)
    return v, w


@triton.jit
def gather_embeddings(
    ring, cursor, word_count, row_count, member_count, table, linear, pooled, embedding_sums, logits, logit_grads,
    scale, FIELDS: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr, STRIDE: tl.constexpr,
    LINEAR_STRIDE: tl.constexpr, POOLED_STRIDE: tl.constexpr, HAS_BAGS: tl.constexpr, TRAINING: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_FIELDS: tl.constexpr,
):  # fmt: skip
    """Compute the FM's logits and their gradients for BLOCK_ROWS rows, BLOCK_FIELDS fields at a time."""
    batch = locate_batch(ring, cursor, word_count)
    ids = batch + HEADER_SIZE + 2 * row_count
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, LANES)[None, None, :]
    v_total = tl.zeros((BLOCK_ROWS, BLOCK_FIELDS, LANES), tl.float32)
    v_squares = tl.zeros((BLOCK_ROWS, BLOCK_FIELDS, LANES), tl.float32)
    w_total = tl.zeros((BLOCK_ROWS, BLOCK_FIELDS), tl.float32)
    for first_field in range(0, FIELDS, BLOCK_FIELDS):
        field = first_field + tl.arange(0, BLOCK_FIELDS)[None, :]
        entry = (row[:, None] * FIELDS + field).to(tl.int32)
        id = tl.load(ids + entry, field < FIELDS, -1)  # BAG_FLAG is the sign bit, so a bag is negative
        v, w = _load_ids(table, linear, id, entry, id >= 0, column, DIM, STRIDE, LINEAR_STRIDE, TRAINING)
        if HAS_BAGS:
            member = row_count * FIELDS + (id & 0x7FFFFFFF)
            active = tl.load(ids + member_count + member, (id < 0) & (field < FIELDS), -1) == entry
            while tl.max(active.to(tl.int32)) > 0:
                member_id = tl.load(ids + member, active, 0)
                weight = tl.load(ids.to(FLOAT_PTR) + 2 * member_count + member, active, 0.0)
                v_member, w_member = _load_ids(
                    table, linear, member_id, member, active, column, DIM, STRIDE, LINEAR_STRIDE, TRAINING
                )
                v += weight[:, :, None] * v_member
                w += weight * w_member
                member += 1
                active = tl.load(ids + member_count + member, active, -1) == entry
        if POOLED_STRIDE:
            offsets = (row[:, None] * POOLED_STRIDE + field * DIM)[:, :, None] + column
            tl.store(pooled + offsets, v, (field < FIELDS)[:, :, None] & (column < DIM))
        v_total += v
        v_squares += v * v
        w_total += w
    v_sum, lane = tl.sum(v_total, 1), tl.arange(0, LANES)[None, :]
    logit = scale * 0.5 * tl.sum(v_sum * v_sum - tl.sum(v_squares, 1), 1) + tl.sum(w_total, 1) + tl.load(linear)
    tl.store(logits + row, logit)
    if TRAINING:
        tl.store(embedding_sums + row[:, None] * DIM + lane, v_sum, lane < DIM)
        tl.store(logit_grads + row, compute_batch_logit_grad(batch, row_count, row, logit))
        if tl.program_id(0) == 0:
            tl.store(cursor + 1, tl.load(cursor))


@triton.jit
def _get_parent_entry(ids, entry, mask, row_count, member_count, FIELDS, HAS_BAGS):
    """Return row * FIELDS + field for each entry: the entry itself, or its parent if it is a bag member."""
    parent = entry
    if HAS_BAGS:
        is_member = mask & (entry >= row_count * FIELDS)
        parent = tl.where(is_member, tl.load(ids + member_count + entry, is_member, 0), entry)
    return parent


# If Triton knows that `v_grads` is aligned, it gives each thread two columns, and each atomic half fills its sectors.
@triton.jit(do_not_specialize_on_alignment=["v_grads"])
def scatter_gradients(
    ring, cursor, word_count, row_count, member_count, table, linear, pooled, pooled_grads, embedding_sums, logit_grads,
    v_grads, w_grads, FIELDS: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr, STRIDE: tl.constexpr,
    POOLED_STRIDE: tl.constexpr, HAS_BAGS: tl.constexpr, HAS_TOWER: tl.constexpr, BLOCK_ENTRIES: tl.constexpr,
):  # fmt: skip
    """Add the gradients of BLOCK_ENTRIES entries to their ids' fixed-point sums, `v_grads` and `w_grads`."""
    batch = locate_batch(ring, cursor + 1, word_count)
    ids = batch + HEADER_SIZE + 2 * row_count
    entry = tl.program_id(0) * BLOCK_ENTRIES + tl.arange(0, BLOCK_ENTRIES)
    id = tl.load(ids + entry).to(tl.int64)
    is_id, column = id >= 0, tl.arange(0, LANES)[None, :]
    mask = is_id[:, None] & (column < DIM)
    slot = tl.load(linear.to(INT_PTR) + id * 4 + SLOT_COLUMN, is_id, 1).to(tl.int64) - 1
    parent = _get_parent_entry(ids, entry, is_id, row_count, member_count, FIELDS, HAS_BAGS)
    row = (parent // FIELDS).to(tl.int64)
    offsets = (row * POOLED_STRIDE + parent % FIELDS * DIM)[:, None] + column
    v = tl.load(pooled + offsets if HAS_BAGS else table + id[:, None] * STRIDE + column, mask, 0.0)
    logit_grad = tl.load(logit_grads + row, is_id, 0.0)
    v_grad = logit_grad[:, None] * (tl.load(embedding_sums + row[:, None] * DIM + column, mask, 0.0) - v)
    if HAS_TOWER:
        v_grad += tl.load(pooled_grads + offsets, mask, 0.0)
    scale = tl.load(batch.to(FLOAT_PTR) + SCALE_OFFSET) + tl.zeros((BLOCK_ENTRIES,), tl.float32)
    if HAS_BAGS:
        scale *= tl.load(ids.to(FLOAT_PTR) + 2 * member_count + entry, is_id & (entry >= row_count * FIELDS), 1.0)
    tl.atomic_add(v_grads + slot[:, None] * DIM + column, (v_grad * scale[:, None]).to(tl.int64), mask, "relaxed")
    tl.atomic_add(w_grads + slot, (logit_grad * scale).to(tl.int64), is_id, "relaxed")


@triton.jit(do_not_specialize=["ring_length"])
def update_tables(
    ring, cursor, word_count, row_count, member_count, ring_length, table, linear, logit_grads, v_grads, w_grads,
    w_rates, v_rate, FIELDS: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr, STRIDE: tl.constexpr,
    HAS_BAGS: tl.constexpr, ADAM: tl.constexpr, BLOCK_ENTRIES: tl.constexpr,
):  # fmt: skip
    """Update the ids of this program's selected entries, and zero their sums. Program 0 updates the bias."""
    batch = locate_batch(ring, cursor + 1, word_count)
    correction = tl.load(batch.to(FLOAT_PTR) + CORRECTION_OFFSET) if ADAM else 1.0
    if tl.program_id(0) == 0:
        row, total, start = tl.arange(0, 2048), tl.zeros((2048,), tl.float32), 0
        while start < row_count:
            total += tl.load(logit_grads + start + row, start + row < row_count, 0.0)
            start += 2048
        bias = tl.arange(0, 1)
        apply_optimizer_step(linear + bias, 1, tl.sum(total), tl.load(w_rates + FIELDS) * correction, bias == 0, ADAM)
        tl.store(cursor, (tl.load(cursor + 1) + 1) % ring_length)
    else:
        ids = batch + HEADER_SIZE + 2 * row_count
        entry = (tl.program_id(0) - 1) * BLOCK_ENTRIES + tl.arange(0, BLOCK_ENTRIES)
        id = tl.load(ids + entry).to(tl.int64)
        slots = linear.to(INT_PTR) + id * 4 + SLOT_COLUMN
        is_selected, column = tl.load(slots, id >= 0, 0) == entry + 1, tl.arange(0, LANES)[None, :]
        mask = is_selected[:, None] & (column < DIM)
        inverse_scale = 1 / tl.load(batch.to(FLOAT_PTR) + SCALE_OFFSET)
        v_grad_pointers = v_grads + entry.to(tl.int64)[:, None] * DIM + column
        v_grad = tl.load(v_grad_pointers, mask, 0).to(tl.float32) * inverse_scale
        w_grad = tl.load(w_grads + entry, is_selected, 0).to(tl.float32) * inverse_scale
        field = _get_parent_entry(ids, entry, is_selected, row_count, member_count, FIELDS, HAS_BAGS) % FIELDS
        w_rate = tl.load(w_rates + field)
        apply_optimizer_step(table + id[:, None] * STRIDE + column, DIM, v_grad, v_rate * correction, mask, ADAM)
        apply_optimizer_step(linear + id * 4, 1, w_grad, w_rate * correction, is_selected, ADAM)
        tl.debug_barrier()  # several threads may read one slot or sum, and all must do so before it is zeroed
        tl.store(v_grad_pointers, 0, mask)
        tl.store(w_grads + entry, 0, is_selected)
        tl.store(slots, 0, is_selected)
