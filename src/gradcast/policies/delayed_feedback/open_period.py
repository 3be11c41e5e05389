"""An encoded period that is kept until its label window closes."""

import threading
from dataclasses import replace
from typing import Any, Self

import numpy as np

from gradcast.features import Period
from gradcast.logs import NO_LABEL_TIME
from gradcast.native.types import Float32Array
from gradcast.persistence.spill import SpilledValue
from gradcast.persistence.state_file import StateDict
from gradcast.policies.delayed_feedback.delay_distribution import Positives

MAX_IN_MEMORY_IDS = 1_000_000  # a period with more feature ids is kept in a temporary file
_spill_lock = threading.Lock()  # the readers of one temporary file share its offset


class OpenPeriod:
    """Immutable, so that copies of a policy share it.

    Args:
        period: A period with label times.
        served_logits: The logits that were served for its rows, if it was scored.
    """

    def __init__(self, period: Period, served_logits: Float32Array | None = None) -> None:
        assert period.label_times is not None
        self.index = period.index
        self.row_count = len(period.rows)
        self.end_timestamp = period.label_times.end_timestamp
        self.closing_timestamp = period.label_times.closing_timestamp
        self.positives = Positives.from_label_times(period.label_times, period.rows.sample_weights)
        content = period, served_logits
        self._content = SpilledValue(content) if period.rows.feature_ids.size > MAX_IN_MEMORY_IDS else content

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.load()

    def load(self) -> tuple[Period, Float32Array | None]:
        """Return the constructor's arguments."""
        if not isinstance(self._content, SpilledValue):
            return self._content
        with _spill_lock:
            return self._content.load()

    def state_dict(self) -> StateDict:
        """A version holds every open row, so the order is narrowed, and only the positives have label times."""
        period, served_logits = self.load()
        assert period.label_times is not None
        period = replace(
            period,
            rows=replace(period.rows, labels=period.rows.labels.astype(np.bool_)),
            order=period.order.astype(np.uint32),
            label_times=replace(period.label_times, label_timestamps=self.positives.label_timestamps),
        )
        return {"period": period.state_dict(), "served_logits": served_logits}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        period = Period.from_state_dict(state["period"])
        assert period.label_times is not None
        label_timestamps = np.full(len(period.rows), NO_LABEL_TIME)
        label_timestamps[period.rows.labels > 0] = period.label_times.label_timestamps
        period = period.with_label_times(replace(period.label_times, label_timestamps=label_timestamps))
        return cls(replace(period, order=period.order.astype(np.int64)), state["served_logits"])
