"""A worker's requests to one shard's host."""

import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import TYPE_CHECKING

from oarlock.errors import PeerError
from oarlock.profiler import calls
from oarlock.profiler.record import record
from oarlock.table.remote.service import Service
from oarlock.transport import wire
from oarlock.transport.deadlines import Retry
from oarlock.transport.wire import Message, NotYet

if TYPE_CHECKING:
    from oarlock.transport.caller import Caller

# A method and its request.
Call = tuple[str, Message]
_BYTES = operator.attrgetter("nbytes")


class Link:
    """Requests take effect in the order they were sent. A thread of its own makes the calls."""

    def __init__(self, host: "Caller | Service", name: str, check: Callable[[], None]) -> None:
        self.host, self._name = host, name
        # The rows of each table on this shard, as of the last push.
        self.rows: dict[str, int] = {}
        # How many steps the slowest worker had pushed, as of the last reply that told.
        self.slowest = 0
        self._check = check
        self._handlers = host.handlers() if isinstance(host, Service) else None
        self._thread = ThreadPoolExecutor(1, "oarlock-link")
        self._failure: BaseException | None = None

    def send(self, parts: Sequence[Call]) -> Callable[[], list[Message]]:
        """Send these in one message. The result waits for their replies."""
        return self._thread.submit(self._exchange_unless_failed, parts).result

    def _exchange_unless_failed(self, parts: Sequence[Call]) -> list[Message]:
        # Nobody waits for a push, so its failure must stop everything sent after it.
        if self._failure is not None:
            raise self._failure
        try:
            return self._exchange(parts)
        except BaseException as error:
            if isinstance(error, PeerError) or any(method == "push" for method, _ in parts):
                self._failure = error
            raise

    def _exchange(self, parts: Sequence[Call]) -> list[Message]:
        start = perf_counter()
        if len(parts) <= 1 or self._handlers is not None:
            replies = [self._call(*part) for part in parts]
        else:
            named = [Message({**request.fields, "method": method}, request.arrays) for method, request in parts]
            replies = wire.unbundle(self._call("bundle", wire.bundle(named)))
        end, handled = perf_counter(), []
        for (method, request), reply in zip(parts, replies, strict=True):
            if record.on and "served" in reply.fields:
                moved = sum(map(_BYTES, request.arrays.values())) + sum(map(_BYTES, reply.arrays.values()))
                handled.append((method, moved, reply.fields["served"]))
            if method in ("push", "sizes"):
                self.slowest = reply.fields["slowest"]
                self.rows = {table: sizes[0] for table, sizes in reply.fields["sizes"].items()}
        if handled:
            calls.note(self._name, start, end, handled)
        return replies

    def _call(self, method: str, request: Message) -> Message:
        if not isinstance(self.host, Service):
            return self.host.call(method, request)
        assert self._handlers is not None
        retry = None
        while True:
            try:
                return self._handlers[method](request)
            except NotYet as reason:
                self._check()
                (retry := retry or Retry("this worker's own shard")).note(str(reason))
