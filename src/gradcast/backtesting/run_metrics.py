"""One run's metrics by period and by slice, and their means over periods and seeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from gradcast.config import Settings
from gradcast.engine.objective import compute_logloss, logistic
from gradcast.evaluation import metrics
from gradcast.evaluation.ranking import compute_ranking_metrics
from gradcast.evaluation.summary import PeriodMetrics
from gradcast.logs import Calendar
from gradcast.logs.readers.frames import remove_name
from gradcast.native.types import Float32Array, Float64Array
from gradcast.persistence.state_file import StateDict
from gradcast.training.dataset import PeriodStep

HEADLINE_METRICS = ("logloss", "auc", "normalized_entropy", "calibration", "group_auc", "ndcg", "mrr")
MAX_SLICES = 50  # each column's most frequent values
_BIN_EDGES = logistic(np.arange(-12, 12, 0.25))  # of the reliability curve, evenly spaced in the logit


class RunMetrics:
    """Accumulates the metrics of one run, or of the baseline, period by period."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.periods: list[PeriodMetrics] = []
        self.bins = np.zeros((3, len(_BIN_EDGES) + 1))  # sums of weight, weighted prediction and weighted label
        self.slice_sums: list[pl.DataFrame] = []
        self.importance_records: list[Float64Array] = []  # see `ImportanceSampler.measure_step`
        self.certain_and_wrong = 0  # a baseline's wrong predictions of exactly 0 or 1

    def add_period(self, step: PeriodStep, predictions: Float64Array, lag_weights: Float64Array | None = None) -> None:
        """A baseline's `predictions` are NaN where it has none. Such rows are not scored."""
        labels, weights = step.rows.labels, step.rows.sample_weights
        has_prediction = ~np.isnan(predictions)
        if predictions is step.baseline:
            predictions, weights = np.nan_to_num(predictions), weights * has_prediction
            self.certain_and_wrong += int(np.count_nonzero(weights[predictions == 1 - labels]))
        values: dict[str, Any] = metrics.compute_metrics(labels, predictions, weights)
        period = PeriodMetrics(number=step.period_number, rows=int(has_prediction.sum()), **values)
        period.mean_prediction = _average_rows(predictions, weights)
        common_weights = weights  # 0 for the rows that the baseline lacks
        if step.baseline is not None:
            common_weights = weights * ~np.isnan(step.baseline)
            period.logloss_on_baseline_rows = _average_rows(compute_logloss(labels, predictions), common_weights)
        if step.segments is not None:
            if self.settings.group:
                groups = remove_name(step.segments.get_column(self.settings.group))
                group_weights = weights * groups.is_not_null().to_numpy()  # rows without a value do not form one group
                arrays = labels, predictions, group_weights, _encode_ordinal(groups)
                period.group_auc = metrics.compute_group_auc(*arrays)
                period.ndcg, period.mrr = compute_ranking_metrics(*arrays, self.settings.ndcg_k)
            for column in map(step.segments.get_column, () if step.is_open else self.settings.slice):
                self.slice_sums.append(_sum_by_slice(column, labels, predictions, weights, common_weights))
        if lag_weights is not None:
            period.lag_weights = lag_weights.tolist()
        self.periods.append(period)
        if step.is_open:
            period.is_open = True
            return
        bin_indices = np.searchsorted(_BIN_EDGES, predictions)
        summands = weights, weights * predictions, weights * labels
        self.bins += [np.bincount(bin_indices, summand, len(_BIN_EDGES) + 1) for summand in summands]

    def state_dict(self) -> StateDict:
        slices = [pl.concat(self.slice_sums)] if self.slice_sums else []
        periods = [period.to_dict() for period in self.periods]
        return {"periods": periods, "bins": self.bins, "slices": slices, "importance": self.importance_records}

    def load_state_dict(self, state: StateDict) -> None:
        self.periods = [PeriodMetrics(**period) for period in state["periods"]]
        self.bins, self.slice_sums = np.array(state["bins"]), state["slices"]
        self.importance_records = list(state["importance"])

    def compute_headline(self, metric: str) -> float | None:
        if metric == "calibration":  # over all rows: the lowest label rates would dominate a mean of ratios
            _, predicted, observed = self.bins.sum(axis=1)
            return float(predicted / observed) if observed else None
        return metrics.average_defined(getattr(period, metric) for period in self.periods if not period.is_open)


