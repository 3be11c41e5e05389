"""The model interface that policies use on every device, and full-batch gradient descent on top of it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gradcast.config import ModelSettings
from gradcast.engine.partial_rows import PartialRows, expand_candidates
from gradcast.native.types import Float32Array, IndexArray, UInt64Array
from gradcast.persistence.state_file import StateDict
from gradcast.sparse import BatchSchedule, SparseRows, TableShard, schedule_sequential

_MAX_UNSCALED_FIELDS = 256  # with this many fields, the FM's initial pairwise term has a standard deviation of 0.05


class Parameters(NamedTuple):
    """Arrays in the shape of a model's parameters: the parameters themselves, a gradient or an optimizer moment."""

    embeddings: Float32Array  # (table_size, dim)
    linear_weights: Float32Array  # (table_size,); the first is the bias
    tower: Float32Array  # flat


@dataclass(frozen=True)
class LogitAdjustment:
    """A scoring-time change that leaves the model unmodified: logit = scale · (z − Σ w) + Σ linear_weights."""

    scale: float
    linear_weights: Float32Array  # replaces `Model.get_linear_weights()`


class Model(ABC):
    """A factorization machine with an optional tower, and its optimizer state.

    Arguments and results are NumPy arrays, whichever device holds the parameters.
    """

    shard = TableShard()

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.rates = settings.get_initial_rates()
        self.fields: tuple[str, ...] = ()
        self.table_size = 1  # table rows in use; the first is the bias
        self.step_count = 0

    @property
    def tower_field_count(self) -> int:
        """The number of leading fields that are inputs of the tower."""
        return len(self.fields)

    @property
    def initial_embedding_scale(self) -> float:
        """The factor on new embeddings that keeps the variance of the FM's pairwise term bounded on a wide log."""
        return (_MAX_UNSCALED_FIELDS / max(len(self.fields), _MAX_UNSCALED_FIELDS)) ** 0.5

    @abstractmethod
    def admit_ids(self, fields: Sequence[str], table_size: int, ids: IndexArray, keys: UInt64Array) -> None:
        """Grow to `fields` and `table_size`, and initialize the embeddings of the new `ids` from their hash `keys`."""

    @abstractmethod
    def evict_ids(self, ids: IndexArray) -> None:
        """Zero the table rows `ids`, so that they can be reused."""

    @abstractmethod
    def train(self, batches: BatchSchedule) -> None:
        """Take one optimizer step per batch."""

    @abstractmethod
    def compute_logits(self, rows: SparseRows, adjustment: LogitAdjustment | None = None) -> Float32Array:
        """Return each row's logit, with dropout disabled. Thread-safe."""

    def compute_candidate_logits(
        self, context: PartialRows, candidates: PartialRows, adjustment: LogitAdjustment | None = None
    ) -> Float32Array:
        """Return the logits of `expand_candidates(context, candidates)`, up to rounding. Thread-safe."""
        return self.compute_logits(expand_candidates(context, candidates), adjustment)

    @abstractmethod
    def compute_gradients(self, parts: Sequence[SparseRows]) -> Parameters:
        """Return the gradient of each part's weighted mean logloss, stacked along a new first axis.

        The gradients are dense: for a large table, call this on the result of `extract_submodel`.
        """

    @abstractmethod
    def get_parameters(self, ids: IndexArray | None = None) -> Parameters:
        """Return a copy of the tower and of the table rows `ids` (default: all)."""

    @abstractmethod
    def get_linear_weights(self) -> Float32Array:
        """Return a copy of the linear weights in this process's `shard`."""

    @abstractmethod
    def set_parameters(self, values: Parameters, ids: IndexArray | None = None) -> None:
        """Overwrite the tower and the table rows `ids` (default: all)."""

    @abstractmethod
    def compute_step_scales(self) -> Parameters:
        """Return the optimizer's diagonal preconditioner, 1 / √(1 + Σ g²), in Adagrad's units."""

    @abstractmethod
    def extract_submodel(self, ids: IndexArray) -> "Model":
        """Return an independent CPU model whose table is the rows `ids`, the bias first. See `compact_ids`."""

    @abstractmethod
    def state(self) -> StateDict:
        """Return the parameters and optimizer state as plain arrays and numbers, the same on every device."""

    @abstractmethod
    def restore(self, state: StateDict) -> None:
        """Load the result of `state`."""

    def get_table_capacity(self, table_size: int) -> int:
        """Return the number of rows to allocate. It is generous: untouched pages are free, and reallocation is not."""
        return max(table_size + table_size // 2, min(8 * table_size, self.settings.max_ids * 3 // 2))

    def copy(self) -> "Model":
        """Return an independent copy, including the optimizer state."""
        return self.extract_submodel(np.arange(self.table_size, dtype=np.uint32))

    def _clone(self, table_size: int) -> Self:
        """Return a shallow copy, whose arrays the caller must replace."""
        clone = copy.copy(self)
        clone.table_size = table_size
        return clone


def train_until_stationary(model: Model, batches: BatchSchedule, delta: float, max_steps: int) -> None:
    """Take full-batch steps on the loss Σ aᵢ rᵢ of `batches` until ‖gradient‖ < `delta`, at most `max_steps` times.

    This is the δ-stationary point of the paper's algorithms.
    """
    full_batch = schedule_sequential(batches.rows, len(batches.rows))
    for _ in range(max_steps):
        gradient = model.compute_gradients([batches.rows])
        if batches.loss_scale**2 * sum(np.square(part, dtype=np.float64).sum() for part in gradient) < delta**2:
            return
        model.train(full_batch)
