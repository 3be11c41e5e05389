"""A lock that lets threads read a learner concurrently, but never while another thread modifies it."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakSet


class ReadWriteLock:
    """A reentrant readers-writer lock. Threads acquire it in arrival order, so neither kind starves the other.

    A fork waits for the writer, and the child process starts with the lock released.
    """

    def __init__(self) -> None:
        self._reset_state()
        with _registry_lock:
            _instances.add(self)

    def _reset_state(self) -> None:
        self._mutex = threading.RLock()  # entered directly, which is faster than through the condition
        self._condition = threading.Condition(self._mutex)
        self._queue: deque[int] = deque()  # identifiers of the waiting threads
        self._holders: dict[int, bool] = {}  # thread identifier → whether it holds the lock exclusively

    @contextmanager
    def acquire(self, *, is_exclusive: bool = False) -> Iterator[None]:
        """Hold the lock for the block. A thread that holds it in shared mode must not request exclusive mode."""
        thread_id = threading.get_ident()
        if thread_id in self._holders:
            assert self._holders[thread_id] or not is_exclusive, "a shared lock cannot be upgraded"
            yield
            return
        try:
            self._wait_until_granted(thread_id, is_exclusive)
            yield
        finally:
            self._release(thread_id)

    def call_shared[*Arguments, Result](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Call `function` in shared mode, with less overhead than `acquire`."""
        thread_id = threading.get_ident()
        if thread_id in self._holders:
            return function(*arguments)
        try:
            self._wait_until_granted(thread_id, False)
            return function(*arguments)
        finally:
            self._release(thread_id)

    def _release(self, thread_id: int) -> None:
        with self._mutex:
            self._holders.pop(thread_id, None)
            if self._queue:
                self._condition.notify_all()

    def _wait_until_granted(self, thread_id: int, is_exclusive: bool) -> None:
        with self._mutex:
            if not (self._queue or self._holders):
                self._holders[thread_id] = is_exclusive
                return
            self._queue.append(thread_id)
            try:
                while self._queue[0] != thread_id or (self._holders if is_exclusive else any(self._holders.values())):
                    self._condition.wait()
                self._holders[thread_id] = is_exclusive
            finally:
                self._queue.remove(thread_id)
                self._condition.notify_all()


_instances: WeakSet[ReadWriteLock] = WeakSet()
_registry_lock = threading.RLock()
_fork_state = threading.local()  # `exit_stack` has the locks that this thread holds during a fork


def _acquire_before_fork() -> None:
    _fork_state.exit_stack = ExitStack()
    with _registry_lock:
        instances = list(_instances)
    for lock in instances:
        _fork_state.exit_stack.enter_context(lock.acquire())


def _release_in_parent() -> None:
    _fork_state.exit_stack.close()


def _reset_in_child() -> None:
    """Discard the holders and waiters, whose threads do not exist in the child."""
    global _registry_lock
    _registry_lock = threading.RLock()
    for lock in _instances:
        lock._reset_state()
    _fork_state.exit_stack.close()


os.register_at_fork(before=_acquire_before_fork, after_in_parent=_release_in_parent, after_in_child=_reset_in_child)
