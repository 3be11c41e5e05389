"""The data-quality gate: checks that keep a broken period out of the served model.

A check fails only on a change that is large, statistically significant, and outside the range of the log's own
history. So small periods and noisy logs are judged leniently, and drift passes.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta
from itertools import islice
from statistics import median, median_low

import numpy as np
from scipy.special import expit, rel_entr

from gradcast.daily.gate_statistics import (
    MIN_EVIDENCE,
    MIN_Z_SCORE,
    GateFailure,
    compute_binomial_kl,
    compute_prediction_margin,
)
from gradcast.daily.profile_checks import check_profile
from gradcast.evaluation.metrics import compute_mean_logloss
from gradcast.learner import Learner
from gradcast.logs import Calendar
from gradcast.native.types import Float32Array
from gradcast.sparse import SparseRows
from gradcast.store.journal import PeriodRecord
from gradcast.training.dataset import PeriodStep

MIN_ODDS_RATIO = 1.7  # the smallest change in label odds that fails; losing half of the positives gives 2 or more
MIN_ODDS_RATIO_IN_DRIFT = 4  # abrupt drift in the features' effects also moves the label rate
MIN_ROW_LOSS_FACTOR = 4  # between a holiday, which halves the rows, and an outage that loses 90% of them
MIN_ROW_GAIN_FACTOR = 6  # between a sale, which may quadruple the rows, and a tenfold day
MIN_HISTORY_LENGTH = 56  # periods; extended to SEASON_COUNT seasons if those are longer
SEASON_COUNT = 4  # a season is `calendar.season` periods: one traffic cycle


def check_period(
    record: PeriodRecord,
    journal: Sequence[PeriodRecord],
    calendar: Calendar,
    column_names: Collection[str],
    get_rows: Callable[[], SparseRows],
    resampled_journal: Sequence[PeriodRecord] | None = None,
) -> GateFailure | None:
    """Return the first data check that a period fails, if any.

    Args:
        record: The period, with the served model's metrics on it.
        journal: The records of all earlier periods.
        calendar: The model's calendar.
        column_names: The columns that the model uses.
        get_rows: Returns the period's rows as they were scored. Called only if the AUC has dropped.
        resampled_journal: `journal` with the row counts that this period's `negative_rate` would have given.
    """
    history_length = max(MIN_HISTORY_LENGTH, SEASON_COUNT * calendar.season)
    history = _take_nonempty(reversed(journal), history_length)[::-1]
    if not record.row_count or not history:
        return None
    failure = _check_fill_rates(record, history, column_names) or _check_single_class(record, history)
    journal = resampled_journal or journal
    delivered_history, history = history, _take_nonempty(reversed(journal), history_length)[::-1]
    has_new_rate = history[-1].row_count != delivered_history[-1].row_count
    failure = failure or check_profile(record, delivered_history, column_names, has_new_rate)
    if failure := failure or _check_row_count(record, journal, calendar):
        return failure
    failure, has_drifted = _check_auc(record, history, get_rows)
    return failure or _check_label_rate(record, history, MIN_ODDS_RATIO_IN_DRIFT if has_drifted else MIN_ODDS_RATIO)


def check_learned_period(
    learner: Learner, step: PeriodStep, is_gate_enabled: bool, resampled_journal: Sequence[PeriodRecord] | None = None
) -> GateFailure | None:
    """Check the period that `learner` has just trained on, and the resulting model. "finite" is always checked."""
    *journal, record = learner.journal
    arguments = record, journal, learner.calendar, learner.encoder.columns
    if is_gate_enabled and (failure := check_period(*arguments, lambda: step.rows, resampled_journal)):
        return failure
    if not step.period or not record.row_count:
        return None
    rows = step.period.rows if step.scoring_rows is None else step.scoring_rows
    logits = learner.policy.compute_logits(rows)
    if not np.isfinite(logits).all():
        return GateFailure("finite", "the model's predictions are not finite after training on these rows")
    return _check_divergence(record, rows, logits) if is_gate_enabled else None


def _check_divergence(record: PeriodRecord, rows: SparseRows, logits: Float32Array) -> GateFailure | None:
    """Compare the logloss after training on a period with the served model's logloss on it."""
    if not rows.sample_weights.any():
        return None
    loss = compute_mean_logloss(rows.labels, logits, rows.sample_weights)
    served_loss = math.log(2) if record.logloss is None else record.logloss
    if loss > 1.5 * served_loss + MIN_Z_SCORE / math.sqrt(len(rows)):
        return GateFailure("model", f"training diverged: its logloss rose from {served_loss:.3f} to {loss:.3f}")
    return None


