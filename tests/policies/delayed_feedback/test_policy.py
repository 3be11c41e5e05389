"""--label-time end to end, in backtests and in `Learner`."""

import copy
import logging
import pickle
from collections import Counter
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast.policies.boosted.policy import Boosted
from gradcast.policies.delayed_feedback import open_period
from gradcast.policies.registry import POLICIES

POLICY_NAMES = [name.replace("-b", "-2") for name in POLICIES if name != "ideal"] + ["examples/policy.py:TwoPasses"]
LOG_OPTIONS = {"time": "time", "label": "label", "label_time": "label_time", "label_window": "2d", "row_id": "row_id"}
OPTIONS = LOG_OPTIONS | {"model": "fm", "lr": 0.1, "threads": 1, "warmup": 4, "lag_weights": (0.7, 0.3)}
DAY_COUNT = 9
TIME, LABEL_TIME = pl.col("time"), pl.col("label_time")


def get_start(day):
    return datetime(2024, 1, 1) + timedelta(day)


def select_days(log, start, stop):
    return log.filter(TIME.is_between(get_start(start), get_start(stop), closed="left"))


def set_label_times(log, label_times):
    return log.with_columns(label_time=label_times).with_columns(label=pl.when(LABEL_TIME.is_not_null()).then(1))


def export_log(log, day):
    """Return the log as it was known when `day` began."""
    return set_label_times(select_days(log, 0, day), pl.when(LABEL_TIME.lt(get_start(day))).then(LABEL_TIME))


def predict_by_backtest(log, policies, **options):
    """Return each policy's predictions, with the columns of `log`."""
    result = gradcast.backtest(log, policies=policies, save_predictions=True, jobs=1, **OPTIONS | options)
    predictions = result.predictions.join(log.with_row_index("row").cast({"row": pl.Int64}), on="row")
    return predictions.sort("policy", "row_id")


@pytest.fixture(scope="module")
def log():
    """A log with times of day, identical rows that convert at different times, a numeric column and an empty day."""
    rows = gradcast.simulate(drift="churn", periods=DAY_COUNT, rows=120)
    rng = np.random.default_rng(0)
    rows = rows.with_columns(
        time=TIME.cast(pl.Datetime) + pl.duration(hours=pl.Series(rng.integers(0, 24, len(rows)))),
        price=pl.col("site") * 1.37,
    )
    rows = pl.concat([rows, rows.gather_every(3)]).filter(TIME.dt.day() != 6).with_row_index("row_id")
    delays = pl.duration(minutes=pl.Series(rng.integers(0, 3000, len(rows))))  # a few are past the window
    return set_label_times(rows, pl.when(pl.col("label") == 1).then(TIME + delays))


@pytest.fixture(scope="module")
def predictions(log):
    return predict_by_backtest(log, POLICY_NAMES)


def change_later_labels(log, day):
    """Remove, move and add conversions from `day` on, and shuffle the rows."""
    is_changed = LABEL_TIME.is_null() | LABEL_TIME.ge(get_start(day))
    new_times = pl.when(pl.col("row_id") % 3 == 0).then(pl.max_horizontal(TIME, get_start(day)))
    changed = set_label_times(log, pl.when(is_changed).then(new_times).otherwise(LABEL_TIME))
    return changed.sample(fraction=1, shuffle=True, seed=0)


def test_later_conversions_change_no_prediction(log, predictions):
    changed = predict_by_backtest(change_later_labels(log, 6), POLICY_NAMES)
    is_earlier = predictions["time"] < get_start(7)
    assert predictions["policy"].n_unique() == len(POLICY_NAMES)
    # Shuffling renumbers the ids, and torch rounds an element of asmg's tables differently at another index.
    tolerances = predictions["policy"].str.starts_with("asmg") * 1e-7
    assert ((changed["p"] - predictions["p"]).abs() <= tolerances).filter(is_earlier).all()
    assert not changed["p"].equals(predictions["p"])


def test_tuning_sees_only_known_conversions(log, monkeypatch):
    def accept_rates(best, initial, uses_all_rows):  # no gain is significant on so few rows
        yield from ()
        return best

    monkeypatch.setattr("gradcast.training.tuning._confirm_rates", accept_rates)
    options = OPTIONS | {"lr": None, "policies": "iu", "jobs": 1}
    results = [gradcast.backtest(rows, **options) for rows in (log, change_later_labels(log, 4))]
    learner = gradcast.Learner(policy="iu", **OPTIONS | {"lr": None})
    for day in range(1, DAY_COUNT + 1):
        learner.update(export_log(log, day))
    assert results[0].learner.settings.rates == results[1].learner.settings.rates == learner.settings.rates
    assert learner.settings.rates != gradcast.Settings().get_initial_rates()
    assert np.array_equal(learner.predict(log), results[0].learner.predict(log))


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_learner_equals_the_backtest(log, predictions, policy):
    learner = gradcast.Learner(policy=policy, **OPTIONS).update(export_log(log, 4))
    learner = gradcast.Learner.from_state_dict(copy.deepcopy(learner.state_dict()), trust=POLICY_NAMES[-1:])
    learner.update(select_days(export_log(log, 7), 2, 7).reverse())  # the open periods again, and the later ones
    expected = select_days(predictions, 7, 8).filter(pl.col("policy") == learner.settings.policy)
    assert len(expected)
    np.testing.assert_allclose(learner.predict(expected.select(log.columns)), expected["p"], atol=1e-6)


