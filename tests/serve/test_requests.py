"""The server's responses to valid and invalid requests."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI

import gradcast
from benchmarks import server_process
from gradcast.errors import require_extra
from gradcast.serve import run_server

ROW = {"user": 2, "price": 1.5, "tags": "a|b"}


@pytest.fixture(scope="module")
def learner():
    rows = [
        {"user": i % 7, "price": i % 5 / 2, "tags": "a|b" if i % 3 else "c", "label": i % 4 == 0} for i in range(99)
    ]
    return gradcast.Learner(label="label", period="file", policy="iu", lr=0.3, batch_size=8).update(rows)


@pytest.fixture(scope="module")
def server(learner, tmp_path_factory):
    learner.save(model_directory := tmp_path_factory.mktemp("served") / "model")
    with server_process.run_server(model_directory, "--max-rows", "5000", "--max-bytes", "400000") as client:
        yield client


def test_score_is_independent_of_value_representation(learner, server):
    rows = [ROW, ROW | {"user": "2"}, ROW | {"user": 2.0}, {"USER ": 2, "price": "1.5", "tags": ["b", "a"], "x": [[]]}]
    for row in rows:
        assert server.post_predict([row]) == (200, {"p": learner.predict([ROW]).tolist(), "version": 1})


@pytest.mark.parametrize("count", [0, 5000])
def test_empty_and_maximum_size_requests(learner, server, count):
    rows = [ROW | {"user": i % 9} for i in range(count)]
    assert server.post_predict(rows)[1]["p"] == (learner.predict(rows).tolist() if rows else [])


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not JSON"),
        (b'{"rows": [{"user": 2,}]}', 400, "line 1 column 22"),
        (b'{"rows": [{"user": "\xe9"}]}', 400, "UTF-8"),
        (b'{"rows": [{"user": "\\ud800"}]}', 400, "not JSON"),
        (b"[" * 100_000, 400, "recursion"),
        (b'[{"user": 2}]', 422, 'no list "rows"'),
        (b'{"rows": {"user": [2]}}', 422, 'no list "rows"'),
        ([ROW, "rows.csv"], 422, 'row 2 is "rows.csv", not an object'),
        ([{"user": 2, "tags": "a"}], 422, 'no column "price"'),
        ([{}], 422, 'no column "price" or "tags" or "user"'),
        ([ROW | {"User": 3}], 422, "differ only in case"),
        ([ROW, ROW | {"price": [1, 2]}], 422, 'row 2: column "price"'),
        ([ROW | {"tags": [["a"]]}], 422, 'row 1: column "tags"'),
        ([ROW | {"tags": "a|" * 10_001}], 422, "the limit is 10,000"),
        ([ROW | {"user": "x" * 100_001}], 422, "100,000 bytes"),
        (b'{"rows": [], "top_k": 1}', 422, 'unknown key "top_k"'),
        ([ROW] * 5001, 413, "5,001 rows"),
        (b" " * 400_001, 413, "over 400,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_response_names_the_cause(server, body, status, cause):
    response = server.post_predict(body)
    assert response[0] == status
    assert cause in response[1]["detail"]


def test_oversized_and_compressed_bodies_are_rejected(server):
    assert server.post_predict(iter([b" " * 100_000] * 5))[0] == 413
    assert server.post_predict(b"", {"Content-Length": str(10**12)})[0] == 413
    assert server.post_predict(gzip.compress(b"{}"), {"Content-Encoding": "gzip"})[0] == 415


def test_concurrent_requests_match_sequential_responses(learner, server):
    bodies = [[ROW | {"user": user}] * (1 + size) for size, user in enumerate([1, "2", 3.0, None, 1.5, True, 2**70])]
    bodies += [[], [{"user": 2, "tags": "a"}], [ROW | {"user": "x" * 100_001}], [ROW | {"tags": ["c"]}]]
    expected = [server.post_predict(body) for body in bodies]
    assert [status for status, _ in expected] == [200] * 8 + [422, 422, 200]
    with ThreadPoolExecutor(len(bodies)) as executor:
        assert list(executor.map(server.post_predict, bodies * 20)) == expected * 20


def test_health_metrics_and_docs(server):
    columns = {"price": "quantity", "tags": "multi", "user": "id"}
    assert server.get_health() == {"status": "ok", "detail": None, "version": 1, "policy": "iu", "columns": columns}
    names = ("gradcast_rows_total", 'gradcast_requests_total{status="400"}', "gradcast_request_seconds_count")
    before = [server.get_metric(name) for name in names]
    server.post_predict([ROW] * 3)
    server.post_predict(b"{")
    assert [server.get_metric(name) - count for name, count in zip(names, before, strict=True)] == [3, 1, 2]
    assert server.get_metric("gradcast_model_version") == 1
    operation = json.loads(server.request("GET", "/openapi.json")[1])["paths"]["/predict"]["post"]
    assert operation["requestBody"]["content"]["application/json"]["schema"]["required"] == ["rows"]
    assert server.request("GET", "/docs")[0] == 200


def test_port_in_use_raises_input_error():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(gradcast.InputError, match="another --host"):
        run_server(FastAPI(), port=listener.getsockname()[1])


def test_missing_extra_error_gives_the_install_command():
    expected = r"serving needs the package absent; install gradcast's extra: pip install '\.\[serve\]'"
    with pytest.raises(gradcast.InputError, match=expected), require_extra("serve", "serving"):
        import absent  # noqa: F401
