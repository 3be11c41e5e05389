"""`Learner.rank` equals `predict` on the expanded rows, and rejects ambiguous input."""

import copy
from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gradcast
from gradcast.policies import Policy
from gradcast.policies.registry import get_policy_class

OPTIONS = {"time": "time", "label": "label", "policy": "iu", "model": "fm", "lr": 0.1, "threads": 1, "batch_size": 32}
CANDIDATE_COLUMNS = ["item", "price", "tags"]


def create_log(period_count=4, row_count=300):
    rng = np.random.default_rng(0)
    size = period_count * row_count
    user, item, price = rng.integers(0, 20, size), rng.integers(0, 30, size), rng.lognormal(size=size)
    days = np.arange(size) // row_count
    columns = {
        "time": [f"{date(2024, 3, 1) + timedelta(int(day))}T{index % 24:02}:00:00" for index, day in enumerate(days)],
        "label": rng.random(size) < 0.1 + 0.4 * ((user + item) % 2) + 0.3 * (price > 1),
        "user": user,
        "age": rng.normal(40, 10, size),
        "history": [[f"i{value}" for value in rng.integers(0, 9, index % 4)] for index in range(size)],
        "embedding": rng.normal(size=(size, 3)).tolist(),
        "item": [f"item{value}" for value in item],
        "price": price,
        "tags": [f"x{value % 3}|y{value % 5}" for value in item],
        "later": [index % 3 if day else None for index, day in enumerate(days)],
    }
    return pl.DataFrame(columns)


LOG = create_log()
PLAIN_LOG = LOG.drop("embedding")
CONTEXT = {"user": 3, "age": 31.5, "history": ["i1", "i2"]}
CANDIDATES = LOG.select(CANDIDATE_COLUMNS).head(150).to_dicts()  # more than one tile


@pytest.fixture(scope="module")
def learner():
    return gradcast.Learner(**OPTIONS | {"model": "deepfm"}).update(PLAIN_LOG)


def assert_rank_equals_predict(learner, context, candidates, converted=None):
    expected = learner.predict(pl.DataFrame([context | candidate for candidate in candidates]).lazy())
    ranking = learner.rank(context, candidates if converted is None else converted, top_k=None)
    assert sorted(ranking["index"]) == list(range(len(candidates)))
    assert ranking["p"].is_sorted(descending=True)
    np.testing.assert_allclose(ranking["p"], expected[ranking["index"]], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("policy", "model"),
    [
        *((policy, "fm") for policy in ("iu", "bu-2", "fgd-2", "spmf-2", "lookahead", "boosted")),
        *(("lookahead", "deepfm"), ("boosted", "deepfm"), ("iu", "dcnv2"), ("asmg-2", "fm")),
    ],
)
def test_rank_equals_predict(policy, model):
    options = {"policy": policy, "model": model, "time_feature": ["hour"]}
    learner = gradcast.Learner(**OPTIONS | options).update(LOG)
    assert learner.encoder.column_kinds["embedding"] == "vector"
    for columns in (CANDIDATE_COLUMNS, ["embedding", "time", "later"]):
        context = LOG.drop(columns).row(-1, named=True)
        assert_rank_equals_predict(learner, context, LOG.select(columns).tail(150).to_dicts())


def test_any_split_of_the_columns(learner):
    rows = PLAIN_LOG.drop("time", "label").tail(5)
    for count in range(rows.width + 1):
        candidates = [{name: row[name] for name in rows.columns[:count]} for row in rows.to_dicts()]
        assert_rank_equals_predict(learner, dict(list(rows.row(2, named=True).items())[count:]), candidates)


def test_every_form_of_candidates(learner):
    table = pl.DataFrame(CANDIDATES)
    columns = table.to_dict(as_series=False)
    arrays = {name: np.array(values) for name, values in columns.items()}
    for converted in (columns, arrays, table, table.lazy(), table.to_arrow(), pd.DataFrame(columns), tuple(CANDIDATES)):
        assert_rank_equals_predict(learner, CONTEXT, CANDIDATES, converted)
    mixed = {"item": ["item1", 2], "Price ": ["$2", 2.5], "tags": ["x1", None]}
    rows = [{"item": "item1", "price": 2.0, "tags": "x1"}, {"item": "2", "price": 2.5, "tags": None}]
    assert_rank_equals_predict(learner, CONTEXT, rows, mixed)


