"""Read and parse a request body. Invalid input raises an HTTPException that names the cause."""

import codecs
from typing import Any, NamedTuple

from fastapi import HTTPException
from pydantic_core import from_json
from starlette.types import Receive, Scope

from gradcast.logs.chunk import format_value
from gradcast.scoring import check_top_k

type RequestRows = list[dict[str, Any]]
_EXPECTED_BODY = '{"rows": [{"column": value, …}, …]}'
_EXPECTED_RANK_BODY = '{"context": {"column": value, …}, "candidates": [{"column": value, …}, …], "top_k": 10}'
DEFAULT_TOP_K = 10


class RankArguments(NamedTuple):
    context: dict[str, Any]
    candidates: RequestRows | dict[str, list[Any]]
    top_k: int | None


async def read_body(scope: Scope, receive: Receive, max_bytes: int) -> bytes:
    """Return the body. At most `max_bytes` plus one chunk is buffered, whatever the headers claim."""
    headers = dict(reversed(scope["headers"]))  # the first value of a repeated header counts
    if headers.get(b"content-encoding", b"identity") != b"identity":
        raise HTTPException(415, "the body is compressed; send plain JSON")
    body = bytearray()
    is_within_limit = int(headers.get(b"content-length", 0)) <= max_bytes
    while is_within_limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "the client disconnected before the end of the body")
        body += message.get("body", b"")
        is_within_limit = len(body) <= max_bytes
        if is_within_limit and not message.get("more_body"):
            return bytes(body)
    raise HTTPException(413, f"the body is over {max_bytes:,} bytes; send fewer rows, or raise --max-bytes")


def parse_rows(body: bytes, max_rows: int) -> RequestRows:
    payload = _parse_json(body, _EXPECTED_BODY)
    rows = payload.get("rows")
    if not isinstance(rows, list):
        raise HTTPException(422, f'the body has no list "rows"; expected {_EXPECTED_BODY}')
    _check_keys(payload, ("rows",))
    _check_rows(rows, "row", max_rows, _EXPECTED_BODY)
    return rows


def parse_rank_arguments(body: bytes, max_rows: int) -> RankArguments:
    payload = _parse_json(body, _EXPECTED_RANK_BODY)
    context, candidates = payload.get("context", {}), payload.get("candidates")
    if not isinstance(candidates, list | dict):
        raise HTTPException(422, f'the body has no list or object "candidates"; expected {_EXPECTED_RANK_BODY}')
    if not isinstance(context, dict):
        raise HTTPException(422, f'"context" is {format_value(context)}, not an object; expected {_EXPECTED_RANK_BODY}')
    _check_keys(payload, RankArguments._fields)
    check_top_k(top_k := payload.get("top_k", DEFAULT_TOP_K))
    if isinstance(candidates, list):
        _check_rows(candidates, "candidate", max_rows, _EXPECTED_RANK_BODY)
    else:
        lengths = (len(values) for values in candidates.values() if isinstance(values, list))
        _check_row_count(max(lengths, default=0), "candidate", max_rows)
    return RankArguments(context, candidates, top_k)


def _parse_json(body: bytes, expected_body: str) -> dict[str, Any]:
    """Return the body's object, or an empty one if it is another JSON value."""
    try:
        payload = from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise HTTPException(400, f"the body is not JSON in UTF-8 ({error}); expected {expected_body}") from None
    return payload if isinstance(payload, dict) else {}


def _check_keys(payload: dict[str, Any], known_keys: tuple[str, ...]) -> None:
    if unknown_keys := [key for key in payload if key not in known_keys]:
        expected = ", ".join(map(format_value, known_keys))
        raise HTTPException(
            422, f"the body has the unknown key {format_value(unknown_keys[0])}; expected only {expected}"
        )


def _check_row_count(row_count: int, noun: str, max_rows: int) -> None:
    if row_count > max_rows:
        raise HTTPException(
            413, f"{row_count:,} {noun}s exceed the limit of {max_rows:,}; send fewer or raise --max-rows"
        )


def _check_rows(rows: list[Any], noun: str, max_rows: int, expected_body: str) -> None:
    _check_row_count(len(rows), noun, max_rows)
    for row_number, row in enumerate(rows, 1):
        if type(row) is not dict:
            message = f"{noun} {row_number:,} is {format_value(row)}, not an object; expected {expected_body}"
            raise HTTPException(422, message)
