"""Remote procedure calls: rank 0 broadcasts a function, and every rank executes it on its local objects."""

import atexit
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, cast

import torch.distributed as dist

from gradcast.errors import InputError

_REQUEST_TIMEOUT = timedelta(days=365)  # between requests, rank 0 may read, tune or write for any length of time


class RankFailureError(ConnectionError):
    """The job cannot continue on this rank."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(
            f"rank {rank} is exiting: {reason}. The last published version is intact; rerun the same command to resume"
        )


class RpcCoordinator:
    """Sends requests on rank 0, and serves them on the other ranks."""

    def __init__(self) -> None:
        dist.init_process_group("gloo")
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.objects: dict[int, Any] = {}  # this rank's shard of each proxied object, by handle
        self._request_group = cast(dist.ProcessGroup, dist.new_group(timeout=_REQUEST_TIMEOUT))
        self._released_handles: list[int] = []
        self._request_lock = threading.Lock()
        self._is_executing = False
        self._has_failed = False

    def start(self) -> None:
        """Return on rank 0. On the other ranks, serve requests until rank 0 exits, then exit."""
        signal.signal(signal.SIGTERM, self._handle_sigterm)
        if self.rank == 0:
            atexit.register(self._shut_down)
            return
        while request := self._broadcast_request(None):
            function, arguments, released_handles = request
            for handle in released_handles:
                self.objects.pop(handle, None)
            with suppress(InputError):  # rank 0 raises the same error, and reports it
                self._execute(function, arguments)
        dist.destroy_process_group()
        sys.exit(0)

    def call_all_ranks(self, function: Callable[..., Any], *arguments: Any, **local_arguments: Any) -> Any:
        """Call `function(*arguments)` on every rank and return rank 0's result. Only rank 0 gets `local_arguments`."""
        with self._request_lock:
            # Pop one at a time: the garbage collector may append to the list meanwhile.
            released_handles = [self._released_handles.pop() for _ in range(len(self._released_handles))]
            self._broadcast_request((function, arguments, released_handles))
            return self._execute(function, arguments, **local_arguments)

    def release(self, handle: int) -> None:
        """Delete an object. A finalizer calls this at any time, so the other ranks are told with the next request."""
        self.objects.pop(handle, None)
        self._released_handles.append(handle)

    @contextmanager
    def guard_collective(self) -> Iterator[None]:
        """Wrap a collective operation. Outside a request it would deadlock, because no other rank would join it."""
        if not self._is_executing:
            raise InputError("this operation needs an unsharded model; save the model and load it without torchrun")
        with self._detect_failure():
            yield

    def _broadcast_request(self, request: Any) -> Any:
        buffer = [request]
        with self._detect_failure():
            dist.broadcast_object_list(buffer, 0, self._request_group)
        return buffer[0]

    def _execute(self, function: Callable[..., Any], arguments: tuple[Any, ...], **local_arguments: Any) -> Any:
        self._is_executing = True
        try:
            return function(*arguments, **local_arguments)
        except BaseException as error:
            # Every rank raises an InputError at the same point. After any other error, the ranks are desynchronized.
            self._has_failed |= not isinstance(error, InputError)
            raise
        finally:
            self._is_executing = False

    @contextmanager
    def _detect_failure(self) -> Iterator[None]:
        if self._has_failed:
            raise RankFailureError(self.rank, "the ranks are desynchronized, because a previous operation failed")
        try:
            yield
        except RuntimeError:
            self._has_failed = True
            raise RankFailureError(self.rank, "another rank has died or is unreachable") from None

    def _handle_sigterm(self, *_: Any) -> None:
        if not self._has_failed:  # otherwise this rank is already exiting
            self._has_failed = True
            raise RankFailureError(self.rank, "torchrun sent SIGTERM, as it does when another rank dies")

    def _shut_down(self) -> None:
        with suppress(RankFailureError):
            self._broadcast_request(None)
            dist.destroy_process_group()


@cache
def get_coordinator() -> RpcCoordinator:
    """Return this process's coordinator. The first call joins the process group."""
    return RpcCoordinator()
