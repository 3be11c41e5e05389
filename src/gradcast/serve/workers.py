"""Serve one port from several processes, and replace any that exits."""

import logging
import multiprocessing
import signal
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gradcast.errors import InputError
from gradcast.serve.app import create_app
from gradcast.serve.server import log_address, open_listener, run_on_listener
from gradcast.serve.worker_metrics import WorkerMetrics

logger = logging.getLogger("gradcast")
_SNAPSHOT_INTERVAL = 1.0  # seconds
_STOP_CHECK_INTERVAL = 0.2  # seconds


def run_workers(worker_count: int, host: str, port: int, app_arguments: dict[str, Any]) -> None:
    """Serve `create_app(**app_arguments)` from `worker_count` processes until SIGINT or SIGTERM."""
    create_app(**app_arguments)  # validates them
    stop_signals: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda number, _: stop_signals.append(number))
    with open_listener(host, port) as listener, TemporaryDirectory(prefix="gradcast-serve-") as directory:
        pool = _WorkerPool(listener, Path(directory), app_arguments)
        try:
            if error := pool.start_workers(range(worker_count)):
                if stop_signals:
                    return
                raise InputError(error)
            log_address(listener, host)
            while not stop_signals:
                wait([process.sentinel for process in pool.processes.values()], _STOP_CHECK_INTERVAL)
                exited = [index for index, process in pool.processes.items() if not process.is_alive()]
                if exited and not stop_signals:
                    logger.warning("Restarting worker %s, which exited.", ", ".join(map(str, exited)))
                    if error := pool.start_workers(exited):
                        logger.warning("%s", error)
        finally:
            pool.stop_workers()


class _WorkerPool:
    def __init__(self, listener: socket.socket, directory: Path, app_arguments: dict[str, Any]) -> None:
        self.processes: dict[int, BaseProcess] = {}  # by worker index
        self._arguments = listener, directory, app_arguments

    def start_workers(self, indices: range | list[int]) -> str | None:
        """Wait until each has loaded the model or failed, and return the first error."""
        context = multiprocessing.get_context("spawn")  # Polars' threads do not survive a fork
        receivers = []
        for index in indices:
            receiver, sender = context.Pipe(duplex=False)
            with sender:
                process = context.Process(target=_run_worker, args=(index, sender, *self._arguments))
                process.start()
            self.processes[index] = process
            receivers.append(receiver)
        return next(filter(None, list(map(_receive_error, receivers))), None)

    def stop_workers(self) -> None:
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            process.join()


def _receive_error(receiver: Connection) -> str | None:
    with receiver:
        try:
            error: str | None = receiver.recv()
        except EOFError:
            return "a worker exited before it had loaded the model"
    return error


def _run_worker(
    index: int, sender: Connection, listener: socket.socket, directory: Path, app_arguments: dict[str, Any]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # outside uvicorn's loop, the parent's SIGTERM stops this process
    logging.basicConfig(format=f"Worker {index}: %(message)s")
    logger.setLevel(logging.INFO)
    try:
        app = create_app(**app_arguments)
        reloader = app.state.reloader
        reloader.shared_directory = directory
        reloader.get_model()
    except InputError as error:
        sender.send(str(error))
        return
    metrics = reloader.metrics.collector = WorkerMetrics(directory, index, reloader.metrics.registry)
    metrics.write_snapshot()
    threading.Thread(target=_report_until_orphaned, args=(metrics,), daemon=True).start()
    sender.send(None)
    run_on_listener(app, listener)


def _report_until_orphaned(metrics: WorkerMetrics) -> None:
    parent = multiprocessing.parent_process()
    assert parent
    while not wait([parent.sentinel], _SNAPSHOT_INTERVAL):
        with suppress(OSError):  # a full disk only makes the metrics stale
            metrics.write_snapshot()
    signal.raise_signal(signal.SIGTERM)
