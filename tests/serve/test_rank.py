"""POST /rank, the metrics by column, and what depends on the served version."""

import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import gradcast
from benchmarks import server_process
from gradcast.serve import create_app

QUOTED_NAME = 'a "b\\'
CONTEXT = {"user": {"id": 2}, QUOTED_NAME: "x", "unused": 1}
CANDIDATES = [{"price": price, "tags": tags, "unused": 2} for price in (0.5, 2) for tags in ("a|b", ["c"], None)]
OPTIONS = {"label": "label", "policy": "iu", "model": "fm", "lr": 0.1}


@pytest.fixture(scope="module")
def learner():
    rows = [
        {"user.id": i % 7, QUOTED_NAME: "x", "price": i % 5 / 2, "tags": "a|b" if i % 3 else "c", "label": i % 4 == 0}
        for i in range(99)
    ]
    return gradcast.Learner(**OPTIONS, period="file", batch_size=8).update(rows)


@pytest.fixture(scope="module")
def server(learner, tmp_path_factory):
    learner.save(model_directory := tmp_path_factory.mktemp("served") / "model")
    learner.save(model_directory)
    with server_process.run_server(model_directory, "--max-rows", "9000", "--model-version", "1") as client:
        yield client


def post_rank(server, **body):
    status, text = server.request("POST", "/rank", json.dumps({"context": CONTEXT, "candidates": CANDIDATES} | body))
    return status, json.loads(text)


def test_rank_matches_the_learner(learner, server):
    expected = learner.rank(CONTEXT, CANDIDATES, top_k=4).to_dict(as_series=False) | {"version": 1}
    assert post_rank(server, top_k=4) == (200, expected)
    columns = {name: [row[name] for row in CANDIDATES] for name in CANDIDATES[0]}
    assert post_rank(server, top_k=4, candidates=columns) == (200, expected)
    assert len(post_rank(server, candidates=CANDIDATES * 1500)[1]["index"]) == 10
    assert len(post_rank(server, candidates=CANDIDATES * 2, top_k=None)[1]["index"]) == 12
    assert post_rank(server, candidates=[]) == (200, {"index": [], "p": [], "version": 1})


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"candidates": None}, 422, 'no list or object "candidates"'),
        ({"context": [1]}, 422, '"context" is'),
        ({"rows": []}, 422, 'unknown key "rows"'),
        ({"top_k": 0}, 422, "top_k"),
        ({"candidates": [{}, 2]}, 422, "candidate 2 is"),
        ({"candidates": [{"price": 1}]}, 422, 'the column "tags"'),
        ({"context": CONTEXT | {"price": 1}}, 422, "in both"),
        ({"candidates": {"price": [1], "tags": 2}}, 422, "expected a list"),
        ({"candidates": {"price": [1, [1, 2]], "tags": [1, 2]}}, 422, 'the candidates, row 2: column "price"'),
        ({"candidates": [{}] * 9001}, 413, "9,001 candidates"),
        ({"candidates": {"price": [1] * 9001}}, 413, "9,001 candidates"),
    ],
    ids=range(11),
)
def test_error_response_names_the_cause(server, body, status, cause):
    response = post_rank(server, **body)
    assert response[0] == status
    assert cause in response[1]["detail"]


def read_column_metrics(server):
    families = text_string_to_metric_families(server.request("GET", "/metrics")[1])
    samples = (sample for family in families for sample in family.samples if "column" in sample.labels)
    return {(sample.name.removeprefix("gradcast_"), sample.labels["column"]): sample.value for sample in samples}


@pytest.mark.parametrize("price", [1, "$1"], ids=["without a table", "with a table"])
def test_unknown_and_missing_cells_are_counted(server, price):
    before = read_column_metrics(server)
    row = {"user.id": 2, QUOTED_NAME: "x", "price": price, "tags": "a|b"}
    assert server.post_predict([row, row | {"tags": "a|new", "price": None}, row | {QUOTED_NAME: "new"}])[0] == 200
    after = read_column_metrics(server)
    for name, expected in {"user.id": [3, 0, 0], QUOTED_NAME: [3, 1, 0], "price": [3, 0, 1], "tags": [3, 1, 0]}.items():
        keys = [(f"{prefix}cells_total", name) for prefix in ("", "unknown_", "missing_")]
        assert [after[key] - before[key] for key in keys] == expected
        assert [after["unknown_share", name], after["missing_share", name]] == [
            after[key] / after[keys[0]] for key in keys[1:]
        ]


def test_pinned_version_outlives_pruning(tmp_path):
    first, *later = gradcast.simulate(periods=5, rows=100).partition_by("time")
    gradcast.update(tmp_path / "model", first, time="time", retain=2, **OPTIONS)
    version = gradcast.status(tmp_path / "model")["version"]
    reloader = create_app(tmp_path / "model", model_version=version).state.reloader
    model = reloader.get_model()
    for period in later:
        gradcast.update(tmp_path / "model", period)
    reloader.reload_if_changed()
    assert (reloader.get_model(), reloader.load_error) == (model, None)
    with pytest.raises(gradcast.InputError, match=f"there is no version {version}"):
        create_app(tmp_path / "model", model_version=version)


def test_forecast_expires_as_the_version_ages(tmp_path):
    log = gradcast.simulate(periods=6, rows=200)
    learner = gradcast.Learner(**OPTIONS | {"policy": "lookahead"}, time="time").update(log)
    learner.save(tmp_path / "model")
    reloader = create_app(tmp_path / "model").state.reloader
    model, rows = reloader.get_model(), log.drop("time").head(9).to_dicts()
    np.testing.assert_array_equal(model.learner.predict(rows), learner.predict(rows))
    object.__setattr__(model, "published", datetime.now(UTC) - timedelta(days=1.5))
    reloader.reload_if_changed()
    expected = learner.predict([row | {"time": log["time"].max() + timedelta(days=2)} for row in rows])
    np.testing.assert_array_equal(model.learner.predict(rows), expected)
    assert not np.array_equal(expected, learner.predict(rows))
