"""Regression trees: fitted by LightGBM, stored as arrays, and evaluated by a kernel that needs no LightGBM."""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, Self

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from gradcast.errors import InputError
from gradcast.native import kernel_no_alloc
from gradcast.native.types import Float32Array, IndexArray, Int32Array, Int64Array
from gradcast.persistence.state_file import StateDict

_count_trailing_zeros: Any = trailing_zeros  # its annotation includes the typing context
_BLOCK_ROWS = 128  # rows whose features stay in the first-level cache while all trees are evaluated
_COMMON_PARAMETERS = {
    "objective": "binary",
    "lambda_l2": 50,
    "min_data_in_leaf": 50,
    "min_sum_hessian_in_leaf": 10,
    "max_depth": 6,
    "max_bin": 63,
    "bin_construct_sample_cnt": 20_000,
    "use_missing": False,
    "feature_pre_filter": False,
    "use_quantized_grad": True,
    "num_grad_quant_bins": 32,
    "force_row_wise": True,
    "deterministic": True,
    "num_threads": 1,  # OpenMP's threads would spin beside the kernels' threads, and hang after a fork
    "verbose": -1,
}


def import_lightgbm() -> ModuleType:
    """Import LightGBM, which only training needs. Its wheel relies on the system's OpenMP runtime."""
    try:
        import lightgbm
    except OSError as error:
        raise InputError(
            f"the policy `boosted` cannot load LightGBM ({str(error).splitlines()[0]}); install the OpenMP runtime "
            "(libgomp1 on Debian, libomp on macOS), or use --policy lookahead"
        ) from None
    return lightgbm


@dataclass(frozen=True)
class TreeEnsemble:
    """Trees of at most 32 leaves, which are numbered from left to right. A row goes right if its value > threshold.

    Splits are in pre-order, and tree t has the splits `split_offsets[t]:split_offsets[t + 1]`.
    """

    split_offsets: Int32Array
    features: Int32Array  # (split_count,)
    thresholds: Float32Array
    leaf_ranges: Int32Array  # (split_count, 3): a split has leaves [a, b) on its left and [b, c) on its right
    leaf_values: Float32Array  # (tree_count, 32)

    @classmethod
    def fit(
        cls, matrix: Float32Array, labels: Float32Array, weights: Float32Array, logits: Any, **parameters: Any
    ) -> Self:
        """Boost the logloss, with LightGBM's `parameters`, from `logits` or, if that is None, from the label rate."""
        lightgbm = import_lightgbm()
        dataset = lightgbm.Dataset(matrix, labels, weight=weights, init_score=logits)
        trees = lightgbm.train(_COMMON_PARAMETERS | parameters, dataset).dump_model()["tree_info"]
        splits: list[list[float]] = []  # feature, threshold, a, b, c
        split_offsets = [0]
        leaf_values = np.zeros((len(trees), 32), np.float32)
        for tree, values in zip(trees, leaf_values, strict=True):
            _flatten_subtree(tree["tree_structure"], 0, splits, values)
            split_offsets.append(len(splits))
        table = np.array(splits).reshape(-1, 5)
        thresholds = table[:, 1].astype(np.float32)
        # Rounding down leaves `value > threshold` unchanged for every float32 value.
        thresholds = np.where(thresholds > table[:, 1], np.nextafter(thresholds, np.float32(-np.inf)), thresholds)
        integers = table[:, [0, 2, 3, 4]].astype(np.int32)
        return cls(
            np.array(split_offsets, np.int32), integers[:, 0].copy(), thresholds, integers[:, 1:].copy(), leaf_values
        )

    @cached_property
    def _masks(self) -> IndexArray:
        """(split_count, 2): a bit for each leaf on the left of a split, and for each on its right."""
        powers = 1 << self.leaf_ranges.astype(np.int64)
        return np.diff(powers).astype(np.uint32, order="C")

    def predict(
        self, columns: Float32Array, column_indices: Int64Array | None = None, shared_values: Float32Array | None = None
    ) -> Float32Array:
        """Return the sum of the trees' outputs for each row.

        Args:
            columns: The transposed matrix (feature_count, row_count), or only the features that vary between rows.
            column_indices: For each feature, its index in `columns`, or -1 if all rows have its `shared_values` entry.
            shared_values: (feature_count,)
        """
        if column_indices is None or shared_values is None:
            column_indices, shared_values = np.arange(len(columns)), columns[:, :1].ravel()
            if columns.shape[1] == 1:
                column_indices.fill(-1)
        sums, reachable = np.zeros(columns.shape[1], np.float32), np.empty(_BLOCK_ROWS, np.uint32)
        arrays = self.split_offsets, self.features, self.thresholds, self._masks, self.leaf_values
        _evaluate_trees(columns, column_indices, shared_values, *arrays, reachable, sums)
        return sums

    def state_dict(self) -> StateDict:
        return {
            "split_offsets": self.split_offsets,
            "features": self.features,
            "thresholds": self.thresholds,
            "leaf_ranges": self.leaf_ranges,
            "leaf_values": self.leaf_values,
        }

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        return cls(
            state["split_offsets"], state["features"], state["thresholds"], state["leaf_ranges"], state["leaf_values"]
        )


