"""Initialize a model's bias from the label rate. Gradient steps alone take thousands of batches to reach a rare one."""

from collections.abc import Sequence

import numpy as np

from gradcast.engine import Model
from gradcast.native.types import Float64Array
from gradcast.sparse import BIAS_ID, SparseRows

_MIN_CLASS_ROWS = 20  # with this many rows of each class, the standard error of the log odds is at most 0.32


class LabelPrior:
    """The weighted log odds of the first labels. It is revised until each class has _MIN_CLASS_ROWS rows.

    A first period that is tiny, or that has only one class, therefore does not fix the bias.
    """

    def __init__(self) -> None:
        # Row counts, then weight sums, of negatives and positives. None once the prior is final.
        self.sums: Float64Array | None = np.zeros((2, 2))

    def update_biases(self, models: Sequence[Model], rows: SparseRows) -> None:
        """Add the labels of `rows`, and add the resulting change of the log odds to the bias of each model."""
        if self.sums is not None and not self.sums.any() and any(model.step_count for model in models):
            self.sums = None  # the models were trained without this prior, or restored without it
        if self.sums is None or not rows.sample_weights.any():
            return
        labels = rows.labels.astype(np.intp)
        sums = self.sums + [
            np.bincount(labels, weights, 2) for weights in (rows.sample_weights > 0, rows.sample_weights)
        ]
        shift = _compute_log_odds(sums) - _compute_log_odds(self.sums)
        self.sums = sums if sums[0].min() < _MIN_CLASS_ROWS else None
        bias_ids = np.array([BIAS_ID], np.uint32)
        for model in dict.fromkeys(models):
            parameters = model.get_parameters(bias_ids)
            parameters.linear_weights[0] += shift
            model.set_parameters(parameters, bias_ids)


def _compute_log_odds(sums: Float64Array) -> float:
    """Add half a row of each class, at that class's mean weight, so that the result is finite and scale-free."""
    row_counts, weight_sums = sums
    if not row_counts.any():
        return 0.0
    mean_weights = np.where(
        row_counts > 0, weight_sums / np.maximum(row_counts, 1), weight_sums.sum() / row_counts.sum()
    )
    negative_weight, positive_weight = weight_sums + mean_weights / 2
    return float(np.log(positive_weight / negative_weight))
