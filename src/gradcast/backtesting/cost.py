"""Measure what a backtest and its winner cost: time by stage, memory, the model's size and its scoring latency."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import polars as pl

from gradcast.evaluation.summary import CostSummary
from gradcast.learner import Learner
from gradcast.logs import RawPeriod
from gradcast.persistence.spill import SpilledValue

_BATCH_ROWS = 500
_MAX_BATCH_CELLS = 100_000  # a wide log is timed on fewer rows
_TIMED_CALLS = 5


class CostMeter:
    """Times the stages of one backtest, from its construction."""

    def __init__(self) -> None:
        self._start_time = time.perf_counter()
        self._stage_seconds: defaultdict[str, float] = defaultdict(float)
        self._sample_columns: SpilledValue[pl.DataFrame] | None = None

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Add the block's wall-clock time to `stage`: "read", "tune" or "replay"."""
        start_time = time.perf_counter()
        yield
        self._stage_seconds[stage] += time.perf_counter() - start_time

    def sample_period(self, raw_periods: Iterable[RawPeriod], period_number: int) -> Iterator[RawPeriod]:
        """Yield `raw_periods`, and keep a few rows of one of them, on which to measure the latency."""
        for raw_period in raw_periods:
            if raw_period.period_number == period_number and (column_count := len(raw_period.features.columns)):
                row_count = min(_BATCH_ROWS, _MAX_BATCH_CELLS // column_count + 1)
                self._sample_columns = SpilledValue(raw_period.features.select_rows(slice(row_count)).decode())
            yield raw_period
            del raw_period  # free it before the next period is read

    def build_summary(self, learner: Learner | None) -> CostSummary:
        winner_costs: dict[str, Any] = {}
        if learner:
            winner_costs["model_bytes"] = _count_bytes([learner.encoder.state_dict(), learner.policy.state()])
        if learner and self._sample_columns and len(columns := self._sample_columns.load()):
            winner_costs["row_seconds"] = _measure_latency(learner, columns.head(1))
            winner_costs |= {"batch_rows": len(columns), "batch_seconds": _measure_latency(learner, columns)}
        return CostSummary(
            read_seconds=self._stage_seconds["read"],
            tune_seconds=round(self._stage_seconds["tune"], 2),
            replay_seconds=self._stage_seconds["replay"],
            total_seconds=time.perf_counter() - self._start_time,
            peak_memory_bytes=_get_peak_memory_bytes(),
            **winner_costs,
        )


def _measure_latency(learner: Learner, columns: pl.DataFrame) -> float:
    """Return the median seconds to encode and score `columns`. The first call, which loads kernels, is an outlier."""
    durations = []
    for _ in range(_TIMED_CALLS):
        start_time = time.perf_counter()
        learner.predict_columns(columns, len(columns))
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def _count_bytes(state: Any) -> int:
    """Return the size of the arrays and tables in a nested state."""
    if isinstance(state, np.ndarray):
        return state.nbytes
    if isinstance(state, pl.DataFrame):
        return int(state.estimated_size())
    children = state.values() if isinstance(state, Mapping) else state if isinstance(state, list | tuple) else ()
    return sum(map(_count_bytes, children))


def _get_peak_memory_bytes() -> int | None:
    """Return the peak resident set size of this process since it started, without its workers'."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
