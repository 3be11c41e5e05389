"""The checks that every policy must pass, with every model."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.logs import RawPeriod
from gradcast.policies import get_policy_class
from gradcast.policies.registry import POLICIES
from gradcast.simulation import FIRST_DAY

POLICY_NAMES = [name.replace("-b", "-2") for name in POLICIES]
DEPLOYABLE_POLICIES = [name for name in POLICY_NAMES if name != "ideal"]
OPTIONS = {"time": "time", "label": "label", "warmup": 4, "lag_weights": (0.7, 0.3), "hidden": (16,), "dropout": 0.1}
DAY_COUNT = 9

every_model = pytest.mark.parametrize("model", ["fm", "deepfm"])


def get_date(day_index):
    return FIRST_DAY + timedelta(day_index)


def select_day(log, day_index):
    return log.filter(pl.col("time") == get_date(day_index))


@pytest.fixture(scope="module")
def log():
    """A log with a multi-valued field, a numeric field, a column added on day 5, an empty day and a one-class day."""
    rows = gradcast.simulate(drift="churn", periods=DAY_COUNT, rows=300).with_columns(
        tags=pl.format("a{}|b{}", pl.col("user") % 5, pl.col("site") % 3),
        price=pl.col("site") * 1.37,
        region=pl.when(pl.col("time") >= get_date(5)).then(pl.col("user") % 3),
    )
    rows = rows.with_columns(label=pl.col("label") * (pl.col("time") != get_date(7)))
    return rows.filter(pl.col("time") != get_date(6))


def compute_predictions(log, policy, **options):
    result = gradcast.backtest(log, policies=[policy], save_predictions=True, **OPTIONS | options)
    return result.predictions.with_columns(time=log["time"].gather(result.predictions["row"]))


@every_model
@pytest.mark.parametrize("policy", DEPLOYABLE_POLICIES)
def test_predictions_and_tuning_do_not_depend_on_future_data(log, policy, model):
    """All labels are flipped from the first scored day on, and the features change after that day."""
    is_later = pl.col("time") > get_date(4)
    modified_log = log.with_columns(
        label=pl.when(pl.col("time") >= get_date(4)).then(1 - pl.col("label")).otherwise("label"),
        user=pl.when(is_later).then(pl.col("user") + 7).otherwise("user"),
        slot=pl.when(is_later).then(pl.col("slot") + 0.5).otherwise("slot"),
    )
    original = compute_predictions(log, policy, model=model)
    modified = compute_predictions(modified_log, policy, model=model)
    assert select_day(original, 4).equals(select_day(modified, 4))
    assert not select_day(original, 5).equals(select_day(modified, 5))


@pytest.mark.parametrize("options", [{}, {"label_delay": 1, "max_ids": 300, "min_count": 2}], ids=["plain", "delayed"])
@every_model
@pytest.mark.parametrize("policy", DEPLOYABLE_POLICIES)
def test_saving_and_loading_after_every_period_reproduces_backtest_predictions(log, policy, model, options, tmp_path):
    options = options | {"model": model, "lr": 0.1}
    expected = compute_predictions(log, policy, **options)
    assert np.isfinite(expected["p"].to_numpy()).all()
    learner = gradcast.Learner(policy=policy, **OPTIONS | options)
    for day_index in range(DAY_COUNT):
        rows = select_day(log, day_index)
        if not len(rows):
            learner.learn_period(RawPeriod.empty(learner.last_period_number + 1))
            continue
        if day_index >= OPTIONS["warmup"]:
            np.testing.assert_array_equal(learner.predict(rows), select_day(expected, day_index)["p"])
        learner.update(rows).save(tmp_path / str(day_index))
        learner = gradcast.Learner.load(tmp_path / str(day_index))


@every_model
@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_predictions_depend_on_seed_but_not_on_row_order_column_order_or_threads(log, policy, model):
    def predict_in_original_order(rows, **options):
        predictions = compute_predictions(rows, policy, model=model, lr=0.1, ignore="position", **options)
        return predictions.sort(rows["position"].gather(predictions["row"]))["p"]

    indexed_log = log.with_row_index("position")
    expected = predict_in_original_order(indexed_log)
    shuffled_log = indexed_log.sample(fraction=1, shuffle=True, seed=1).select(reversed(indexed_log.columns))
    np.testing.assert_allclose(predict_in_original_order(shuffled_log, threads=1), expected, atol=1e-6)
    assert expected.equals(predict_in_original_order(indexed_log))
    assert expected.equals(predict_in_original_order(indexed_log, seed=1)) == (policy == "constant")


def test_only_ideal_sees_the_future():
    assert [name for name in POLICY_NAMES if get_policy_class(name).sees_future] == ["ideal"]