def _take_nonempty(records: Iterable[PeriodRecord], count: int) -> list[PeriodRecord]:
    return list(islice((record for record in records if record.row_count), count))


def _check_fill_rates(record: PeriodRecord, history: list[PeriodRecord], names: Collection[str]) -> GateFailure | None:
    """Fail if a column in `names` is non-null less than a tenth as often as in each of the last seven periods."""
    fill_rates = record.fill_rates
    for column, previous_rate in history[-1].fill_rates.items():
        rate = fill_rates.get(column, 0)
        if rate >= previous_rate / 10 or column not in names:
            continue
        past_rates = np.trim_zeros([past.fill_rates.get(column, 0) for past in history], "f")  # the column may be new
        min_rate = min(past_rates[-7:])
        evidence = compute_binomial_kl(round(rate * record.row_count), record.row_count, 0.9 * min_rate)
        if rate < min_rate / 10 and evidence > MIN_EVIDENCE:
            problem = f"is non-null in only {rate:.1%} of the rows" if rate else "is missing or entirely null"
            history_text = f"in recent periods, its lowest fraction of non-null values was {min_rate:.0%}"
            return GateFailure("column", f'column "{column}" {problem}; {history_text}')
    return None


def _check_row_count(record: PeriodRecord, journal: Sequence[PeriodRecord], calendar: Calendar) -> GateFailure | None:
    """Compare the row count with the same slot in recent weeks or, failing that, in recent days.

    Periods share a slot if they are a whole number of seasons apart, such as all Mondays.
    """

    def get_same_slot(index: int, season: int) -> list[PeriodRecord]:
        # Index 0 is excluded, because the log may have started partway through its first period.
        return _take_nonempty((journal[earlier] for earlier in range(index - season, 0, -season)), SEASON_COUNT)

    index = len(journal)
    start, end = calendar.get_end_time(record.period_number - 1), calendar.get_end_time(record.period_number)
    is_sub_daily = start and end and end - start < timedelta(hours=23)
    seasons = [7 * calendar.season, calendar.season] if is_sub_daily else [calendar.season]
    # In the first week, any day is a usable reference for another; hours differ too much for that.
    season = next((season for season in seasons if get_same_slot(index, season)), None if is_sub_daily else 1)
    if season is None or not (references := get_same_slot(index, season) or _take_nonempty(journal[:1], 1)):
        return None
    # Traffic drifts in all slots together, so scale by the last three periods' ratios to their own slots.
    recent = [(journal[past].row_count, get_same_slot(past, season)) for past in range(max(index - 3, 0), index)]
    ratios = [count / median_low(past.row_count for past in slot) for count, slot in recent if count and slot] or [1]
    expected = median_low(past.row_count for past in references) * min(ratios[-1], median(ratios))
    if failure := _check_row_gain(record, journal, expected / min(ratios[-1], median(ratios), 1), season):
        return failure
    min_count = min((past.row_count for past in references if past.override is None), default=expected)
    evidence = _compute_poisson_kl(record.row_count, expected / 2)
    if record.row_count >= min(expected / MIN_ROW_LOSS_FACTOR, min_count / 2) or evidence <= MIN_EVIDENCE:
        return None
    if math.log(expected / record.row_count) < MIN_Z_SCORE * _compute_row_count_noise(journal, calendar.season):
        return None
    return GateFailure("rows", f"it has {record.row_count:,} rows; expected about {expected:,.0f}")


def _compute_row_count_noise(journal: Sequence[PeriodRecord], season: int) -> float:
    """Return the median absolute change in log(row count), over one period or one season, whichever is smaller."""
    counts = [past.row_count for past in journal[-max(MIN_HISTORY_LENGTH, SEASON_COUNT * season) :]]
    changes_by_lag = [
        [
            abs(math.log(later / earlier))
            for earlier, later in zip(counts, counts[lag:], strict=False)
            if earlier * later
        ]
        for lag in (1, season)
    ]
    return min((median(changes) for changes in changes_by_lag if len(changes) >= 3), default=0)


def _check_row_gain(
    record: PeriodRecord, journal: Sequence[PeriodRecord], expected: float, season: int
) -> GateFailure | None:
    """Fail if the period has many times the `expected` rows, and twice as many as any recent period."""
    counts = [past.row_count for past in _take_nonempty(reversed(journal), max(MIN_HISTORY_LENGTH, season))]
    if len(counts) < 3 or record.row_count <= max(MIN_ROW_GAIN_FACTOR * expected, 2 * max(counts)):
        return None
    if _compute_poisson_kl(record.row_count, MIN_ROW_GAIN_FACTOR * expected / 2) > MIN_EVIDENCE:
        return GateFailure("rows", f"it has {record.row_count:,} rows; expected about {expected:,.0f}")
    return None


