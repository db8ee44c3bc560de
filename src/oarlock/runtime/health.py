"""The other workers: connecting to them, waiting for them, and finding out why they do not come."""

import contextlib
import functools
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from oarlock import errors
from oarlock.errors import OarlockError, PeerError
from oarlock.log import logger
from oarlock.runtime import rendezvous
from oarlock.runtime.background import on_own_thread
from oarlock.runtime.environment import Cluster
from oarlock.runtime.torch_groups import TorchGroups
from oarlock.transport import deadlines, storage
from oarlock.transport.caller import Caller, Refused, Unreached
from oarlock.transport.listener import Listener
from oarlock.transport.wire import Handler, Message, NotYet, printable

_PROBE_SECONDS = 2.0
_IDLE = "a worker is waiting for data"


class Peers:
    """Each worker listens on a port of its own, where the others ask how it is or tell it to stop."""

    def __init__(self, me: Cluster, terms: object) -> None:
        self.index = me.index
        self.size = me.workers
        self.listener: Listener = rendezvous.listen(me)
        self._rendezvous = rendezvous.Rendezvous(me, self.listener, terms, self._on_restart)
        self._callers: dict[int, Caller] = {}
        self.failure: OarlockError | None = None
        self.groups = TorchGroups(self)
        self.is_in_stages = False
        # What the last collective was for, whether it was a roll call, and its number.
        self._doing = ("", False, 0)
        # Collectives begun. A worker whose count is behind is the one that the others wait for.
        self.begun = 0
        # The final counts of the workers whose scripts have ended.
        self._finished: dict[int, int] = {}
        # True while this worker waits for data. The others then wait for it without a deadline.
        self.idle = False
        self.listener.add({"status": self._on_status, "abort": self._on_abort, "finished": self._on_finished})

    def connect(self, handlers: dict[str, Handler]) -> rendezvous.Roster:
        """Meet the others and set up torch.distributed."""
        self.listener.add(handlers)
        self.listener.start()
        self.roster, store = self._rendezvous.attend()
        members = self.roster.members
        self._callers = {
            index: Caller(f"worker {index}", member.address, self.check)
            for index, member in enumerate(members)
            if index != self.index
        }
        threading.Thread(target=self._watch, name="oarlock-watch", daemon=True).start()
        self.groups.connect(store, functools.partial(self.ask, self._callers))
        return self.roster

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    def abort(self, error: BaseException) -> None:
        if self.failure is not None:
            return
        kind = type(error).__name__
        message = str(error)
        if not isinstance(error, OarlockError):
            message = f"worker {self.index} failed with {kind}: {error}"
            if isinstance(error, Exception) and not (isinstance(error, OSError) and storage.is_transient(error)):
                kind = "PeerScriptError"  # A restart would not cure it.
        self.failure = errors.from_name(kind, message)
        notice = Message({"kind": kind, "message": printable(message), "session": self._session})
        self.ask(self._callers, "abort", notice)

    def finish(self, *, stay: bool) -> None:
        """Say that this worker's script has ended. With `stay`, wait for the others, who may need its shard."""
        self._finished[self.index] = self.begun
        notice = Message({"index": self.index, "begun": self.begun, "session": self._session})
        retry = deadlines.Retry("the other workers to finish")
        for caller in self._callers.values():
            _attempt(caller, "finished", notice)
        with contextlib.suppress(PeerError):
            while stay and self.failure is None and (waiting := self._callers.keys() - self._finished.keys()):
                if self._is_dead(_attempt(self._callers[min(waiting)], "status", Message())):
                    self._finished[min(waiting)] = 0
                else:
                    retry.back_off(f"worker {min(waiting)} is still running")

    def has_finished(self, index: int) -> bool:
        return index in self._finished

    def close(self) -> None:
        self.groups.close()
        self.listener.stop()

    def begin(self, what: str, *, roll_call: bool) -> None:
        """Count a collective that this worker enters, so that the others can tell who is behind."""
        self.check()
        if not self.is_in_stages:
            self.begun += 1
            self._doing = (what, roll_call, self.begun)

    @contextlib.contextmanager
    def in_stages(self, what: str, *, roll_call: bool = False) -> Iterator[None]:
        """Count a collective once, though workers go through different stages of it.

        Within this, `groups.run` is for the first workers of the hosts.
        """
        self.begin(what, roll_call=roll_call)
        self.is_in_stages = True
        try:
            yield
        finally:
            self.is_in_stages = False

    def disagree(self, index: int, theirs: str) -> None:
        """Fail the job, because worker `index` is in another collective than this one."""
        where = f"worker {self.index} is in {self._doing[0]} while worker {index} is in {theirs}"
        self.abort(errors.ConfigError(f"{where}. Every worker must make these calls, in the same order"))
        self.check()

    def explain(self, error: BaseException) -> BaseException:
        """Turn a failure inside one of torch's own collectives into an error that names the cause."""
        if not isinstance(error, RuntimeError) or not re.search(r"gloo/|NCCL (error|comm)", str(error)):
            return error
        time.sleep(0.2)  # A worker that failed is telling us why.
        if self.failure is None:
            cause = self._diagnose()[0] or "all workers answer, so they may have called different collectives"
            self.abort(PeerError(f"worker {self.index} gave up on a collective of torch's: {cause} ({error})"))
        return self.failure or error

    def wait_until(self, done: Callable[[], bool], what: str, missing: Callable[[], list[int]] = list) -> None:
        """Call `done`, which waits briefly, until it is true, a worker is found missing, or the deadline passes.

        The deadline does not run while all who are missing say that they are waiting for data. `missing` gives
        the workers that are waited for, where the caller knows them.
        """
        start = time.monotonic()
        next_look = 2.0
        next_log = 10.0
        was_idle = False
        while True:
            try:
                if done():
                    return
            except RuntimeError as error:
                time.sleep(0.2)  # A worker that failed is telling us why.
                self._fail(what, self._diagnose()[0] or f"a connection between workers broke ({error})")
            self.check()
            if (waited := time.monotonic() - start) < min(next_look, limit := deadlines.timeout()):
                continue
            cause, certain = self._diagnose()
            if certain and not done():
                self._fail(what, cause)
            if cause == _IDLE:
                start = time.monotonic()
                next_look = 2.0
                next_log = 10.0
                was_idle = True
                continue
            if was_idle:  # Its data may have come only just now.
                start = time.monotonic()
                was_idle = False
                continue
            cause = cause or "; ".join(f"{self._callers[index].whom} is alive but busy" for index in missing())
            cause = cause or "all workers answer, so Gloo's own connections may be blocked; run `oarlock doctor`"
            if waited >= limit:
                self._fail(f"{what} after {limit:g} s (OARLOCK_TIMEOUT)", cause)
            if waited >= next_log:
                logger.warning("worker %d is waiting in %s, %.0f of %g s: %s", self.index, what, waited, limit, cause)
                next_log = waited + min(waited, 30)
            next_look = waited + min(waited, 10)

    def ask(self, whom: Iterable[int], method: str, request: Message) -> dict[int, Message | Exception]:
        """Make one attempt to call each of these workers, all at once."""
        asked = {index: on_own_thread(_attempt, self._callers[index], method, request) for index in whom}
        return {index: answer.result() for index, answer in asked.items()}

    def tell(self, index: int, method: str, request: Message) -> None:
        """Make one attempt to call a worker, on this thread."""
        _attempt(self._callers[index], method, request)

    def caller(self, index: int) -> Caller:
        return self._callers[index]

    @property
    def _session(self) -> str | None:
        return self.roster.session if self._callers else None

    def _fail(self, what: str, cause: str) -> None:
        self.abort(PeerError(f"worker {self.index} gave up on {what}: {cause}"))
        self.check()

    def _diagnose(self) -> tuple[str, bool]:
        """Say who holds us up, and whether it is certain that they will never come."""
        lost = []
        late = []
        idle = False
        for index, answer in self.ask(self._callers, "status", Message()).items():
            whom = self._callers[index].whom
            if index in self._finished:
                if self._finished[index] < self.begun:
                    lost.append(f"{whom} ended its script without this call, which every worker must make")
            elif self._is_dead(answer):
                lost.append(f"{whom} has died")
            elif not isinstance(answer, Message):
                late.append(f"{whom}: {answer}")
            elif answer.fields["begun"] < self.begun and answer.fields["idle"]:
                idle = True
            elif answer.fields["begun"] < self.begun:
                late.append(f"{whom} is alive but has not got there")
            elif answer.fields["doing"][1:] == [not self._doing[1], self.begun]:  # Only one of us is in a roll call.
                self.disagree(index, answer.fields["doing"][0])
        if idle and not lost and not late:
            return _IDLE, False
        return "; ".join(lost or late), bool(lost)

    def _is_dead(self, answer: Message | Exception) -> bool:
        if isinstance(answer, Message):  # Its successor may answer on the same port.
            return answer.fields["life"] not in [member.life for member in self.roster.members]
        return isinstance(answer, Refused)

    def _watch(self) -> None:
        """Notice a death between collectives, which in the async modes are far apart. Each watches the next."""
        caller = self._callers[index := (self.index + 1) % self.size]
        while True:
            time.sleep(1)
            dead = self._is_dead(_attempt(caller, "status", Message()))
            if self.failure is not None or self.index in self._finished or index in self._finished:
                return
            if dead:
                self.abort(PeerError(f"{caller.whom} has died"))

    def _on_restart(self, index: int) -> None:
        # It may only be a stray second job, so the worker that we know is asked before it is given up.
        if self._callers and not isinstance(self.ask([index], "status", Message())[index], Message):
            self.abort(PeerError(f"{self._callers[index].whom} has died, and its successor is waiting to join"))

    def _on_status(self, _: Message) -> Message:
        life = self._rendezvous.member.life
        return Message({"life": life, "begun": self.begun, "doing": self._doing, "idle": self.idle})

    def _on_finished(self, request: Message) -> Message:
        if request.fields.get("session") == self._session:
            self._finished[request.number("index", self.size)] = request.field("begun", int)
        return Message()

    def _on_abort(self, request: Message) -> Message:
        if self.failure is None and request.fields.get("session") == self._session:
            self.failure = errors.from_name(request.field("kind", str), request.field("message", str))
        return Message()


def _attempt(caller: Caller, method: str, request: Message) -> Message | Exception:
    try:
        return caller.attempt(method, request, _PROBE_SECONDS)
    except (Unreached, NotYet, OarlockError) as error:
        return error
