"""Sync mode: every step is the one that a single process would take on the whole batch."""

import functools
import math
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from oarlock import comm
from oarlock.comm.world import world
from oarlock.fleet import finite
from oarlock.fleet.modes import Mode
from oarlock.fleet.replica import share
from oarlock.ps import table as tables

if TYPE_CHECKING:
    from oarlock.fleet.replica import Replica


class Synchronous(Mode):
    """Gradients are averaged when backward ends, so that code between it and the step sees the global ones.

    One all-reduce carries them all, in a fixed layout, with the row counts and flags at its end. On Gloo
    each collective costs about as much as a small model's whole step.
    """

    def __init__(self, replica: "Replica") -> None:
        super().__init__(replica)
        self._queued = self._reduced = False
        self._empty = False
        # How many of each table's pending gradients already carry their weight.
        self._weighed = dict.fromkeys(self.backings, 0)
        self._own_fault: str | None = None
        self._any_fault = self._buffers_changed = False
        self._buffer_versions = self._versions()
        for backing in self.backings.values():
            backing.on_gradient = self._on_gradient

    @property
    def accumulating(self) -> bool:
        return self._reduced or self._queued

    def adopt(self, parameters: list[torch.Tensor]) -> None:
        # The collector cannot see through a hook, so a strong one would keep the model alive for ever.
        method = weakref.WeakMethod(self._on_gradient)

        def hook(_: torch.Tensor) -> None:
            if (alive := method()) is not None:
                alive()

        for parameter in parameters:
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(hook)

    def review(self) -> str | None:
        if comm.size() == 1:
            self._empty = world.rows == 0
            fault = None if self._empty else finite.bad_table(self.backings) or self._bad_parameter()
            return fault and f"{fault} on worker 0"
        if not self._reduced:
            self._reduce()
        # Both tests give every worker the same answer, so all or none go on to compare notes.
        dense = self._bad_parameter()
        if not dense and not self._any_fault:
            return None
        faults = comm.all_gather_json([finite.bad_table(self.backings), self._own_fault], "a check for NaN")
        named = [f"{table or own} on worker {k}" for k, (table, own) in enumerate(faults) if table or (own and dense)]
        return "; ".join(named) or (dense and f"{dense} on all workers")

    def push(self, rates: Mapping[str, float]) -> None:
        steps = []
        for name, backing in self.backings.items():
            backing.table.step += 1
            steps.append(tables.Step(backing.table, backing.take_update(), rates[name]))
        if steps:
            tables.push(steps[0].table.client, steps)
        if self._empty:  # No worker had a row, so there is no mean to follow.
            for parameter in self.replica.parameters.values():
                parameter.grad = None

    def end_step(self) -> None:
        self.discard()
        if self._buffers_changed:
            share(list(self.replica.model.buffers()))
            self._buffer_versions, self._buffers_changed = self._versions(), False
        if self.bounded:
            # The others wait, so that none reads a row that is about to go.
            comm.lead(self._bound, "keeping to max_rows")

    def discard(self) -> None:
        super().discard()
        self._weighed = dict.fromkeys(self.backings, 0)
        self._queued = self._reduced = self._any_fault = False
        self._own_fault = None

    def settle(self) -> None:
        """Every step has already left the workers equal."""

    def reloaded(self) -> None:
        self.discard()

    def _bound(self) -> None:
        for table in self.bounded:
            table.bound(table.sizes())

    def _bad_parameter(self) -> str | None:
        return finite.bad_parameter(self.replica.parameters)

    def _versions(self) -> list[tuple[int, int]]:
        return [(id(buffer), buffer._version) for buffer in self.replica.model.buffers()]

    def _on_gradient(self) -> None:
        if not self._queued:
            self._queued = True
            if comm.size() > 1:
                torch.autograd.Variable._execution_engine.queue_callback(self._reduce)

    @torch.no_grad()
    def _reduce(self) -> None:
        """Replace each gradient by the mean over workers, weighted by their rows.

        What an earlier backward left is equal on all workers, and a weighted mean leaves it so.
        """
        self._queued, self._reduced, rows = False, True, world.rows
        parameters = [parameter for parameter in self.replica.parameters.values() if parameter.requires_grad]
        sizes = [parameter.numel() for parameter in parameters]
        dtype = functools.reduce(torch.promote_types, {parameter.dtype for parameter in parameters}, torch.float32)
        flat = torch.empty(sum(sizes) + len(sizes) + 3, dtype=dtype, device=parameters[0].device if sizes else "cpu")
        *pieces, tail = flat.split([*sizes, len(sizes) + 3])
        # An empty slice's loss is NaN, so its gradients are left out and not multiplied by zero.
        used = [rows > 0 and parameter.grad is not None for parameter in parameters]
        for parameter, piece, is_used in zip(parameters, pieces, used, strict=True):
            if is_used:
                piece.view_as(parameter).copy_(parameter.grad).mul_(rows)
            else:
                piece.zero_()
        if not math.isfinite(flat[: sum(sizes)].sum()):
            self._own_fault = self._own_fault or self._bad_parameter()
        if not rows:
            for name, backing in self.backings.items():
                del backing.gradients[self._weighed[name] :]
        bad_table = finite.bad_table(self.backings) is not None
        tail.copy_(torch.tensor([*used, rows, bad_table, self._versions() != self._buffer_versions], dtype=dtype))

        comm.all_reduce(flat, what="the exchange of gradients")

        *used_anywhere, total, bad_tables, changed = tail.tolist()
        self._empty = not total
        self._any_fault |= bool(bad_tables)
        self._buffers_changed |= bool(changed)
        for parameter, piece, is_used in zip(parameters, pieces, used_anywhere, strict=True):
            if not is_used:  # As in one process, the optimizer then leaves the parameter alone.
                parameter.grad = None
                continue
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.copy_(piece.view_as(parameter).div_(total))
        for name, backing in self.backings.items():
            for update in backing.gradients[self._weighed[name] :]:
                update["gradient"] *= rows / total
            self._weighed[name] = len(backing.gradients)
