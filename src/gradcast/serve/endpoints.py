"""POST /predict and /rank as plain ASGI apps: FastAPI's routing would cost several times as much as scoring a row."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import HTTPException, Response
from pydantic_core import to_json
from starlette.types import ASGIApp, Receive, Scope, Send

from gradcast.errors import InputError
from gradcast.scoring import Ranking
from gradcast.serve.batching import RequestBatcher, Scores
from gradcast.serve.metrics import EndpointMetrics, ServerMetrics
from gradcast.serve.request import parse_rank_arguments, parse_rows, read_body

_MAX_INLINE_BYTES = 256 << 10  # a body up to this size is scored on the event loop: a thread hand-off costs more


class ScoringEndpoint(Response):
    """Reads a request, and sends its JSON response. It is a `Response`, so that a FastAPI route can return it."""

    def __init__(
        self, handle_body: Callable[[bytes], Awaitable[dict[str, Any]]], metrics: EndpointMetrics, max_bytes: int
    ) -> None:
        super().__init__()
        self._handle_body = handle_body
        self._metrics = metrics
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        status = 500
        try:
            body = to_json(await self._handle_body(await read_body(scope, receive, self._max_bytes)))
            status = 200
        except InputError as error:
            status, body = 422, to_json({"detail": str(error)})
        except HTTPException as error:
            status, body = error.status_code, to_json({"detail": error.detail})
        finally:
            self._metrics.record_request(status, time.perf_counter() - start_time)
        headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})


class RouterBypass:
    """The innermost middleware: it passes a POST with one of these exact paths straight to its endpoint."""

    def __init__(self, app: ASGIApp, endpoints: Mapping[str, ASGIApp]) -> None:
        self._app = app
        self._endpoints = endpoints

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = self._endpoints.get(scope["path"]) if scope.get("method") == "POST" else None
        await (endpoint or self._app)(scope, receive, send)


class BodyHandlers:
    """Turn a request's body into its response's JSON object."""

    def __init__(self, batcher: RequestBatcher, metrics: ServerMetrics, max_rows: int) -> None:
        self._batcher = batcher
        self._metrics = metrics
        self._max_rows = max_rows
        self._executor = ThreadPoolExecutor(1)  # one large request at a time: more would contend for the GIL and memory

    async def predict_rows(self, body: bytes) -> dict[str, Any]:
        if len(body) <= _MAX_INLINE_BYTES:
            scores = await self._batcher.score_batched(parse_rows(body, self._max_rows))
        else:
            scores = await asyncio.wrap_future(self._executor.submit(self._score_rows, body))
        probabilities = scores.probabilities.tolist()
        self._metrics.record_predictions(len(probabilities), sum(probabilities))
        return {"p": probabilities, "version": scores.version}

    async def rank_candidates(self, body: bytes) -> dict[str, Any]:
        if len(body) <= _MAX_INLINE_BYTES:
            scores, top_k = self._score_candidates(body)
        else:
            scores, top_k = await asyncio.wrap_future(self._executor.submit(self._score_candidates, body))
        self._metrics.record_predictions(len(scores.probabilities), float(scores.probabilities.sum()))
        ranking = Ranking.from_probabilities(scores.probabilities, top_k)
        return {"index": ranking.indices.tolist(), "p": ranking.probabilities.tolist(), "version": scores.version}

    def _score_rows(self, body: bytes) -> Scores:
        return self._batcher.score_request(parse_rows(body, self._max_rows))

    def _score_candidates(self, body: bytes) -> tuple[Scores, int | None]:
        arguments = parse_rank_arguments(body, self._max_rows)
        return self._batcher.score_candidates(arguments), arguments.top_k
