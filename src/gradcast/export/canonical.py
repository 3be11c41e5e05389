"""Convert booleans and datetimes to their canonical text in the graph, with the same results as `logs.values`."""

import numpy as np
import polars as pl
from onnx import TensorProto

from gradcast.config import Settings
from gradcast.export.graph import OnnxGraphBuilder, Tensor
from gradcast.export.step_function import add_step_function, find_breakpoints
from gradcast.logs.time.timezones import to_timestamps
from gradcast.logs.values.canonical import BOOLEAN_SPELLINGS
from gradcast.native.types import Int64Array

_DAY_SECONDS = 86_400
_LOCAL_PATTERN = r"[0-9]{4}-(0[1-9]|1[0-2])-[0-3][0-9]([T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?)?"
_CLOCK_PATTERN = r"[0-9]{1,2}:[0-9]{2}:[0-9]{2}(\.0+)?"
_ZONE_PATTERN = "(Z|[-+][0-9]{2}(:?[0-9]{2})?)"


def canonicalize_strings(graph: OnnxGraphBuilder, strings: Tensor, column_name: str, settings: Settings) -> Tensor:
    """Convert a (rows, 1) input, if its column held booleans or datetimes in training."""
    column_format = settings.get_column_format(column_name)
    if column_format.is_boolean and column_name not in settings.multi:
        for word, spellings in BOOLEAN_SPELLINGS.items():
            is_match = graph.add_op("RegexFullMatch", strings, pattern=f"(?i){'|'.join(spellings)}")
            strings = graph.add_op("Where", is_match, graph.add_constant(word), strings)
    return _convert_datetimes(graph, strings, settings.timezone) if column_format.has_datetimes else strings


def _convert_datetimes(graph: OnnxGraphBuilder, strings: Tensor, timezone: str) -> Tensor:
    """Replace ISO 8601 text by its seconds since 1970, or since midnight. ONNX can split text, but not slice it."""
    op = graph.add_op

    def get_part(text: Tensor, delimiter: str, index: int) -> Tensor:
        """Return a part of the split text, or "0" if it has fewer parts."""
        padded = op("StringConcat", text, graph.add_constant(f"{delimiter}0" * (index + 1)))
        parts = op("Slice", op("StringSplit", padded, delimiter=delimiter), [index], [index + 1], [-1])
        return op("Reshape", parts, op("Shape", strings), allowzero=1)

    def get_integer(text: Tensor, delimiter: str, index: int) -> Tensor:
        return op("Cast", get_part(text, delimiter, index), to=TensorProto.INT64)

    def parse_clock(text: Tensor) -> Tensor:
        """Return the seconds of hh, hhmm, hh:mm or hh:mm:ss."""
        hours, minutes, seconds = (get_integer(text, ":", index) for index in range(3))
        is_compact = op("RegexFullMatch", text, pattern="[0-9]{4}")
        compact_minutes = op("Sub", hours, op("Mul", op("Div", hours, 100), 40))
        minutes = op("Where", is_compact, compact_minutes, op("Add", op("Mul", hours, 60), minutes))
        return op("Add", op("Mul", minutes, 60), seconds)

    is_datetime = op("RegexFullMatch", strings, pattern=f"{_LOCAL_PATTERN}{_ZONE_PATTERN}?")
    text = op("Where", is_datetime, strings, graph.add_constant("1970-01-01"))
    offset = op("Sub", parse_clock(get_part(text, "+", 1)), parse_clock(get_part(text, "-", 3)))
    day_and_clock = get_part(text, "-", 2)
    for delimiter in "+Z.":
        day_and_clock = get_part(day_and_clock, delimiter, 0)
    clock = op("Add", parse_clock(get_part(day_and_clock, "T", 1)), parse_clock(get_part(day_and_clock, " ", 1)))
    day = get_integer(get_part(day_and_clock, "T", 0), " ", 0)
    days = _count_days(graph, get_integer(text, "-", 0), get_integer(text, "-", 1), day)
    local_seconds = op("Add", op("Mul", days, _DAY_SECONDS), clock)
    if timezone != "UTC":
        is_local = op("RegexFullMatch", text, pattern=_LOCAL_PATTERN)
        offset = op("Where", is_local, _add_utc_offsets(graph, local_seconds, timezone), offset)
    is_clock = op("RegexFullMatch", strings, pattern=_CLOCK_PATTERN)
    since_midnight = parse_clock(get_part(op("Where", is_clock, strings, graph.add_constant("0")), ".", 0))
    seconds = op("Where", is_clock, since_midnight, op("Sub", local_seconds, offset))
    return op("Where", op("Or", is_datetime, is_clock), op("Cast", seconds, to=TensorProto.STRING), strings)


def _count_days(graph: OnnxGraphBuilder, year: Tensor, month: Tensor, day: Tensor) -> Tensor:
    """Return the days since 1970. The Gregorian calendar repeats every 400 years, so one cycle is tabulated."""
    op = graph.add_op
    month_starts = np.arange("0000-01", "0400-02", dtype="datetime64[M]").astype("datetime64[D]").astype(np.int64)
    month_index = op("Add", op("Mul", op("Mod", year, 400), 12), op("Sub", month, 1))
    cycle_days = op("Mul", op("Div", year, 400), int(month_starts[-1] - month_starts[0]))
    return op("Add", op("Add", cycle_days, op("Gather", month_starts, month_index)), op("Sub", day, 1))


def _add_utc_offsets(graph: OnnxGraphBuilder, local_seconds: Tensor, timezone: str) -> Tensor:
    def compute_offsets(seconds: Int64Array) -> Int64Array:
        return seconds - to_timestamps(pl.Series(seconds * 10**6), timezone).to_numpy() // 10**6

    grid = np.arange("1890", "2210", dtype="datetime64[D]").astype(np.int64) * _DAY_SECONDS
    transitions = find_breakpoints(compute_offsets, grid)
    return add_step_function(graph, local_seconds, transitions, compute_offsets(transitions))
