"""Hot reloading of model versions while requests are served."""

import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import gradcast
from benchmarks.server_process import run_server, wait_until
from gradcast.store.model_io import save_model

ROWS = [{"user": user, "item": 1, "site": 2, "device": 0, "slot": 1} for user in range(5)]


@pytest.fixture(scope="module")
def learners():
    """Two models, whose tables take over 1 MB each."""
    options = {"time": "time", "label": "label", "policy": "iu", "lr": 0.1, "dim": 128}
    return [gradcast.Learner(**options).update(gradcast.simulate(periods=1, seed=seed)) for seed in range(2)]


@pytest.mark.skipif(sys.platform != "linux", reason="the server reads its memory from /proc")
def test_100_reloads_under_load_drop_no_request_and_leak_no_memory(learners, tmp_path):
    expected = [learner.predict(ROWS).tolist() for learner in learners]
    assert expected[0] != expected[1]
    model_directory, stop_event = tmp_path / "model", threading.Event()
    save_model(model_directory, learners[1].state_dict())

    def run_client():
        versions = []
        with closing(server.connect()) as connection:
            while not stop_event.is_set() and len(versions) < 100_000:
                connection.request("POST", "/predict", json.dumps({"rows": ROWS}))
                response = json.load(connection.getresponse())
                assert response["p"] == expected[response["version"] % 2]
                versions.append(response["version"])
        return versions

    with run_server(model_directory) as server, ThreadPoolExecutor(4) as pool:
        futures, memory = [pool.submit(run_client) for _ in range(4)], []
        try:
            for version in range(2, 102):
                assert save_model(model_directory, learners[version % 2].state_dict()) == version
                server.wait_for_health(version=version)
                memory.append(server.get_metric("process_resident_memory_bytes"))
        finally:
            stop_event.set()
        versions_by_client = [future.result() for future in futures]
        assert server.get_metric('gradcast_requests_total{status="200"}') == sum(map(len, versions_by_client))
        assert server.get_metric("gradcast_loads_total") == 101
    assert all(versions == sorted(versions) for versions in versions_by_client)
    assert len(set().union(*versions_by_client)) > 90
    assert min(memory[-20:]) - min(memory[10:30]) < 15e6  # leaking every version would take 80 MB


def test_loaded_version_keeps_serving_while_the_directory_is_missing_or_damaged(learners, tmp_path):
    model_directory, other_directory = tmp_path / "model", tmp_path / "other"
    for learner, directory in zip(learners, (model_directory, other_directory), strict=True):
        learner.save(directory)
    shutil.copytree(other_directory, damaged := tmp_path / "damaged")
    (file := next((damaged / "versions").iterdir())).write_bytes(b"truncated")

    def is_serving(learner):
        return server.post_predict(ROWS) == (200, {"p": learner.predict(ROWS).tolist(), "version": 1})

    with run_server(model_directory) as server:
        shutil.rmtree(model_directory)
        server.wait_for_health(status="stale")
        assert is_serving(learners[0])
        damaged.rename(model_directory)
        wait_until(lambda: f"{file.name} is damaged" in server.get_health()["detail"])
        assert is_serving(learners[0])
        model_directory.rename(damaged)
        other_directory.rename(model_directory)
        server.wait_for_health(status="ok")
        assert is_serving(learners[1])
