"""A column that the model uses, and the fields that it is encoded as."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from gradcast.features.imputation import Imputer
from gradcast.features.quantiles import COARSE_BIN_COUNT, FINE_BIN_COUNT, QuantileSketch
from gradcast.features.tokenizer import FeatureKind
from gradcast.features.vectors import VectorScaler
from gradcast.native.hashing import derive_seed
from gradcast.native.types import Float64Array

type ColumnKind = FeatureKind | Literal["vector"]
_BIN_FIELD_PATTERN = re.compile(f":({COARSE_BIN_COUNT}|{FINE_BIN_COUNT}):*$")

# The stored attributes. These keys are part of the model directory format: changing one needs a migration.
_COLUMN_KEYS = (
    *("name", "kind", "is_required", "is_weighted", "uses_log_buckets", "period_count"),
    *("suggested_kind", "is_rounded", "dense_index", "dense_offset", "sample"),
)
_SKETCH_KEYS = ("quantiles", "weight", "last_quantiles", "last_period_index", "velocity", "shifts", "has_trend")
_SCALER_KEYS = ("counts", "means", "variances")
_IMPUTER_KEYS = ("tokens", "weights", "missing_weight")


@dataclass(eq=False)
class Column:
    """What the past periods showed about a column."""

    name: str
    kind: ColumnKind
    is_required: bool = False  # if it has had values in every non-empty period, and some of them recur
    is_weighted: bool = False  # whether its ids came with explicit weights when it last had values
    uses_log_buckets: bool = False  # fixed buckets and no quantile bins: the paper's protocol, and format 1
    period_count: int = 0  # periods in which it had values
    suggested_kind: FeatureKind | None = None  # another kind, if the last period with values showed one
    is_rounded: bool = False  # whether its numbers are rounded to float32, so that all their notations agree
    dense_index: int | None = None  # in `SparseRows.dense_features`
    dense_offset: float = 0.0
    sample: Float64Array | None = None  # (2, n) recent numbers of a categorical column, by class, newest first
    sketch: QuantileSketch | None = None  # set if it has bin fields
    scaler: VectorScaler | None = None  # set if it is a vector

    @property
    def has_numbers(self) -> bool:
        """Whether encoding needs its values as numbers."""
        return self.sketch is not None or self.dense_index is not None

    @property
    def may_become_optional(self) -> bool:
        """Whether the current period, its 4th, 8th, 16th, …, tests if a required categorical column's values recur."""
        is_test_due = self.period_count >= 3 and (self.period_count + 1).bit_count() == 1
        is_categorical = self.kind == "id" and not self.sketch and not self.uses_log_buckets
        return is_test_due and is_categorical and self.is_required

    @property
    def usage(self) -> ColumnKind:
        """The kind to show to users: a column that is parsed as ids is a quantity once it has bins."""
        return "quantity" if self.kind == "id" and self.sketch else self.kind

    @property
    def has_only_bins(self) -> bool:
        return self.kind == "quantity" and not self.uses_log_buckets

    @property
    def bin_parameters(self) -> tuple[QuantileSketch | None, bool, float]:
        return self.sketch, self.is_rounded, self.dense_offset

    def state_dict(self) -> dict[str, Any]:
        sketch, scaler = _export_state(self.sketch, _SKETCH_KEYS), _export_state(self.scaler, _SCALER_KEYS)
        return {key: getattr(self, key) for key in _COLUMN_KEYS} | {"sketch": sketch, "scaler": scaler}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        sketch = state["sketch"] and QuantileSketch(**_select_keys(state["sketch"], _SKETCH_KEYS))
        scaler = state["scaler"] and VectorScaler(**_select_keys(state["scaler"], _SCALER_KEYS))
        return cls(**_select_keys(state, _COLUMN_KEYS), sketch=sketch, scaler=scaler)


@dataclass(eq=False)
class Field:
    """One input of the model: the values of a column as ids, or one resolution of its quantile bins."""

    name: str  # the column's name, followed by ":8" or ":48" for bins
    source: Column
    oov_index: int  # table row of its out-of-vocabulary ids
    bin_count: int = 0  # 0 for the column's values
    is_retired: bool = False  # whether all its values are out of vocabulary, because the bins say as much
    imputer: Imputer | None = None  # only for an optional column

    @property
    def column(self) -> str:
        return self.source.name

    @property
    def view(self) -> Literal["value", "bins"]:
        return "bins" if self.bin_count else "value"

    @property
    def kind(self) -> ColumnKind:
        return "quantity" if self.bin_count else self.source.kind

    @property
    def is_weighted(self) -> bool:
        return self.source.is_weighted

    @cached_property
    def salt(self) -> np.uint64:
        return derive_seed("field", self.name)

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "column": self.column,
            "oov_index": self.oov_index,
            "bin_count": self.bin_count,
            "is_retired": self.is_retired,
            "imputer": _export_state(self.imputer, _IMPUTER_KEYS),
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], columns: dict[str, Column]) -> Self:
        imputer = state["imputer"] and Imputer(**_select_keys(state["imputer"], _IMPUTER_KEYS))
        source = columns[state["column"]]
        return cls(state["name"], source, state["oov_index"], state["bin_count"], state["is_retired"], imputer)


def is_bin_field(field_name: str) -> bool:
    """Return whether a name in `Period.fields` has the suffix of a column's quantile bins."""
    return _BIN_FIELD_PATTERN.search(field_name) is not None


def _export_state(value: object, keys: tuple[str, ...]) -> dict[str, Any] | None:
    return None if value is None else {key: getattr(value, key) for key in keys}


def _select_keys(state: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: state[key] for key in keys}
