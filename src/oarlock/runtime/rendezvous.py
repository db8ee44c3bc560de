"""How workers find each other, whatever order they start or restart in.

Worker 0 listens and the others ask to join until all are there. Each rendezvous yields a new session
name and a new torch store, so that nothing of an earlier attempt can be mistaken for this one's.
"""

import contextlib
import dataclasses
import datetime
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from oarlock.errors import ConfigError, PeerError
from oarlock.runtime import environment
from oarlock.runtime.arena import Arena, host_number
from oarlock.runtime.environment import Cluster
from oarlock.transport import deadlines, net
from oarlock.transport.caller import Caller, Unreached
from oarlock.transport.listener import Listener
from oarlock.transport.wire import Message, NotYet

# A worker that waits asks again every second. One not heard from for this long has gone.
_STALE_SECONDS = 3.0
_NOTICE = "oarlock/worker-0"


@dataclasses.dataclass(frozen=True)
class Member:
    address: str
    pid: int
    # Random for each process. It tells a restarted worker from the one that it replaces.
    life: str
    host_servers: list[str]


@dataclasses.dataclass(frozen=True)
class Roster:
    session: str
    # None if all workers share a file in memory instead, and so can do without Gloo too.
    store_port: int | None
    members: list[Member]


def listen(me: Cluster) -> Listener:
    """Open this worker's port, on the interface that leads to the others."""
    whom, toward = ("worker 0", me.master) if me.master else ("server 0", me.servers[0])
    source = net.await_source_address(whom, toward)
    if me.index == 0 and me.master and not environment.torchrun_holds(me.master):
        host, port = net.split_address(me.master)
        address = net.resolve(host)[0]
        # An address that is not ours is forwarded to us, and we cannot tell through which interface.
        return Listener(net.join_address(address if net.is_local(address) else "0.0.0.0", port))
    return Listener(net.join_address(source, 0))


