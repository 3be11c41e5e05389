import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import gradcast
from gradcast.export import to_onnx
from gradcast.policies.boosted import training_set
from tests.export.onnx_runner import run_onnx

OPTIONS = {"time": "day", "label": "label", "period": "number", "model": "fm", "lr": 0.05}


def simulate_threshold_log(day_count=10, rows_per_day=1500):
    """The label depends on three numeric columns together, which an FM cannot express."""
    rng, row_count = np.random.default_rng(0), day_count * rows_per_day
    values = rng.normal(size=(3, row_count)).astype(np.float32)
    labels = rng.random(row_count) < expit(-2 + 4 * (values > -0.3).all(axis=0))
    columns = {"a": values[0], "b": values[1], "c": np.where(rng.random(row_count) < 0.1, np.nan, values[2])}
    tags = [f"t{first}|u{second}" for first, second in rng.integers(0, 5, (row_count, 2))]
    return pl.DataFrame({"day": np.arange(row_count) // rows_per_day, "label": labels, "tags": tags} | columns)


@pytest.fixture(scope="module")
def log():
    return simulate_threshold_log()


@pytest.fixture(scope="module")
def result(log):
    return gradcast.backtest(log, policies=["lookahead", "boosted"], jobs=1, **OPTIONS)


def test_trees_learn_an_interaction_that_lookahead_misses(result):
    lookahead, boosted = (policy["logloss"] for policy in result.summary["policies"])
    assert boosted < 0.99 * lookahead


def test_onnx_gives_the_same_predictions_with_every_part_served(result, log):
    learner, rows = gradcast.Learner(policy="boosted", **OPTIONS).update(log), log.tail(500)
    learner.policy.blend.weights[:] = 0.2, 0.5, 0.7
    np.testing.assert_allclose(run_onnx(to_onnx(learner), rows), learner.predict(rows), atol=1e-5)


def test_a_row_scores_the_same_alone_and_in_a_batch_of_several_chunks(result, log):
    expected = result.learner.predict(log)
    np.testing.assert_allclose(result.learner.predict(log[9000:9003]), expected[9000:9003], atol=1e-6)


def test_a_number_that_was_never_missing_is_imputed_for_the_trees(result):
    median_of_a, median_of_b, missing_value_of_c = result.learner.policy.fill_values
    assert max(abs(median_of_a), abs(median_of_b)) < 0.2
    assert missing_value_of_c == training_set.MISSING_VALUE


def test_training_set_is_bounded(log, monkeypatch):
    monkeypatch.setattr(training_set, "_MAX_ROWS", 1200)
    assert 1000 <= len(gradcast.Learner(policy="boosted", **OPTIONS).update(log).policy.training_set) <= 1200


def test_integer_columns_that_matter_only_in_an_interaction_are_learned():
    rng = np.random.default_rng(0)
    views, cents = rng.integers(0, 3000, (2, 16_000))
    probabilities = np.where((views > 1500) ^ (cents > 1500), 0.8, 0.2)
    labels = rng.random(len(views)) < probabilities
    log = pl.DataFrame({"day": np.repeat(range(8), 2000), "label": labels, "views": views, "cents": cents})
    options = {"time": "day", "label": "label", "period": "number", "model": "fm", "lr": 0.1, "warmup": 6}
    assert gradcast.backtest(log, policies="boosted", **options).summary["policies"][0]["auc"] > 0.75


def test_a_day_without_positives_costs_no_more_than_it_costs_lookahead():
    log = gradcast.simulate(periods=12, rows=3000, seed=1)
    day = pl.col("time").rank("dense")
    log = log.with_columns(label=pl.col("label") * (day != 11))
    history, next_rows = log.filter(day < 12), log.filter(day == 12)
    options = {"time": "time", "label": "label", "model": "fm", "lr": 0.01}
    boosted, lookahead = (gradcast.Learner(policy=name, **options).update(history) for name in ("boosted", "lookahead"))
    assert boosted.predict(next_rows).mean() > 0.9 * lookahead.predict(next_rows).mean()


def test_predictions_stay_calibrated_when_bins_replace_the_ids_of_a_column():
    rng, day_count, rows_per_day = np.random.default_rng(4), 10, 1200
    views, latitudes = rng.geometric(0.01, day_count * rows_per_day), rng.uniform(-40, 60, day_count * rows_per_day)
    labels = rng.random(len(views)) < expit(-2 + 0.004 * views + 1.5 * (latitudes > 20))
    days = np.arange(len(views)) // rows_per_day
    log = pl.DataFrame({"day": days, "label": labels, "views": views, "latitude": latitudes})
    result = gradcast.backtest(log, policies=["boosted", "lookahead"], warmup=2, jobs=1, **OPTIONS)
    assert [field.is_retired for field in result.learner.encoder.fields if field.name == "views"] == [True]
    for policy in result.summary["policies"]:
        assert all(0.85 < period["calibration"] < 1.15 for period in policy["periods"])
