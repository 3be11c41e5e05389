import numpy as np
import pytest

from gradcast.features.label_times import LabelTimes
from gradcast.logs import NO_LABEL_TIME, Calendar
from gradcast.policies.delayed_feedback import KnownFractions
from gradcast.policies.delayed_feedback.reweighting import censor_rows, compute_completeness, discount_rows
from gradcast.sparse import SparseRows

# Ten rows of period 0, of which four are positives. A quarter of the positives is known at the period's end.
LABEL_TIMESTAMPS = np.array([0, 1, 1, 1] + [NO_LABEL_TIME] * 6)
LABEL_TIMES = LabelTimes(
    1, 2, ["number", "UTC", "1"], np.zeros(10, np.int64), LABEL_TIMESTAMPS, np.zeros(10, np.uint64), np.zeros(10, bool)
)
ROWS = SparseRows(np.ones((10, 1), np.uint32), LABEL_TIMES.get_known_labels(2), np.full(10, 2, np.float32))
DELAYS = KnownFractions(Calendar(LABEL_TIMES.settings), np.array([[[0.25, 1]]]))


@pytest.mark.parametrize("logits", [None, np.full(10, np.log(0.4 / 0.6), np.float32)], ids=["base rate", "model"])
def test_weighted_label_rate_is_the_final_rate(logits):
    rows = censor_rows(ROWS, LABEL_TIMES, 1, DELAYS, logits)
    assert rows.labels.tolist() == [1] + [0] * 9
    np.testing.assert_allclose(rows.sample_weights, [2] + [2 * 0.25 * 0.6 / 0.9] * 9, rtol=1e-6)
    assert np.average(rows.labels, weights=rows.sample_weights) == pytest.approx(0.4)
    assert compute_completeness(rows, ROWS) == pytest.approx(0.25)


def test_closed_period_is_unchanged():
    rows = censor_rows(ROWS, LABEL_TIMES, 2, DELAYS)
    assert np.array_equal(rows.labels, ROWS.labels) and np.array_equal(rows.sample_weights, ROWS.sample_weights)


@pytest.mark.parametrize(("dispersion", "expected_factor"), [(0.5, 1), (1, 1), (2, 0.5), (1e9, 0.25)])
def test_dispersion_discounts_all_rows_equally(dispersion, expected_factor):
    rows = censor_rows(ROWS, LABEL_TIMES, 1, DELAYS)
    factors = discount_rows(rows, ROWS, dispersion).sample_weights / rows.sample_weights
    np.testing.assert_allclose(factors, expected_factor, rtol=1e-6)
