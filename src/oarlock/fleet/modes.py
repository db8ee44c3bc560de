"""What a step does in each mode, around the dense optimizer's own update."""

import abc
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from oarlock.fleet import finite
from oarlock.fleet.replica import time_backward
from oarlock.nn.context import Backward
from oarlock.runtime import comm
from oarlock.table import columns
from oarlock.table.api import TableGroup
from oarlock.table.columns import Columns
from oarlock.table.remote.table import RemoteGroup

if TYPE_CHECKING:
    from oarlock.fleet.replica import Replica
    from oarlock.fleet.worker import Worker


class Mode(abc.ABC):
    # Whether the dense optimizer's state is the same on every worker.
    one_optimizer = False

    def __init__(self, replica: "Replica") -> None:
        self.replica = replica
        self.backings = {name: table._backing for name, table in replica.tables.items()}
        self.bounded = [backing.table for backing in self.backings.values() if backing.spec.max_rows is not None]
        self.handles = {name: table.handle for name, table in replica.tables.items()}
        # The tables' gradients and counts, from the start of a step to its end.
        self.updates: dict[str, Columns] = {}
        self._has_gradients = False
        for backing in self.backings.values():
            backing.is_distributed = True
            backing.on_gradient = self.on_gradient

    @property
    def accumulating(self) -> bool:
        """Whether this worker has training that a checkpoint taken now would miss."""
        return self._has_gradients

    def adopt(self, parameters: list[torch.Tensor]) -> None:
        """Take on more parameters. They are equal on all workers."""
        # The collector cannot see through a hook, so a strong one would keep the model alive for ever.
        method = weakref.WeakMethod(self.on_gradient)

        def hook(parameter: torch.Tensor) -> None:
            if (alive := method()) is not None:
                alive(parameter)

        for parameter in parameters:
            if parameter.is_floating_point() or parameter.is_complex():
                # A frozen parameter takes no hook, and may be thawed later.
                frozen = not parameter.requires_grad
                parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
                parameter.requires_grad_(not frozen)

    def on_gradient(self, parameter: torch.Tensor | None = None) -> None:
        """Called in backward, for a parameter or for a table."""
        if not self._has_gradients:
            time_backward()
        self._has_gradients = True

    def review(self, merged: Backward | None) -> str | None:
        """Finish the gradients, which may be `merged` ones. If some are not finite, say which worker's and where."""
        rows = self.replica.last_rows() if merged is None else merged.rows
        if not rows:  # There is no mean to follow.
            self.discard()
            for parameter in self.replica.parameters.values():
                parameter.grad = None
        self.take_updates()
        fault = finite.bad_table(self.updates) or finite.bad_parameter(self.replica.parameters)
        return fault and f"{fault} on worker {comm.index()}"

    def take_updates(self) -> None:
        """Move the tables' gradients from their handles, where the dense optimizer must not find them."""
        for name, handle in self.handles.items():
            self.updates[name] = handle.take_gradient() or self.backings[name].no_update()

    def sparse_squares(self, rates: Mapping[str, float]) -> float:
        """The squared norm of the tables' gradients, each summed by id. `push` must follow."""
        return sum(map(columns.squares, self.updates.values()))

    @abc.abstractmethod
    def push(self, rates: Mapping[str, float], scale: float = 1.0) -> None:
        """Step the tables at these learning rates, on gradients times `scale`. It need not wait for the shards."""

    @abc.abstractmethod
    def end_step(self) -> None:
        """Called after the dense optimizer's update, or in place of one that was skipped."""

    @abc.abstractmethod
    def settle(self) -> None:
        """Bring all workers and shards to one model. Every worker calls this."""

    @abc.abstractmethod
    def reloaded(self) -> None:
        """The parameters were overwritten, alike on all workers. Every worker calls this."""

    def discard(self) -> None:
        """Forget the gradients that have not been applied."""
        self._has_gradients = False
        self.updates = {}
        for handle in self.handles.values():
            handle.clear_gradient()


def choose(replica: "Replica", group: TableGroup | None, worker: "Worker") -> Mode:
    from oarlock.fleet.asynchronous import Asynchronous
    from oarlock.fleet.local_sgd import LocalSgd
    from oarlock.fleet.synchronous import Synchronous

    if replica.strategy.local_sgd is not None:
        return LocalSgd(replica, replica.strategy.local_sgd)
    if replica.strategy.mode == "sync":
        return Synchronous(replica)
    assert isinstance(group, RemoteGroup)
    return Asynchronous(replica, group, worker)
