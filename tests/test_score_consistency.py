"""A row's score is independent of its dtypes, its file format and the other rows of its batch."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradcast

IDS = [0, 1, 2, 7, "007", "a", "a|b", 2**53 + 1, 2**70, 10**16, 1.5, 1e-5, 1e-7, 1e22, None]
PRICES = [0, 1, 2.5, 300, "unknown", "true", None]
TAGS = ["a", "b", "a|b", "2|a", None]


@pytest.fixture(scope="module")
def learner():
    rng = np.random.default_rng(0)
    choices = {"user": IDS, "price": PRICES, "tags": TAGS, "label": [0, 1]}
    rows = [{name: values[rng.integers(len(values))] for name, values in choices.items()} for _ in range(400)]
    kinds = {"id": "user", "quantity": "price", "multi": "tags"}
    options = {"model": "deepfm", "hidden": (16,), "dropout": 0.5, "batch_size": 8, "lr": 0.3, "policy": "iu"}
    return gradcast.Learner(label="label", period="file", **kinds, **options).update(rows)


@pytest.mark.parametrize("user", [2, "2", 2.0, "2.0"])
def test_score_is_independent_of_dtype_and_format(learner, user, tmp_path):
    rows = [{"user": user, "price": 2.5, "tags": "a"}]
    table = pl.DataFrame(rows)
    table.write_csv(tmp_path / "rows.csv")
    table.write_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.jsonl").write_text(json.dumps(rows[0]))
    known, unknown = learner.predict([rows[0] | {"user": 2}, rows[0] | {"user": 3}])
    assert abs(known - unknown) > 1e-3
    for data in (rows, table, table.to_pandas(), table.to_arrow(), *tmp_path.iterdir()):
        assert learner.predict(data).tolist() == [known]


_OTHER_REPRESENTATIONS = [True, False, 2.0, "2", 1e16, "", float("nan"), float("inf")]
_ROW = st.fixed_dictionaries(
    {
        "user": st.sampled_from([*IDS, *_OTHER_REPRESENTATIONS, [2, "a"]]),
        "price": st.sampled_from([*PRICES, *_OTHER_REPRESENTATIONS, "2.5", 2**70]),
        "tags": st.sampled_from(
            [*TAGS, *_OTHER_REPRESENTATIONS, 2, "|", ["a", "b"], [], [2, "a"], [2], ["a", None], ["", "a,b"]]
        ),
    }
)


@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(st.lists(_ROW, min_size=2, max_size=5))
def test_score_is_independent_of_the_batch(learner, rows):
    assert learner.predict(rows).tolist() == [learner.predict([row])[0] for row in rows]


@pytest.mark.parametrize("cell", [[], "[]", [1, 2], [300], "[300]", "$5", "t", "2024-03-01"])
@pytest.mark.parametrize("row_count", [1, 30])
def test_one_odd_cell_does_not_affect_the_other_rows(learner, cell, row_count):
    row = {"user": 2, "price": 2.5, "tags": "a"}
    scores = learner.predict([*[row] * row_count, dict.fromkeys(row, cell)])
    assert set(scores[:-1]) == set(learner.predict([row]))


def test_inferred_formats_are_stored_in_the_model_directory(tmp_path):
    def write_day(day, prices):
        path = tmp_path / f"{day}.csv"
        lines = (f"2024-03-0{day};{index % 2};{prices[index % 2]}\n" for index in range(100))
        path.write_text("time;label;price\n" + "".join(lines))
        return path

    options = {"time": "time", "label": "label", "model": "fm", "policy": "iu", "lr": 0.1, "keep": "price"}
    gradcast.update(tmp_path / "model", write_day(1, ["1,5", "1.234,0"]), **options)
    later_path = write_day(2, ["2", "1.234"])
    gradcast.update(tmp_path / "model", later_path)
    learner = gradcast.Learner.load(tmp_path / "model")
    assert learner.predict(later_path)[:2].tolist() == learner.predict([{"price": 2}, {"price": 1234}]).tolist()
    assert learner.predict([{"price": 1234}]) != learner.predict([{"price": 1.234}])


def test_dropout_is_off_when_scoring(learner):
    p = learner.predict([{"user": 2, "price": 1, "tags": "a"}] * 1000)
    assert np.ptp(p) == 0


def test_save_and_load_preserve_predictions(learner, tmp_path):
    rows = [{"user": user, "price": 1, "tags": "a|b"} for user in IDS]
    before = learner.predict(rows).tolist()
    learner.save(tmp_path / "model")
    assert learner.predict(rows).tolist() == before
    assert gradcast.Learner.load(tmp_path / "model").predict(rows).tolist() == before


def test_unused_columns_are_not_validated(learner):
    row = {"user": 2, "price": 1, "tags": "a"}
    assert learner.predict([row | {"trail": [[1], [2]], "page": "x" * 200_000}]) == learner.predict([row])


def test_masked_cell_is_treated_as_missing(learner):
    rows = pl.DataFrame({"user": ["a", "a"], "price": 1, "tags": "a"})
    masked = rows.with_columns(rows["user"].zip_with(pl.Series([True, False]), pl.Series([None, None], dtype=str)))
    assert learner.predict(masked)[1] == learner.predict([{"user": None, "price": 1, "tags": "a"}])
    floats = pl.DataFrame({"user": [1.5, None], "price": 1, "tags": "a"})
    assert learner.predict(floats)[1] == learner.predict(masked)[1]
