"""The async and geo modes: a worker steps by itself, and servers add up the differences that workers make."""

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch

from oarlock.data.datasets.passes import LEAST_LOOKAHEAD, set_lookahead
from oarlock.fleet.modes import Mode
from oarlock.fleet.replica import share
from oarlock.profiler import phases
from oarlock.runtime import comm
from oarlock.table import columns
from oarlock.table.api import Step, Update
from oarlock.table.copies import Copies
from oarlock.table.remote.table import RemoteGroup
from oarlock.table.shard import Sizes

if TYPE_CHECKING:
    from oarlock.fleet.replica import Replica
    from oarlock.fleet.worker import Worker


class Asynchronous(Mode):
    """Async exchanges after every step, and collects the replies one step later. Geo does so every `k_steps`."""

    def __init__(self, replica: "Replica", group: RemoteGroup, worker: "Worker") -> None:
        super().__init__(replica)
        self._group = group
        self._geo = replica.strategy.mode == "geo"
        self._period = replica.strategy.k_steps if self._geo else 1
        self._key = worker.table_key("dense")
        self._parameters: list[torch.Tensor] = []
        # The parameters as they were after the last exchange.
        self._base = torch.empty(0)
        self._steps: list[Step] = []
        self._stepped = False
        # Steps since the last exchange of the dense weights, and since that of the tables.
        self._apart = 0
        self._unsent = 0
        self._pushed: Callable[[], Mapping[str, Sizes]] | None = None
        self._added: Callable[[], torch.Tensor | None] | None = None
        set_lookahead(max(self._period - 1, LEAST_LOOKAHEAD))
        for backing in self.backings.values():
            backing.flush = self.flush
            backing.copies = Copies(backing.table, self._period) if self._geo else None
        group.drop_with(self, self._key)
        # A strong reference would keep the model and its tables alive until the process ends.
        leave = weakref.WeakMethod(self._leave)
        worker.before_exit.append(lambda: (leave() or _nothing)())

    def adopt(self, parameters: list[torch.Tensor]) -> None:
        super().adopt(parameters)
        self.settle()
        self._parameters += [parameter for parameter in parameters if parameter.is_floating_point()]
        self.reloaded()

    def push(self, rates: Mapping[str, float], scale: float = 1.0) -> None:
        self._stepped = True
        for name, backing in self.backings.items():
            update = columns.scaled(self.updates.get(name) or backing.no_update(), scale)
            if backing.copies is not None:
                # A flush since the lookups, as for `len`, has dropped the copies to be trained.
                backing.copies.pull(update["ids"], lambda _: [])
                backing.copies.train(update, rates[name])
            else:
                self._steps.append(Step(backing.table, Update.of(update), rates[name]))

    def end_step(self) -> None:
        self.discard()
        if not self._stepped:  # A skipped step still counts, or `max_ahead` would stall the others.
            self.push(dict.fromkeys(self.backings, 0.0))
        self._stepped = False
        for backing in self.backings.values():
            backing.table.step += 1
        self._unsent += 1
        self._apart += 1
        if self._apart == self._period:
            with phases.during(phases.PUSH):
                self._exchange()
                if self._geo or self.replica.strategy.max_ahead is not None or self.bounded:
                    self._collect()

    def flush(self) -> None:
        """Bring the servers' tables up to date. It may be called in mid-forward, so it leaves the parameters alone."""
        self._collect(dense=False)
        if self._unsent:
            with self._group.together():
                self._send_tables()
            self._collect(dense=False)

    def _leave(self) -> None:
        """Send what is unsent and wait for the servers, though not for other workers."""
        if self._apart:
            self._exchange()
        self._collect(dense=False)

    def settle(self) -> None:
        self._leave()
        self._collect()
        comm.barrier("waiting for every worker's last step")
        self._added = self._group.add_dense(self._key, torch.zeros_like(self._base))
        self._collect()
        share(list(self.replica.model.buffers()))
        comm.barrier("waiting for every worker to fetch the model")

    def reloaded(self) -> None:
        self.discard()
        self._base = self._flat()
        comm.lead(lambda: self._group.set_dense(self._key, self._base), "sending the dense weights to the servers")

    def _exchange(self) -> None:
        """Send first and only then wait for the last replies, so that the servers need not wait for us."""
        pushed = self._pushed
        added = self._added
        now = self._flat()
        difference = now - self._base
        self._base = now
        self._apart = 0
        with self._group.together():
            self._send_tables()
            self._added = self._group.add_dense(self._key, difference)
        self._bound(pushed)
        if added is not None and (served := added()) is not None:
            self._base = served.add_(difference)
            self._assign(self._base)

    def _send_tables(self) -> None:
        for backing in self.backings.values():
            if backing.copies is not None:
                self._steps.append(Step(backing.table, Update.of(backing.copies.drain()), 0.0))
        self._pushed = self._group.apply(self._steps, covered=self._unsent)
        for backing in self.backings.values():
            backing.ahead.follow()
        self._steps = []
        self._unsent = 0

    def _collect(self, *, dense: bool = True) -> None:
        """Take the replies to the last exchange. `dense` rewrites the parameters, so never in mid-forward."""
        pushed, self._pushed = self._pushed, None
        self._bound(pushed)
        if dense and self._added is not None:
            served, self._added = self._added(), None
            if served is not None:
                # The servers' value, plus what this worker has done since it asked.
                self._assign(served + (self._flat() - self._base))
                self._base = served

    def _bound(self, pushed: Callable[[], Mapping[str, Sizes]] | None) -> None:
        if pushed is not None:
            sizes = pushed()
            for table in self.bounded:
                table.evict(sizes[table.key])

    def _flat(self) -> torch.Tensor:
        return torch.cat([torch.empty(0), *(parameter.detach().reshape(-1).cpu() for parameter in self._parameters)])

    @torch.no_grad()
    def _assign(self, flat: torch.Tensor) -> None:
        for parameter, values in zip(self._parameters, flat.split([p.numel() for p in self._parameters]), strict=True):
            parameter.copy_(values.view_as(parameter))


def _nothing() -> None:
    pass
