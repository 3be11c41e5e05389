"""How each field changes between consecutive periods: its new ids, its distribution of ids, and their label rates."""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from gradcast.backtesting.analysis.clusters import assign_clusters
from gradcast.backtesting.analysis.id_history import IdHistory, RowSample
from gradcast.evaluation.summary import DriftSeries, FieldDrift
from gradcast.native.types import Float64Array, Int32Array, Int64Array
from gradcast.sparse import BAG_FLAG
from gradcast.training.dataset import EncodedDataset, PeriodStep

_TOTAL_SAMPLE_IDS = 30_000_000  # over all periods
_SAMPLE_ROW_BOUNDS = 1000, 20_000  # for one period
_MIN_Z_SCORE = 3  # a less significant drift is reported as 0
_SIGNIFICANCE_LEVEL = 0.01  # of the test that any field's label rates drift
_MAX_STORED_IDS = 500_000  # a larger log has the power to show drift between consecutive periods
_RATE_PRIOR_ROWS = 20  # shrinks an id's label rate towards the period's
_MAX_BIN_COUNT = 48  # points in a field's series


class _IdCounts(NamedTuple):
    """One period's sample, by id."""

    keys: Int64Array  # the table row and its first step, since rows are reused
    field_indices: Int32Array
    counts: Float64Array
    positives: Float64Array


class _ClusteredSample(NamedTuple):
    sample: RowSample
    clusters: Int64Array  # (row_count,)
    ids: _IdCounts

    def count_random_clusters(self, probability: float, rng: np.random.Generator) -> Float64Array:
        """Return each id's count in the clusters that are drawn with `probability`."""
        is_drawn = rng.random(self.clusters.max() + 1) < probability
        return _count_by_id(self.sample, np.flatnonzero(is_drawn[self.clusters]))


class _RateChanges(NamedTuple):
    """The squared changes of the ids' label rates between two samples. Each array has a sum for each field."""

    excess: Float64Array  # over `null_mean`
    variance: Float64Array  # of `excess`, without drift
    null_mean: Float64Array  # the sampling variance
    denominator: Float64Array
    association_scores: Float64Array


