"""Add one graph input per column, and convert it to the tokens of its fields, with the same results as `features`."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from onnx import TensorProto

from gradcast.errors import InputError
from gradcast.export.canonical import canonicalize_strings
from gradcast.export.graph import OnnxGraphBuilder, Tensor
from gradcast.export.numeric import add_numeric_features, add_vector_bags, convert_integers
from gradcast.export.step_function import add_step_function, find_breakpoints
from gradcast.export.tokenizer import UNKNOWN_TOKEN, convert_to_tokens, parse_floats, parse_numbers, strip_whitespace
from gradcast.features import FeatureEncoder
from gradcast.features.column import Field
from gradcast.features.imputation import Imputer
from gradcast.features.string_hashing import MISSING_TOKEN, tokenize_strings
from gradcast.features.tokenizer import bucketize, tokenize_column
from gradcast.logs.time.timezones import to_local_time
from gradcast.native.types import Float32Array, Int64Array

_HOUR_SECONDS, _DAY_SECONDS = 3600, 86400
_INFINITY_BITS = 0x7F800000  # float32


class FieldInputs(NamedTuple):
    """The encoded rows, as tensors of the graph."""

    tokens: dict[str, Tensor]  # (rows, k) by field name
    weights: dict[str, Tensor]  # (rows, k) per-sample weights, for each field whose cells may be bags
    dense_features: Tensor | None  # (rows, dense_count) float32, as in `SparseRows`; None if there are none


def add_field_inputs(graph: OnnxGraphBuilder, encoder: FeatureEncoder, integer_columns: Collection[str]) -> FieldInputs:
    """Add an input for each column of `encoder`, and encode them as its fields."""
    op = graph.add_op
    column_tokens, column_weights, numbers = _add_column_inputs(graph, encoder, integer_columns)
    tokens, dense_features = add_numeric_features(graph, encoder.row_lookup, numbers, column_tokens)
    weights = {}
    for field in encoder.fields:
        if field.is_retired:
            tokens[field.name] = op("Expand", UNKNOWN_TOKEN, op("Shape", numbers[field.column]))
        elif not field.bin_count:
            tokens[field.name] = column_tokens[field.column]
            if field.column in column_weights:
                weights[field.name] = column_weights[field.column]
        if field.imputer and not field.is_retired:
            imputed = _impute_tokens(graph, field.imputer, tokens[field.name], weights.get(field.name))
            tokens[field.name], weights[field.name] = imputed
    return FieldInputs(tokens, weights, dense_features)


def _add_column_inputs(
    graph: OnnxGraphBuilder, encoder: FeatureEncoder, integer_columns: Collection[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, Tensor]]:
    """Return the tokens, the per-sample weights and the float64 numbers of the columns that have them, by name."""
    settings, columns = encoder.settings, encoder.schema.columns
    known_strings = encoder.token_strings.to_frame().get_column("text")
    tokens = _add_time_features(graph, settings.time, settings.time_feature, settings.timezone) if settings.time else {}
    categorical = [name for name, column in columns.items() if column.kind == "id" and not column.is_weighted]
    if invalid := set(integer_columns) - (set(categorical) - set(tokens)):
        raise InputError(
            f'--integer names "{min(invalid)}", which is not among the categorical columns: {", ".join(categorical)}'
        )
    strings, numbers, weights = {}, {}, {}
    mixed_columns = _find_mixed_numeric_columns(encoder, known_strings)
    add_column = partial(_add_column_input, graph)

    def add_text_column(name: str, doc: str) -> Tensor:
        return canonicalize_strings(graph, add_column(name, doc), name, settings)

    for name, column in columns.items():
        if name in tokens:
            continue
        if column.scaler:
            doc, dimension = "a vector, as float32", column.scaler.dimension
            vectors = graph.add_input(get_input_name(name), TensorProto.FLOAT, doc, dimension)
            tokens[name], weights[name] = add_vector_bags(graph, vectors, column.scaler)
        elif column.is_weighted:
            strings[name], weights[name] = _add_weighted_inputs(graph, get_input_name(name))
        elif column.kind == "multi":
            separators = (*settings.get_separators(name), *settings.get_extra_separators(name))
            doc = "ids joined by |" if settings.get_column_format(name).has_commas_in_ids else "ids joined by | , or ;"
            strings[name], weights[name] = _split_ids(graph, add_column(name, doc), separators)
        elif name in integer_columns:
            tokens[name] = add_column(name, "an id, as int64", TensorProto.INT64)
        elif column.kind == "id":
            strings[name] = add_text_column(
                name, "an integer or a date, as text" if column.sketch else "an id, as text"
            )
        elif name in mixed_columns or settings.get_column_format(name).has_datetimes:
            strings[name] = add_text_column(name, "a number or word, as text")
        elif column.is_rounded or column.uses_log_buckets:
            numbers[name] = add_column(name, "a number, as float32", TensorProto.FLOAT)
        else:
            numbers[name] = add_column(name, "a number, as float64", TensorProto.DOUBLE)
    strings = graph.map_tensors(partial(strip_whitespace, graph), strings)
    tokens |= graph.map_tensors(partial(convert_to_tokens, graph, known_strings=known_strings), strings)
    bucketed = {
        name: numbers[name] if name in numbers else parse_floats(graph, strings[name])
        for name, column in columns.items()
        if column.kind == "quantity" and column.uses_log_buckets and not column.is_weighted
    }
    add_buckets = partial(_add_buckets, graph, settings.protocol_options.use_paper_buckets)
    for name, buckets in graph.map_tensors(add_buckets, bucketed).items():
        fallback = tokens.get(name, MISSING_TOKEN.view(np.int64))
        tokens[name] = graph.add_op("Where", graph.add_op("IsNaN", bucketed[name]), fallback, buckets)

    def add_float64_values(name: str) -> Tensor:
        if name in numbers:
            return graph.add_op("Cast", numbers[name], to=TensorProto.DOUBLE)
        if name in weights:
            return _parse_single_ids(graph, strings[name], weights[name])
        return parse_numbers(graph, strings[name]) if name in strings else convert_integers(graph, tokens[name])

    return tokens, weights, {name: add_float64_values(name) for name, column in columns.items() if column.has_numbers}


def _parse_single_ids(graph: OnnxGraphBuilder, ids: Tensor, weights: Tensor) -> Tensor:
    """Return the number in each cell that has one id, for a column of integers that became multi-valued."""
    first_ids, first_weights = (graph.add_op("Slice", tensor, [0], [1], [1]) for tensor in (ids, weights))
    is_single = graph.add_op("Equal", first_weights, 1.0)
    return graph.add_op("Where", is_single, parse_numbers(graph, first_ids), np.array(np.nan))


def _impute_tokens(
    graph: OnnxGraphBuilder, imputer: Imputer, tokens: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Append the imputer's bag to each row, and move the weight of the row's missing tokens to it."""
    op = graph.add_op
    bag_tokens, bag_weights = imputer.get_bag()
    is_missing = op("Cast", op("Equal", tokens, MISSING_TOKEN.view(np.int64)), to=TensorProto.FLOAT)
    missing_weights = op("Mul", is_missing, weights or 1.0)
    appended_weights = op("Mul", op("ReduceSum", missing_weights, [1]), bag_weights)
    appended_tokens = op("Expand", bag_tokens.view(np.int64), op("Shape", appended_weights))
    kept_weights = op("Sub", weights or 1.0, missing_weights)
    return op("Concat", tokens, appended_tokens, axis=1), op("Concat", kept_weights, appended_weights, axis=1)


