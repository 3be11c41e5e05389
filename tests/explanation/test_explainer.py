import itertools
import math
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import logit
from typer.testing import CliRunner

import gradcast
from gradcast.cli import app
from gradcast.policies.registry import POLICIES
from gradcast.sparse import SparseRows

OPTIONS = {"time": "time", "label": "label", "model": "fm", "lr": 0.2, "threads": 1, "policy": "iu", "batch_size": 32}
STORED_DIRECTORY = Path(__file__).parents[1] / "store" / "stored"


@pytest.fixture(scope="module")
def log():
    """An id, a list and a number, of which the first and the last interact."""
    rng = np.random.default_rng(0)
    users, prices = rng.integers(6, size=3600), rng.normal(size=3600)
    tags = [[f"t{tag}" for tag in rng.choice(5, rng.integers(1, 4), replace=False)] for _ in range(3600)]
    logits = 2 * prices * (users % 2 - 0.3) + np.array(["t0" in row for row in tags]) - 1
    columns = {"time": np.arange(3600) // 600, "user": [f"u{user}" for user in users], "tags": tags, "price": prices}
    return pl.DataFrame(columns | {"label": (rng.logistic(size=3600) < logits).astype(np.int8)})


def train_learner(log, **options):
    return gradcast.Learner(**OPTIONS | options).update(log)


def assert_sums_to_logits(learner, rows):
    explanation = learner.explain(rows)
    np.testing.assert_allclose(explanation.to_numpy().sum(axis=1), logit(learner.predict(rows)), atol=1e-4)
    return explanation


def compute_brute_force_shapley(learner, row):
    """Score every subset of the columns against every background row."""
    encoder, names = learner.encoder, learner.encoder.columns
    rows = SparseRows.concatenate([encoder.lookup_rows(row.select(names), 1), encoder.background.rows])

    def compute_value(subset):
        is_present = [field.column in subset for field in encoder.fields]
        feature_ids = np.where(is_present, rows.feature_ids[0], rows.feature_ids[1:])
        mixed_rows = SparseRows(feature_ids, rows.labels[1:], rows.sample_weights[1:], rows.bags)
        return learner.policy.compute_logits(mixed_rows).mean(dtype=float)

    values = dict.fromkeys(names, 0.0)
    for order in itertools.permutations(names):
        for index, name in enumerate(order):
            step = compute_value(order[: index + 1]) - compute_value(order[:index])
            values[name] += step / math.factorial(len(names))
    return [compute_value(()), *values.values()]


@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 1e-5), ({"policy": "lookahead"}, 1e-5), ({"model": "deepfm"}, 0.1)]
)
def test_contributions_match_brute_force(log, options, tolerance):
    learner, rows = train_learner(log, **options), log.tail(8)
    assert len(learner.encoder.fields) > len(learner.encoder.columns)
    expected = [compute_brute_force_shapley(learner, row) for row in rows.iter_slices(1)]
    np.testing.assert_allclose(learner.explain(rows).to_numpy(), expected, atol=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"policy": name.replace("-b", "-2")}
            for name in POLICIES
            if name not in ("ideal", "fixed", "frozen", "asmg-b", "fgd-b")
        ),
        {"policy": "lookahead", "model": "deepfm", "label_delay": 1},
        {"policy": "frozen", "warmup": 2},
    ],
    ids=str,
)
def test_contributions_sum_to_the_logit_whatever_the_batch(log, options):
    learner = train_learner(log, **options)
    rows = log.tail(6).with_columns(time=pl.Series([6, 7, None, 9, 6, 0]), user=pl.Series(["u1", "new", None] * 2))
    explanation = assert_sums_to_logits(learner, rows)
    assert explanation.columns == ["base", "price", "tags", "user"]
    np.testing.assert_allclose(learner.explain(rows[3]).to_numpy(), explanation[3].to_numpy(), atol=1e-9)


def test_column_named_base_is_renamed(log):
    log = log.rename({"user": "Base", "tags": "base_column"})
    explanation = assert_sums_to_logits(train_learner(log), log.head(3))
    assert explanation.columns == ["base", "base_column_column", "base_column", "price"]


def test_no_rows_and_invalid_permutations(log):
    learner = train_learner(log)
    assert learner.explain([]).schema == learner.explain(log.head(0)).schema == learner.explain(log.head(1)).schema
    with pytest.raises(gradcast.InputError, match="permutations is 0"):
        learner.explain(log, permutations=0)


def test_format_1_directory_is_explained_without_a_background(tmp_path):
    learner = gradcast.Learner.load(shutil.copytree(STORED_DIRECTORY / "lookahead", tmp_path / "model"))
    assert_sums_to_logits(learner, pl.read_parquet(STORED_DIRECTORY / "next_rows.parquet").head(20))


def test_command_writes_the_saved_learners_explanation(log, tmp_path):
    learner, rows = train_learner(log, model="deepfm"), log.tail(5)
    learner.save(tmp_path / "model")
    rows.write_parquet(tmp_path / "rows.parquet")
    arguments = ["explain", f"{tmp_path}/model", f"{tmp_path}/rows.parquet", "--out", f"{tmp_path}/out.parquet"]
    result = CliRunner().invoke(app, [*arguments, "--columns", "time,user"], catch_exceptions=False)
    assert result.exit_code == 0
    expected = rows.select("time", user_input="user").hstack(learner.explain(rows))
    assert pl.read_parquet(tmp_path / "out.parquet").equals(expected)
