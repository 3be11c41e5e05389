"""The exported graph encodes raw values exactly as the training code does."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import onnx
import polars as pl
import pytest

import gradcast
from gradcast.export import model as export_model
from gradcast.export import to_onnx, write_onnx
from tests.export.onnx_runner import run_onnx


def train_learner(rows, **options):
    """Train on each row several times with one label, so that every id gets distinct weights."""
    labels = np.random.default_rng(0).integers(0, 2, len(rows))
    rows = rows.with_columns(label=labels, day=pl.lit(1))
    log = pl.concat([rows.sample(fraction=fraction, seed=seed) for seed, fraction in enumerate((1, 0.7, 0.4))])
    options = {"time": "day", "period": "number", "batch_size": 8, "keep": rows.columns[:-2]} | options
    return gradcast.Learner(label="label", policy="iu", lr=0.3, **options).update(log)


def assert_same_predictions(learner, rows, **options):
    expected = learner.predict(rows)
    assert np.ptp(expected) > 0.05
    np.testing.assert_allclose(run_onnx(to_onnx(learner, **options), rows), expected, atol=1e-6)


def test_categorical_strings_in_every_notation():
    training_values = ["0", "1", "2", "-7", "007", "1.5", "a b", "é", " padded ", "NA", None, "x\ny", "1e3", "008.0"]
    training_values += [str(number) for number in (2**63 - 1, 2**63, 1 - 2**63 + 1, 2**64 + 5, 10**18, 9 * 10**18)]
    queries = [
        "2.0",
        " 2 ",
        "2.",
        "-0",
        "7",
        "007.00",
        "008",
        "padded",
        "TRUE",
        "False",
        "",
        "  ",
        "NaN",
        "#N/A",
        "\\N",
    ]
    queries += ["new", "3", ".", "-", ".0", "1.50", "+2", "É", f"{2**63 - 1}.0", f"{2**63}.0", str(-(2**63)), "9" * 30]
    assert_same_predictions(
        train_learner(pl.DataFrame({"user": training_values}), id="user"),
        pl.DataFrame({"user": training_values + queries}),
    )


@pytest.mark.parametrize("protocol", ["default", "paper"])
def test_numeric_values_on_both_sides_of_every_bucket_edge(protocol):
    edges = np.concatenate([np.arange(4, 8) * 2.0**power for power in range(-6, 12)] + [np.exp(np.arange(60) ** 0.5)])
    edges = np.concatenate([edges, -edges[:40], [0, 1e-45, 3e38]]).astype(np.float32)
    neighbors = [np.nextafter(edges, -np.inf), edges, np.nextafter(edges, np.inf), [np.nan, np.inf, -np.inf, -0.0]]
    rows = pl.DataFrame({"price": np.concatenate(neighbors)})
    options = {"protocol": protocol, "min_count": 1, "optimizer": "adagrad", "dim": 4}
    assert_same_predictions(train_learner(rows, quantity="price", **options), rows)


def test_numeric_column_with_non_numeric_string_takes_string_input():
    training_values = ["1.5", "20", "unknown", "-3", None, "1e3", "inf"]
    learner = train_learner(
        pl.DataFrame({"price": training_values, "size": [0.5, 1, 2, 4, 8, 16, None]}), quantity=["price", "size"]
    )
    queries = [*training_values, "1.51", " 20 ", "other", "+.5", "1000", "", "1e99", "1e-99", "nan"]
    assert_same_predictions(learner, pl.DataFrame({"price": queries, "size": 2.0}))


def test_multi_valued_column():
    learner = train_learner(
        pl.DataFrame({"tags": ["a|b", "b,c;2", "c", None, "2|a|d"], "user": range(5)}), model="deepfm"
    )
    queries = ["a|b", "b|a", "a|a", "a||b|", "a, b;2.0", "new|a", "", "|", None, " ", "a|nan", "c"]
    assert_same_predictions(learner, pl.DataFrame({"tags": queries, "user": 1}))
    for request in (pl.DataFrame({"tags": [""], "user": ""}), pl.DataFrame({"tags": ["a"], "user": 1}).clear()):
        np.testing.assert_allclose(run_onnx(to_onnx(learner), request), learner.predict(request), atol=1e-6)


def test_weighted_multi_valued_column():
    bags = [[("a", 0.5), ("b", 30.0)], [("b", -2.0)], [], [("c", float("nan")), ("new", 1.0)]]
    rows = pl.DataFrame({"words": [[{"id": id, "value": value} for id, value in bag] for bag in bags]})
    learner = train_learner(rows.head(3))
    ids = np.array([["a", "b"], ["b", ""], ["", ""], ["c", "new"]], object)
    values = np.array([[0.5, 30], [-2, 9], [0, 0], [np.nan, 1]], np.float32)
    p = run_onnx(to_onnx(learner), {"words": ids, "words.values": values})
    np.testing.assert_allclose(p, learner.predict(rows), atol=1e-6)


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Australia/Lord_Howe"])
def test_time_features_use_local_time(zone):
    def create_timestamps(start, count, seconds):
        return pl.DataFrame({"at": [start + timedelta(seconds=seconds * step) for step in range(count)]})

    options = {"time": "at", "period": "1w", "timezone": zone, "time_feature": ["hour", "weekday"], "keep": ()}
    learner = train_learner(create_timestamps(datetime(2024, 1, 1, tzinfo=UTC), 168, 3600), ignore="day", **options)
    whole_year = create_timestamps(datetime(2024, 1, 1, tzinfo=UTC), 17_600, 1800)
    one_second_earlier = whole_year.select(pl.col("at") - timedelta(seconds=1))
    assert_same_predictions(
        learner,
        pl.concat([whole_year, one_second_earlier, create_timestamps(datetime(1969, 12, 1, tzinfo=UTC), 99, 40_000)]),
    )


def test_integer_inputs_and_rare_ids():
    rows = pl.DataFrame({"User": [2**62 + 1, -5, *range(20)], "site": "a"})
    learner = train_learner(rows, min_count=2)
    assert_same_predictions(learner, rows.rename(str.lower), integers=["User"])
    with pytest.raises(gradcast.InputError, match='--integer names "users", which is not among'):
        to_onnx(learner, ["users"])


def test_model_with_only_out_of_vocabulary_ids():
    rows = pl.DataFrame({"user": range(9)})
    learner = train_learner(rows, min_count=50)
    np.testing.assert_allclose(run_onnx(to_onnx(learner), rows), learner.predict(rows), atol=1e-6)


def test_file_is_valid_and_column_p_is_renamed_to_p_input(tmp_path):
    rows = pl.DataFrame({"p": range(9), "price": np.arange(9) / 3, "tags": "a|b"})
    learner = train_learner(rows, model="deepfm")
    write_onnx(learner, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    p = run_onnx(tmp_path / "m.onnx", rows.rename({"p": "p_input"}))
    np.testing.assert_allclose(p, learner.predict(rows), atol=1e-6)


def test_fm_and_deepfm_are_exported_without_importing_torch():
    script = """
import sys
import gradcast
from gradcast.export import to_onnx
for model in ("fm", "deepfm"):
    learner = gradcast.Learner(time="time", label="label", model=model, lr=0.1)
    to_onnx(learner.update(gradcast.simulate(periods=2, rows=50)))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_failed_export_leaves_no_file(tmp_path, monkeypatch):
    learner = train_learner(pl.DataFrame({"user": range(9)}))
    with pytest.raises(gradcast.InputError, match=r"must end in \.onnx"):
        write_onnx(learner, tmp_path / "m.csv")
    with pytest.raises(gradcast.InputError, match="nothing to export"):
        write_onnx(gradcast.Learner(policy="iu"), tmp_path / "m.onnx")
    monkeypatch.setattr(export_model, "MAX_BYTES", 100)
    with pytest.raises(gradcast.InputError, match="smaller --max-ids"):
        write_onnx(learner, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
