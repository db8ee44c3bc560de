"""The async and geo modes: a worker steps by itself, and servers add up the differences that workers make."""

import weakref
from collections.abc import Callable

import torch

from oarlock.data.datasets.passes import LEAST_LOOKAHEAD, set_lookahead
from oarlock.nn.engine import DelayedEngine
from oarlock.parallel.exchange.drift import share
from oarlock.parallel.job.worker import Worker
from oarlock.parallel.modes.base import Mode
from oarlock.parallel.replica import Replica
from oarlock.profiler import phases
from oarlock.runtime import comm
from oarlock.table.remote.table import RemoteGroup


class Asynchronous(Mode):
    """Async exchanges after every step, and collects the replies one step later. Geo does so every `k_steps`."""

    engine: DelayedEngine

    def __init__(self, replica: Replica, group: RemoteGroup, worker: Worker) -> None:
        self._geo = replica.strategy.mode == "geo"
        self._period = replica.strategy.k_steps if self._geo else 1
        super().__init__(replica, DelayedEngine(group, self._period if self._geo else None))
        self._group = group
        self._key = worker.table_key("dense")
        self._parameters: list[torch.Tensor] = []
        # The parameters as they were after the last exchange, and the steps taken since.
        self._base = torch.empty(0)
        self._unshared_steps = 0
        self._reply: Callable[[], torch.Tensor | None] | None = None
        set_lookahead(max(self._period - 1, LEAST_LOOKAHEAD))
        group.drop_with(self, self._key)
        # A strong reference would keep the model and its tables alive until the process ends.
        leave = weakref.WeakMethod(self._leave)

        def leave_if_alive() -> None:
            if (method := leave()) is not None:
                method()

        worker.before_exit.append(leave_if_alive)

    @property
    def can_fail_over(self) -> bool:
        return True

    @property
    def dense_keys(self) -> list[str]:
        return [self._key]

    @property
    def unsent_steps(self) -> int:
        return self._unshared_steps

    def send_unsent(self) -> None:
        if self._unshared_steps:
            self._exchange()

    def adopt(self, parameters: dict[str, torch.Tensor]) -> None:
        super().adopt(parameters)
        self.settle()
        self._parameters += [parameter for parameter in parameters.values() if parameter.is_floating_point()]
        self.reloaded()

    def end_step(self) -> None:
        self.discard()
        self.engine.end_step()
        self._unshared_steps += 1
        if self._unshared_steps == self._period:
            with phases.during(phases.PUSH):
                self._exchange()
                bounded = any(table.spec.max_rows is not None for table in self.engine.tables.values())
                if self._geo or bounded or self.replica.strategy.max_ahead is not None:
                    self._receive()

    def settle(self) -> None:
        self._leave()
        comm.barrier("waiting for every worker's last step")
        self._group.set_paused(False)
        self._reply = self._group.add_dense(self._key, torch.zeros_like(self._base))
        self._receive()
        share(list(self.replica.model.buffers()))
        comm.barrier("waiting for every worker to fetch the model")

    def reloaded(self) -> None:
        self.discard()
        self._base = self._flat()
        comm.lead(lambda: self._group.set_dense(self._key, self._base), "sending the dense weights to the servers")

    def _leave(self) -> None:
        """Send what is unsent and wait for the servers, though not for other workers."""
        self.send_unsent()
        self._group.set_paused(True)
        self._receive()

    def _exchange(self) -> None:
        """Send first and only then wait for the last replies, so that the servers need not wait for us."""
        last_reply = self._reply
        now = self._flat()
        difference = now - self._base
        self._base = now
        self._unshared_steps = 0
        with self._group.together():
            self.engine.send()
            self._reply = self._group.add_dense(self._key, difference)
        self.engine.receive(leaving=1)
        if last_reply is not None and (served := last_reply()) is not None:
            self._base = served.add_(difference)
            self._assign(self._base)

    def _receive(self) -> None:
        """Take the replies to the last exchange. This rewrites the parameters, so it is never done in mid-forward."""
        self.engine.receive()
        reply = self._reply
        self._reply = None
        if reply is not None and (served := reply()) is not None:
            # The servers' value, plus what this worker has done since it asked.
            self._assign(served + (self._flat() - self._base))
            self._base = served

    def _flat(self) -> torch.Tensor:
        return torch.cat([torch.empty(0), *(parameter.detach().reshape(-1).cpu() for parameter in self._parameters)])

    @torch.no_grad()
    def _assign(self, flat: torch.Tensor) -> None:
        for parameter, values in zip(self._parameters, flat.split([p.numel() for p in self._parameters]), strict=True):
            parameter.copy_(values.view_as(parameter))