def test_winner_is_the_learner_of_the_same_log(log, tmp_path, monkeypatch):
    monkeypatch.setattr(open_period, "MAX_IN_MEMORY_IDS", 0)
    options = OPTIONS | {"max_ids": 200}
    result = gradcast.backtest(select_days(log, 0, 8), policies="lookahead", out=tmp_path, **options)
    winner = pickle.loads(pickle.dumps(gradcast.Learner.load(tmp_path / "model")))
    learner = gradcast.Learner(policy="lookahead", **options).update(select_days(log, 0, 8))
    assert winner.journal == learner.journal
    assert winner.update(log).journal == learner.update(log).journal
    assert np.array_equal(winner.predict(log), learner.predict(log))
    # The last two days were open in the backtest, but the first of them has closed since.
    periods = result.summary["policies"][0]["periods"]
    assert [period.get("is_open", False) for period in periods] == [False, True, True]
    assert [record.logloss for record in learner.journal[4:7:2]] == [period["logloss"] for period in periods[:2]]
    assert learner.journal[7].logloss != periods[2]["logloss"]
    assert result.summary["late_labels"]["open_periods"] == ["2024-01-07", "2024-01-08"]


def test_row_ids_do_not_affect_the_model(log, predictions):
    unidentified = predict_by_backtest(log, "iu", row_id=None, ignore="row_id")
    assert unidentified["p"].equals(predictions.filter(policy="iu")["p"])


def test_labels_that_need_a_replay_are_refused(log, caplog):
    learner = gradcast.Learner(policy="iu", **OPTIONS).update(export_log(log, 4))
    expected = learner.predict(log)

    def update_labels(rows, day):
        with learner.open_log(select_days(rows, day, day + 1)) as period_log:
            return learner.open_periods.update_labels(next(period_log.iter_periods()))

    all_positive = set_label_times(log, TIME)
    assert not update_labels(log, 1)  # closed
    assert not update_labels(log.gather_every(2), 3)  # other rows
    assert not update_labels(all_positive, 3)  # dated within the period
    assert update_labels(log, 3)  # dated after the last period
    with caplog.at_level(logging.WARNING):
        learner.update(select_days(all_positive, 0, 1))
    assert "2024-01-01, whose --label-window has closed" in caplog.text
    assert np.array_equal(learner.predict(log), expected)


@pytest.mark.parametrize("is_numbered", [False, True])
def test_predictions_are_calibrated_and_the_delays_are_reported(is_numbered):
    log = gradcast.simulate(drift="none", periods=12, rows=1500, max_delay=3)
    options = OPTIONS | {"label_window": "3d", "warmup": 5}
    if is_numbered:
        log = log.with_columns(TIME.dt.day(), LABEL_TIME.dt.day())
        options |= {"label_window": 3, "period": "number"}
    summary = gradcast.backtest(log, policies="iu", **options).summary
    assert summary["policies"][0]["calibration"] == pytest.approx(1, abs=0.05)
    late_labels = summary["late_labels"]
    assert len(late_labels["open_periods"]) == 3
    assert late_labels["known_fractions"][0] == pytest.approx(0.5, abs=0.03)
    assert (late_labels["p90_delay"], late_labels["delay_unit"]) == (3, "periods" if is_numbered else "days")
    assert abs(late_labels["cost"]) < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_window": None}, "require each other"),
        ({"label_window": "1mo"}, "expected a duration"),
        ({"label_delay": 1}, "omit one"),
        ({"negative_rate": 0.5}, "--negative-rate cannot be used"),
        ({"row_id": "label_time"}, "cannot be both --label-time and --row-id"),
    ],
)
def test_invalid_settings_are_rejected(options, message):
    with pytest.raises(gradcast.InputError, match=message):
        gradcast.Learner(**OPTIONS | options)


def test_one_cancelled_order_each_day_is_not_leakage():
    orders = pl.int_range(pl.len()) // 40
    log = gradcast.simulate(periods=4, rows=1200).with_columns(TIME.cast(pl.Datetime), customer=orders % 30)
    log = log.with_columns(TIME + pl.duration(minutes=orders)).with_row_index("row_id")
    gradcast.Learner(policy="iu", **OPTIONS).update(set_label_times(log, pl.when(customer=7).then(TIME)))


def test_missing_label_time_option_is_named(log):
    options = {"time": "time", "label": "label", "policy": "iu", "lr": 0.1, "ignore": "row_id"}
    with pytest.raises(gradcast.InputError, match=r"is empty.*pass --label-time"):
        gradcast.Learner(**options).update(log)
    with pytest.raises(gradcast.InputError, match=r'leakage.*--label-time "label_time"'):
        gradcast.Learner(**options).update(log.with_columns(pl.col("label").fill_null(0)))


def test_served_copy_fits_its_trees_at_most_once(monkeypatch):
    fit_counts, fit_ensembles = Counter(), Boosted._fit_ensembles

    def count_fit(policy, *arguments):
        fit_counts[policy is learner.policy.mature_policy] += 1
        return fit_ensembles(policy, *arguments)

    monkeypatch.setattr(Boosted, "_fit_ensembles", count_fit)
    learner = gradcast.Learner(policy="boosted", **OPTIONS | {"label_window": "6d"})
    for day in gradcast.simulate(periods=10, rows=400, max_delay=6).partition_by("time"):
        fit_counts[False] = 0
        learner.update(day)
        assert fit_counts[False] <= 1
    assert fit_counts[True]


def test_leakage_must_last_two_periods():
    log = gradcast.simulate(periods=4, rows=600, max_delay=2)
    learner = gradcast.Learner(policy="iu", **OPTIONS)
    learner.update(log.with_columns(refund=pl.col("label") * (TIME.dt.day() % 2)))
    with pytest.raises(gradcast.InputError, match='"refund" has target leakage'):
        gradcast.Learner(policy="iu", **OPTIONS).update(log.with_columns(refund="label"))