def test_expired_forecast_follows_the_time_of_either_part():
    learner = gradcast.Learner(**OPTIONS | {"policy": "lookahead"}).update(PLAIN_LOG)
    assert_rank_equals_predict(learner, CONTEXT | {"time": "2024-03-08"}, CANDIDATES)
    dated = [row | {"time": f"2024-03-0{4 + index % 5}"} for index, row in enumerate(CANDIDATES)]
    assert_rank_equals_predict(learner, CONTEXT, dated)
    rows = [CONTEXT | row for row in dated]
    assert learner.predict(rows).tolist() == learner.predict(pl.DataFrame(rows).lazy()).tolist()
    learner.default_horizon = 2
    assert_rank_equals_predict(learner, CONTEXT, CANDIDATES)


def test_policy_that_overrides_compute_logits():
    class Shifted(get_policy_class("iu")):
        def compute_logits(self, rows):
            return Policy.compute_logits(self, rows) + 1

    assert_rank_equals_predict(gradcast.Learner(**OPTIONS | {"policy": Shifted}).update(PLAIN_LOG), CONTEXT, CANDIDATES)


def test_rank_follows_updates_and_copies():
    learner = gradcast.Learner(**OPTIONS)
    for period in PLAIN_LOG.iter_slices(300):
        assert_rank_equals_predict(learner.update(period), CONTEXT, CANDIDATES)
    assert copy.deepcopy(learner).rank(CONTEXT, CANDIDATES).equals(learner.rank(CONTEXT, CANDIDATES))


def test_top_k_and_ties(learner):
    best, worst = (CANDIDATES[index] for index in learner.rank(CONTEXT, CANDIDATES, None)["index"][[0, -1]])
    candidates = [worst, best] * 150
    assert learner.rank(CONTEXT, candidates)["index"].to_list() == list(range(1, 21, 2))
    assert learner.rank(CONTEXT, candidates[:4], top_k=99)["index"].to_list() == [1, 3, 0, 2]


@pytest.mark.parametrize("candidates", [[], {}, {"item": []}, pl.DataFrame()], ids=range(4))
def test_no_candidates(learner, candidates):
    ranking = learner.rank(CONTEXT, candidates)
    assert ranking.is_empty()
    assert ranking.schema == {"index": pl.Int64, "p": pl.Float64}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CONTEXT | {"Item": 1}, CANDIDATES), 'column "item" is in both'),
        (({"user": 1, "age": 2}, CANDIDATES), 'neither the context nor the candidates have the column "history"'),
        (([CONTEXT], CANDIDATES), "the context: expected a dict"),
        ((CONTEXT, ["item1"]), 'the first is "item1"'),
        ((CONTEXT, [CANDIDATES[0], 1]), "the candidates: expected"),
        ((CONTEXT, "items.csv"), "not a path"),
        ((CONTEXT, {"item": "item1"}), "expected a list with a value for each"),
        ((CONTEXT, {"item": [1, 2], "price": [1]}), '"price" has 1 and "item" has 2'),
        ((CONTEXT, [CANDIDATES[0], {"item": "x" * 100_001}]), "the candidates, row 2"),
        *(((CONTEXT, CANDIDATES, top_k), "expected a positive integer") for top_k in (0, 1.5, True, "3")),
    ],
    ids=range(13),
)
def test_invalid_arguments(learner, arguments, message):
    with pytest.raises(gradcast.InputError, match=message):
        learner.rank(*arguments)


def test_untrained_model_cannot_rank():
    with pytest.raises(gradcast.InputError, match="learned nothing"):
        gradcast.Learner(**OPTIONS).rank(CONTEXT, CANDIDATES)
