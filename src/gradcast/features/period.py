"""One encoded period: what a policy trains on."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gradcast.features.label_times import LabelTimes
from gradcast.native.types import Float32Array, IndexArray, Int32Array, Int64Array, UInt64Array
from gradcast.sparse import SparseRows

type PeriodState = dict[str, Any]  # keyed by the values of _STATE_KEYS

# Attribute → stored key. The keys and their order are part of the model directory format.
_STATE_KEYS = {
    "index": "index",
    "rows": "rows",
    "order": "order",
    "period_fraction": "phase",
    "fields": "fields",
    "oov_indices": "shared",
    "table_size": "size",
    "new_ids": "fresh",
    "keys": "keys",
    "field_indices": "owners",
    "evicted": "evicted",
}


@dataclass(frozen=True)
class Period:
    """A period's encoded rows, and the changes that they made to the vocabulary. `Policy.learn` receives one.

    An id is a row index of the embedding table.

    Example:
        >>> import gradcast
        >>> from gradcast.features import FeatureEncoder
        >>> from gradcast.logs import Log
        >>> settings = gradcast.Settings(time="time", label="label")
        >>> with Log(gradcast.simulate(periods=1, rows=200), settings) as log:
        ...     period = FeatureEncoder(settings).add_period(next(log.iter_periods()))
        >>> period.index, len(period.rows), period.fields
        (0, 200, ('device', 'item', 'site', 'slot', 'user'))
    """

    index: int  # number of periods encoded before this one
    rows: SparseRows  # sorted by a hash of their content
    order: Int64Array  # row i is row `order[i]` of the raw period
    period_fraction: Float32Array  # each row's time within the period, in [0, 1)
    fields: tuple[str, ...]  # field names
    oov_indices: IndexArray  # each field's out-of-vocabulary id
    table_size: int  # table rows in use
    new_ids: IndexArray  # ids that this period added to the vocabulary
    keys: UInt64Array  # vocabulary key of each new id
    field_indices: Int32Array  # field of each new id
    evicted: IndexArray  # ids to reset once the period is learned
    retired_fields: tuple[int, ...] = ()  # the fields whose ids are all out of vocabulary in the next period
    label_times: LabelTimes | None = None  # only with `label_time`; a policy's `learn` never receives them
    completeness: float = 1.0  # the fraction of its total sample weight that a period has while labels are pending
    # Set if a temporary copy of the policy learns it: the periods with rows that the copy learns before it is served.
    remaining_count: int | None = None

    def with_label_times(self, label_times: LabelTimes) -> Self:
        """Return a copy with other label times, and the final labels that they imply."""
        labels = label_times.get_known_labels(label_times.closing_timestamp)
        return replace(self, rows=replace(self.rows, labels=labels), label_times=label_times)

    def mask_new_ids(self, rows: SparseRows) -> SparseRows:
        """Replace this period's new ids by out-of-vocabulary ids, giving `rows` as they were encoded when served."""
        if not len(self.new_ids):
            return rows
        served_ids = np.arange(self.table_size, dtype=np.uint32)
        served_ids[self.new_ids] = self.oov_indices[self.field_indices]
        return rows.renumber_ids(served_ids)

    def state_dict(self) -> PeriodState:
        state = {key: getattr(self, attribute) for attribute, key in _STATE_KEYS.items()}
        if self.retired_fields:
            state["retired_fields"] = list(self.retired_fields)
        if self.label_times is not None:
            state["label_times"] = self.label_times.state_dict()
        return state | {"rows": self.rows.state_dict()}

    @classmethod
    def from_state_dict(cls, state: PeriodState) -> Self:
        state = state | {"rows": SparseRows.from_state_dict(state["rows"]), "fields": tuple(state["fields"])}
        label_times = LabelTimes(**state["label_times"]) if "label_times" in state else None
        attributes = {attribute: state[key] for attribute, key in _STATE_KEYS.items()}
        return cls(**attributes, retired_fields=tuple(state.get("retired_fields", ())), label_times=label_times)
