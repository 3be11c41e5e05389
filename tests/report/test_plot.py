import numpy as np
import pytest

from gradcast.report.plot import Axis, compute_bin_means


def test_linear_axis_has_round_ticks_around_its_values():
    ticks = Axis.fit_linear([-0.013, np.nan, 0.021], "%").ticks
    assert [label for _, label in ticks] == ["−2%", "−1%", "0", "1%", "2%", "3%"]
    assert Axis.fit_linear([0.51, 0.59]).to_percent([0.5, 0.55, 0.6]) == pytest.approx([0, 50, 100])


def test_bin_means_ignore_nan():
    assert compute_bin_means([1, 3, np.nan, 5, np.nan, np.nan], 3) == pytest.approx([2, 5, np.nan], nan_ok=True)