class Rendezvous:
    """One worker's side of the rendezvous. `on_restart` is told of a worker that asks to join a job in progress."""

    def __init__(self, me: Cluster, listener: Listener, terms: object, on_restart: Callable[[int], None]) -> None:
        self._me = me
        self._listener = listener
        self._on_restart = on_restart
        self._terms = {"workers": me.workers, "servers": len(me.servers), "strategy": terms}
        self.member = Member(listener.address, os.getpid(), secrets.token_hex(8), list(environment.host_servers()))
        self._changed = threading.Condition()
        self._heard: dict[int, tuple[Member, float]] = {}
        self._mismatch: str | None = None
        self._roster: Roster | None = None
        self._notices: Any = None
        self._sharing: dict[int, bool] = {}
        if me.index == 0:
            self._offer = _offer_file()
            listener.add({"join": self._on_join, "offer": lambda _: Message(self._offer)})

    def attend(self) -> tuple[Roster, Store]:
        return self._host() if self._me.index == 0 else self._join()

    def _host(self) -> tuple[Roster, Store]:
        retry = deadlines.Retry("the other workers")
        while True:
            self._post_address()  # Again each time: the server that holds it may have restarted.
            with self._changed:
                if self._changed.wait_for(lambda: self._mismatch or not self._absent(), min(1, max(retry.left, 0))):
                    if self._mismatch:
                        raise ConfigError(self._mismatch)
                    others = [self._heard[index][0] for index in range(1, self._me.workers)]
                    port, store = self._open_store()
                    self._roster = Roster(secrets.token_hex(8), port, [self.member, *others])
                    self._changed.notify_all()
                    return self._roster, store
                retry.note(f"{self._absent()}; check that each has started and can reach {self._listener.address}")

    def _open_store(self) -> tuple[int | None, Store]:
        if all(self._sharing.values()):
            return None, _file_store(self._offer["descriptor"])
        host = self._listener.host
        # Left to itself, the store would listen on every interface.
        port_holder = socket.create_server((host, 0), family=net.family(host), backlog=1024)
        port = port_holder.getsockname()[1]
        return port, TCPStore(
            host, port, is_master=True, timeout=_timeout(), wait_for_workers=False,
            master_listen_fd=port_holder.detach(),
        )  # fmt: skip

    def _absent(self) -> str:
        fresh = {index for index, (_, when) in self._heard.items() if time.monotonic() - when < _STALE_SECONDS}
        names = [f"worker {index}" for index in range(1, self._me.workers) if index not in fresh]
        return f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} not joined" if names else ""

    def _on_join(self, request: Message) -> Message:
        index = request.field("index", int)
        theirs = request.field("terms", dict)
        member = Member(**request.field("member", dict))
        with self._changed:
            if differing := [key for key in self._terms if theirs.get(key) != self._terms[key]]:
                key = differing[0]
                mismatch = f"worker {index} has {key} = {theirs.get(key)}, but worker 0 has {self._terms[key]}"
                self._mismatch = f"{mismatch}; start every process with the same settings"
                self._changed.notify_all()
                raise ConfigError(self._mismatch)
            if request.number("index", self._me.workers) == 0:
                raise ConfigError("two processes both say that they are worker 0")
            if self._roster is None:
                self._heard[index] = (member, time.monotonic())
                self._sharing[index] = request.field("shares", bool)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._roster, 1)
            if self._roster is None:
                raise NotYet(self._absent())
            if self._roster.members[index] == member:
                return Message(dataclasses.asdict(self._roster))
        self._on_restart(index)
        time.sleep(0.5)
        raise NotYet(f"it is in a job that already has a worker {index}, and must end or restart first")

    def _join(self) -> tuple[Roster, Store]:
        request = {"index": self._me.index, "terms": self._terms, "member": dataclasses.asdict(self.member)}
        retry = deadlines.Retry(f"worker 0 at {self._me.master}" if self._me.master else "worker 0")
        while True:
            try:
                address = self._find_address()
                caller = Caller("worker 0", address)
                file = _open_offered(caller.attempt("offer", Message(), 5).fields)
                fields = caller.attempt("join", Message(request | {"shares": file is not None}), 5).fields
                break
            except NotYet as reason:
                retry.note(str(reason))
            except Unreached as cause:
                retry.back_off(str(cause))
        first, *others = (Member(**member) for member in fields["members"])
        roster = Roster(fields["session"], fields["store_port"], [dataclasses.replace(first, address=address), *others])
        if roster.store_port is None:
            assert file is not None
            return roster, _file_store(os.dup(file.descriptor))
        try:
            return roster, TCPStore(net.split_address(address)[0], roster.store_port, timeout=_timeout())
        except RuntimeError as error:
            raise PeerError(
                f"cannot reach worker 0's second port, {roster.store_port}, at {address}: {error}"
            ) from None

    # Where worker 0 has no port of its own that all know, it posts its address: in the store of
    # torchrun's agent, or on server 0. A notice from an earlier attempt leads nowhere, and is read again.

    def _post_address(self) -> None:
        if self._me.master is None:
            self._notice_board().call("notice", Message({"address": self._listener.address}))
        elif environment.torchrun_holds(self._me.master):
            self._notice_board().set(_NOTICE, self._listener.address)

    def _find_address(self) -> str:
        if self._me.master is None:
            address = self._notice_board().call("notice", Message()).fields["address"]
        elif environment.torchrun_holds(self._me.master):
            store = self._notice_board()
            address = store.get(_NOTICE).decode() if store.check([_NOTICE]) else None
        else:
            address = self._me.master
        if address is None:
            raise Unreached("it has not started")
        return str(address)

    def _notice_board(self) -> Any:
        if self._notices is None:
            if self._me.master is None:
                self._notices = Caller("server 0", self._me.servers[0])
            else:
                self._notices = TCPStore(*net.split_address(self._me.master), timeout=_timeout())
        return self._notices


def _can_share() -> bool:
    """Whether a file in memory can be torch's store. Not with a GPU: NCCL is set up with Gloo, over the network."""
    return environment.shares_memory() and hasattr(os, "memfd_create") and not torch.cuda.is_available()


def _offer_file() -> dict[str, int]:
    """A file in memory for torch's store, which only this user's processes on this host can open."""
    with contextlib.suppress(OSError):
        if _can_share():
            offer = {"host": host_number(), "pid": os.getpid(), "descriptor": os.memfd_create("oarlock-store")}
            os.fchmod(offer["descriptor"], 0o600)
            return offer
    return {}


def _open_offered(offer: Mapping[str, int]) -> Arena | None:
    with contextlib.suppress(OSError):
        if _can_share() and offer.get("host") == host_number():
            return Arena.open(offer["pid"], offer["descriptor"])
    return None


def _file_store(descriptor: int) -> Store:
    """The descriptor is never closed, since the store opens its path for each call, up to the process's end."""
    store = FileStore(f"/proc/self/fd/{descriptor}")
    store.set_timeout(_timeout())
    return store


def _timeout() -> datetime.timedelta:
    return datetime.timedelta(seconds=deadlines.timeout())
