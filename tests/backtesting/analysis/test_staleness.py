import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss

import gradcast

OPTIONS = {"time": "time", "label": "label", "lr": 0.1, "model": "fm"}


def get_curve(log, **options):
    (curve,) = gradcast.backtest(log, **OPTIONS | options).summary["staleness"]
    return curve["policy"], {age["age"]: age for age in curve["ages"]}


@pytest.mark.parametrize("options", [{}, {"label_delay": 1}, {"min_count": 3}])
@pytest.mark.parametrize("policy", ["iu", "lookahead"])
def test_staleness_equals_the_added_loss_of_a_learner_that_was_not_updated(policy, options):
    log = gradcast.simulate(drift="churn", periods=9, rows=400)
    log = log.with_columns(tags=pl.format("a|{}", pl.col("item") // 50))
    days = log.partition_by("time")

    def compute_loss(day, age):
        learner = gradcast.Learner(policy=policy, **OPTIONS | options).update(pl.concat(days[: day - age]))
        return log_loss(days[day]["label"], learner.predict(days[day]))

    stale, current = (np.mean([compute_loss(day, age) for day in (7, 8)]) for age in (3, 0))
    _, ages = get_curve(log, policies=policy, warmup=4, **options)
    assert (ages[3]["periods"], ages[3]["mean"]) == (2, pytest.approx(stale / current - 1, abs=1e-5))


def test_a_drifting_log_goes_stale_faster_than_a_steady_one():
    steady, drifting = (
        get_curve(gradcast.simulate(drift=drift, periods=30, rows=1500), policies="iu")[1]
        for drift in ("none", "gradual")
    )
    assert drifting[7]["low"] > steady[7]["high"]
    assert drifting[7]["mean"] > drifting[1]["mean"] > 0


@pytest.mark.parametrize("control", ["frozen", "constant", "ideal"])
def test_the_curve_is_that_of_iu_if_only_a_control_ran(control):
    log = gradcast.simulate(periods=8, rows=200)
    assert get_curve(log, policies=control) == get_curve(log, policies="iu")


def test_table_rows_that_were_reused_are_unknown_to_an_older_model():
    """Every id is new, so no model knows any, and its age can only show in the bias."""
    day = np.repeat(np.arange(12), 2000)
    ids = np.tile(np.arange(2000) % 80, 12)
    log = pl.DataFrame({"time": day, "label": ids % 2, "item": ids + 1000 * day})
    _, ages = get_curve(log, policies="iu", period="number", max_ids=100, keep="item")
    assert max(abs(age["mean"]) for age in ages.values()) < 0.001
