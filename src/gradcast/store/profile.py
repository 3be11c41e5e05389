"""A period's profile: a few statistics per column, some relative to earlier periods. The journal keeps all profiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from gradcast.native.types import Float32Array
from gradcast.store.sketch import QUANTILE_COUNT, ArrayRecord, DistinctSample, PeriodSketch

REFERENCE_PERIOD_COUNT = 7  # for `overlaps`, a value is known if it occurs in this many earlier non-empty periods


class NamedSketch(NamedTuple):
    columns: tuple[str, ...]
    sketch: PeriodSketch


@dataclass(frozen=True, eq=False)
class PeriodProfile(ArrayRecord):
    """Per-column arrays follow `PeriodRecord.columns`. NaN marks a statistic that cannot be computed."""

    unknown_shares: Float32Array  # of the non-null rows, those out of vocabulary; `record_unknown_shares` sets them
    drifts: Float32Array  # distance from the latest reference period, of its numbers or its ids, less the noise
    overlaps: Float32Array  # known distinct values, over the distinct values of this or a usual period, if fewer
    overlap_sizes: Float32Array  # the denominators of `overlaps`, in sampled values
    repetition: Float32Array  # (largest share of the distinct rows that a reference period has equally often, rows)
    top_shares: Float32Array  # this and the next two are copied from the sketch
    magnitudes: Float32Array
    duplication: NDArray[np.int64]

    @classmethod
    def from_sketches(cls, current: NamedSketch, references: Sequence[NamedSketch]) -> Self:
        """Compare a period with the `references`, which are in time order."""
        sketch = current.sketch
        column_indices = [{name: index for index, name in enumerate(past.columns)} for past in references]
        statistics = np.full((4, len(current.columns)), np.nan, np.float32)
        unknown_shares, drifts, overlaps, overlap_sizes = statistics
        for index, name in enumerate(current.columns):
            pairs = zip(references, column_indices, strict=True)
            if not (matches := [(past.sketch, indices[name]) for past, indices in pairs if name in indices]):
                continue
            last_sketch, last_index = matches[-1]
            quantiles, last_quantiles = sketch.quantiles[index], last_sketch.quantiles[last_index]
            if not np.isnan(quantiles[0] + last_quantiles[0]):
                drifts[index] = _compute_ks_distance(quantiles, last_quantiles)
            if sketch.is_continuous[index] and last_sketch.is_continuous[last_index]:
                continue
            sample, *past_samples = _align_samples([sketch.get_sample(index), *(s.get_sample(i) for s, i in matches)])
            if size := min(len(sample.hashes), median(len(past.hashes) for past in past_samples)):
                is_known = _get_counts(np.sort(np.concatenate([past.hashes for past in past_samples])), sample) > 0
                drifts[index] = np.fmax(drifts[index], _compute_total_variation(sample, past_samples[-1]))
                overlaps[index] = min(is_known.sum() / size, 1)
                overlap_sizes[index] = size
        rows = sketch.get_sample(len(current.columns))
        repetitions = (_measure_repetition(rows, past.sketch.get_sample(len(past.columns))) for past in references)
        repetition = np.array(max(repetitions, default=(np.nan, 0)), np.float32)
        copied = sketch.top_shares, sketch.magnitudes, sketch.duplication
        return cls(unknown_shares, drifts, overlaps, overlap_sizes, repetition, *copied)


def _align_samples(samples: list[DistinctSample]) -> list[DistinctSample]:
    """Restrict the samples to the hash range that all of them cover."""
    max_hash = min(sample.max_hash for sample in samples)
    return [sample if sample.max_hash == max_hash else sample.restrict_to(max_hash) for sample in samples]


def _get_counts(sorted_hashes: np.ndarray, sample: DistinctSample) -> np.ndarray:
    """Return how often each value of `sample` occurs in `sorted_hashes`."""
    return sorted_hashes.searchsorted(sample.hashes, "right") - sorted_hashes.searchsorted(sample.hashes)


def _get_shared_counts(first: DistinctSample, second: DistinctSample) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's row counts for the values that are in both."""
    return first.counts[_get_counts(second.hashes, first) > 0], second.counts[_get_counts(first.hashes, second) > 0]


def _compute_total_variation(first: DistinctSample, second: DistinctSample) -> float:
    """Return the distance, less its mean if the same rows were assigned to the two periods at random."""
    first_total, second_total = int(first.counts.sum()), int(second.counts.sum())
    if not second_total:
        return np.nan
    first_counts, second_counts = _get_shared_counts(first, second)
    distance = 1 - np.minimum(first_counts / first_total, second_counts / second_total).sum()
    _, value_indices = np.unique(np.concatenate([first.hashes, second.hashes]), return_inverse=True)
    pooled_counts = np.bincount(value_indices, np.concatenate([first.counts, second.counts]))
    deviations = _compute_binomial_deviations(pooled_counts, first_total / (first_total + second_total))
    return float(max(distance - deviations.sum() * (1 / first_total + 1 / second_total) / 2, 0))


def _compute_binomial_deviations(counts: np.ndarray, probability: float) -> np.ndarray:
    """Return the mean absolute deviation of each binomial distribution, by de Moivre's formula."""
    successes = np.floor(counts * probability) + 1
    log_binomials = gammaln(counts + 1) - gammaln(successes + 1) - gammaln(counts - successes + 1)
    log_powers = successes * np.log(probability) + (counts - successes + 1) * np.log1p(-probability)
    return 2 * successes * np.exp(log_binomials + log_powers)


def _compute_ks_distance(first: Float32Array, second: Float32Array) -> float:
    """Quantiles of one distribution interleave, so a difference of one is no evidence."""
    points = np.concatenate([first, second])
    difference = abs(first.searchsorted(points, "right") - second.searchsorted(points, "right")).max()
    return float(max(difference - 1, 0) / (QUANTILE_COUNT - 1))


def _measure_repetition(rows: DistinctSample, past_rows: DistinctSample) -> tuple[float, int]:
    """Multiplicities must match too: in a log with few distinct rows, all recur in each period, at varying counts."""
    rows, past_rows = _align_samples([rows, past_rows])
    counts, past_counts = _get_shared_counts(rows, past_rows)
    return int((counts == past_counts).sum()) / max(len(rows.hashes), 1), len(rows.hashes)
