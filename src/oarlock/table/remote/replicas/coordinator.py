"""Worker 0's watch over the servers. It alone decides which copy of a shard is the primary, and has a backup."""

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from oarlock.errors import OarlockError, PeerError
from oarlock.log import logger
from oarlock.table.remote.replicas.heartbeat import Heartbeat
from oarlock.transport import deadlines, net
from oarlock.transport.caller import Caller, Unreached
from oarlock.transport.wire import Message, NotYet

_ROUND_SECONDS = 0.5
_CALL_SECONDS = 2.0

State = Mapping[str, Any]


class Events(Protocol):
    """Called on the coordinator's threads."""

    def on_primary(self, shard: int, server: int, epoch: int) -> None:
        """Tell every worker that a shard has a new primary."""

    def on_server(self, server: int, pid: int) -> None: ...

    def on_failover(self, server: int, seconds: float) -> None: ...

    def on_leaving(self) -> None:
        """The only copy of a shard is on a server that has been asked to stop."""

    def on_loss(self, error: OarlockError) -> None: ...


def placement(addresses: Sequence[str]) -> list[tuple[int, int]]:
    """Each shard's two servers. Every server has two copies, and partners are on different hosts where that can be."""
    hosts = [net.split_address(address)[0] for address in addresses]
    by_host = sorted(range(len(hosts)), key=lambda server: hosts.index(hosts[server]))
    # In that order, a host's servers are side by side, so the largest host's count steps past any of them.
    stride = min(max(map(hosts.count, hosts)), len(hosts) // 2)
    partners = {server: by_host[(place + stride) % len(hosts)] for place, server in enumerate(by_host)}
    return [(server, partners[server]) for server in range(len(hosts))]


class _Server:
    def __init__(self, index: int, address: str) -> None:
        self.index = index
        self.caller = Caller(f"server {index}", address)
        self.heartbeat: Heartbeat | None = None
        # It has two copies, and its loss is one failover.
        self.reported = threading.Lock()

    @property
    def is_silent(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.is_lost


class Coordinator:
    """`terms` gives, for each shard, the fields of the request that opens its session."""

    def __init__(self, addresses: Sequence[str], terms: Sequence[Mapping[str, object]], events: Events) -> None:
        self._servers = [_Server(index, address) for index, address in enumerate(addresses)]
        self._pairs = [
            _Pair(self._servers[first], self._servers[second], its_terms, events)
            for (first, second), its_terms in zip(placement(addresses), terms, strict=True)
        ]

    @property
    def unprotected(self) -> int:
        """How many shards have only one whole copy."""
        return sum(not pair.is_protected for pair in self._pairs)

    def open(self) -> list[tuple[int, int]]:
        """Start the session, and return each shard's primary and epoch."""
        return [pair.open() for pair in self._pairs]

    def start(self) -> None:
        for server in self._servers:
            server.heartbeat = Heartbeat(server.caller, self._wake)
        for pair in self._pairs:
            threading.Thread(target=pair.watch, name="oarlock-coordinator", daemon=True).start()

    def close(self, *, succeeded: bool, keep: bool) -> None:
        """With `keep`, the tables stay for the job's next workers."""
        for pair in self._pairs:
            pair.closed.set()
        for pair in self._pairs:
            for server in (pair.primary, pair.other):
                pair.release(server, succeeded=succeeded, keep=keep)
        for server in self._servers:
            if server.heartbeat is not None:
                server.heartbeat.stop()

    def _wake(self) -> None:
        for pair in self._pairs:
            pair.woken.set()


class _Pair:
    """One shard's two servers."""

    def __init__(self, first: _Server, second: _Server, terms: Mapping[str, object], events: Events) -> None:
        self.primary = first
        self.other = second
        self.closed = threading.Event()
        self.woken = threading.Event()
        self._terms = terms
        self._events = events
        self._shard = int(str(terms["shard"]))
        self._epoch = 0
        # The epoch from which `other` has been following, unless the primary may have been told to go on without it.
        self._paired_since: int | None = None
        # The role that the primary has yet to confirm.
        self._owed: dict[str, object] | None = None
        self.is_protected = True

    def open(self) -> tuple[int, int]:
        """The copy with the latest changes becomes the primary. The other is its backup at once if it is equal."""
        answers = self._open_both()
        ages = {server: (answer["epoch"], answer["changes"]) for server, answer in answers.items()}
        if ages.get(self.other, (-1, 0)) > ages.get(self.primary, (-1, 0)):
            self._swap()
        self._epoch = ages[self.primary][0] + 1
        if ages.get(self.other) == ages[self.primary] and self._assign(self.other, self._role("backup")):
            self._paired_since = self._epoch
        self.is_protected = self._paired_since is not None
        backup = None if self._paired_since is None else self.other.caller.address
        self._direct(self._role("primary", backup=backup, fill=False))
        return self.primary.index, self._epoch

    def _open_both(self) -> dict[_Server, State]:
        answers: dict[_Server, State] = {}
        retries = {server: deadlines.Retry(server.caller.whom) for server in (self.primary, self.other)}
        patient_until = time.monotonic() + deadlines.silence()
        while True:
            for server in [server for server in retries if server not in answers]:
                try:
                    answers[server] = self._open_one(server)
                except (Unreached, NotYet) as cause:
                    retries[server].back_off(str(cause))
            has_tables = any(answer["epoch"] for answer in answers.values())
            if len(answers) == 2 or (has_tables and time.monotonic() > patient_until):
                return answers

    def _open_one(self, server: _Server) -> State:
        answer = server.caller.attempt("open", Message(self._terms), _CALL_SECONDS).fields
        self._events.on_server(server.index, answer["pid"])
        return answer

    def watch(self) -> None:
        while not self.closed.is_set():
            try:
                self._look()
            except OarlockError as error:
                if not self.closed.is_set():
                    self._events.on_loss(error)
                return
            self.woken.wait(_ROUND_SECONDS)
            self.woken.clear()

    def _look(self) -> None:
        began = time.monotonic()
        if self._owed is not None:
            self._direct(self._owed)
        primary = self._state(self.primary)
        other = self._state(self.other) if self._paired_since is not None else {}
        primary_is_fit = not self.primary.is_silent and "error" not in primary and not primary.get("leaving")
        other_is_fit = not self.other.is_silent and "error" not in other and not other.get("leaving")
        if self.closed.is_set():
            return
        if self._paired_since is not None and other_is_fit and other.get("is_whole"):
            self._note_protected()
            if not primary_is_fit:
                self._promote(began)
                return
        if "error" in primary and (self._paired_since is None or other):
            raise PeerError(f"both copies of shard {self._shard} are lost: {primary['error']}")
        if primary.get("leaving") and (self._paired_since is None or other or self.other.is_silent):
            self._events.on_leaving()
            return
        # With no word from the primary, it may be this worker that has been cut off.
        if "epoch" not in primary or self._owed is not None:
            return
        if self._paired_since is not None and (not other_is_fit or primary["lost_backup"]):
            self._go_on_alone(began)
        elif self._paired_since is None and primary_is_fit and not primary["is_resuming"]:
            self._refill()

    def _state(self, server: _Server) -> State:
        """Renew our claim. The result is empty if the server does not answer, as a busy one may not."""
        if server.is_silent:
            return {}
        try:
            return server.caller.attempt("renew", Message(self._terms), min(deadlines.silence(), 1.0)).fields
        except (Unreached, NotYet):
            return {}
        except PeerError as error:
            return {"error": str(error)}

    def _promote(self, began: float) -> None:
        self._epoch += 1
        if not self._assign(self.other, self._role("primary", since=self._paired_since)):
            return
        self._swap()
        self._owed = None
        self._events.on_primary(self._shard, self.primary.index, self._epoch)
        self._give_up_other(began)

    def _go_on_alone(self, began: float) -> None:
        self._epoch += 1
        self._direct(self._role("primary"))
        self._give_up_other(began)

    def _give_up_other(self, began: float) -> None:
        self._paired_since = None
        lost = self.other
        if self.is_protected and lost.reported.acquire(blocking=False):
            since = lost.heartbeat.last_before_loss if lost.heartbeat is not None and lost.is_silent else began
            self._events.on_failover(lost.index, time.monotonic() - since)
        self.is_protected = False
        self.release(lost, succeeded=False, keep=False)

    def _refill(self) -> None:
        if self.other.is_silent:
            return
        try:
            answer = self._open_one(self.other)
        except (Unreached, NotYet, OarlockError):
            return
        # It may have been ahead under earlier workers, and would take its own epoch for a role that it has already.
        self._epoch = max(self._epoch, answer["epoch"]) + 1
        if self._assign(self.other, self._role("empty")):
            self._paired_since = self._epoch
            self.is_protected = False
            self._direct(self._role("primary", backup=self.other.caller.address, fill=True))
            logger.info("copying shard %d to server %d, process %d", self._shard, self.other.index, answer["pid"])

    def _note_protected(self) -> None:
        if not self.is_protected:
            self.is_protected = True
            logger.info("shard %d has two copies again", self._shard)
            with contextlib.suppress(RuntimeError):  # Its other copy was whole first.
                self.other.reported.release()

    def _swap(self) -> None:
        former = self.primary
        self.primary = self.other
        self.other = former

    def _role(self, role: str, since: int | None = 0, **fields: object) -> dict[str, object]:
        return {**self._terms, "role": role, "epoch": self._epoch, "since": since, **fields}

    def _direct(self, role: dict[str, object]) -> None:
        self._owed = None if self._assign(self.primary, role) else role

    def _assign(self, server: _Server, role: Mapping[str, object]) -> bool:
        if server.is_silent:
            return False
        try:
            server.caller.attempt("assign", Message(role), _CALL_SECONDS)
        except (Unreached, NotYet, OarlockError):
            return False
        return True

    def release(self, server: _Server, *, succeeded: bool, keep: bool) -> None:
        if not server.is_silent:
            with contextlib.suppress(Unreached, NotYet, OarlockError):
                request = Message({**self._terms, "succeeded": succeeded, "keep": keep})
                server.caller.attempt("close", request, _CALL_SECONDS)
