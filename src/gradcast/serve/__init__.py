"""Serve a model directory's predictions over HTTP."""

from gradcast.errors import require_extra

with require_extra("serve", "serving"):
    from gradcast.serve.app import create_app
    from gradcast.serve.server import run_server

__all__ = ["create_app", "run_server"]
