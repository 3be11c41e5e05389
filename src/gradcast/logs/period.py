"""One period of a log, before feature encoding."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from gradcast.logs.dictionary import DictionaryTable
from gradcast.native.types import Float32Array, Float64Array, Int64Array, UInt64Array

NO_LABEL_TIME = np.iinfo(np.int64).max  # the label time of a negative or pending row

# Attribute → stored key. The keys are part of the model directory format.
_STATE_KEYS = {
    "period_number": "number",
    "labels": "labels",
    "sample_weights": "weights",
    "period_fraction": "phase",
    "row_indices": "positions",
    "baseline": "baseline",
    "segments": "segments",
}
_OPTIONAL_STATE_KEYS = ("timestamps", "label_timestamps", "row_ids")  # attributes too; format 1 lacks them


@dataclass(frozen=True)
class RawPeriod:
    """The rows of one period, in input order. Every array has shape (row_count,), and row_count may be 0."""

    period_number: int  # see Calendar; consecutive periods have consecutive numbers
    features: DictionaryTable  # the feature columns, with normalized names; there may be none
    labels: Float32Array  # 0 or 1
    sample_weights: Float32Array | None  # the weight column times the correction for negative downsampling
    period_fraction: Float32Array  # elapsed fraction of the period at each row's time, in [0, 1)
    row_indices: Int64Array  # 0-based index of each row in the whole input, or of the aggregated row that it came from
    baseline: Float64Array | None  # the logged predictions
    segments: pl.DataFrame  # the --group and --slice columns, as strings
    timestamps: Int64Array | None = None  # with --label-time: microseconds since 1970, or period numbers
    label_timestamps: Int64Array | None = None  # when each positive became known, and NO_LABEL_TIME in other rows
    row_ids: UInt64Array | None = None  # with --row-id: the hash of each id

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def columns(self) -> pl.DataFrame:
        """The feature columns as a Polars table, which is decoded on each access."""
        return self.features.decode()

    def with_columns(self, columns: pl.DataFrame) -> Self:
        """Return a copy with these feature columns instead of its own."""
        return replace(self, features=DictionaryTable.encode(columns))

    def select_rows(self, indices: Int64Array) -> Self:
        arrays: dict[str, Any] = {
            name: value[indices]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray | pl.DataFrame) and len(value)
        }
        return replace(self, features=DictionaryTable.concatenate([self.features.select_rows(indices)]), **arrays)

    @classmethod
    def empty(cls, period_number: int) -> Self:
        floats = np.zeros(0, np.float32)
        features = DictionaryTable({}, 0)
        return cls(period_number, features, floats, None, floats, np.zeros(0, np.int64), None, pl.DataFrame())

    def state_dict(self) -> dict[str, Any]:
        state = {key: getattr(self, attribute) for attribute, key in _STATE_KEYS.items()} | self.features.state_dict()
        return state | {key: value for key in _OPTIONAL_STATE_KEYS if (value := getattr(self, key)) is not None}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        optional: dict[str, Any] = {key: state.get(key) for key in _OPTIONAL_STATE_KEYS}
        features = DictionaryTable.from_state_dict(state, len(state["labels"]))
        return cls(features=features, **{attribute: state[key] for attribute, key in _STATE_KEYS.items()} | optional)
