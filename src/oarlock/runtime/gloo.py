"""Gloo, whose ports have no authentication, and a process group that opens none until it is used.

Workers that share a host need no Gloo. But scripts and torch's own wrappers expect torch.distributed to be set up.
"""

import contextlib
import datetime
import os
import re
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from oarlock.errors import PeerError
from oarlock.runtime.background import on_own_thread
from oarlock.transport.caller import Refused
from oarlock.transport.listener import Listener
from oarlock.transport.wire import Message

ON_DEMAND = "gloo_on_demand"
_CONNECT_SECONDS = 10.0
# Torch renames these methods from release to release.
_COLLECTIVE = re.compile(r"_?(all|barrier|broadcast|gather|monitored_barrier|recv|reduce|scatter|send|get_backend$)")


class OnDemandGroup(dist.ProcessGroup):
    """Knows its rank and size at once, and passes every collective on to Gloo."""

    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store
        self._timeout = timeout
        self._connecting = threading.Lock()
        self.connected: dist.ProcessGroup | None = None
        # Asks the other workers to connect too.
        self.summon: Callable[[], object] = lambda: None

    @property
    def group_name(self) -> Any:
        """Torch would ask the backend, which is not there yet."""
        return self._name

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def connect(self) -> dist.ProcessGroup:
        with self._connecting:
            if self.connected is None:
                backend = dist.ProcessGroupGloo(self._store, self.rank(), self.size(), self._timeout)
                plain = dist.ProcessGroup(self._store, self.rank(), self.size())
                # On this group too, for the calls that torch makes from C++ without asking Python.
                for group in (plain, self):
                    group._set_default_backend(self.BackendType.GLOO)
                    group._register_backend(torch.device("cpu"), self.BackendType.GLOO, backend)
                plain._set_group_name(self.group_name)
                self.connected = plain
                lower_priority()
            return self.connected


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: OnDemandGroup, *arguments: object, **keywords: object) -> Any:
        # Gloo connects all workers or none, and only two of them take part in such a call.
        if self.connected is None and name.startswith(("send", "recv")):
            self.summon()
        return getattr(self.connect(), name)(*arguments, **keywords)

    return method


for _name in filter(_COLLECTIVE.match, dir(dist.ProcessGroup)):
    setattr(OnDemandGroup, _name, _forwarded(_name))
dist.Backend.register_backend(ON_DEMAND, OnDemandGroup, devices=["cpu"])


def offer_to_script(listener: Listener, ask_others: Callable[[str, Message], Mapping[int, object]]) -> None:
    """Have the default group pass for Gloo, as `monitored_barrier` needs. The script's own groups are then Gloo's."""
    group = dist.group.WORLD
    assert isinstance(group, OnDemandGroup)

    def on_summons(_: Message) -> Message:
        on_own_thread(group.connect)
        return Message()

    def summon() -> None:
        gone = [index for index, answer in ask_others("gloo", Message()).items() if isinstance(answer, Refused)]
        # A worker that has ended may have connected first, because a third worker asked it to.
        if gone and not futures.wait([on_own_thread(group.connect)], _CONNECT_SECONDS).done:
            raise PeerError(
                f"worker {gone[0]} has ended, and torch.distributed cannot connect without it; "
                "call dist.barrier() on every worker after fleet.init()"
            )

    listener.add({"gloo": on_summons})
    group.summon = summon
    backends = dist.distributed_c10d._world.pg_map
    backends[group] = (dist.Backend.GLOO, backends[group][1])


def lower_priority() -> None:
    """Keep Gloo's socket thread from preempting the thread whose lock it then spins on.

    Where the workers fill the cores, that costs a time slice for each message and doubles a collective's time.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().strip() == "gloo_tcp_loop":
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))
