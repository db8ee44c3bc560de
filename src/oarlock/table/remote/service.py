"""Who may use a server, and in what order their calls take effect."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Iterator, Sequence

from oarlock.errors import PeerError
from oarlock.table.remote.pace import Pace
from oarlock.table.remote.session import Session
from oarlock.transport.wire import MAX_BYTES, BadMessage, Handler, Message, NotYet

# A job's first worker renews its claim every second. A claim this old may be taken over.
LEASE_SECONDS = 5.0
# A call that must wait is told so after this long, and is then sent again.
_WAIT_SECONDS = 1.0
_MAX_WORKERS = 1 << 16
IN_USE = "another job is using it; stop that job, or give this one servers of its own"

# A worker, and which of its links it is using.
Sender = tuple[int, int]


@dataclasses.dataclass
class Batch:
    """A sender's latest batch, with the replies to the calls that have run, by their places."""

    number: int
    # For the profiler: when the next call came, and when it had its turn.
    came: float
    turn: float
    replies: dict[int, Message] = dataclasses.field(default_factory=dict)
    # With replicas: the backup has been sent the changes before this place.
    passed_on: int = 0


class Service:
    """Serves one job at a time.

    Each attempt at a job has a session name, and opening one discards the tables of the one before. So
    a request from an earlier attempt, or to a server that has restarted, is refused rather than trained on.

    Attributes:
        leaving: Whether the server has been asked to stop. The job hears of it when it renews its claim.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._name: str | None = None
        self._session: Session | None = None
        self._batches: dict[Sender, Batch] = {}
        self._renewed = -LEASE_SECONDS
        self._notice: str | None = None
        self.job_ended = threading.Event()
        self.leaving = False

    def handlers(self) -> dict[str, Handler]:
        return {
            "open": self.open,
            "renew": self._renew,
            "close": self.close,
            "notice": self._on_notice,
            "batch": self.serve_batch,
        }

    @property
    def in_use(self) -> bool:
        return time.monotonic() - self._renewed < LEASE_SECONDS

    def open(self, request: Message) -> Message:
        name = request.field("session", str)
        session = Session(*terms_of(request))
        with self._changed:
            if name != self._name:
                if not self._changed.wait_for(lambda: not self.in_use, 0.5):
                    raise NotYet(IN_USE)
                self._replace(name, session)
            self._renewed = time.monotonic()
        return Message({"pid": os.getpid()})

    def close(self, request: Message) -> Message:
        succeeded = request.field("succeeded", bool)
        with self._changed:
            self._session_of(request)
            self.discard()
        if succeeded:
            self.job_ended.set()
        return Message()

    def discard(self) -> None:
        """Free the tables, and the server for another job."""
        with self._changed:
            self._renewed = -LEASE_SECONDS
            self._replace(None, None)

    @contextlib.contextmanager
    def lend(self, request: Message) -> Iterator[Session]:
        """The session, for this process's own use. No call runs meanwhile."""
        with self._changed:
            yield self._session_of(request)
            self._changed.notify_all()

    def serve_batch(self, request: Message) -> Message:
        """Run its calls in order, each once. A batch that comes again goes on from where it had got to."""
        came = time.perf_counter()
        with self._changed:
            session = self._session_of(request)
            sender = (
                request.number("worker", session.workers),
                request.number("lane", 2) if "lane" in request.fields else 0,
            )
            batch = self._batch(sender, request.field("number", int), came)
            deadline = time.monotonic() + _WAIT_SECONDS
            for place, call in enumerate(request.parts):
                while place not in batch.replies:
                    if awaited := session.awaited(sender[0], call):
                        self._batches[sender] = batch
                        if not self._changed.wait(deadline - time.monotonic()):
                            raise NotYet(f"it has no gradients yet from {', '.join(f'worker {k}' for k in awaited)}")
                        if self._session_of(request) is not session:
                            raise NotYet("it has begun to hold another copy of the shard")
                    else:
                        self._run(session, sender, batch, place, request.parts[place:])
            return Message(parts=[batch.replies[place] for place in range(len(request.parts))])

    def _batch(self, sender: Sender, number: int, came: float) -> Batch:
        batch = self._batches.get(sender)
        if batch is None or batch.number < number:
            return Batch(number, came, time.perf_counter())
        if batch.number > number:
            raise BadMessage("a later batch has overtaken this one")
        return batch

    def _run(self, session: Session, sender: Sender, batch: Batch, place: int, calls: Sequence[Message]) -> None:
        """Run the first of `calls`, which are the batch's from `place` on."""
        ready = time.perf_counter()
        progress = session.progress
        reply = session.run(sender[0], calls[0])
        if sum(each.array_bytes() for each in (*batch.replies.values(), reply)) > MAX_BYTES:
            raise BadMessage("the reply would be over 1 GiB; use smaller batches or more servers")
        done = time.perf_counter()
        served = [batch.came, batch.turn, ready, done]
        batch.replies[place] = Message({**reply.fields, "served": served}, reply.arrays, reply.parts)
        batch.came = done
        batch.turn = done
        self._batches[sender] = batch
        if session.progress != progress:
            self._changed.notify_all()

    def _replace(self, name: str | None, session: Session | None) -> None:
        self._name = name
        self._session = session
        self._batches = {}
        self._changed.notify_all()

    def _renew(self, request: Message) -> Message:
        # No lock: a long eviction must not make a live job look dead.
        self._session_of(request)
        self._renewed = time.monotonic()
        return Message({"leaving": self.leaving})

    def _on_notice(self, request: Message) -> Message:
        """Hold worker 0's address for workers that know only the servers."""
        if "address" in request.fields:
            self._notice = request.field("address", str)
        return Message({"address": self._notice, "in_use": self.in_use})

    def _session_of(self, request: Message) -> Session:
        session = self._session
        if request.field("session", str) != self._name or session is None:
            cause = "it has restarted and lost them" if self._name is None else "another job has taken it over"
            raise PeerError(f"it does not hold this job's tables: {cause}. Restart the job to load the last checkpoint")
        return session


def terms_of(request: Message) -> tuple[int, bool, Pace]:
    """What a request to open a session says of the job."""
    workers = request.number("workers", _MAX_WORKERS)
    max_ahead = None if request.fields.get("max_ahead") is None else request.number("max_ahead", 2**64)
    patience = None if request.fields.get("patience") is None else request.field("patience", float)
    return workers, request.field("lockstep", bool), Pace(workers, max_ahead, patience)
