"""Selecting a request's cells, and scoring requests in a shared batch."""

import asyncio

import pytest

import gradcast
from gradcast.serve import create_app
from gradcast.serve.batching import RequestBatcher

ROW = {"user.id": 2, "item": "a3", "price": 1.5, "tags": "a|b"}


@pytest.fixture(scope="module")
def batcher(tmp_path_factory):
    rows = [
        {"user": {"id": i % 7}, "item": f"a{i % 4}", "price": i % 5 / 2, "tags": "a|b" if i % 3 else "c"}
        | {"label": i % 7 < i % 5}
        for i in range(200)
    ]
    learner = gradcast.Learner(label="label", period="file", model="fm", policy="iu", lr=0.3, threads=1)
    learner.update(rows).save(model_directory := tmp_path_factory.mktemp("served") / "model")
    return RequestBatcher(create_app(model_directory, threads=1).state.reloader)


@pytest.fixture
def select_cells(batcher):
    return batcher.reloader.get_model().columns.select_cells


def test_unused_keys_are_dropped_at_every_depth(select_cells):
    rows = [{"User": {"id": i, f"k{i}": {"x": 1}}, "debug": [{f"k{i}": 1}], f"k{i}": 1} for i in range(3000)]
    assert select_cells(rows) == [{"user.id": i} for i in range(3000)]


def test_members_of_a_null_object_are_null(select_cells):
    assert select_cells([{"user": None}, {"user": None, "user.id": 1}]) == [{"user.id": None}, {"user.id": 1}]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"user": {"id": 1}}, "both by a dotted key and in an object"),
        ({"USER": {"id": 1}}, "differ only in case"),
        ({"item": {"a": 1}}, "not an object"),
        ({"tags": [{"a": 1}, {"b": 1}]}, "expected a list of values"),
        ({"tags": [{"id": {"a": 1}, "value": 1}]}, "expected a list of values"),
        ({"price": [1]}, "expected one number"),
    ],
)
def test_clashing_names_and_unbounded_cells_are_rejected(select_cells, cells, cause):
    with pytest.raises(gradcast.InputError, match=f"row 2: .*{cause}"):
        select_cells([ROW, ROW | cells])


def test_odd_request_is_scored_or_rejected_and_changes_no_other_score(batcher):
    odd_values = [None, True, 2.0, 1e300, float("nan"), 2**70, "", "1,5", "1.000,5", "$3", "t", "a|b", "[1]", "{a,b}"]
    odd_values += ["1e+20", "2024-01-01", [], [None], [1, "a"], [{}], [{"id": 1}], [{"id": "a", "value": "x"}], {}]
    requests = [[ROW], [ROW | {"user.id": "2", "item": "a,b"}], [ROW | {"price": 2, "tags": "c"}]]

    async def score_requests(requests):
        results = await asyncio.gather(*map(batcher.score_batched, requests), return_exceptions=True)
        return [repr(r) if isinstance(r, Exception) else r.probabilities.tolist() for r in results]

    expected = [asyncio.run(score_requests([rows]))[0] for rows in requests]
    for odd_rows in ([ROW | {name: value}] for name in ROW for value in odd_values):
        odd_result = asyncio.run(score_requests([odd_rows]))
        assert "InputError" in odd_result[0] or 0 < odd_result[0][0] < 1, odd_rows
        assert asyncio.run(score_requests([odd_rows, *requests])) == odd_result + expected, odd_rows


def test_request_lacks_a_column_although_another_in_its_batch_has_it(batcher):
    async def score_requests():
        requests = [[ROW], [{"item": "a3"}], [ROW, {"item": "a3"}]]
        return await asyncio.gather(*map(batcher.score_batched, requests), return_exceptions=True)

    first, second, third = asyncio.run(score_requests())
    assert isinstance(second, gradcast.InputError)
    assert first.probabilities[0] == third.probabilities[0]
