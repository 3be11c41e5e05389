import pickle
import sys

import numpy as np
import polars as pl
import pytest

import gradcast

pytest.importorskip("sklearn")
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

from gradcast.sklearn import GradcastClassifier

OPTIONS = {"model": "fm", "lr": 0.1, "threads": 1, "policy": "iu"}
REPEATED_ROWS = "Repeating a row changes the batches and the ids' counts, and a weight does not."
EXCLUDED_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": REPEATED_ROWS,
    "check_sample_weight_equivalence_on_sparse_data": REPEATED_ROWS,
}


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    signal, noise = rng.integers(4, size=(2, 2400))
    return pl.DataFrame(
        {
            "date": np.datetime64("2024-01-01") + np.arange(2400) // 300,
            "signal": np.array(list("abcd"))[signal],
            "noise": noise,
            "label": (rng.random(2400) < 0.2 + 0.2 * signal).astype(np.int8),
        }
    )


@parametrize_with_checks([GradcastClassifier(**OPTIONS)], expected_failed_checks=lambda _: EXCLUDED_CHECKS)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "convert", [pl.DataFrame, pl.DataFrame.to_pandas, lambda table: table.to_pandas().set_index("date")]
)
def test_frames_give_the_learners_predictions(log, convert):
    features, labels = convert(log.drop("label")), np.array(["no", "yes"])[log["label"]]
    classifier = GradcastClassifier("date", **OPTIONS).fit(features, labels)
    expected = gradcast.Learner(time="date", label="label", **OPTIONS).update(log).predict(log)
    np.testing.assert_allclose(classifier.predict_proba(features), np.column_stack([1 - expected, expected]))
    np.testing.assert_array_equal(classifier.predict(features), np.where(expected > 0.5, "yes", "no"))


def test_object_array_takes_the_time_by_index(log):
    array = np.array(log.drop("label").rows(), object)
    classifier = GradcastClassifier(0, **OPTIONS).fit(array, log["label"])
    assert classifier.learner_.encoder.columns == ["x1", "x2"]
    assert len(classifier.learner_.journal) == 8
    assert classifier.score(array, log["label"]) > 0.65


def test_partial_fit_of_a_pickled_clone_equals_fit(log):
    features, labels = log.drop("label"), log["label"]
    fitted = GradcastClassifier("date", **OPTIONS).fit(features, labels)
    classifier = pickle.loads(pickle.dumps(clone(fitted).partial_fit(features[:900], labels[:900])))
    with pytest.raises(gradcast.InputError, match="learned through"):
        classifier.partial_fit(features[800:], labels[800:])
    with pytest.raises(ValueError, match="label 2"):
        classifier.partial_fit(features[900:], labels[900:] + 1)
    classifier.partial_fit(features[900:], labels[900:])
    np.testing.assert_array_equal(classifier.predict_proba(features), fitted.predict_proba(features))


def test_rows_without_a_time_are_split_in_order(log):
    features, labels = log.select("signal", "noise"), log["label"]
    classifier = GradcastClassifier(**OPTIONS).fit(features, labels).partial_fit(features, labels)
    assert [record.row_count for record in classifier.learner_.journal] == [240] * 10 + [2400]
    assert len(classifier.set_params(split=3).fit(features, labels).learner_.journal) == 3


def test_pipeline_grid_search_and_permutation_importance(log):
    features, labels = log.drop("label").to_pandas(), log["label"].to_numpy()
    selector = make_column_transformer(("passthrough", ["date", "signal", "noise"]), verbose_feature_names_out=False)
    pipeline = make_pipeline(selector.set_output(transform="pandas"), GradcastClassifier("date", **OPTIONS))
    grid = {"gradcastclassifier__lr": [1e-6, 0.1]}
    search = GridSearchCV(pipeline, grid, cv=TimeSeriesSplit(2), scoring="neg_log_loss").fit(features, labels)
    assert search.best_params_ == {"gradcastclassifier__lr": 0.1}
    importances = permutation_importance(search, features, labels, n_repeats=2, random_state=0).importances_mean
    assert importances[1] > 10 * np.abs(importances[[0, 2]]).max()


def test_one_hot_encoded_columns(log):
    features = log.select("signal", "noise").to_numpy().astype(str)
    pipeline = make_pipeline(OneHotEncoder(), GradcastClassifier(**OPTIONS)).fit(features, log["label"])
    assert pipeline.score(features, log["label"]) > 0.65


def test_unknown_parameter_is_rejected():
    with pytest.raises(TypeError, match='no parameter "learning_rate"'):
        GradcastClassifier(learning_rate=0.1)


def test_missing_package_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "gradcast.sklearn")
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    with pytest.raises(gradcast.InputError, match=r"\[sklearn\]"):
        __import__("gradcast.sklearn")


def test_time_may_be_a_list_of_column_indices():
    X = np.array([[2024, 3, day, day % 2] for day in (1, 1, 2, 2)])
    classifier = GradcastClassifier(time=[0, 1, 2], **OPTIONS).fit(X, [0, 1, 0, 1])
    assert classifier.learner_.encoder.columns == ["x3"]


@pytest.mark.parametrize(
    ("time", "weight", "message"),
    [
        ("date", 1, '^X: there is no column "date" for `time`. The columns are "day", "site"$'),
        ("day", -1, "^X, row 2: sample_weight is "),
    ],
)
def test_errors_name_the_estimators_arguments(time, weight, message):
    X = pl.DataFrame({"day": [1, 2], "site": ["a", "b"]})
    with pytest.raises(gradcast.InputError, match=message):
        GradcastClassifier(time=time, **OPTIONS).fit(X, [0, 1], sample_weight=[2, weight])
