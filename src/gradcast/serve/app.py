"""The HTTP endpoints and their schemas."""

from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field

from gradcast.errors import InputError
from gradcast.serve.batching import RequestBatcher
from gradcast.serve.endpoints import BodyHandlers, RouterBypass, ScoringEndpoint
from gradcast.serve.metrics import ServerMetrics
from gradcast.serve.reloader import ModelReloader
from gradcast.serve.request import DEFAULT_TOP_K


class PredictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rows: list[dict[str, Any]] = Field(description="Raw values by column. /health lists the model's columns.")


class PredictResponse(BaseModel):
    p: list[float] = Field(description="Each row's probability of a positive label.")
    version: int = Field(description="The model version that scored all the rows.")


class RankRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    context: dict[str, Any] = Field({}, description="The raw values that all candidates share, by column.")
    candidates: list[dict[str, Any]] | dict[str, list[Any]] = Field(description="The other columns, by row or column.")
    top_k: int | None = Field(DEFAULT_TOP_K, ge=1, description="The most candidates to return, or null for all.")


class RankResponse(BaseModel):
    index: list[int] = Field(description="The best candidates' indices in the request, from 0, best first.")
    p: list[float] = Field(description="Their probabilities of a positive label.")
    version: int = Field(description="The model version that scored all the candidates.")


class ErrorResponse(BaseModel):
    detail: str


class HealthResponse(BaseModel):
    status: Literal["ok", "stale"] = Field(description="Stale if the directory's current version failed to load.")
    detail: str | None = Field(description="The load error, if stale.")
    version: int
    policy: str
    columns: dict[str, str] = Field(description="Each required column's kind: id, quantity, multi, vector or time.")
    optional_columns: dict[str, str] = Field({}, description="Columns that are used if present. Omitted if none.")


def _describe_endpoint(request_model: type[BaseModel], response_model: type[BaseModel]) -> dict[str, Any]:
    """An endpoint reads its body itself, because FastAPI would not bound its size and would copy the rows."""
    request_body = {"required": True, "content": {"application/json": {"schema": request_model.model_json_schema()}}}
    return {
        "response_model": response_model,
        "responses": {status: {"model": ErrorResponse} for status in (400, 413, 415, 422)},
        "openapi_extra": {"requestBody": request_body},
    }


def create_app(
    model_directory: str | Path,
    poll: float = 0.5,
    max_rows: int = 10_000,
    max_bytes: int = 10_000_000,
    model_version: int | None = None,
    **runtime_options: Any,
) -> FastAPI:
    """Create an ASGI app that serves a model directory's current version, and reloads it while its lifespan runs.

    A server may fork its workers after this call, as `gunicorn --preload` does.

    Args:
        model_directory: A directory written by `update`, `backtest` or `Learner.save`.
        poll: Seconds between checks for a new version.
        max_rows: Maximum rows per request.
        max_bytes: Maximum size of a request body.
        model_version: A version to serve instead, whatever is published or pruned later.
        **runtime_options: `threads`, `device` and `trust`.

    Returns:
        The FastAPI app, with POST /predict, POST /rank, GET /health and GET /metrics.

    Example:
        >>> import gradcast
        >>> from gradcast.serve import create_app
        >>> learner = gradcast.Learner(time="time", label="label", model="fm", policy="iu", lr=0.1)
        >>> _ = learner.update(gradcast.simulate(periods=4, rows=200)).save("model")
        >>> sorted(create_app("model").openapi()["paths"])
        ['/health', '/metrics', '/predict', '/rank']
    """
    if not 0.001 <= poll <= 86_400:
        raise InputError(f"--poll is {poll}; expected from 0.001 to 86400 seconds")
    metrics = ServerMetrics()
    reloader = ModelReloader(Path(model_directory), metrics, model_version, runtime_options)
    release = metadata.version("gradcast")
    app = FastAPI(title="gradcast", version=release, lifespan=lambda _: reloader.watch_directory(poll), redoc_url=None)
    app.state.reloader = reloader
    handlers = BodyHandlers(RequestBatcher(reloader), metrics, max_rows)
    endpoints = {
        "/predict": ScoringEndpoint(handlers.predict_rows, metrics.predict, max_bytes),
        "/rank": ScoringEndpoint(handlers.rank_candidates, metrics.rank, max_bytes),
    }
    app.add_middleware(RouterBypass, endpoints=endpoints)  # the routes below then serve only under a path prefix

    @app.post("/predict", **_describe_endpoint(PredictRequest, PredictResponse))
    async def predict() -> Response:
        """Score rows of raw column values."""
        return endpoints["/predict"]

    @app.post("/rank", **_describe_endpoint(RankRequest, RankResponse))
    async def rank() -> Response:
        """Return the best of the candidates that share a context."""
        return endpoints["/rank"]

    # `name` fixes the OpenAPI operation id, from which generated clients take their method names.
    @app.get("/health", name="health", response_model_exclude_defaults=True)
    async def get_health() -> HealthResponse:
        """Describe the served model. The HTTP status is 200 as long as predictions are available."""
        model = reloader.get_model()
        error = reloader.load_error
        columns, required_names = model.learner.encoder.schema.columns, model.columns.required_names
        kinds = {name: columns[name].usage if kind == "id" else kind for name, kind in model.columns.kinds.items()}
        return HealthResponse(
            status="ok" if error is None else "stale",
            detail=error,
            version=model.version,
            policy=model.learner.settings.policy,
            columns={name: kind for name, kind in kinds.items() if name in required_names},
            optional_columns={name: kind for name, kind in kinds.items() if name not in required_names},
        )

    @app.get("/metrics", name="prometheus", response_class=Response)
    async def get_metrics() -> Response:
        """Return the server's metrics in Prometheus text format."""
        return Response(generate_latest(metrics.collector), media_type=CONTENT_TYPE_LATEST)

    return app
