"""Run the app under uvicorn."""

import logging
import socket

import uvicorn
from fastapi import FastAPI

from gradcast.errors import InputError
from gradcast.serve.protocol import CoalescingProtocol

logger = logging.getLogger("gradcast")


def run_server(app: FastAPI, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serve until SIGINT or SIGTERM, then allow in-flight requests 30 seconds to finish."""
    if reloader := getattr(app.state, "reloader", None):
        reloader.get_model()  # load it before the port accepts connections
    with open_listener(host, port) as listener:
        log_address(listener, host)
        run_on_listener(app, listener)


def open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen: {error.strerror}; give another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def log_address(listener: socket.socket, host: str) -> None:
    address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    logger.info("Listening on %s (POST /predict, /rank; /health, /metrics, /docs).", address)


def run_on_listener(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        http=CoalescingProtocol,
        ws="none",
        access_log=False,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=30,
    )
    uvicorn.Server(config).run([listener])
