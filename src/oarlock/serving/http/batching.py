"""Scores the requests that are waiting as one batch. A request is never held back to fill a batch."""

import asyncio
import collections
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.serving.http.monitoring import Metrics
from oarlock.serving.http.protocol import Columns
from oarlock.serving.version import Version

# Beyond this a larger batch is no faster a row, and its first request only waits longer.
_BATCH_ROWS = 1024


class Scored(NamedTuple):
    scores: NDArray[Any]
    model_id: str | None


class _Request(NamedTuple):
    columns: Columns
    rows: int
    top: int | None
    reply: "asyncio.Future[Scored]"


class Batcher:
    """Scores on a thread, so that the event loop goes on reading the requests of the next batch."""

    def __init__(self, current: Callable[[], Version], metrics: Metrics) -> None:
        self._current = current
        self._metrics = metrics
        self._waiting: collections.deque[_Request] = collections.deque()
        self._thread = ThreadPoolExecutor(1, "oarlock-scoring")
        self._draining: asyncio.Task[None] | None = None

    async def score(self, columns: Columns, rows: int, top: int | None) -> Scored:
        reply: asyncio.Future[Scored] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(columns, rows, top, reply))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await reply

    async def _drain(self) -> None:
        while self._waiting:
            requests = [self._waiting.popleft()]
            rows = requests[0].rows
            while self._waiting and rows + self._waiting[0].rows <= _BATCH_ROWS:
                requests.append(self._waiting.popleft())
                rows += requests[-1].rows
            outcomes = await asyncio.get_running_loop().run_in_executor(self._thread, self._score_all, requests)
            for request, outcome in zip(requests, outcomes, strict=True):
                if request.reply.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    request.reply.set_exception(outcome)
                else:
                    request.reply.set_result(outcome)

    def _score_all(self, requests: Sequence[_Request]) -> list[Scored | Exception]:
        version = self._current()  # Read once, so that a request sees one model.
        alike: dict[object, list[int]] = collections.defaultdict(list)
        for index, request in enumerate(requests):
            alike[request.top, _layout(request.columns)].append(index)
        outcomes: dict[int, Scored | Exception] = {}
        for indexes in alike.values():
            outcomes.update(zip(indexes, self._score(version, [requests[k] for k in indexes]), strict=True))
        return [outcomes[index] for index in range(len(requests))]

    def _score(self, version: Version, requests: Sequence[_Request]) -> list[Scored | Exception]:
        try:
            top = version.objective.top_count(requests[0].top)
            # Codes or dates in another spelling than in training show only in a request that is parsed by itself.
            if version.checks_columns and len(requests) > 1:
                for request in requests:
                    version.parse(request.columns, top)
            batch = version.parse(_joined([request.columns for request in requests]), top)
            scores = version.score(batch, top)
            self._metrics.count_batch(version, batch)
        except Exception as error:
            if len(requests) == 1:
                return [error]
            # Halving ends with the bad request alone, so its message counts its own rows and the others are served.
            half = len(requests) // 2
            return self._score(version, requests[:half]) + self._score(version, requests[half:])
        ends = itertools.accumulate(request.rows for request in requests)
        return [Scored(scores[end - each.rows : end], version.id) for each, end in zip(requests, ends, strict=True)]


def _layout(columns: Columns) -> object:
    """Equal for requests that can be joined without any value changing its type."""
    arrays = [(name, values.dtype, values.shape[1:]) for name, values in columns.items() if type(values) is np.ndarray]
    return frozenset(columns), frozenset(arrays)


def _joined(tables: Sequence[Columns]) -> Columns:
    if len(tables) == 1:
        return tables[0]
    joined: dict[str, Any] = {}
    for name, first in tables[0].items():
        parts = [table[name] for table in tables]
        joined[name] = list(itertools.chain.from_iterable(parts)) if type(first) is list else np.concatenate(parts)
    return joined
