"""The app inside a user's own ASGI stack."""

import asyncio
import json

import pytest
from fastapi import FastAPI, Response

import gradcast
from gradcast.serve import create_app


@pytest.fixture
def app(tmp_path):
    rows = [{"user": i % 7, "label": i % 3 == 0} for i in range(99)]
    gradcast.Learner(label="label", period="file", model="fm", policy="iu", lr=0.3).update(rows).save(
        tmp_path / "model"
    )
    return create_app(tmp_path / "model")


def post_row(app, path):
    messages = []

    async def receive():
        return {"type": "http.request", "body": b'{"rows": [{"user": 2}]}'}

    async def send(message):
        messages.append(message)

    asyncio.run(
        app({"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}, receive, send)
    )
    return messages[0]["status"], messages[1]["body"]


def test_app_scores_under_a_path_prefix(app):
    parent = FastAPI()
    parent.mount("/model", app)
    status, body = post_row(parent, "/model/predict")
    assert (status, json.loads(body)["version"]) == (200, 1)
    assert post_row(app, "/predict") == (status, body)


def test_added_middleware_runs_before_scoring(app):
    app.add_middleware(lambda app: Response(status_code=401))
    assert post_row(app, "/predict")[0] == 401
