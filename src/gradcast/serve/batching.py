"""Score requests. Concurrent ones share a call to the model, whose overhead far exceeds the per-row cost."""

import asyncio
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from gradcast.errors import InputError
from gradcast.logs.chunk import summarize_error
from gradcast.native.types import Float64Array
from gradcast.scoring import predict_candidates, predict_dicts
from gradcast.serve.columns import has_nested_values
from gradcast.serve.reloader import LoadedModel, ModelReloader
from gradcast.serve.request import RankArguments, RequestRows

_LIST_SYNTAX = re.compile(r"[|\[{]")  # text that can make a reader take its whole column as multi-valued


class Scores(NamedTuple):
    probabilities: Float64Array
    version: int


type _PendingRequest = tuple[RequestRows, asyncio.Future[Scores]]


class RequestBatcher:
    """Batches the requests that one iteration of the event loop has read, so no request waits for another."""

    def __init__(self, reloader: ModelReloader) -> None:
        self.reloader = reloader
        self.pending: list[_PendingRequest] = []

    def score_request(self, rows: RequestRows) -> Scores:
        model = self.reloader.get_model()
        return _score_plain_rows(model, rows) or _score_rows(model, model.columns.select_cells(rows))

    def score_candidates(self, arguments: RankArguments) -> Scores:
        model = self.reloader.get_model()
        with _translate_type_errors():
            context, candidates, _ = arguments
            return Scores(
                predict_candidates(model.learner, context, candidates, model.columns.select_cells), model.version
            )

    def score_batched(self, rows: RequestRows) -> asyncio.Future[Scores]:
        """Give the same result or error as `score_request`."""
        loop = asyncio.get_running_loop()
        if not self.pending:
            loop.call_soon(self._flush_pending)
        future: asyncio.Future[Scores] = loop.create_future()
        self.pending.append((rows, future))
        return future

    def _flush_pending(self) -> None:
        requests, self.pending = [request for request in self.pending if not request[1].cancelled()], []
        with _forward_errors(requests):
            model = self.reloader.get_model()
            table_requests = []
            for batch in _group_by_keys(requests):
                if not _score_plain_batch(model, batch):
                    table_requests += [
                        item for item in batch if len(batch) == 1 or not _score_plain_batch(model, [item])
                    ]
            if table_requests:
                _score_table_requests(model, table_requests)


@contextmanager
def _forward_errors(requests: list[_PendingRequest]) -> Iterator[None]:
    """Give an exception to those of `requests` that have no result yet."""
    try:
        yield
    except Exception as error:
        for _, future in requests:
            if not future.done():
                future.set_exception(error)


def _group_by_keys(requests: list[_PendingRequest]) -> Iterable[list[_PendingRequest]]:
    """Group the requests by their columns, so that none has a required column only because another has it."""
    if len(requests) == 1:
        return [requests]
    batches: dict[Hashable, list[_PendingRequest]] = {}
    for request in requests:
        rows = request[0]
        batches.setdefault(tuple(rows[0]) if len(rows) == 1 else frozenset().union(*rows), []).append(request)
    return batches.values()


def _score_plain_batch(model: LoadedModel, batch: list[_PendingRequest]) -> bool:
    """Score the requests and return True, unless one of them needs a table or is invalid."""
    try:
        scores = _score_plain_rows(model, _concatenate_rows(batch))
    except InputError:
        return False
    if scores:
        _set_results(batch, scores)
    return scores is not None


def _score_table_requests(model: LoadedModel, requests: list[_PendingRequest]) -> None:
    shareable_requests = []
    for rows, future in requests:
        with _forward_errors([(rows, future)]):
            request = model.columns.select_cells(rows), future
            if _can_share_batch(model, request[0]):
                shareable_requests.append(request)
            else:
                _score_batch(model, [request])
    for batch in _group_by_keys(shareable_requests):
        _score_batch(model, batch)


def _concatenate_rows(batch: list[_PendingRequest]) -> RequestRows:
    return [row for rows, _ in batch for row in rows]


def _can_share_batch(model: LoadedModel, rows: RequestRows) -> bool:
    """Return whether the rows have only plain values, which cannot affect how another row's column is parsed."""
    if not rows or model.learner.settings.time_feature or has_nested_values(rows):
        return False
    kinds = model.columns.kinds
    strings = [cell for cell in chain.from_iterable(map(dict.items, rows)) if type(cell[1]) is str]
    ids = [value for key, value in strings if kinds.get(key) != "multi"]
    return all(kinds.get(key) in ("id", "multi") for key, _ in strings) and not _LIST_SYNTAX.search("".join(ids))


def _score_plain_rows(model: LoadedModel, rows: RequestRows) -> Scores | None:
    """Score the rows if they need no table. A served learner is never updated, so its lock is not needed."""
    probabilities = predict_dicts(model.learner, rows)
    return None if probabilities is None else Scores(probabilities, model.version)


def _score_rows(model: LoadedModel, rows: RequestRows) -> Scores:
    with _translate_type_errors():
        return Scores(model.learner.predict(rows) if rows else np.zeros(0), model.version)


@contextmanager
def _translate_type_errors() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.InvalidOperationError, pl.exceptions.SchemaError) as error:  # a cell of the wrong type
        raise InputError(f"the request: cannot be read ({summarize_error(error)})") from None


def _score_batch(model: LoadedModel, batch: list[_PendingRequest]) -> None:
    try:
        scores = _score_rows(model, _concatenate_rows(batch))
    except Exception as error:
        if len(batch) == 1:
            return batch[0][1].set_exception(error)
        for request in batch:  # retry singly, so that only the invalid request fails, with its own row numbers
            _score_batch(model, [request])
        return
    _set_results(batch, scores)


def _set_results(batch: list[_PendingRequest], scores: Scores) -> None:
    start = 0
    for rows, future in batch:
        future.set_result(Scores(scores.probabilities[start : start + len(rows)], scores.version))
        start += len(rows)
