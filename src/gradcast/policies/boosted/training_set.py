"""The bounded sample of past rows that the trees are fitted on."""

import numpy as np

from gradcast.engine.objective import compute_logit_grad, compute_logit_hessian, sigmoid
from gradcast.native.types import Float32Array, Float64Array, Int64Array
from gradcast.persistence.state_file import StateDict
from gradcast.policies.boosted.tree_inputs import LOGIT_COLUMN, MISSING_VALUE, InputLayout
from gradcast.sparse import SparseRows

_MAX_ROWS, _MAX_VALUES = 200_000, 25_000_000
_RECENT_PERIOD_COUNT = 32  # older rows are kept only up to half of those limits
_MIN_ROWS = 500
_REFIT_FRACTION = 0.2  # of the rows, or of the periods
_MIN_MAJORITY_RATIO, _MAX_MAJORITY_RATIO = 3, 8  # rows of the more frequent class that are kept for each of the other
_TARGET_PERIOD_COUNT = 16  # the ratio is as high as lets this many periods fit
_TARGET_COUNT = 3  # label, weight, and the intercept that calibrates look-ahead in the row's period


class TreeTrainingSet:
    """The latest rows, with the more frequent class subsampled and reweighted."""

    def __init__(self) -> None:
        self.layout = InputLayout(0, 0)
        self.chunks: list[Float32Array] = []  # one per period, oldest first; a row is its inputs, then its targets
        self.new_chunk_count = 0  # chunks added since the last call of `take_arrays`

    def __len__(self) -> int:
        return sum(map(len, self.chunks))

    @property
    def is_refit_due(self) -> bool:
        new_row_count = sum(map(len, self.chunks[len(self.chunks) - self.new_chunk_count :]))
        new_fraction = max(new_row_count / max(len(self), 1), self.new_chunk_count / max(len(self.chunks), 1))
        return len(self) >= _MIN_ROWS and new_fraction >= _REFIT_FRACTION

    def add_period(self, rows: SparseRows, matrix: Float32Array, layout: InputLayout, rng: np.random.Generator) -> None:
        if layout != self.layout:
            self.chunks = [self._widen_chunk(chunk, layout) for chunk in self.chunks]
            self.layout = layout
        labels = rows.labels.astype(np.intp)
        max_row_count = min(_MAX_ROWS, _MAX_VALUES // layout.column_count)
        keep_rates = _compute_class_keep_rates(np.bincount(labels, minlength=2), max_row_count)[labels]
        keep_rates *= min(1, max_row_count / 2 / keep_rates.sum())  # so that at least two periods fit
        is_kept = (rng.random(len(rows)) < keep_rates) & (rows.sample_weights > 0)
        intercepts = np.full(len(rows), _fit_intercept(rows, matrix[:, LOGIT_COLUMN]))
        targets = np.column_stack([rows.labels, rows.sample_weights * keep_rates.max() / keep_rates, intercepts])
        self.chunks.append(np.hstack([matrix[is_kept], targets[is_kept]], dtype=np.float32))
        recent_row_count = sum(map(len, self.chunks[-_RECENT_PERIOD_COUNT:]))
        kept_row_count = min(max(recent_row_count, max_row_count // 2), max_row_count)
        while (excess := len(self) - kept_row_count) > 0:
            self.chunks[:1] = [self.chunks[0][excess:]] if excess < len(self.chunks[0]) else []
        self.new_chunk_count = min(self.new_chunk_count + 1, len(self.chunks))

    def _widen_chunk(self, chunk: Float32Array, layout: InputLayout) -> Float32Array:
        """Add the columns of later fields as the statistics of unseen ids, and later dense features as missing."""
        statistics, dense, targets = np.hsplit(chunk, [self.layout.first_dense_column, self.layout.column_count])
        statistics = np.pad(statistics, ((0, 0), (0, layout.first_dense_column - statistics.shape[1])))
        dense = np.pad(dense, ((0, 0), (0, layout.dense_count - dense.shape[1])), constant_values=MISSING_VALUE)
        return np.hstack([statistics, dense, targets])

    def take_arrays(self) -> tuple[Float32Array, ...]:
        """Return the matrix, labels, weights and intercepts, and count all rows as fitted."""
        self.new_chunk_count = 0
        table = np.concatenate(self.chunks)
        return table[:, :-_TARGET_COUNT], *np.ascontiguousarray(table[:, -_TARGET_COUNT:].T)

    def compute_fill_values(self) -> Float32Array:
        """Return what replaces each missing dense feature when scoring: its median, if recent rows always had it."""
        recent_rows = np.concatenate([chunk[:_MIN_ROWS] for chunk in self.chunks[-max(len(self.chunks) // 10, 1) :]])
        dense_features = recent_rows[:, self.layout.first_dense_column : -_TARGET_COUNT]
        if not len(dense_features):
            return np.full(self.layout.dense_count, MISSING_VALUE)
        return np.where((dense_features == MISSING_VALUE).any(axis=0), MISSING_VALUE, np.median(dense_features, axis=0))

    def state_dict(self) -> StateDict:
        table = np.concatenate(self.chunks) if self.chunks else None
        counts = {"row_counts": list(map(len, self.chunks)), "new_chunk_count": self.new_chunk_count}
        return {"field_count": self.layout.field_count, "dense_count": self.layout.dense_count, "table": table} | counts

    def load_state_dict(self, state: StateDict) -> None:
        self.layout = InputLayout(state["field_count"], state["dense_count"])
        self.chunks = np.split(state["table"], np.cumsum(state["row_counts"])[:-1]) if state["row_counts"] else []
        self.new_chunk_count = state["new_chunk_count"]


def _compute_class_keep_rates(class_counts: Int64Array, max_row_count: int) -> Float64Array:
    """Return the fraction of a period's negatives and positives to keep."""
    other_counts = class_counts[::-1] + 20
    bounds = _MIN_MAJORITY_RATIO * other_counts, _MAX_MAJORITY_RATIO * other_counts
    return np.minimum(1, np.clip(max_row_count / _TARGET_PERIOD_COUNT, *bounds) / np.maximum(class_counts, 1))


def _fit_intercept(rows: SparseRows, logits: Float32Array) -> float:
    """Return the shift that calibrates `logits` on `rows`: a damped estimate, within ±2."""
    intercept = 0.0
    for _ in range(2):
        probabilities = sigmoid(logits + np.float32(intercept))
        gradient = compute_logit_grad(probabilities, rows.labels, rows.sample_weights).sum()
        hessian = compute_logit_hessian(probabilities, rows.sample_weights).sum()
        intercept -= float(np.clip(gradient / (hessian + 1), -1, 1))
    return intercept
