"""An HTTP client that takes little of the CPU that it shares with the server: one thread, and prepared requests."""

import re
import selectors
import socket
import time
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


class Throughput(NamedTuple):
    requests_per_second: float
    median_seconds: float
    p99_seconds: float

    def __str__(self) -> str:
        latencies = f"median {1000 * self.median_seconds:.2f} ms, p99 {1000 * self.p99_seconds:.2f} ms"
        return f"{self.requests_per_second:,.0f} requests a second, {latencies}"


def _is_complete(response: bytes) -> bool:
    headers, separator, body = response.partition(b"\r\n\r\n")
    if not separator or len(body) < int(_CONTENT_LENGTH.search(headers)[1]):
        return False
    assert headers.startswith(b"HTTP/1.1 200"), response
    return True


def measure_throughput(port: int, path: str, bodies: list[bytes], connection_count: int, seconds: float) -> Throughput:
    """POST `bodies` in turn on loopback. Each connection sends its next request when it has the last response."""
    header = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    requests = [header.encode() % len(body) + body for body in bodies]
    latencies, send_times, responses = [], {}, {}

    def send_request(connection) -> None:
        send_times[connection], responses[connection] = time.perf_counter(), b""
        connection.sendall(requests[len(latencies) % len(requests)])

    with ExitStack() as exit_stack, selectors.DefaultSelector() as selector:
        for _ in range(connection_count):
            connection = exit_stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(connection, selectors.EVENT_READ)
            time.sleep(0.002)  # otherwise one worker may accept them all at once
        start_time = time.perf_counter()
        for key in selector.get_map().values():
            send_request(key.fileobj)
        while send_times:
            events = selector.select(timeout=60)
            assert events, "the server did not respond in 60 seconds"
            for key, _ in events:
                data = key.fileobj.recv(1 << 20)
                assert data, "the server closed the connection"
                responses[key.fileobj] += data
                if _is_complete(responses[key.fileobj]):
                    latencies.append(time.perf_counter() - send_times.pop(key.fileobj))
                    if time.perf_counter() < start_time + seconds:
                        send_request(key.fileobj)
        return Throughput(len(latencies) / (time.perf_counter() - start_time), *np.quantile(latencies, [0.5, 0.99]))
