"""A dictionary's values as plain arrays for a state file. Distinct values gain little from Parquet's encodings."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradcast.errors import InputError
from gradcast.native.types import BoolArray, Int64Array


def pack_strings(strings: pl.Series) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Return the byte length of each string, and their concatenated UTF-8 bytes. A null is empty."""
    strings = strings.fill_null("") if strings.has_nulls() else strings
    array = strings.to_arrow(compat_level=pl.CompatLevel.oldest())  # offsets and contiguous bytes
    offsets: Int64Array = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
    return np.diff(offsets).astype(np.int32), np.frombuffer(array.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]


def unpack_strings(lengths: NDArray[np.int32], data: NDArray[np.uint8], null_index: int | None = None) -> pl.Series:
    import pyarrow as pa  # slow to import

    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    validity = pa.py_buffer(np.packbits(~_mark_null(len(lengths), null_index), bitorder="little"))
    try:
        strings = pa.LargeStringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(data), validity)
        strings.validate(full=True)
    except pa.ArrowInvalid as error:
        raise InputError(f"the stored strings are damaged: {error}") from None
    return pl.Series(strings)


def pack_values(values: pl.Series) -> dict[str, Any]:
    """Pack distinct strings or integers. The keys are part of the model directory format."""
    name, values = values.name, values.alias("")  # Polars reads a name such as ^a$ as a pattern
    state = {"name": name, "null_index": values.is_null().arg_max() if values.has_nulls() else None}
    if values.dtype == pl.String:
        return state | dict(zip(("lengths", "bytes"), pack_strings(values), strict=True))
    return state | {"integers": (values.fill_null(0) if values.has_nulls() else values).to_numpy()}


def unpack_values(state: dict[str, Any]) -> pl.Series:
    """Build the values with PyArrow: Polars would start its thread pool, and a later fork could not predict."""
    import pyarrow as pa

    if "integers" not in state:
        return unpack_strings(state["lengths"], state["bytes"], state["null_index"]).alias(state["name"])
    integers = state["integers"]
    return pl.Series(state["name"], pa.array(integers, mask=_mark_null(len(integers), state["null_index"])))


def _mark_null(value_count: int, null_index: int | None) -> BoolArray:
    return np.arange(value_count) == (-1 if null_index is None else null_index)
