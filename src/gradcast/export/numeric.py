"""Quantile bins, dense features and vectors in the graph, with the same results as `features`."""

import numpy as np
from onnx import TensorProto

from gradcast.export.graph import OnnxGraphBuilder, Tensor
from gradcast.features.lookup import RowLookup
from gradcast.features.quantiles import BIN_COUNTS, FINE_BIN_COUNT
from gradcast.features.string_hashing import MISSING_TOKEN
from gradcast.features.tokenizer import FIRST_BUCKET_TOKEN
from gradcast.features.vectors import MAX_Z_SCORE, VectorScaler


def add_numeric_features(
    graph: OnnxGraphBuilder, lookup: RowLookup, numbers: dict[str, Tensor], word_tokens: dict[str, Tensor]
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Return the (rows, 1) tokens of each bin field by name, and the (rows, k) float32 dense features, if any.

    Args:
        numbers: (rows, 1) float64 values of each of `lookup.numeric_columns`, by column name.
        word_tokens: (rows, 1) tokens of the cells that are not numbers, for the columns that may have such cells.
    """
    if not lookup.numeric_columns:
        return {}, None
    op, table = graph.add_op, lookup.bin_table
    values = op("Concat", *(numbers[column.name] for column in lookup.numeric_columns), axis=1)
    rounded = op("Cast", op("Cast", values, to=TensorProto.FLOAT), to=TensorProto.DOUBLE)
    values = op("Where", table.is_rounded, rounded, values)
    centered = op("Cast", op("Sub", values, table.offsets), to=TensorProto.FLOAT)
    dense_features = op("Slice", centered, [0], [lookup.dense_count], [1])
    if not lookup.binned_indices:
        return {}, dense_features
    binned = op("Unsqueeze", op("Gather", values, lookup.binned_indices, axis=1), [2])
    edges = graph.add_constant(table.edges[lookup.binned_indices])
    left, right = (
        op("ReduceSum", op("Cast", op(comparison, edges, binned), to=TensorProto.INT64), [2], keepdims=0)
        for comparison in ("Less", "LessOrEqual")
    )
    fields = [lookup.fields[index] for index in lookup.bin_field_indices]
    tokens = {}
    for bin_count in BIN_COUNTS:
        step = FINE_BIN_COUNT // bin_count
        bins = op("Div", op("Add", op("Div", left, step), op("Div", right, step)), 2)
        bin_tokens = op("Add", bins, FIRST_BUCKET_TOKEN.view(np.int64))
        for index, field in enumerate(field for field in fields if field.bin_count == bin_count):
            fallback = word_tokens.get(field.column, MISSING_TOKEN.view(np.int64))
            is_nan = op("IsNaN", numbers[field.column])
            tokens[field.name] = op("Where", is_nan, fallback, op("Slice", bin_tokens, [index], [index + 1], [1]))
    return tokens, dense_features


def convert_integers(graph: OnnxGraphBuilder, tokens: Tensor) -> Tensor:
    """Return the tokens of an integer column as float64, with NaN for the missing value."""
    is_missing = graph.add_op("Equal", tokens, MISSING_TOKEN.view(np.int64))
    return graph.add_op("Where", is_missing, np.array(np.nan), graph.add_op("Cast", tokens, to=TensorProto.DOUBLE))


def add_vector_bags(graph: OnnxGraphBuilder, vectors: Tensor, scaler: VectorScaler) -> tuple[Tensor, Tensor]:
    """Return the tokens and the per-sample weights of (rows, dimension) float32 `vectors`, in that shape."""
    op = graph.add_op
    means, inverse_deviations = scaler.get_standardization()
    is_missing = op("Or", op("IsNaN", vectors), op("IsInf", vectors))
    scores = op("Where", is_missing, 0.0, op("Mul", op("Sub", vectors, means), inverse_deviations))
    weights = op("Mul", op("Clip", scores, -MAX_Z_SCORE, MAX_Z_SCORE), scaler.weight_scale)
    return op("Expand", scaler.get_tokens().view(np.int64), op("Shape", vectors)), weights