def get_input_name(column: str) -> str:
    return "p_input" if column == "p" else column  # the output is named `p`


def _add_column_input(graph: OnnxGraphBuilder, column: str, doc: str, dtype: int = TensorProto.STRING) -> Tensor:
    """Add a (rows,) input and return it as (rows, 1)."""
    return graph.add_op("Unsqueeze", graph.add_input(get_input_name(column), dtype, doc), [1])


def _find_mixed_numeric_columns(encoder: FeatureEncoder, known_strings: pl.Series) -> list[str]:
    """Return the numeric columns in which a non-numeric string, such as "unknown", has an id of its own."""
    numeric_fields = [field for field in encoder.fields if field.source.kind == "quantity" and not field.is_weighted]
    if not numeric_fields or not len(known_strings):
        return []
    tokens = tokenize_strings(known_strings)[0]
    is_non_numeric = (tokenize_column(known_strings, "quantity", False).tokens == tokens) & (tokens != MISSING_TOKEN)

    def has_string_id(field: Field) -> bool:
        ids = encoder.vocabulary.lookup_tokens(tokens[is_non_numeric], [(field.salt, field.oov_index)])
        return bool((ids != field.oov_index).any())

    return [field.column for field in numeric_fields if has_string_id(field)]


def _add_buckets(graph: OnnxGraphBuilder, use_paper_buckets: bool, numbers: Tensor) -> Tensor:
    def to_floats(ordinals: Int64Array) -> Float32Array:
        """Map consecutive integers to consecutive float32 values, with 0 at ordinal 0."""
        return np.copysign(np.abs(ordinals).astype(np.uint32).view(np.float32), ordinals, dtype=np.float32)

    grid = np.array([-_INFINITY_BITS, _INFINITY_BITS])
    edges = to_floats(find_breakpoints(lambda ordinals: bucketize(to_floats(ordinals), use_paper_buckets), grid))
    return add_step_function(graph, numbers, edges, bucketize(edges, use_paper_buckets).view(np.int64))


