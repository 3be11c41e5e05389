"""Model staleness: the logloss that a model adds on later periods if it is not retrained."""

from dataclasses import asdict

import numpy as np

from gradcast.backtesting.analysis.id_history import IdHistory, RowSample
from gradcast.engine.objective import compute_logloss, compute_probabilities
from gradcast.evaluation.statistics import paired
from gradcast.evaluation.summary import StalenessCurve, StalenessPoint
from gradcast.policies import Policy
from gradcast.policies.horizon import map_by_horizon
from gradcast.sparse import SparseRows
from gradcast.training.dataset import EncodedDataset, PeriodStep

AGES = (1, 2, 3, 4, 5, 7, 10, 14, 21, 28)  # missed retrainings
_MAX_SAMPLED_PERIODS = 365
_MIN_SAMPLE_ROWS = 50_000  # over all periods; a tenth of the log if that is more
_MAX_SAMPLE_IDS = 8_000_000

type StalenessLosses = dict[tuple[int, int], float]  # (number of the sampled period, age of the model) → logloss


class StalenessSamples:
    """Small samples of the scored periods, which each earlier model scores while it is being served.

    No model is therefore copied or trained for this analysis, and its cost does not grow with the log.
    """

    def __init__(self, dataset: EncodedDataset, warmup: int, season: int, field_count: int) -> None:
        candidates = np.flatnonzero(dataset.row_counts[warmup + 1 :]) + warmup + 1
        # At random: evenly spaced periods could all be Mondays.
        self._sampled_indices = set(np.random.default_rng(0).permutation(candidates)[:_MAX_SAMPLED_PERIODS].tolist())
        row_count = min(max(_MIN_SAMPLE_ROWS, sum(dataset.row_counts) // 10), _MAX_SAMPLE_IDS // max(field_count, 1))
        self._sample_size = max(row_count // max(len(self._sampled_indices), 1), 1)
        self._ages = {0, season, *AGES}
        self._samples: dict[int, RowSample] = {}  # by period number
        self._first_period_number = 0

    def add_step(self, index: int, step: PeriodStep, id_history: IdHistory) -> None:
        self._first_period_number = step.period_number - index
        if index in self._sampled_indices and not step.is_open:
            rows = step.period.rows if step.period and step.scoring_rows is None else step.rows
            if (sample := id_history.sample_rows(rows, self._sample_size)).rows.sample_weights.any():
                self._samples[step.period_number] = sample

    def compute_losses(self, period_number: int, policy: Policy) -> StalenessLosses:
        """Score the samples of this and later periods. `policy` must be in the state that serves `period_number`."""
        keys = [(period_number + age, age) for age in self._ages if period_number + age in self._samples]
        if not keys:
            return {}
        parts = [self._samples[number].encode_for_step(period_number - self._first_period_number) for number, _ in keys]
        rows = SparseRows.concatenate(parts)
        part_indices = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        horizons = np.array([age for _, age in keys])[part_indices] if policy.can_expire else 0
        logits = map_by_horizon(policy.compute_logits_at, rows, horizons)
        losses = compute_logloss(rows.labels, compute_probabilities(logits))
        means = np.bincount(part_indices, losses * rows.sample_weights) / np.bincount(part_indices, rows.sample_weights)
        return {key: mean for key, mean in zip(keys, means, strict=True) if key[1] == 0 or np.isfinite(mean)}


def summarize_staleness(policy_name: str, losses: StalenessLosses) -> StalenessCurve:
    """Return the added logloss by age, as a fraction of an up-to-date model's logloss on the same rows."""
    points = []
    for age in sorted({age for _, age in losses} - {0}):
        period_numbers = sorted(number for number, model_age in losses if model_age == age)
        current_losses = np.array([losses[number, 0] for number in period_numbers])
        increase = paired([losses[number, age] for number in period_numbers], current_losses)
        points.append(StalenessPoint(age=age, **asdict(increase.relative_to(current_losses.mean()))))
    return StalenessCurve(policy=policy_name, ages=points)
