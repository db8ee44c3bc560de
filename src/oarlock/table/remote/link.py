"""A worker's messages to one shard's host. Each is a batch of calls."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

from oarlock.errors import OarlockError, PeerError
from oarlock.profiler import calls
from oarlock.profiler.record import record
from oarlock.runtime import headroom
from oarlock.table.remote.service import Service
from oarlock.transport.caller import Caller
from oarlock.transport.wire import Message

# Waits for the replies to calls that were sent earlier.
Replies = Callable[[], Sequence[Message]]


@dataclasses.dataclass
class _Sent:
    """A batch's methods and sizes, when it began to leave and had left, and in the end its outcome."""

    methods: list[str]
    sizes: list[int]
    start: float
    left: float = 0.0
    outcome: Sequence[Message] | OarlockError = ()


class Link:
    """One batch is on its way at a time, so batches take effect in the order that they were sent.

    The caller's own thread writes and reads the socket, and works in between. Handing that to another thread
    would cost more than the message does.
    """

    def __init__(self, host: Caller | Service, name: str, sender: Mapping[str, object]) -> None:
        self.host = host
        self._name = name
        self._sender = sender
        self._lock = threading.RLock()
        self._unread: _Sent | None = None
        self._failure: OarlockError | None = None
        self.messages = 0
        # The rows of each table on this shard, as of the last push.
        self.rows: dict[str, int] = {}

    def send(self, batch: Sequence[Message]) -> Replies:
        """Send these calls in one message. The result waits for their replies."""
        with self._lock:
            self.confirm()
            self.messages += 1
            request = Message({**self._sender, "number": self.messages}, {}, batch)
            methods = [call.fields["method"] for call in batch]
            sent = _Sent(methods, [call.array_bytes() for call in batch], perf_counter())
            if isinstance(self.host, Service):
                self._finish(sent, self.host.serve_batch(request).parts, waited_from=None)
            else:
                self.host.send("batch", request)
                sent.left = perf_counter()
                self._unread = sent
        return functools.partial(self._wait, sent)

    def read_overdue(self, seconds: float) -> None:
        """Finish a batch that nobody has waited for in this time. Others may need it, and it may have been lost."""
        with self._lock:
            if self._unread is not None and perf_counter() - self._unread.left > seconds:
                self._read()

    def confirm(self) -> None:
        """Wait until the host has all that was sent."""
        with self._lock:
            self._read()
            if self._failure is not None:
                raise self._failure

    def note_sizes(self, replies: Sequence[Message]) -> None:
        for reply in replies:
            if "sizes" in reply.fields:
                self.rows = {table: sizes[0] for table, sizes in reply.fields["sizes"].items()}
                record.disk |= {f"{table} {self._name}": use for table, use in reply.fields["disk"].items()}
                for shortage in reply.fields["shortages"]:
                    headroom.report(f"on {self._name}, {shortage}")

    def _wait(self, sent: _Sent) -> Sequence[Message]:
        with self._lock:
            if self._unread is sent:
                self._read()
        if isinstance(sent.outcome, OarlockError):
            raise sent.outcome
        return sent.outcome

    def _read(self) -> None:
        if (sent := self._unread) is None:
            return
        assert isinstance(self.host, Caller)
        waited_from = perf_counter() if record.on and self.host.has_answered() else None
        try:
            self._finish(sent, self.host.receive().parts, waited_from)
        except OarlockError as error:
            sent.outcome = error
            # Nobody may ever wait for a push, so its failure must stop everything that is sent after it.
            if isinstance(error, PeerError) or "push" in sent.methods:
                self._failure = error
        self._unread = None

    def _finish(self, sent: _Sent, replies: Sequence[Message], waited_from: float | None) -> None:
        """`waited_from` is when we began to read a reply that was already there."""
        sent.outcome = replies
        self.note_sizes(replies)
        if record.on:
            end = perf_counter()
            handled = [
                (method, size + reply.array_bytes(), reply.fields["served"])
                for method, size, reply in zip(sent.methods, sent.sizes, replies, strict=True)
            ]
            most = end - sent.start if waited_from is None else sent.left - sent.start + end - waited_from
            calls.note(self._name, sent.start, end, handled, most_on_network=most)
