"""`serve --workers`: one port, one copy of the tables and one set of metrics."""

import mmap
import re

import gradcast
from benchmarks import server_process
from gradcast.serve.shared_tables import share_tables

OPTIONS = {"time": "time", "label": "label", "model": "fm", "lr": 0.1, "min_count": 1}


def get_buffer(array):
    while (base := getattr(array, "base", getattr(array, "obj", None))) is not None:
        array = base
    return array


def test_tables_are_mapped_from_the_same_files(tmp_path):
    *history, last = gradcast.simulate(periods=3, rows=1000).partition_by("time")
    learner = gradcast.Learner(**OPTIONS, policy="lookahead").update(history)
    learner.save(tmp_path / "model")
    first = share_tables(gradcast.Learner.load(tmp_path / "model"), tmp_path)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.array")}
    share_tables(gradcast.Learner.load(tmp_path / "model"), tmp_path)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.array")} == files
    assert isinstance(get_buffer(first.policy.model.tables.embeddings), mmap.mmap)
    expected = learner.predict(last).tolist()
    share_tables(learner.update(last), tmp_path)
    assert not all(path.exists() for path in files)
    assert first.predict(last).tolist() == expected


def test_workers_reload_and_report_together(tmp_path):
    *history, last = gradcast.simulate(periods=3, rows=1000).partition_by("time")
    learner = gradcast.Learner(**OPTIONS, policy="iu").update(history)
    learner.save(tmp_path / "model")
    rows = last.drop("time").head(3).to_dicts()
    with server_process.run_server(tmp_path / "model", "--workers", "2", "--poll", "0.1") as server:

        def get_versions():
            return re.findall(r'gradcast_model_version\{worker="(\d)"\} (\d)', server.request("GET", "/metrics")[1])

        assert server.post_predict(rows) == (200, {"p": learner.predict(rows).tolist(), "version": 1})
        assert get_versions() == [("0", "1"), ("1", "1")]
        learner.update(last).save(tmp_path / "model")
        server_process.wait_until(lambda: get_versions() == [("0", "2"), ("1", "2")])
        assert server.post_predict(rows) == (200, {"p": learner.predict(rows).tolist(), "version": 2})
