"""A trained model takes a new `negative_rate` or `lr`, or drops a column, from its next period on."""

import numpy as np
import polars as pl
import pytest

import gradcast
from gradcast import InputError
from tests.daily.simulated_days import (
    OPTIONS,
    assert_learned,
    flip_labels,
    format_day,
    get_day,
    get_days,
    get_timestamped_day,
    predict_last_day,
    read_files,
)

CHANGES = [{"lr": 0.02}, {"negative_rate": 0.7}, {"ignore": "site"}]


def add_weights(rows, negative_weight):
    return rows.with_columns(weight=pl.when(pl.col("label") == 1).then(1.0).otherwise(negative_weight))


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: next(iter(change)))
def test_replay_keeps_each_periods_settings(tmp_path, change):
    def run_job(name, day_2, **options):
        gradcast.update(tmp_path / name, get_days(2), **OPTIONS)
        gradcast.update(tmp_path / name, [day_2, get_day(3)])
        gradcast.update(tmp_path / name, get_days(4, 6), **options)
        return tmp_path / name

    replayed, corrected_day = run_job("replayed", get_day(2), **change), flip_labels(get_day(2))
    files = read_files(replayed)
    gradcast.update(replayed, get_days(6), **change)  # a cron job passes the same options and the whole log again
    assert read_files(replayed) == files
    status = gradcast.update(replayed, corrected_day)
    assert [entry["start"] for entry in status["setting_changes"]] == [format_day(4)]
    expected = predict_last_day(run_job("direct", corrected_day, **change))
    np.testing.assert_array_equal(predict_last_day(replayed), expected)
    assert not np.allclose(predict_last_day(run_job("unchanged", corrected_day)), expected)


def test_negative_rate_weights_only_later_periods(new_directory):
    gradcast.update(new_directory, get_days(2), negative_rate=0.5, **OPTIONS)
    gradcast.update(new_directory, get_days(4), negative_rate=0.25, gate=False)
    assert_learned(new_directory, add_weights(get_days(2), 2.0), add_weights(get_days(2, 4), 4.0), weight="weight")


@pytest.mark.parametrize(("old_rate", "new_rate"), [(1, 0.4), (1, 0.05), (0.2, 1)])
def test_gate_expects_the_rows_of_the_new_negative_rate(new_directory, old_rate, new_rate):
    def sample_negatives(rows, rate):
        return rows.filter((pl.col("label") == 1) | pl.Series(np.random.default_rng(0).random(len(rows)) < rate))

    log = gradcast.simulate(drift="none", periods=9, rows=3000)
    days = log.with_columns(pl.col("label") * (pl.int_range(pl.len()) % 12 == 0)).partition_by("time")
    gradcast.update(new_directory, sample_negatives(pl.concat(days[:6]), old_rate), negative_rate=old_rate, **OPTIONS)
    gradcast.update(new_directory, sample_negatives(pl.concat(days[6:8]), new_rate), negative_rate=new_rate)
    with pytest.raises(gradcast.Stopped):
        gradcast.update(new_directory, sample_negatives(days[8], old_rate))


def test_negative_rate_applies_to_stored_rows(new_directory):
    days = [get_timestamped_day(day) for day in range(3)]
    gradcast.update(new_directory, [*days[:2], days[2].head(150)], **OPTIONS)
    gradcast.update(new_directory, days[2].tail(150), negative_rate=0.5, gate=False)
    assert_learned(new_directory, *map(add_weights, days, (1.0, 1.0, 2.0)), weight="weight")


def test_file_is_recognized_after_a_negative_rate_change(new_directory):
    files = [get_day(day).drop("time") for day in range(3)]
    gradcast.update(new_directory, files[:2], **OPTIONS | {"time": None})
    assert gradcast.update(new_directory, files, negative_rate=0.5, gate=False)["rows_learned"] == 900
    assert gradcast.update(new_directory, files)["version"] == 2


@pytest.mark.parametrize("change", [{"lr": 0.5}, {"ignore": "site"}], ids=["lr", "ignore"])
def test_discarding_a_candidate_cancels_its_change(model_directory, change):
    status = gradcast.update(model_directory, get_day(10), promote=False, **change)
    assert not gradcast.rollback(model_directory, status["version"])["setting_changes"]
    redone = gradcast.rollback(model_directory, status["candidate"]["version"])
    assert (redone["setting_changes"], redone["settings"]) == (status["setting_changes"], status["settings"])
    gradcast.rollback(model_directory, status["version"])
    gradcast.update(model_directory, accept=format_day(10))
    assert_learned(model_directory, get_days(11))


def test_keep_does_not_pretend_to_restore_a_dropped_column(model_directory):
    gradcast.update(model_directory, get_day(10), ignore="site")
    with pytest.raises(InputError, match='cannot restore the dropped column "site"'):
        gradcast.update(model_directory, keep="site")


def test_learned_periods_may_be_delivered_again_without_a_dropped_column(tmp_path):
    late_rows = get_day(7).head(3).with_columns(site=None, user=pl.col("user") + 1)
    for name, columns in (("kept", ()), ("removed", ("site",))):
        gradcast.update(tmp_path / name, get_days(8), retain=2, **OPTIONS)
        gradcast.update(tmp_path / name, get_day(8), ignore="site")
        assert gradcast.update(tmp_path / name, get_days(9).drop(columns))["version"] == 3
        gradcast.update(tmp_path / name, [get_days(10).drop(columns), late_rows.drop(columns)])
    np.testing.assert_array_equal(predict_last_day(tmp_path / "removed"), predict_last_day(tmp_path / "kept"))


@pytest.mark.parametrize("name", ["site", "price", "tags"])
def test_dropped_column_is_neither_required_nor_used(new_directory, name):
    index = pl.int_range(pl.len())
    log = get_days(5).with_columns(price=index % 97 / 7, tags=pl.format("a{}|b{}", index % 5, index % 3))
    gradcast.update(new_directory, log.head(900), **OPTIONS)
    status = gradcast.update(new_directory, log.slice(900, 300).drop(name), ignore=name)
    assert name not in status["periods"][-1]["columns"]
    learner, rows = gradcast.Learner.load(new_directory), log.tail(300)
    expected = learner.predict(rows)
    np.testing.assert_array_equal(learner.predict(rows.drop(name)), expected)

    onnxruntime = pytest.importorskip("onnxruntime")
    from gradcast.export import to_onnx

    session = onnxruntime.InferenceSession(to_onnx(learner).SerializeToString())
    dtypes = {"tensor(string)": pl.String, "tensor(float)": pl.Float32, "tensor(double)": pl.Float64}
    inputs = {value.name: rows[value.name].cast(dtypes[value.type]).to_numpy() for value in session.get_inputs()}
    assert name not in inputs
    np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-5)


def test_every_column_cannot_be_dropped(model_directory):
    files = read_files(model_directory)
    with pytest.raises(InputError, match="would drop every column"):
        gradcast.update(model_directory, ignore=gradcast.Learner.load(model_directory).encoder.columns)
    assert read_files(model_directory) == files
