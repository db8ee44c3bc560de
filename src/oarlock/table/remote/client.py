"""A worker's way to the shards, whether they are in workers or on servers."""

import contextlib
import itertools
import queue
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from oarlock.errors import OarlockError, PeerError
from oarlock.table.remote.link import Call, Link
from oarlock.table.remote.service import Service
from oarlock.table.remote.session import Session
from oarlock.transport.wire import Message

if TYPE_CHECKING:
    from oarlock.transport.caller import Caller

# Waits for something that was started earlier.
Replies = Callable[[], list[Message]]


class _Parcel:
    """Calls that go to one shard in one message."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.replies: Replies = list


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
        names = [f"worker {worker}" if isinstance(host, Service) else host.name for host in hosts]
        self._links = [
            Link(host, re.sub(r"worker \d+", r"\g<0>'s shard", name), check)
            for host, name in zip(hosts, names, strict=True)
        ]
        self._identity = {"session": session, "worker": worker}
        self._terms = {"session": session, "workers": workers, "lockstep": lockstep}
        self.workers, self.lockstep = workers, lockstep
        self._max_ahead = max_ahead
        self._lock = threading.RLock()
        self._parcels: list[_Parcel] | None = None
        self._numbers = itertools.count()
        self._steps = 0
        self._closed = threading.Event()
        self.messages = 0
        # The collector may run anywhere, even under our lock, so it only leaves keys here for a thread to send.
        self.dropped: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._send_drops, name="oarlock-drops", daemon=True).start()

    def __len__(self) -> int:
        return len(self._links)

    def rows(self, table: str) -> list[int]:
        """How many rows of a table each shard had when it last answered a push."""
        return [link.rows.get(table, 0) for link in self._links]

    def _send_drops(self) -> None:
        while (key := self.dropped.get()) is not None:
            for link in self._links:
                # Links take no work once the script has ended.
                with contextlib.suppress(RuntimeError, OarlockError):
                    link.send([])()  # What this worker has sent for the table must arrive first.
                    _tell(link.host, "drop", Message({**self._identity, "after": 0, "table": key}))

    def lead(self) -> int:
        return self._steps - max(link.slowest for link in self._links)

    def open(self) -> list[int]:
        """Start the session on every host, and return their process ids. Only one worker calls this."""
        waits = [link.send([("open", Message(self._terms))]) for link in self._links]
        return [wait()[0].fields["pid"] for wait in waits]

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
        self.dropped.put(None)
        request = Message({**self._identity, "succeeded": succeeded})
        for host in [link.host for link in self._links]:
            with contextlib.suppress(OarlockError):
                _tell(host, "close", request)

    def _callers(self) -> list["Caller"]:
        return [link.host for link in self._links if not isinstance(link.host, Service)]

    def send(self, method: str, requests: Sequence[Message | None], steps: int = 0) -> Replies:
        """Send each shard its request, if it has one, without waiting. A push says how many `steps` it covers."""
        with self.together():
            assert self._parcels is not None
            order: dict[str, Any] = {**self._identity, "after": self._after(steps), "steps": steps}
            if method in Session.WRITES:
                order["number"] = next(self._numbers)
            self._steps += steps
            places = []
            for parcel, request in zip(self._parcels, requests, strict=True):
                if request is not None:
                    places.append((parcel, len(parcel.calls)))
                    parcel.calls.append((method, Message({**request.fields, **order}, request.arrays)))
        return lambda: [parcel.replies()[place] for parcel, place in places]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """What is sent within this leaves at its end, in one message to each shard. Wait for no reply before then.

        A message costs more than the work that it asks for. It may hold one write of each kind.
        """
        with self._lock:
            if self._parcels is not None:
                yield
                return
            self._parcels = parcels = [_Parcel() for _ in self._links]
            try:
                yield
            finally:
                self._parcels = None
                for link, parcel in zip(self._links, parcels, strict=True):
                    if parcel.calls:
                        parcel.replies, parcel.calls = link.send(parcel.calls), []
                        self.messages += 1

    def _after(self, steps: int) -> int:
        """How many steps every worker must have pushed before this request may run."""
        if self.lockstep:
            return self._steps
        return self._steps + steps - self._max_ahead if steps and self._max_ahead is not None else 0

    def ask_all(self, method: str, fields: Mapping[str, Any]) -> list[Message]:
        return self.send(method, [Message(fields)] * len(self))()


def _tell(host: "Caller | Service", method: str, request: Message) -> None:
    """Make a call that is not worth waiting for a lost server."""
    if isinstance(host, Service):
        host.handlers()[method](request)
    else:
        with contextlib.closing(host.twin()) as caller:
            _try_once(caller, method, request)


def _try_once(caller: "Caller", method: str, request: Message) -> None:
    from oarlock.transport.caller import Unreached

    with contextlib.suppress(Unreached):
        caller.attempt(method, request, 2)
