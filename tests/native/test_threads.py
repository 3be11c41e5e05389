"""Concurrent tasks share the cores, and stop when their caller fails."""

import threading
import time

import pytest

from gradcast.native import threads


def test_running_tasks_divide_the_cores(monkeypatch):
    monkeypatch.setattr(threads, "_count_process_cores", lambda: 8)
    barrier = threading.Barrier(2, timeout=60)

    def count_cores_concurrently():
        barrier.wait()
        core_count = threads.get_core_count()
        barrier.wait()
        return core_count

    assert dict(threads.map_concurrently([count_cores_concurrently] * 2, 2)) == {0: 4, 1: 4}
    assert dict(threads.map_concurrently([threads.get_core_count], 2)) == {0: 8}
    assert threads.get_core_count() == 8


def test_a_failed_task_cancels_the_running_and_the_pending_ones():
    started_tasks = []

    def run_until_cancelled():
        while True:
            threads.raise_if_cancelled()
            time.sleep(0.001)

    with pytest.raises(ZeroDivisionError):
        list(threads.map_concurrently([run_until_cancelled, lambda: 1 / 0, lambda: started_tasks.append(2)], 2))
    assert not started_tasks
    threads.raise_if_cancelled()
