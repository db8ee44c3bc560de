"""Who may use a server, and in what order their requests take effect."""

import functools
import os
import threading
import time

from oarlock.errors import PeerError
from oarlock.table.remote.session import Session
from oarlock.transport.wire import MAX_BYTES, BadMessage, Handler, Message, NotYet, bundle, unbundle

# A job's first worker renews its claim every second. A claim this old may be taken over.
LEASE_SECONDS = 5.0
_MAX_WORKERS = 1 << 16


class Service:
    """Serves one job at a time.

    Each attempt at a job has a session name, and opening one discards the tables of the one before. So
    a request from an earlier attempt, or to a server that has restarted, is refused rather than trained on.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._name: str | None = None
        self._session = Session(0, lockstep=False)
        self._renewed = -LEASE_SECONDS
        # Each worker's last write of each kind: its number and its reply, for when it comes again.
        self._last: dict[tuple[int, str], tuple[int, Message]] = {}
        # For the profiler: when each request that has been told to come again first came, and had its turn.
        self._put_off: dict[tuple[int, str], tuple[float, float]] = {}
        self._notice: str | None = None
        self.job_ended = threading.Event()

    def handlers(self) -> dict[str, Handler]:
        own = {"open": self._open, "renew": self._renew, "close": self._close, "notice": self._on_notice}
        own["bundle"] = self._serve_bundle
        return own | {name: functools.partial(self._serve, name) for name in Session.READS + Session.WRITES}

    @property
    def in_use(self) -> bool:
        return time.monotonic() - self._renewed < LEASE_SECONDS

    def _open(self, request: Message) -> Message:
        name, workers = request.field("session", str), request.number("workers", _MAX_WORKERS)
        lockstep = request.field("lockstep", bool)
        with self._changed:
            if name != self._name:
                if not self._changed.wait_for(lambda: not self.in_use, 0.5):
                    raise NotYet("another job is using it; stop that job, or give this one servers of its own")
                self._name, self._session, self._last = name, Session(workers, lockstep), {}
                self._put_off = {}
            self._renewed = time.monotonic()
            self._changed.notify_all()
        return Message({"pid": os.getpid()})

    def _renew(self, request: Message) -> Message:
        # No lock: a long eviction must not make a live job look dead.
        self._check_session(request)
        self._renewed = time.monotonic()
        return Message()

    def _close(self, request: Message) -> Message:
        succeeded = request.field("succeeded", bool)
        with self._changed:
            self._check_session(request)
            self._name, self._session, self._last = None, Session(0, lockstep=False), {}
            self._renewed = -LEASE_SECONDS
            self._changed.notify_all()
        if succeeded:
            self.job_ended.set()
        return Message()

    def _on_notice(self, request: Message) -> Message:
        """Hold worker 0's address for workers that know only the servers."""
        if "address" in request.fields:
            self._notice = request.field("address", str)
        return Message({"address": self._notice, "in_use": self.in_use})

    def _check_session(self, request: Message) -> None:
        if request.field("session", str) != self._name:
            cause = "it has restarted and lost them" if self._name is None else "another job has taken it over"
            raise PeerError(f"it does not hold this job's tables: {cause}. Restart the job to load the last checkpoint")

    def _serve_bundle(self, request: Message) -> Message:
        """Serve its parts in order. If one must wait, all come again, and the writes among them are repeats."""
        parts = unbundle(request)
        methods = [part.field("method", str) for part in parts]
        if unknown := {*methods} - {*Session.READS, *Session.WRITES}:
            raise BadMessage(f"a bundle cannot hold {min(unknown)!r}")
        replies, size = [], 0
        for reply in map(self._serve, methods, parts):
            replies.append(reply)
            if (size := size + sum(array.nbytes for array in reply.arrays.values())) > MAX_BYTES:
                raise BadMessage("the reply would be over 1 GiB; use smaller batches or more servers")
        return bundle(replies)

    def _serve(self, method: str, request: Message) -> Message:
        """Run a request once every worker has pushed at least `after` steps."""
        after, came = request.field("after", int), time.perf_counter()
        with self._changed:
            turn = time.perf_counter()
            self._check_session(request)
            session = self._session
            worker = request.number("worker", len(session.pushed))
            came, turn = self._put_off.pop((worker, method), (came, turn))
            if min(session.pushed) < after:
                self._changed.wait_for(lambda: min(session.pushed) >= after or session is not self._session, 1)
                self._check_session(request)
                if late := [f"worker {index}" for index, count in enumerate(session.pushed) if count < after]:
                    self._put_off[worker, method] = came, turn
                    raise NotYet(f"it has no gradients yet from {', '.join(late)}")
            ready, reply = time.perf_counter(), self._run_once(method, request, worker)
        return Message({**reply.fields, "served": [came, turn, ready, time.perf_counter()]}, reply.arrays)

    def _run_once(self, method: str, request: Message, worker: int) -> Message:
        handler: Handler = getattr(self._session, method)
        if method in Session.READS:
            return handler(request)
        key, number = (worker, method), request.field("number", int)
        if key not in self._last or number > self._last[key][0]:
            self._last[key] = (number, handler(request))
            self._changed.notify_all()
        return self._last[key][1]
