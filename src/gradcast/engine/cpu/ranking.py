"""Score candidates that share a context, whose part of the FM and of the tower's first layer is computed once.

With sums over the context's fields marked c, and over a candidate's marked i, the pairwise term is
pairwise_c + ⟨Σ v_c, Σ v_i⟩ + pairwise_i. The candidates go through a narrower tower, whose first layer has only their
fields' weights, and the context's partial product as its bias.
"""

import threading
from functools import lru_cache

import numpy as np

from gradcast.engine.cpu.embedding import EmbeddingTables, OrderedRows, forward_fm
from gradcast.engine.cpu.mlp import MlpWeights, forward_mlp
from gradcast.engine.cpu.training_loop import TILE_ROWS, ModelArrays, score_rows
from gradcast.engine.cpu.workspace import get_model_arrays, get_row_order
from gradcast.engine.mlp_layout import MlpParameters
from gradcast.engine.partial_rows import PartialRows
from gradcast.native import kernel_helper, kernel_no_alloc
from gradcast.native.compilation import call_unchecked
from gradcast.native.simd import LANE_WIDTH, load, reduce_sum
from gradcast.native.types import Float32Array, Int64Array
from gradcast.sparse import EMPTY_BAG


def compute_candidate_logits(
    tables: EmbeddingTables, tower: MlpParameters, scale: float, context: PartialRows, candidates: PartialRows
) -> Float32Array:
    """Return each candidate's logit. `scale` is that of a `LogitAdjustment`."""
    rows, field_indices = candidates.rows, candidates.field_indices
    context_ids = np.empty((1, tower.field_count), np.uint32)
    context_ids.fill(EMPTY_BAG)
    context_ids[0][context.field_indices] = context.rows.feature_ids[0]
    narrow_tower = _allocate_tower(threading.get_ident(), tower.hidden, tower.dim, len(field_indices))
    logits = np.empty(len(rows), np.float32)
    call_unchecked(
        _score_candidates,
        tower.dim,
        get_model_arrays(tables, tower, tower.field_count, 1),
        OrderedRows(context_ids, context.rows.bags, get_row_order(0, 1)),
        get_model_arrays(tables, narrow_tower, len(field_indices), TILE_ROWS),
        OrderedRows(np.ascontiguousarray(rows.feature_ids), rows.bags, get_row_order(0, len(rows))),
        field_indices,
        scale,
        logits,
    )
    return logits


@lru_cache(maxsize=32)
def _allocate_tower(thread_id: int, hidden: tuple[int, ...], dim: int, field_count: int) -> MlpParameters:
    return MlpParameters(hidden, dim, field_count)


@kernel_helper
def _copy_floats(source: Float32Array, target: Float32Array, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@kernel_helper
def _fill_narrow_tower(model: ModelArrays, narrow: MlpWeights, field_indices: Int64Array) -> None:
    """The context's embeddings must be the first row of the tower's input in `model`, and all else there zero."""
    mlp, buffers = model.mlp, model.mlp_buffers
    first_layer = MlpWeights(mlp.layer_widths[:2], mlp.layer_offsets, mlp.weights)  # as the last, it has no ReLU
    forward_mlp(first_layer, buffers, np.int64(0), np.int64(1), 0.0, np.uint64(0))
    source, target, width = mlp.weights[0], narrow.weights[0], mlp.layer_widths[1]
    field_size = LANE_WIDTH * len(model.lanes) * width
    for index in range(len(field_indices)):
        _copy_floats(source[field_indices[index] * field_size :], target[index * field_size :], field_size)
    _copy_floats(buffers.activations[buffers.offsets[1] :], target[narrow.layer_widths[0] * width :], width)
    later_layers = source[mlp.layer_offsets[1] :]
    _copy_floats(later_layers, target[narrow.layer_offsets[1] :], len(later_layers))


@kernel_no_alloc
def _score_candidates(
    model: ModelArrays,
    context: OrderedRows,
    narrow_model: ModelArrays,
    candidates: OrderedRows,
    field_indices: Int64Array,
    scale: float,
    logits: Float32Array,
) -> None:
    batch, lanes = model.batch, model.lanes
    forward_fm(model.tables, context, np.int64(0), np.int64(1), batch, np.int64(0), lanes)
    context_sum = load(batch.embedding_sums, 0, lanes)
    context_logit = np.float32(scale) * batch.logits[0] + batch.linear_sums[0]
    if batch.tower_stride:
        _fill_narrow_tower(model, narrow_model.mlp, field_indices)
    for start in range(0, len(logits), TILE_ROWS):
        order = candidates.order[start : start + TILE_ROWS]
        score_rows(narrow_model, OrderedRows(candidates.feature_ids, candidates.bags, order), scale, logits[start:])
        for row in range(len(order)):
            embedding_sum = load(narrow_model.batch.embedding_sums, row * LANE_WIDTH * len(lanes), lanes)
            logits[start + row] += np.float32(scale) * reduce_sum(context_sum * embedding_sum) + context_logit
