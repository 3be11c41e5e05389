"""Summarize the candidate's evaluation as gains with confidence intervals, and as a verdict.

The field names of the models below are public: they are keys of `gradcast status --json`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel
from scipy.special import ndtri

from gradcast.evaluation.formatting import describe_change, format_count, format_percent
from gradcast.evaluation.statistics import CONFIDENCE, PairedTestResult, paired
from gradcast.store.catalog import Catalog
from gradcast.store.history import PairedSums, PeriodComparison

type Outcome = Literal["better", "worse", "noise", "untested"]
_MIN_PERIODS_FOR_PERIOD_TEST = 5  # with fewer, the variance between periods cannot be estimated usefully
_MIN_CLASS_COUNT = 10  # rows of the rarer class, below which the normal approximation does not hold
_MAX_IN_SAMPLE_LOSS = 0.1  # relative; a forecast for the next period may fit the last one somewhat worse


class PairedScores(BaseModel):
    """The candidate and one reference on the same rows."""

    rows: int
    periods: int
    logloss: float  # of the reference
    candidate_logloss: float
    calibration: float | None  # of the reference
    candidate_calibration: float | None
    gain: float  # the candidate's relative reduction in logloss
    low: float | None  # the ends of the gain's 95% interval
    high: float | None
    outcome: Outcome

    def get_interval(self) -> PairedTestResult:
        return PairedTestResult(self.gain, self.low, self.high, None, self.periods)

    def format_interval(self) -> str:
        if self.low is None or self.high is None:
            return "–"
        return f"{format_percent(self.low, '+')} to {format_percent(self.high, '+')}"


class PeriodGain(BaseModel):
    start: str
    rows: int
    is_learned: bool  # whether the candidate has learned the period since it scored it
    candidate_logloss: float
    served_logloss: float
    baseline_logloss: float | None
    gain: float  # over the served version


class CandidateComparison(BaseModel):
    outcome: Outcome
    sentence: str
    caveats: list[str]
    served: PairedScores | None
    baseline: PairedScores | None
    periods: list[PeriodGain]


def summarize_comparisons(catalog: Catalog, comparisons: Mapping[int, PeriodComparison]) -> CandidateComparison:
    """Return the verdict on the catalog's candidate, from `comparisons` by period number."""
    calendar = catalog.head_version.calendar
    periods = {calendar.format_period(number): comparisons[number] for number in sorted(comparisons)}
    served = combine_sums([period.served for period in periods.values()])
    baseline = combine_sums([period.baseline for period in periods.values() if period.baseline])
    outcome = served.outcome if served else "untested"
    regression_sentence = _describe_regression(catalog, periods, outcome)
    caveats = []
    if periods and comparisons[max(comparisons)].candidate_number is None:
        caveats.append(
            f"Each period was scored just before the candidate learned it, so what it learned from {[*periods][-1]} "
            "and from later conversions or corrections is untested, except for gross harm; "
            "`gradcast status MODEL_DIR LATER_ROWS` tests that too."
        )
    if any(period.is_open for period in periods.values()):
        caveats.append(
            "Some label windows are open: there, each prediction is multiplied by the share of positives that should "
            "be known by now, and scored on the labels so far."
        )
    if baseline:
        reference = f'the baseline "{catalog.get_next_settings().get("baseline")}"'
        change = describe_change(baseline.get_interval(), reference)
        caveats.append(f"On {baseline.rows:,} rows, the candidate's logloss is {change}.")
    return CandidateComparison(
        outcome="worse" if regression_sentence else outcome,
        sentence=regression_sentence or _describe_outcome(catalog, served),
        caveats=caveats,
        served=served,
        baseline=baseline,
        periods=[_describe_period(name, period) for name, period in periods.items()],
    )