def _compute_poisson_kl(count: int, expected_count: float) -> float:
    """Return the exponent of Chernoff's bound on the p-value of `count`."""
    return float(rel_entr(count, expected_count) - count + expected_count)


def _check_single_class(record: PeriodRecord, history: list[PeriodRecord]) -> GateFailure | None:
    """Fail if all labels are equal, and the label rates in `history` make that improbable."""
    if 0 < record.positive_count < record.row_count:
        return None
    label = int(record.positive_count > 0)
    rates = [past.positive_count / past.row_count for past in history]
    nearest_quartile = np.quantile(rates, 0.75 if label else 0.25)
    if compute_binomial_kl(record.positive_count, record.row_count, nearest_quartile) < MIN_EVIDENCE:
        return None
    return GateFailure("label_rate", f"all {record.row_count:,} labels are {label}; usual rate: {median(rates):.2%}")


def _check_label_rate(record: PeriodRecord, history: list[PeriodRecord], min_odds_ratio: float) -> GateFailure | None:
    """Fail if the label rate is outside the prediction interval of `history`, computed in log-odds."""
    log_odds = [_compute_log_odds(past) for past in history if past.override is None]
    if len(log_odds) < 3:
        return None
    # The previous period also counts as normal, so that a new level has to be accepted only once.
    low_level, high_level = sorted([median(log_odds), _compute_log_odds(history[-1])])
    margin = max(compute_prediction_margin(log_odds), math.log(min_odds_ratio))
    low, high = expit(low_level - margin), expit(high_level + margin)
    rate = record.positive_count / record.row_count
    nearest_rate = expit(low_level if rate < low else high_level)
    evidence = compute_binomial_kl(record.positive_count, record.row_count, nearest_rate)
    if low <= rate <= high or evidence < 2 * MIN_EVIDENCE:
        return None
    observed = f"its label rate is {rate:.2%} in {record.row_count:,} rows"
    return GateFailure("label_rate", f"{observed}; expected {low:.2%} to {high:.2%} from earlier periods")


def _check_auc(
    record: PeriodRecord, history: list[PeriodRecord], get_rows: Callable[[], SparseRows]
) -> tuple[GateFailure | None, bool]:
    """Check the served model's AUC on the period. Return the failure, and whether a drop is due to abrupt drift.

    After drift the features still predict the label. After a bad join they predict nothing, or the opposite label.
    """
    aucs = [past.auc for past in history if past.auc is not None and past.override is None]
    pair_count = record.positive_count * (record.row_count - record.positive_count)
    if record.auc is None or not pair_count or len(aucs) < 3 or (usual_auc := median(aucs)) <= 0.5:
        return None, False
    usual_lift = usual_auc - 0.5
    noise_margin = MIN_Z_SCORE * math.sqrt((record.row_count + 1) / (12 * pair_count))  # of a random ranking's AUC
    auc_std = float(np.std(aucs, ddof=1))
    observed = f"the served model's AUC on it is {record.auc:.3f}, against a usual {usual_auc:.3f}"
    if usual_lift > 2 * auc_std and 0.5 - record.auc > max(0.75 * usual_lift, noise_margin):
        return GateFailure("model", f"{observed}, as if the labels were swapped"), False
    if usual_auc - record.auc < max(usual_lift / 2, noise_margin, MIN_Z_SCORE * auc_std):
        return None, False
    rows = get_rows()
    z_scores = (_compute_association_z_score(ids, rows.labels) for ids in rows.feature_ids.T)
    # Finding no signal is informative only if there are enough rows to detect one of the usual strength.
    if usual_lift < 2 * noise_margin or any(z_score > MIN_Z_SCORE for z_score in z_scores):
        return None, True
    return GateFailure("model", f"{observed}, and no column is correlated with its labels"), False


def _compute_log_odds(record: PeriodRecord) -> float:
    return math.log((record.positive_count + 0.5) / (record.row_count - record.positive_count + 0.5))


def _compute_association_z_score(ids: np.ndarray, labels: Float32Array) -> float:
    """Return the z-score of the label correlation between pairs of rows that share an id."""
    _, group_indices, counts = np.unique(ids, return_inverse=True, return_counts=True)
    residuals = (labels - labels.mean(dtype=np.float64)) / labels.std(dtype=np.float64)
    pair_count = (counts * (counts - 1.0)).sum()
    product_sum = (np.bincount(group_indices, residuals) ** 2).sum() - len(labels) + pair_count / (len(labels) - 1)
    return float(product_sum / math.sqrt(2 * pair_count)) if pair_count else 0.0
