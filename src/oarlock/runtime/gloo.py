"""Gloo, whose ports have no authentication, and a process group that opens none until it is used.

Workers that share a host need no Gloo. But scripts and torch's own wrappers expect torch.distributed to be set up.
"""

import contextlib
import datetime
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

ON_DEMAND = "gloo_on_demand"
# Torch renames these methods from release to release.
_COLLECTIVE = re.compile(r"_?(all|barrier|broadcast|gather|monitored_barrier|recv|reduce|scatter|send|get_backend$)")


class OnDemandGroup(dist.ProcessGroup):
    """Knows its rank and size at once, and passes every collective on to Gloo."""

    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)
        self._store = store
        self._timeout = timeout
        self._connecting = threading.Lock()
        self.connected: dist.ProcessGroup | None = None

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
        return getattr(self.connect(), name)(*arguments, **keywords)

    return method


for _name in filter(_COLLECTIVE.match, dir(dist.ProcessGroup)):
    setattr(OnDemandGroup, _name, _forwarded(_name))
dist.Backend.register_backend(ON_DEMAND, OnDemandGroup, devices=["cpu"])


def lower_priority() -> None:
    """Keep Gloo's socket thread from preempting the thread whose lock it then spins on.

    Where the workers fill the cores, that costs a time slice for each message and doubles a collective's time.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().strip() == "gloo_tcp_loop":
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))
