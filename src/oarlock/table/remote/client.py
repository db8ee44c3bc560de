"""A worker's way to the shards, whether they are in workers or on servers."""

import contextlib
import dataclasses
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from oarlock.errors import OarlockError, PeerError
from oarlock.table.remote.link import Link, Replies
from oarlock.table.remote.service import Service
from oarlock.table.remote.session import Session
from oarlock.table.remote.team import Team
from oarlock.transport.caller import Caller, Unreached
from oarlock.transport.wire import Message

_CHORE_SECONDS = 1.0


@dataclasses.dataclass
class _Batch:
    """Calls that go to one shard in one message."""

    calls: list[Message] = dataclasses.field(default_factory=list)
    replies: Replies = tuple


class Client:
    """One worker's part in one session. In lockstep a call sees every worker's pushes so far.

    With a `team`, a batch that holds a push goes by way of it, so every member must send one.
    """

    def __init__(
        self,
        hosts: Sequence[Caller | Service],
        *,
        session: str,
        worker: int = 0,
        workers: int = 1,
        lockstep: bool = True,
        team: Team | None = None,
    ) -> None:
        self._identity = {"session": session, "worker": worker}
        in_workers = any(isinstance(host, Service) for host in hosts)
        self._links = [
            Link(host, f"worker {index}'s shard" if in_workers else f"server {index}", self._sender(index))
            for index, host in enumerate(hosts)
        ]
        self.workers = workers
        self.lockstep = lockstep
        self.team = team
        self._lock = threading.RLock()
        self._batches: list[_Batch] | None = None
        self._pushes = 0
        self._closed = threading.Event()
        # The collector may run anywhere, even under our lock, so it only leaves keys here for a thread to send.
        self.dropped: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._do_chores, name="oarlock-chores", daemon=True).start()

    def __len__(self) -> int:
        return len(self._links)

    @property
    def messages(self) -> int:
        """How many batches this worker has sent."""
        return sum(link.messages for link in self._links)

    def rows(self, table: str) -> list[int]:
        """How many rows of a table each shard had when it last answered a push."""
        return [link.rows.get(table, 0) for link in self._links]

    def open(self, max_ahead: int | None = None, patience: float | None = None) -> list[int]:
        """Start the session on every host, and return their process ids. Only one worker calls this.

        The arguments are those of a `Pace`. The first host alone keeps it, since two could disagree on who is ahead.
        """
        terms = {**self._identity, "workers": self.workers, "lockstep": self.lockstep}
        pids = []
        for index, link in enumerate(self._links):
            request = Message(terms if index else {**terms, "max_ahead": max_ahead, "patience": patience})
            reply = link.host.open(request) if isinstance(link.host, Service) else link.host.call("open", request)
            pids.append(reply.fields["pid"])
        return pids

    def hold(self, on_loss: Callable[[OarlockError], None], on_leaving: Callable[[], None] = lambda: None) -> None:
        """Keep other jobs off the servers until `close`. Report one that has lost our tables, or is asked to stop."""

        def renew(caller: Caller) -> None:
            while not self._closed.wait(1):
                try:
                    with contextlib.suppress(Unreached):
                        if caller.attempt("renew", Message(self._identity), 2).fields["leaving"]:
                            on_leaving()
                except PeerError as error:
                    if not self._closed.is_set():
                        on_loss(error)
                    return

        for link in self._links:
            threading.Thread(target=renew, args=(link.host,), name="oarlock-lease", daemon=True).start()

    def leave(self) -> None:
        """End this worker's part. The session goes on."""
        self._closed.set()

    def close(self, *, succeeded: bool) -> None:
        """Free the servers for the next job or attempt. That is not worth waiting for a lost one."""
        self.leave()
        request = Message({**self._identity, "succeeded": succeeded})
        for link in self._links:
            with contextlib.suppress(OarlockError, Unreached):
                if isinstance(link.host, Service):
                    link.host.close(request)
                else:
                    link.host.attempt("close", request, 2)

    def send(self, method: str, requests: Sequence[Message | None]) -> Replies:
        """Send each shard its request, if it has one, without waiting."""
        with self.together():
            assert self._batches is not None
            order = {"method": method, "after": self._pushes}
            if method == "push" and self.lockstep:
                self._pushes += 1
            places = []
            for batch, request in zip(self._batches, requests, strict=True):
                if request is not None:
                    places.append((batch, len(batch.calls)))
                    batch.calls.append(Message({**request.fields, **order}, request.arrays, request.parts))
        return lambda: [batch.replies()[place] for batch, place in places]

    def ask_all(self, method: str, fields: Mapping[str, Any]) -> Sequence[Message]:
        return self.send(method, [Message(fields)] * len(self))()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """What is sent within this leaves at its end, in one message to each shard. Wait for no reply before then."""
        with self._lock:
            if self._batches is not None:
                yield
                return
            batches = [_Batch() for _ in self._links]
            self._batches = batches
            pushes = self._pushes
            try:
                yield
            finally:
                self._batches = None
                self._dispatch(batches, self.team if self._pushes > pushes else None)

    @contextlib.contextmanager
    def own_session(self, *, stepping: bool = False) -> Iterator[Session]:
        """That of the shard in this worker. With `stepping`, every worker applies a push to its own within this."""
        (service,) = (link.host for link in self._links if isinstance(link.host, Service))
        with service.lend(Message(self._identity)) as session:
            yield session
            session.progress += stepping
            self._pushes += stepping

    def finish_step(self) -> None:
        if self.team is not None:
            self.team.finish()

    def _sender(self, shard: int) -> Mapping[str, object]:
        """What every message to this shard says of where it comes from."""
        return self._identity

    def _dispatch(self, batches: Sequence[_Batch], team: Team | None) -> None:
        if team is not None:
            waits = team.start(self._links, [batch.calls for batch in batches])
        else:
            waits = [
                link.send(batch.calls) if batch.calls else tuple
                for link, batch in zip(self._links, batches, strict=True)
            ]
        for batch, wait in zip(batches, waits, strict=True):
            batch.replies = wait
            batch.calls = []

    def _read_overdue(self, seconds: float) -> None:
        for link in self._links:
            link.read_overdue(seconds)

    def _do_chores(self) -> None:
        while not self._closed.is_set():
            try:
                key = self.dropped.get(timeout=_CHORE_SECONDS)
            except queue.Empty:
                self._read_overdue(_CHORE_SECONDS)
                continue
            # The lock keeps this behind a batch that is being put together. A failure shows at the next call.
            with self._lock, contextlib.suppress(OarlockError):
                for link in [] if self._closed.is_set() else self._links:
                    link.send([Message({"method": "drop", "after": 0, "table": key})])()
