import numpy as np
import pytest

from gradcast.evaluation.cadence import compare_cadences
from gradcast.evaluation.summary import CadenceSummary

NOISE = np.repeat([0.1, -0.1], 6)


@pytest.mark.parametrize(
    ("losses", "recommended", "prefix"),
    [
        ((0.5, 0.51, 0.52), "4h", "Retrain every 4 hours rather than every day: the logloss is 1.96% lower"),
        ((0.5, 0.501, 0.52), "1d", "Retrain every day rather than every week"),
        ((0.5, 0.501, 0.502), "1w", "Retraining more often than every week shows little gain: every 4 hours"),
        ((0.5, 0.5, 0.52 + NOISE), "1d", "Retraining every day rather than every week may pay, but is within noise"),
    ],
)
def test_the_least_frequent_cadence_near_the_best_is_recommended(losses, recommended, prefix):
    cadences = [
        CadenceSummary(period=period, logloss=np.mean(loss), losses=loss + np.zeros(12), retrainings=1, train_seconds=1)
        for period, loss in zip(("4h", "1d", "1w"), losses, strict=True)
    ]
    comparison = compare_cadences("iu", cadences, cadences[1])
    assert comparison.recommended == recommended
    assert comparison.sentence.startswith(prefix)
