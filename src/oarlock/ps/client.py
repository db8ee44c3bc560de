"""A worker's way to the shards, whether they are in its own process, in other workers or on servers."""

import contextlib
import itertools
import re
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import TYPE_CHECKING, Any

from oarlock.errors import OarlockError, PeerError
from oarlock.profiler import calls
from oarlock.profiler.record import record
from oarlock.ps.service import Service
from oarlock.ps.session import Session
from oarlock.rpc.net import Retry
from oarlock.rpc.wire import Message, NotYet

if TYPE_CHECKING:
    from oarlock.rpc.caller import Caller

# Waits for something that was started earlier.
Replies = Callable[[], list[Message]]


class _Link:
    """Requests to one shard's host. They take effect in the order they were sent."""

    def __init__(self, host: "Caller | Service", name: str, check: Callable[[], None], *, inline: bool) -> None:
        self.host, self._name = host, name
        # The rows of each table on this shard, as of the last push.
        self.rows: dict[str, int] = {}
        self._check = check
        self._handlers = host.handlers() if isinstance(host, Service) else None
        self._thread = None if inline else ThreadPoolExecutor(1, "oarlock-link")
        self.failure: BaseException | None = None

    def send(self, method: str, request: Message) -> Callable[[], Message]:
        if self._thread is None:
            reply = self.call(method, request)
            return lambda: reply
        sent: Future[Message] = self._thread.submit(self._call_unless_failed, method, request)
        return sent.result

    def _call_unless_failed(self, method: str, request: Message) -> Message:
        # Nobody waits for a push, so its failure must stop everything sent after it.
        if self.failure is not None:
            raise self.failure
        try:
            return self.call(method, request)
        except BaseException as error:
            if method == "push" or isinstance(error, PeerError):
                self.failure = error
            raise

    def call(self, method: str, request: Message) -> Message:
        start, reply = perf_counter(), self._call(method, request)
        if record.on and "served" in reply.fields:
            moved = sum(array.nbytes for message in (request, reply) for array in message.arrays.values())
            calls.note(self._name, method, start, perf_counter(), reply.fields["served"], moved)
        if method == "push":
            self.rows = {table: sizes[0] for table, sizes in reply.fields["sizes"].items()}
        return reply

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


class Client:
    """One worker's part in one session.

    In lockstep a request sees every worker's pushes so far. Otherwise `max_ahead`, if given, is how many
    steps this worker may be ahead of the slowest.
    """

    def __init__(
        self,
        hosts: Sequence["Caller | Service"],
        *,
        session: str,
        worker: int = 0,
        workers: int = 1,
        lockstep: bool = True,
        max_ahead: int | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.alone = workers == 1 and isinstance(hosts[0], Service)
        names = [f"worker {worker}" if isinstance(host, Service) else host.name for host in hosts]
        self._links = [
            _Link(host, re.sub(r"worker \d+", r"\g<0>'s shard", name), check, inline=self.alone)
            for host, name in zip(hosts, names, strict=True)
        ]
        self._identity = {"session": session, "worker": worker}
        self._terms = {"session": session, "workers": workers, "lockstep": lockstep}
        self.lockstep = lockstep
        self._max_ahead = max_ahead
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._steps = 0
        self._closed = threading.Event()
        self.messages = 0

    @classmethod
    def private(cls) -> "Client":
        """A client with one shard of its own. It opens no socket."""
        client = cls([Service(private=True)], session=secrets.token_hex(8))
        client.open()
        return client

    def __len__(self) -> int:
        return len(self._links)

    def rows(self, table: str) -> list[int]:
        """How many rows of a table each shard had when it last answered a push."""
        return [link.rows.get(table, 0) for link in self._links]

    def open(self) -> list[int]:
        """Start the session on every host, and return their process ids. Only one worker calls this."""
        return [reply().fields["pid"] for reply in [link.send("open", Message(self._terms)) for link in self._links]]

    def hold(self, on_loss: Callable[[OarlockError], None]) -> None:
        """Keep other jobs off the servers, and report a server that has lost our tables, until `close`."""

        def renew(caller: "Caller") -> None:
            while not self._closed.wait(1):
                try:
                    _try_once(caller, "renew", Message(self._identity))
                except PeerError as error:
                    if not self._closed.is_set():
                        on_loss(error)
                    return

        for caller in self._callers():
            threading.Thread(target=renew, args=(caller.twin(),), name="oarlock-lease", daemon=True).start()

    def close(self, *, succeeded: bool) -> None:
        """Free the servers for the next job or attempt."""
        self._closed.set()
        request = Message({**self._identity, "succeeded": succeeded})
        for host in [link.host for link in self._links]:
            with contextlib.suppress(OarlockError):
                if isinstance(host, Service):
                    host.handlers()["close"](request)
                else:
                    _try_once(host.twin(), "close", request)

    def _callers(self) -> list["Caller"]:
        return [link.host for link in self._links if not isinstance(link.host, Service)]

    def send(self, method: str, requests: Sequence[Message | None], steps: int = 0) -> Replies:
        """Send each shard its request, if it has one, without waiting. A push says how many `steps` it covers."""
        with self._lock:
            order: dict[str, Any] = {**self._identity, "after": self._after(steps), "steps": steps}
            if method in Session.WRITES:
                order["number"] = next(self._numbers)
            self._steps += steps
            waits = [
                link.send(method, Message({**request.fields, **order}, request.arrays))
                for link, request in zip(self._links, requests, strict=True)
                if request is not None
            ]
            self.messages += len(waits)
        return lambda: [wait() for wait in waits]

    def _after(self, steps: int) -> int:
        """How many steps every worker must have pushed before this request may run."""
        if self.lockstep:
            return self._steps
        return self._steps + steps - self._max_ahead if steps and self._max_ahead is not None else 0

    def ask_all(self, method: str, fields: Mapping[str, Any]) -> list[Message]:
        return self.send(method, [Message(fields)] * len(self))()


def _try_once(caller: "Caller", method: str, request: Message) -> None:
    from oarlock.rpc.caller import Unreached

    with contextlib.suppress(Unreached):
        caller.attempt(method, request, 2)