def _average_rows(values: Float64Array, weights: Float32Array) -> float | None:
    return metrics.compute_weighted_mean(values, weights) if weights.any() else None


def _encode_ordinal(column: pl.Series) -> np.ndarray:
    return remove_name(column).rank("dense").fill_null(0).to_numpy()


def _sum_by_slice(
    column: pl.Series, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray, common_weights: np.ndarray
) -> pl.DataFrame:
    codes, losses = _encode_ordinal(column), compute_logloss(labels, predictions)
    aucs = metrics.compute_aucs(labels, predictions, weights, codes)[codes]
    summands = {
        "weight": 1,
        "loss": losses,
        "common_weight": common_weights > 0,
        "common_loss": losses * (common_weights > 0),
        "prediction": predictions,
        "label": labels,
        "auc": np.nan_to_num(aucs),
        "auc_weight": ~np.isnan(aucs),
    }
    table = pl.DataFrame({name: weights.astype(np.float64) * summand for name, summand in summands.items()})
    table = table.with_columns(column=pl.lit(column.name), value=remove_name(column), rows=pl.lit(1, pl.Int64))
    return table.group_by("column", "value").sum()


def average_over_seeds(runs: Sequence[RunMetrics], calendar: Calendar) -> dict[str, Any]:
    """Return the keyword arguments of a `MetricsSummary`. Headline metrics are means over periods, then seeds."""
    fields: dict[str, Any] = {}
    for metric in HEADLINE_METRICS:
        if metric in runs[0].periods[0].model_fields_set:
            values = [run.compute_headline(metric) for run in runs]
            has_spread = len(values) > 1 and None not in values
            fields[metric] = metrics.average_defined(values)
            fields[f"{metric}_std"] = float(np.std(np.array(values), ddof=1)) if has_spread else None
    fields["periods"] = []
    for periods in zip(*(run.periods for run in runs), strict=True):
        names = periods[0].model_fields_set - {"number", "rows", "is_open"}
        means = {name: metrics.average_defined(getattr(period, name) for period in periods) for name in names}
        means |= {"is_open": True} if periods[0].is_open else {}
        start = calendar.format_period(periods[0].number)
        fields["periods"].append(PeriodMetrics(start=start, number=periods[0].number, rows=periods[0].rows, **means))
    fields["reliability"] = [
        {"weight": weight, "predicted": predicted / weight, "observed": observed / weight}
        for weight, predicted, observed in np.mean([run.bins for run in runs], axis=0).T
        if weight
    ]
    if runs[0].slice_sums:
        fields["slices"] = _summarize_slices([table for run in runs for table in run.slice_sums], len(runs))
    return fields


def _summarize_slices(slice_sums: list[pl.DataFrame], seed_count: int) -> list[dict[str, Any]]:
    """Logloss and calibration are over all of a slice's scored rows. AUC is the weighted mean over its periods."""

    def divide_columns(numerator: str, denominator: str) -> pl.Expr:
        return pl.when(pl.col(denominator) > 0).then(pl.col(numerator) / pl.col(denominator))

    totals = pl.concat(slice_sums).group_by("column", "value").sum()
    totals = totals.sort("column", "rows", "value", descending=[False, True, False])
    largest = totals.group_by("column", maintain_order=True).head(MAX_SLICES)
    ratios = {
        "logloss": divide_columns("loss", "weight"),
        "logloss_on_baseline_rows": divide_columns("common_loss", "common_weight"),
        "auc": divide_columns("auc", "auc_weight"),
        "calibration": divide_columns("prediction", "label"),
    }
    return largest.select("column", "value", pl.col("rows") // seed_count, **ratios).to_dicts()
