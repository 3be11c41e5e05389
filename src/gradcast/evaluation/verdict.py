"""A backtest's recommendation: the winner, its gain with a confidence interval, its calibration and its cost."""

import numpy as np

from gradcast.engine.objective import MAX_LOGIT
from gradcast.evaluation.formatting import describe_change, format_bytes, format_milliseconds, format_seconds
from gradcast.evaluation.importance import compute_importance_share, find_dominant_column
from gradcast.evaluation.statistics import PairedTestResult, compute_relative_gain
from gradcast.evaluation.summary import (
    BacktestSummary,
    BaselineSummary,
    CostSummary,
    MetricsSummary,
    PolicyFailure,
    PolicySummary,
    Verdict,
)
from gradcast.native.types import Float64Array

_MAX_CALIBRATION_ERROR = 0.05  # of the sum of the predictions, relative to the positives
_MIN_CALIBRATION_Z_SCORE = 3


def get_comparable_losses(summary: MetricsSummary, other: MetricsSummary) -> Float64Array:
    """Return each closed period's logloss on the rows that `other` also predicted; NaN where there are none."""
    if isinstance(other, BaselineSummary):
        return np.array([period.logloss_on_baseline_rows for period in summary.closed_periods], np.float64)
    return np.array([period.logloss for period in summary.closed_periods], np.float64)


def compute_gain(summary: MetricsSummary, reference: MetricsSummary) -> PairedTestResult:
    """Return the reduction in logloss as a fraction of the reference's logloss."""
    return compute_relative_gain(get_comparable_losses(summary, reference), get_comparable_losses(reference, summary))


def build_verdict(summary: BacktestSummary) -> Verdict:
    """Compare the winner with the reference. The outcome is `untested` with no reference or one scored period."""
    winner, reference = summary.get_policy(summary.winner), summary.get_reference()
    outcome, sentence = _describe_winner(winner, reference)
    caveats = _list_baseline_caveats(summary) + (_list_alternatives(summary, winner) if winner else [])
    details: dict[str, str] = {"cost": _describe_cost(summary.cost, winner)} if summary.cost else {}
    if winner:
        caveats = _list_importance_caveats(winner) + caveats
    if winner and (error := _find_calibration_error(winner)):
        details["calibration"] = "low" if error < 0 else "high"
        sentence = (
            f"{sentence.removesuffix('.')}; but its predictions are {abs(error):.0%} too {details['calibration']}."
        )
        caveats.insert(0, _describe_calibration(winner, reference))
    if summary.failures:
        names = ", ".join(failure.name for failure in summary.failures)
        sentence = f"{sentence.removesuffix('.')}; {names} failed."
        caveats = [*map(describe_failure, summary.failures), *caveats]
    against = reference.display_name if reference else None
    return Verdict(outcome=outcome, against=against, sentence=sentence, caveats=caveats, **details)


def describe_failure(failure: PolicyFailure) -> str:
    return (
        f"{failure.name} gave NaN or infinite logits for the period {failure.start}, so it is not ranked: "
        "check its code, or lower --lr."
    )


def _describe_winner(winner: PolicySummary | None, reference: MetricsSummary | None) -> tuple[str, str]:
    if winner is None:
        return "untested", "No policy here can be deployed, since each sees the future; add one such as --policy iu."
    cost = f"learns the whole log in {format_seconds(winner.train_seconds)}"
    if reference is None:
        return "untested", (
            f"{winner.name} scores a logloss of {winner.logloss:.4f} and {cost}, but has nothing to be compared with; "
            "add another --policy, or --baseline."
        )
    if isinstance(reference, PolicySummary):
        cost += f" ({reference.name}: {format_seconds(reference.train_seconds)})"
    outcome, comparison = _describe_gain(winner.name, reference.display_name, compute_gain(winner, reference))
    return outcome, f"{comparison}, and it {cost}."