def _split_ids(graph: OnnxGraphBuilder, strings: Tensor, separators: Collection[str]) -> tuple[Tensor, Tensor]:
    """Split multi-valued strings into ids and weights. Each of a row's n ids has the weight 1/√n."""
    for separator in separators:
        strings = graph.add_op("Flatten", graph.add_op("StringSplit", strings, delimiter=separator))
    ids, mask = _append_missing_id(graph, strings)
    return ids, graph.add_op("Div", mask, graph.add_op("Sqrt", graph.add_op("ReduceSum", mask, [1])))


def _add_weighted_inputs(graph: OnnxGraphBuilder, name: str) -> tuple[Tensor, Tensor]:
    """Add inputs for ids and their values. A value x has the weight sign(x) · (min(|x|, 1) + log(max(|x|, 1)))."""
    op = graph.add_op
    ids = graph.add_input(name, TensorProto.STRING, 'ids, padded with ""', f"{name} ids")
    ids, mask = _append_missing_id(graph, ids)
    values = graph.add_input(f"{name}.values", TensorProto.FLOAT, "the value of each id", f"{name} ids")
    values = op("Pad", op("Where", op("IsNaN", values), 1.0, values), [0, 0, 0, 1], 1.0)
    magnitudes = op("Abs", values)
    compressed = op("Add", op("Min", magnitudes, 1.0), op("Log", op("Max", magnitudes, 1.0)))
    return ids, op("Mul", op("Mul", op("Sign", values), compressed), mask)


def _append_missing_id(graph: OnnxGraphBuilder, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Append the missing-value id to each row. The mask is 1 for non-empty ids, and for that id in an empty row."""
    op = graph.add_op
    mask = op("Cast", op("RegexFullMatch", ids, pattern="(?s).+"), to=TensorProto.FLOAT)
    is_empty = op("Relu", op("Sub", 1.0, op("ReduceSum", mask, [1])))
    missing_ids = op("Expand", graph.add_constant(""), op("Shape", is_empty))
    return op("Concat", ids, missing_ids, axis=1), op("Concat", mask, is_empty, axis=1)


def _add_time_features(graph: OnnxGraphBuilder, column: str, parts: Collection[str], zone: str) -> dict[str, Tensor]:
    if not parts:
        return {}

    def compute_utc_offsets(seconds: Int64Array) -> Int64Array:
        return to_local_time(seconds * 10**6, zone) // 10**6 - seconds

    op = graph.add_op
    seconds = _add_column_input(graph, column, "seconds since 1970, as int64", TensorProto.INT64)
    grid = np.arange("1900", "2200", dtype="datetime64[D]").astype(np.int64) * _DAY_SECONDS
    transitions = find_breakpoints(compute_utc_offsets, grid)
    local_seconds = op("Add", seconds, add_step_function(graph, seconds, transitions, compute_utc_offsets(transitions)))
    since_monday = op("Mod", op("Add", local_seconds, 3 * _DAY_SECONDS), 7 * _DAY_SECONDS)  # 1970-01-01 was a Thursday
    features = {
        "hour": op("Div", op("Mod", since_monday, _DAY_SECONDS), _HOUR_SECONDS),
        "weekday": op("Add", op("Div", since_monday, _DAY_SECONDS), 1),
    }
    return {f"time.{part}": features[part] for part in parts}
