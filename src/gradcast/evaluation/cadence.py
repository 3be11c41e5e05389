"""Compare retraining cadences that were scored on the same rows, and recommend one."""

import numpy as np

from gradcast.evaluation.formatting import describe_change, format_cadence, format_seconds
from gradcast.evaluation.statistics import PairedTestResult, compute_relative_gain
from gradcast.evaluation.summary import CadenceComparison, CadenceSummary

_NEGLIGIBLE_GAIN = 0.005  # as a fraction of the logloss


def compare_cadences(policy_name: str, cadences: list[CadenceSummary], reference: CadenceSummary) -> CadenceComparison:
    """Set each cadence's gain over `reference`, and recommend the least frequent one that is close to the best.

    Args:
        policy_name: The policy that every cadence ran.
        cadences: At least two, the most frequent first. They include `reference`.
        reference: The backtest's own `period`.
    """
    for cadence in cadences:
        cadence.gain = None if cadence is reference else _compute_gain(cadence, reference)
    max_logloss = min(cadence.logloss for cadence in cadences) * (1 + _NEGLIGIBLE_GAIN)
    index = max(index for index, cadence in enumerate(cadences) if cadence.logloss <= max_logloss)
    chosen = cadences[index]
    if index + 1 < len(cadences):
        other = cadences[index + 1]
        choice = f"{format_cadence(chosen.period)} rather than {format_cadence(other.period)}"
        is_significant = _compute_gain(chosen, other).significant
        finding = f"Retrain {choice}" if is_significant else f"Retraining {choice} may pay, but is within noise"
        sentence = f"{finding}: the logloss is {_describe_tradeoff(chosen, other)}."
    else:
        other = min(cadences[:-1], key=lambda cadence: cadence.logloss)
        finding = f"Retraining more often than {format_cadence(chosen.period)} shows little gain"
        sentence = f"{finding}: {format_cadence(other.period)}, the logloss is {_describe_tradeoff(other, chosen)}."
    return CadenceComparison(policy=policy_name, recommended=chosen.period, sentence=sentence, periods=cadences)


def _compute_gain(cadence: CadenceSummary, reference: CadenceSummary) -> PairedTestResult:
    return compute_relative_gain(np.array(cadence.losses, np.float64), np.array(reference.losses, np.float64))


def _describe_tradeoff(frequent: CadenceSummary, infrequent: CadenceSummary) -> str:
    return (
        f"{describe_change(_compute_gain(frequent, infrequent))}, for {frequent.retrainings:,} retrainings instead of "
        f"{infrequent.retrainings:,}, which take {format_seconds(frequent.train_seconds)} instead of "
        f"{format_seconds(infrequent.train_seconds)}"
    )