def _describe_gain(winner: str, reference: str, gain: PairedTestResult) -> tuple[str, str]:
    assert gain.mean is not None
    change = describe_change(gain)
    if gain.low is None or gain.high is None:
        return "untested", f"One scored period is too few to tell {winner} from {reference}: its logloss is {change}"
    if not gain.significant:
        finding = f"The difference between {winner} and {reference} is within noise"
        return "noise", f"{finding}: {winner}'s logloss is {change}"
    if gain.mean > 0:
        return "better", f"Run {winner} rather than {reference}: its logloss is {change}"
    return "worse", f"Keep {reference}: the best policy here, {winner}, has a logloss {change}"


def _find_calibration_error(policy: PolicySummary) -> float | None:
    """Return the relative error of the mean prediction, if it is large and beyond the labels' sampling noise."""
    rates = np.array([(period.rows, period.label_rate or 0) for period in policy.closed_periods]).T
    positive_count = rates[0] @ rates[1]
    if policy.calibration is None or not positive_count:
        return None
    standard_error = np.sqrt(rates[0] @ (rates[1] * (1 - rates[1]))) / positive_count
    error = policy.calibration - 1
    return error if abs(error) > max(_MAX_CALIBRATION_ERROR, _MIN_CALIBRATION_Z_SCORE * standard_error) else None


def _describe_calibration(winner: PolicySummary, reference: MetricsSummary | None) -> str:
    comparison = (
        f" ({reference.display_name}: {reference.calibration:.0%})" if reference and reference.calibration else ""
    )
    return (
        f"{winner.name} is poorly calibrated: it predicts {winner.calibration:.0%} of the positives that "
        f"occurred{comparison}. Bids, thresholds and forecasts that use its probabilities would be biased."
    )


def _list_importance_caveats(winner: PolicySummary) -> list[str]:
    if not (winner.importance and (column := find_dominant_column(winner))):
        return []
    share = compute_importance_share(winner.importance, column) or 0
    return [
        f'The column "{column.name}" holds nearly all of the model\'s skill, with {share:.0%} of the feature '
        "importance. Check that its value is known at prediction time; if it is not, --ignore it."
    ]


def _describe_cost(cost: CostSummary, winner: PolicySummary | None) -> str:
    memory = f" and {format_bytes(cost.peak_memory_bytes)} of memory" if cost.peak_memory_bytes else ""
    text = (
        f"The backtest took {format_seconds(cost.total_seconds)} (reading {format_seconds(cost.read_seconds)}, "
        f"tuning {format_seconds(cost.tune_seconds)}, replaying {format_seconds(cost.replay_seconds)}){memory}."
    )
    if winner is None or cost.model_bytes is None:
        return text
    text += f" The model of {winner.name} is {format_bytes(cost.model_bytes)}"
    if cost.row_seconds is None or cost.batch_seconds is None:
        return f"{text}."
    return (
        f"{text}, and scores one row in {format_milliseconds(cost.row_seconds)} "
        f"or {cost.batch_rows} in {format_milliseconds(cost.batch_seconds)}."
    )


def _list_baseline_caveats(summary: BacktestSummary) -> list[str]:
    caveats, baseline = [], summary.baseline
    if baseline and baseline.rows < summary.scored_rows:
        caveats.append(
            f"The baseline has a prediction for {baseline.rows:,} of the {summary.scored_rows:,} scored rows. "
            "Its metrics, and every gain over it, are computed on those rows only."
        )
    if baseline and baseline.certain_and_wrong:
        caveats.append(
            f"The baseline is exactly 0 or 1, and wrong, in {baseline.certain_and_wrong:,} of its rows. Each "
            f"costs a logloss of over {MAX_LOGIT:.0f}: if the predictions were rounded when logged, compare by AUC."
        )
    return caveats


def _list_alternatives(summary: BacktestSummary, winner: PolicySummary) -> list[str]:
    """Describe the controls that beat the winner, and the cheaper policies that are not significantly worse."""
    caveats, reference = [], summary.get_reference()
    for other in summary.policies:
        if other is winner or other is reference or other.sees_future:
            continue
        if other.control and other.logloss < winner.logloss:
            caveats.append(f"The control {other.name} scored better than {winner.name}: retraining may not pay.")
        is_cheaper = other.train_seconds < winner.train_seconds / 2
        if is_cheaper and not other.control and not compute_gain(winner, other).significant:
            caveats.append(f"{other.name} is within noise of {winner.name}, and trains in under half the time.")
    return caveats