def _flatten_subtree(node: dict[str, Any], first_leaf: int, splits: list[list[float]], values: Float32Array) -> int:
    """Append the splits of a LightGBM subtree, store its leaves from `first_leaf` on, and return the next leaf."""
    if "leaf_value" in node:
        values[first_leaf] = node["leaf_value"]
        return first_leaf + 1
    split = [node["split_feature"], node["threshold"], first_leaf]
    splits.append(split)
    split.append(_flatten_subtree(node["left_child"], first_leaf, splits, values))
    split.append(_flatten_subtree(node["right_child"], split[-1], splits, values))
    return split[-1]


@kernel_no_alloc
def _evaluate_trees(
    columns: Float32Array,
    column_indices: Int64Array,
    shared_values: Float32Array,
    split_offsets: Int32Array,
    features: Int32Array,
    thresholds: Float32Array,
    masks: IndexArray,
    leaf_values: Float32Array,
    reachable: IndexArray,
    sums: Float32Array,
) -> None:
    """QuickScorer (Lucchese et al. 2015): a row's leaf is the leftmost one that no split rules out.

    A split on a shared value is resolved once for the block, and the splits in its other subtree are skipped. The rest
    are tested with no branch, so the loop over the block's rows compiles to SIMD instructions.
    """
    all_leaves = np.uint32(0xFFFFFFFF)
    for start in range(0, len(sums), _BLOCK_ROWS):
        row_count, block_sums = np.uint64(min(_BLOCK_ROWS, len(sums) - start)), sums[start:]
        for row in range(row_count):
            reachable[row] = all_leaves
        for tree in range(len(leaf_values)):
            shared_reachable = all_leaves
            for split in range(np.uint64(split_offsets[tree]), np.uint64(split_offsets[tree + 1])):
                left_leaves, feature, threshold = masks[split, 0], np.uint64(features[split]), thresholds[split]
                if not shared_reachable & left_leaves:
                    continue
                if column_indices[feature] < 0:
                    excluded_leaves = left_leaves if shared_values[feature] > threshold else masks[split, 1]
                    shared_reachable = np.uint32(shared_reachable & ~excluded_leaves)
                    continue
                values, mask = columns[column_indices[feature], start:], np.uint32(~left_leaves)
                for row in range(row_count):
                    reachable[row] &= mask if values[row] > threshold else all_leaves
            for row in range(row_count):
                leaf = _count_trailing_zeros(np.uint32(reachable[row] & shared_reachable))
                block_sums[row] += leaf_values[tree, leaf]
                reachable[row] = all_leaves