def _describe_regression(catalog: Catalog, periods: Mapping[str, PeriodComparison], outcome: Outcome) -> str | None:
    """Return the reason not to promote that one period gives, whatever the `outcome` over all `periods`."""
    advice, served = f"Do not promote version {catalog.candidate_number}", f"version {catalog.served_number}"
    for name, period in reversed(list(periods.items())):
        is_current = period.in_sample_number == catalog.candidate_number
        scores = combine_sums([period.in_sample] if period.in_sample and is_current else [])
        if scores and scores.high is not None and scores.high < -_MAX_IN_SAMPLE_LOSS:
            change = describe_change(scores.get_interval(), served)
            return f"{advice}: even on {name}, which it has learned, its logloss is {change}."
    if periods and outcome != "worse":
        name = [*periods][-1]
        if (latest := combine_sums([periods[name].served])) and latest.outcome == "worse":
            change = describe_change(latest.get_interval(), served)
            return f"{advice} yet: on the latest period, {name}, its logloss is {change}."
    return None


def combine_sums(periods: Sequence[PairedSums]) -> PairedScores | None:
    """Pool the periods' rows. The interval is the wider of those from the rows' and from the periods' variance."""
    if not periods:
        return None
    total = {name: sum(getattr(period, name) for period in periods) for name in PairedSums.model_fields}
    weight, positives = total["weight"], total["positives"]
    logloss, candidate_logloss = total["reference_loss"] / weight, total["candidate_loss"] / weight
    margin = float(ndtri((1 + CONFIDENCE) / 2)) * math.sqrt(total["squared_deviation"]) / weight
    if len(periods) >= _MIN_PERIODS_FOR_PERIOD_TEST:
        # The linearization of a ratio of sums: each period's residual, over the mean weight of a period.
        residuals = [p.reference_loss - p.candidate_loss - p.weight * (logloss - candidate_logloss) for p in periods]
        result = paired([residual * len(periods) / weight for residual in residuals], [0.0] * len(periods))
        margin = max(margin, result.high or 0)
    gain, margin = 1 - candidate_logloss / logloss, margin / logloss
    is_testable = min(total["positive_count"], total["row_count"] - total["positive_count"]) >= _MIN_CLASS_COUNT
    outcome: Outcome = "better" if gain > margin else "worse" if gain < -margin else "noise"
    return PairedScores(
        rows=total["row_count"],
        periods=len(periods),
        logloss=logloss,
        candidate_logloss=candidate_logloss,
        calibration=total["reference_predicted"] / positives if positives else None,
        candidate_calibration=total["candidate_predicted"] / positives if positives else None,
        gain=gain,
        low=gain - margin if is_testable else None,
        high=gain + margin if is_testable else None,
        outcome=outcome if is_testable else "untested",
    )


def _describe_outcome(catalog: Catalog, scores: PairedScores | None) -> str:
    candidate, served = f"version {catalog.candidate_number}", f"version {catalog.served_number}"
    if not catalog.served_version.is_trained:
        return f"No version is served, so there is nothing to compare {candidate} with."
    if not catalog.served_version.has_compatible_periods(catalog.head_version):
        return f"The candidate, {candidate}, has another period, timezone or label than {served}, so it is untested."
    if scores is None:
        return (
            f"There are no labeled rows yet on which to compare {candidate} with {served}. Run `update --no-promote` "
            "on the next period, or `gradcast status MODEL_DIR LATER_ROWS`."
        )
    rows = f"{scores.rows:,} later rows in {format_count(scores.periods, 'period')}"
    conclusion = {
        "better": f"It looks safe to promote {candidate}",
        "worse": f"Do not promote {candidate}",
        "noise": f"The difference between {candidate} and {served} is within noise",
        "untested": f"There are too few positives or negatives to judge {candidate}",
    }[scores.outcome]
    return f"{conclusion}: on {rows}, its logloss is {describe_change(scores.get_interval(), served)}."


def _describe_period(name: str, period: PeriodComparison) -> PeriodGain:
    sums, baseline = period.served, period.baseline
    return PeriodGain(
        start=name,
        rows=sums.row_count,
        is_learned=period.candidate_number is None,
        candidate_logloss=sums.candidate_loss / sums.weight,
        served_logloss=sums.reference_loss / sums.weight,
        baseline_logloss=baseline.reference_loss / baseline.weight if baseline else None,
        gain=1 - sums.candidate_loss / sums.reference_loss,
    )