class DriftEstimator:
    """Compares each scored period with the previous non-empty one. Sample weights are ignored."""

    def __init__(self, dataset: EncodedDataset, warmup: int, field_count: int, group_column: str | None) -> None:
        self._warmup = warmup
        self._field_count = field_count
        self._group_column = group_column
        self._sample_size = int(np.clip(_TOTAL_SAMPLE_IDS // (len(dataset) * max(field_count, 1)), *_SAMPLE_ROW_BOUNDS))
        self._rng = np.random.default_rng(0)
        self.association_scores = np.zeros(field_count)  # by field: how well its label rates predict the next period's
        self._test_sums = np.zeros((3, field_count))  # of `_RateChanges`, without the denominator
        self._samples: list[_IdCounts] = []  # of the first scored periods, up to _MAX_STORED_IDS
        self._previous: _ClusteredSample | None = None
        self._sums: list[Float64Array] = []  # by period: (3 measures, [numerator, its variance, denominator], field)

    def add_step(self, index: int, step: PeriodStep, id_history: IdHistory) -> None:
        if index + 1 < self._warmup or not (step.period and len(step.period.rows) and step.period.fields):
            return
        sample = id_history.sample_rows(step.period.rows, self._sample_size)
        current = _count_ids(sample)
        clustered = _ClusteredSample(sample, assign_clusters(sample, step, index, self._group_column), current)
        previous, self._previous = self._previous, clustered
        if previous is not None:
            new_counts = self._sum_by_field(current, current.counts * (sample.first_steps >= index))
            new_ids = new_counts, np.zeros(self._field_count), self._sum_by_field(current, current.counts)
            changes = self._compare_label_rates(previous.ids, current)
            self.association_scores += changes.association_scores
            self._test_sums += changes.excess, changes.variance, changes.null_mean
            rate_drift = changes.excess, changes.variance, changes.denominator
            self._sums.append(np.array([new_ids, self._compare_distributions(previous, clustered), rate_drift]))
            if sum(len(counts.keys) for counts in (*self._samples, current)) <= _MAX_STORED_IDS:
                self._samples.append(current)

    def _sum_by_field(self, ids: _IdCounts, values: Float64Array) -> Float64Array:
        return np.bincount(ids.field_indices, values, self._field_count).astype(np.float64)

    def _compare_distributions(self, *samples: _ClusteredSample) -> tuple[Float64Array, ...]:
        """The total variation distance, minus that of the same clusters assigned to the two periods at random."""
        a, b = (sample.ids for sample in samples)
        _, first, inverse = np.unique(np.concatenate([a.keys, b.keys]), return_index=True, return_inverse=True)
        fields = np.concatenate([a.field_indices, b.field_indices])[first]
        pooled_counts = np.bincount(inverse, np.concatenate([a.counts, b.counts]))
        a_totals, b_totals = self._sum_by_field(a, a.counts), self._sum_by_field(b, b.counts)

        def compute_distance(a_counts: np.ndarray) -> Float64Array:
            p, q = (part / np.bincount(fields, part)[fields].clip(1) for part in (a_counts, pooled_counts - a_counts))
            return np.bincount(fields, np.abs(p - q), self._field_count) / 2

        a_fraction = len(samples[0].clusters) / sum(len(sample.clusters) for sample in samples)

        def compute_random_distance() -> Float64Array:
            counts = [sample.count_random_clusters(a_fraction, self._rng) for sample in samples]
            return compute_distance(np.bincount(inverse, np.concatenate(counts)))

        first_distances, second_distances = compute_random_distance(), compute_random_distance()
        observed_counts = np.bincount(inverse[: len(a.keys)], a.counts, len(pooled_counts))
        is_in_both = (a_totals * b_totals > 0).astype(np.float64)
        excess = compute_distance(observed_counts) - (first_distances + second_distances) / 2
        return is_in_both * excess, is_in_both * (first_distances - second_distances) ** 2, is_in_both

    def _compare_label_rates(self, previous: _IdCounts, current: _IdCounts) -> _RateChanges:
        """The variance of the change in the ids' label rates, minus the sampling variance, over the squared rate."""
        _, old, new = np.intersect1d(previous.keys, current.keys, assume_unique=True, return_indices=True)
        is_in_both = previous.counts[old] * current.counts[new] > 0
        a = _IdCounts._make(array[old[is_in_both]] for array in previous)
        b = _IdCounts._make(array[new[is_in_both]] for array in current)
        counts = a.counts + b.counts
        rates = (a.positives + b.positives) / counts
        precisions = a.counts * b.counts / counts
        field_precisions = self._sum_by_field(a, precisions)
        totals = field_precisions[a.field_indices]
        changes = b.positives / b.counts - a.positives / a.counts
        changes -= self._sum_by_field(a, precisions * changes)[a.field_indices] / totals  # the change common to all ids
        sampling_variances = rates * (1 - rates) * counts / (counts - 1) * (1 - precisions / totals)
        row_count = previous.counts.sum() + current.counts.sum()
        mean_rate = (previous.positives.sum() + current.positives.sum()) / row_count
        excess = self._sum_by_field(a, precisions * changes**2 - sampling_variances)
        return _RateChanges(
            excess=excess,
            # The variance of a squared normal is 2σ⁴; it is 1.5 times that here, since each period is in two pairs.
            variance=self._sum_by_field(a, 3 * sampling_variances**2),
            null_mean=self._sum_by_field(a, sampling_variances),
            denominator=field_precisions * mean_rate**2,
            association_scores=self._sum_by_field(a, _compute_rate_covariances(a, b, previous, current)),
        )

    @cached_property
    def _slow_test_sums(self) -> Float64Array:
        """`_test_sums` between thirds of the periods, which show a drift that is too slow for one period's rows."""
        sums = np.zeros((3, self._field_count))
        if len(self._samples) >= 6:
            ranges = np.array_split(np.arange(len(self._samples)), 3)
            for pair in pairwise(_merge_counts([self._samples[index] for index in indices]) for indices in ranges):
                changes = self._compare_label_rates(*pair)
                sums += changes.excess, changes.variance, changes.null_mean
        return sums

    def summarize_field(self, field_index: int, name: str, kind: str) -> FieldDrift:
        """Return each measure over all scored periods, and over bins of them. None where there is no data."""
        sums = np.array([period[..., field_index] for period in self._sums]).reshape(-1, 3, 3)
        bins = np.array_split(sums, np.clip(len(sums), 1, _MAX_BIN_COUNT))

        def build_series(measure_index: int, power: float = 1) -> DriftSeries:
            mean, *series = [_compute_ratio(part[:, measure_index].sum(axis=0), power) for part in (sums, *bins)]
            return DriftSeries(mean=mean, series=series)

        new_ids, mix_drift, rate_drift = build_series(0), build_series(1), build_series(2, power=0.5)
        if rate_drift.mean and not self._is_significant(*self._test_sums[:, field_index]):
            rate_drift.mean = 0.0
        has_rate_drift = bool(rate_drift.mean) or self._is_significant(*self._slow_test_sums[:, field_index])
        return FieldDrift(
            name=name,
            kind=kind,
            new_ids=new_ids,
            mix_drift=mix_drift,
            rate_drift=rate_drift,
            has_rate_drift=has_rate_drift,
        )

    def _is_significant(self, excess: float, variance: float, null_mean: float) -> bool:
        """Test with a χ² of the same mean and variance (Satterthwaite), and a Bonferroni correction for the fields."""
        if variance <= 0 or null_mean <= 0:
            return False
        scale = variance / (2 * null_mean)
        return bool(chdtrc(null_mean / scale, (excess + null_mean) / scale) < _SIGNIFICANCE_LEVEL / self._field_count)


def _merge_counts(parts: list[_IdCounts]) -> _IdCounts:
    keys, field_indices, counts, positives = map(np.concatenate, zip(*parts, strict=True))
    keys, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return _IdCounts(keys, field_indices[first], np.bincount(inverse, counts), np.bincount(inverse, positives))


def _compute_rate_covariances(a: _IdCounts, b: _IdCounts, previous: _IdCounts, current: _IdCounts) -> Float64Array:
    """Return each id's shrunken rate deviation in `a` times its residual in `b`: 0 on average if it has no effect."""
    a_residuals = a.positives - a.counts * previous.positives.sum() / max(previous.counts.sum(), 1)
    b_residuals = b.positives - b.counts * current.positives.sum() / max(current.counts.sum(), 1)
    return a_residuals / (a.counts + _RATE_PRIOR_ROWS) * b_residuals


def _compute_ratio(sums: Float64Array, power: float) -> float | None:
    numerator, variance, denominator = sums
    if not denominator:
        return None
    return round(float(numerator / denominator) ** power, 6) if numerator > _MIN_Z_SCORE * variance**0.5 else 0.0


def _count_ids(sample: RowSample) -> _IdCounts:
    keys = sample.ids.astype(np.int64) << 31 | sample.first_steps
    positives = _count_by_id(sample, np.flatnonzero(sample.rows.labels))
    return _IdCounts(keys, sample.field_indices, _count_by_id(sample, slice(None)), positives)


def _count_by_id(sample: RowSample, row_indices: Int64Array | slice) -> Float64Array:
    """Return how often each id occurs in these rows."""
    ids, bags = sample.rows.feature_ids[row_indices].ravel(), sample.rows.bags
    is_bag = ids >= BAG_FLAG
    bag_counts = np.bincount(ids[is_bag] - BAG_FLAG, minlength=len(bags.offsets) - 1)
    in_bags = np.bincount(bags.indices, np.repeat(bag_counts, np.diff(bags.offsets)), len(sample.ids))
    return np.bincount(ids[~is_bag], minlength=len(sample.ids)).astype(np.float64) + in_bags
