"""A log encoded as ids once, and reused by every policy, seed and tuning trial."""

import copy
import json
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from pathlib import Path
from typing import Any, Self

import joblib
import numpy as np
import polars as pl
import xxhash

from gradcast.features import FeatureEncoder, Period
from gradcast.features.label_times import LabelTimes, find_last_closed_period
from gradcast.logs import Log, RawPeriod
from gradcast.logs.readers.frames import remove_name
from gradcast.native.types import Float64Array, Int64Array
from gradcast.persistence.state_file import StateDict
from gradcast.sparse import SparseRows
from gradcast.training.progress import show_progress_bar

MAX_IN_MEMORY_IDS = 1 << 27  # the periods beyond this many feature ids are spilled to disk


@dataclass(frozen=True)
class PeriodStep:
    """One step of progressive validation: the rows to score, then the period whose labels have become known."""

    period_number: int
    period: Period | None  # to learn: the same rows, unless labels are delayed
    scoring_rows: SparseRows | None  # set only if labels are delayed
    positions: Int64Array  # each row's index in the input; this and the following are in the order of `rows`
    baseline: Float64Array | None = None
    segments: pl.DataFrame | None = None  # the group and slice columns
    is_open: bool = False  # in a backtest: the label window is still open at the end of the log

    @cached_property
    def rows(self) -> SparseRows:
        """The rows to score, as they were served: an id that had not been learned yet is out of vocabulary."""
        if self.scoring_rows is not None:
            return self.scoring_rows
        assert self.period is not None
        return self.period.mask_new_ids(self.period.rows)

    @classmethod
    def from_raw_period(cls, raw_period: RawPeriod, encoder: FeatureEncoder) -> Self:
        """Encode the period. This advances `encoder` by one period."""
        scoring_rows = None
        if encoder.settings.label_delay:
            scoring_rows = replace(encoder.lookup_rows(raw_period.columns, len(raw_period)), labels=raw_period.labels)
            if raw_period.sample_weights is not None:
                scoring_rows = replace(scoring_rows, sample_weights=raw_period.sample_weights)
        # The encoder stores delayed periods with the model, so it gets no column that only the metrics use.
        period = encoder.add_period(replace(raw_period, baseline=None, segments=pl.DataFrame()))
        order = period.order if period and scoring_rows is None else np.arange(len(raw_period))
        baseline = None if raw_period.baseline is None else raw_period.baseline[order]
        segments = _take_rows(raw_period.segments, order) if raw_period.segments.width else None
        return cls(raw_period.period_number, period, scoring_rows, raw_period.row_indices[order], baseline, segments)

    def compute_digest(self) -> bytes:
        """Hash everything that the results of a run depend on."""
        hasher = xxhash.xxh3_128()

        def hash_array(array: Any) -> int:
            hasher.update(np.ascontiguousarray(array.hash_rows() if isinstance(array, pl.DataFrame) else array).data)
            return len(array)

        hasher.update(json.dumps([self.state_dict(), self.baseline, self.segments], default=hash_array).encode())
        return hasher.digest()

    def state_dict(self) -> StateDict:
        return {
            "number": self.period_number,
            "period": self.period.state_dict() if self.period else None,
            "looked_up": None if self.scoring_rows is None else self.scoring_rows.state_dict(),
            "positions": self.positions,
        }

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        period = Period.from_state_dict(state["period"]) if state["period"] else None
        scoring_rows = SparseRows.from_state_dict(state["looked_up"]) if state["looked_up"] else None
        return cls(state["number"], period, scoring_rows, state["positions"])


class SpillDirectory:
    """Spills values to named files, which local worker processes can read, unlike the file of a `SpilledValue`.

    The directory is created on first use, and deleted when this object is garbage-collected.
    """

    @cached_property
    def _directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="gradcast-")

    def spill[Value](self, name: str, value: Value) -> Callable[[], Value]:
        """Write `value` and return a picklable function that loads it."""
        path = Path(self._directory.name, name)
        joblib.dump(value, path)
        return partial(joblib.load, path)

    def delete_files(self) -> None:
        self._directory.cleanup()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a worker's copy must not delete the files


class EncodedDataset:
    """The steps of a log in time order."""

    def __init__(self) -> None:
        self._steps: list[PeriodStep | Callable[[], PeriodStep]] = []
        self._spill_directory = SpillDirectory()
        self.row_counts: list[int] = []  # by step
        self.id_counts: list[int] = []  # by step: one id per row and field, plus the ids in multi-valued cells
        self.id_count = 0  # their sum, plus the ids of the rows that delayed labels store twice
        self.digest = ""

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def is_in_memory(self) -> bool:
        return self.id_count <= MAX_IN_MEMORY_IDS

    def append(self, step: PeriodStep) -> None:
        self.digest = xxhash.xxh3_128_hexdigest(self.digest.encode() + step.compute_digest())
        self.row_counts.append(len(step.positions))
        learned_id_count = _count_ids(step.period.rows) if step.period else 0
        delayed_id_count = 0 if step.scoring_rows is None else _count_ids(step.scoring_rows)
        self.id_counts.append(max(learned_id_count, delayed_id_count))
        self.id_count += learned_id_count + delayed_id_count
        self._steps.append(step if self.is_in_memory else self._spill_directory.spill(str(len(self)), step))

    def set_label_times(self, index: int, label_times: LabelTimes) -> None:
        """Replace the label times of one step. `digest` does not change."""
        step = self[index]
        assert step.period is not None
        step = replace(step, period=step.period.with_label_times(label_times))
        is_spilled = callable(self._steps[index])  # a new file, since a copy of this dataset may read the old one
        self._steps[index] = self._spill_directory.spill(uuid.uuid4().hex, step) if is_spilled else step

    def __getitem__(self, index: int) -> PeriodStep:
        step = self._steps[index]
        if callable(step):
            return step()
        # A large dataset returns shallow copies, so that it does not accumulate their cached `rows`.
        return step if self.id_count <= MAX_IN_MEMORY_IDS // 4 else replace(step)

    def __iter__(self) -> Iterator[PeriodStep]:
        return (self[index] for index in range(len(self)))

    def upload_spilled_steps(self, upload: Callable[[PeriodStep], Callable[[], PeriodStep]]) -> Self:
        """Return a copy for other machines. `upload` returns the function that downloads a step there."""
        dataset = copy.copy(self)
        dataset._steps = [upload(step()) if callable(step) else step for step in self._steps]
        return dataset


def _take_rows(table: pl.DataFrame, indices: Int64Array) -> pl.DataFrame:
    """Gather each column under an empty name, since Polars takes a name such as ^a.*$ for a regular expression."""
    return pl.DataFrame([remove_name(column).gather(indices).alias(column.name) for column in table])


def _count_ids(rows: SparseRows) -> int:
    return rows.feature_ids.size + len(rows.bags.indices)


def encode_log(
    log: Log, encoder: FeatureEncoder, show_progress: bool = False, raw_periods: Iterable[RawPeriod] | None = None
) -> EncodedDataset:
    """Encode the periods of `log`, or `raw_periods` instead if given."""
    dataset = EncodedDataset()
    last_closed_number = (
        find_last_closed_period(log.settings, log.last_period_number) if log.settings.label_time else inf
    )
    with show_progress_bar("reading", len(log), show_progress) as on_progress:
        for raw_period in raw_periods or log.iter_periods():
            is_open = raw_period.period_number > last_closed_number
            dataset.append(replace(PeriodStep.from_raw_period(raw_period, encoder), is_open=is_open))
            del raw_period  # free it before the next period is read
            on_progress(1)
    return dataset
