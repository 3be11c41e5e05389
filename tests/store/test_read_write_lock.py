import os
import signal
import threading
import time

import pytest

from gradcast.store.read_write_lock import ReadWriteLock


def test_readers_hold_the_lock_concurrently():
    lock, barrier = ReadWriteLock(), threading.Barrier(2, timeout=30)

    def wait_while_reading():
        with lock.acquire():
            barrier.wait()

    threading.Thread(target=wait_while_reading).start()
    wait_while_reading()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fork_waits_for_the_writer_and_releases_the_lock_in_the_child():
    lock, started, finished = ReadWriteLock(), threading.Event(), threading.Event()

    def write_slowly():
        with lock.acquire(is_exclusive=True):
            started.set()
            time.sleep(0.1)
            finished.set()

    threading.Thread(target=write_slowly).start()
    started.wait()
    if not (process_id := os.fork()):
        signal.alarm(30)
        with lock.acquire(is_exclusive=True):
            os._exit(0 if finished.is_set() else 1)
    assert os.waitpid(process_id, 0)[1] == 0
