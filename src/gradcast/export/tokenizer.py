"""Convert strings to tokens in the graph, with the same results as `features.string_hashing`.

ONNX has no hash operator, so strings are looked up in a table of those that the model knows. Integers are parsed.
"""

from itertools import product

import numpy as np
import polars as pl
from onnx import TensorProto

from gradcast.export.graph import OnnxGraphBuilder, Tensor
from gradcast.features.string_hashing import tokenize_strings
from gradcast.logs.string_views import MISSING_STRINGS

UNKNOWN_TOKEN = -(2**63)  # no string has this token
_INTEGRAL_DECIMAL_PATTERN = r"-?[0-9]+\.0*"
_INT64_MAX = str(2**63 - 1)
# A 19-digit number fits int64 if it equals _INT64_MAX up to some position, and has a lower digit there.
_NINETEEN_DIGIT_PATTERN = "|".join(
    f"{_INT64_MAX[:index]}[{int(index == 0)}-{int(digit) - 1}][0-9]{{{18 - index}}}"
    for index, digit in enumerate(_INT64_MAX)
    if digit != "0"
)
_INT64_PATTERN = f"-?(0|[1-9][0-9]{{0,17}}|{_NINETEEN_DIGIT_PATTERN}|{_INT64_MAX})"
_FLOAT_PATTERN = r"[-+]?(([0-9]{1,99}\.?[0-9]{0,99}|\.[0-9]{1,99})([eE][-+]?0?[0-9]{1,2})?|(?i:inf|infinity))"


def strip_whitespace(graph: OnnxGraphBuilder, strings: Tensor) -> Tensor:
    """Strip each string. A blank one becomes "nan", because StringSplit would return no part for it."""
    return _split_first_part(graph, _replace_mismatches(graph, strings, r"(?s).*\S.*", "nan")[1], maxsplit=0)


def convert_to_tokens(graph: OnnxGraphBuilder, strings: Tensor, known_strings: pl.Series) -> Tensor:
    """Return the int64 token of each stripped string. `known_strings` are those that the model was trained on."""
    is_integral_decimal = graph.add_op("RegexFullMatch", strings, pattern=_INTEGRAL_DECIMAL_PATTERN)
    integer_parts = _split_first_part(graph, strings, delimiter=".", maxsplit=1)
    strings = graph.add_op("Where", is_integral_decimal, integer_parts, strings)
    is_integer, digits = _replace_mismatches(graph, strings, _INT64_PATTERN, "0")
    keys = _build_lookup_keys(known_strings)
    hashed_tokens = graph.add_lookup(strings, keys.to_list(), tokenize_strings(keys)[0].view(np.int64), UNKNOWN_TOKEN)
    return graph.add_op("Where", is_integer, graph.add_op("Cast", digits, to=TensorProto.INT64), hashed_tokens)


def parse_floats(graph: OnnxGraphBuilder, strings: Tensor, dtype: int = TensorProto.FLOAT) -> Tensor:
    """Return the value of each stripped string as a float of type `dtype`, or NaN if it is not a number."""
    return graph.add_op("Cast", _replace_mismatches(graph, strings, _FLOAT_PATTERN, "nan")[1], to=dtype)


def parse_numbers(graph: OnnxGraphBuilder, strings: Tensor) -> Tensor:
    """Return the float64 value of each stripped string, with true and false as 1 and 0."""
    numbers = parse_floats(graph, strings, TensorProto.DOUBLE)
    for pattern, value in (("(?i)true", 1), ("(?i)false", 0)):
        is_match = graph.add_op("RegexFullMatch", strings, pattern=pattern)
        numbers = graph.add_op("Where", is_match, np.array(value, np.float64), numbers)
    return numbers


def _replace_mismatches(graph: OnnxGraphBuilder, strings: Tensor, pattern: str, default: str) -> tuple[Tensor, Tensor]:
    """Return whether each string matches `pattern`, and `strings` with `default` in place of those that do not."""
    is_match = graph.add_op("RegexFullMatch", strings, pattern=pattern)
    return is_match, graph.add_op("Where", is_match, strings, graph.add_constant(default))


def _split_first_part(graph: OnnxGraphBuilder, strings: Tensor, **split_attributes: str | int) -> Tensor:
    first_parts = graph.add_op("Slice", graph.add_op("StringSplit", strings, **split_attributes), [0], [1], [-1])
    return graph.add_op("Reshape", first_parts, graph.add_op("Shape", strings), allowzero=1)


def _build_lookup_keys(known_strings: pl.Series) -> pl.Series:
    """Return `known_strings` as the graph normalizes them, plus the reserved strings in every letter case."""
    reserved = [
        "".join(letters)
        for string in (*MISSING_STRINGS, "true", "false")
        for letters in product(*({letter, letter.upper()} for letter in string))
    ]
    keys = pl.concat([*map(known_strings.str.strip_chars, (" ", " \t\r\n")), pl.Series(reserved)]).unique()
    keys = keys.str.replace(r"^(-?[0-9]+)\.0*$", "$1")
    return keys.filter(~keys.str.contains(f"^{_INT64_PATTERN}$")).unique().sort()
