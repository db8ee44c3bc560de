"""Sync mode: every step is the one that a single process would take on the whole batch."""

import itertools
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from oarlock.errors import ConfigError
from oarlock.fleet import finite, reducers, sharding
from oarlock.fleet.modes import Mode
from oarlock.fleet.replica import share
from oarlock.profiler import phases
from oarlock.runtime import comm
from oarlock.runtime.world import world
from oarlock.table import columns
from oarlock.table.api import Step, TableGroup, Update

if TYPE_CHECKING:
    from oarlock.fleet.replica import Replica


class Synchronous(Mode):
    """Gradients are averaged when backward ends, so that code between it and the step sees the global ones."""

    one_optimizer = True

    def __init__(self, replica: "Replica") -> None:
        super().__init__(replica)
        self._reducer = self._choose_reducer() if comm.size() > 1 else None
        self._in_backward = self._reduced = self._staged = False
        # With a model on a GPU, its parameters' gradients and its tables' come on different threads.
        self._starting = threading.Lock()
        # How many of each table's pending gradients already carry their weight.
        self._weighed = dict.fromkeys(self.backings, 0)
        self._any_fault = self._buffers_changed = False
        self._buffer_versions = self._versions()

    def adopt(self, parameters: list[torch.Tensor]) -> None:
        if self.replica.replaced and not all(map(sharding.is_sharded, parameters)):
            raise ConfigError("with sharding 3, every parameter of the optimizer must belong to the model")
        super().adopt(parameters)

    def review(self) -> str | None:
        if self._reducer is None:
            return super().review()
        if not self._reduced:
            with phases.during(phases.ALL_REDUCE):
                self._reducer.begin(world.rows, self._versions() != self._buffer_versions)
                self._reducer.flush()
                self._finish()
        # These tests give every worker the same answer, so all or none go on to compare notes.
        dense = None if self.replica.replaced else finite.bad_parameter(self.replica.parameters)
        if not dense and not self._any_fault:
            return None
        own = self._reducer.own_fault() if dense or self.replica.replaced else None
        faults = comm.all_gather_json(finite.bad_table(self.backings) or own, "a check for NaN")
        named = [f"{fault} on worker {index}" for index, fault in enumerate(faults) if fault]
        return "; ".join(named) or f"{dense or 'a parameter'}, summed over the workers,"

    def sparse_squares(self, rates: Mapping[str, float]) -> float:
        if self._reducer is None or not self.backings:
            return super().sparse_squares(rates)
        # Only an id's shard can sum what several workers have for it.
        self._staged = True
        return self._group.stage(self._take(rates))

    def push(self, rates: Mapping[str, float], scale: float = 1.0) -> None:
        if not self.backings:
            return
        with self._group.together(background=all(backing.ahead.foresees for backing in self.backings.values())):
            steps: list[Step] = []
            if self._staged:
                self._group.apply([], scale=scale)
            elif self._reducer is None:  # A lone worker scales the step itself, and so knows it as the shards do.
                steps = self._take(rates, scale)
                self._group.apply(steps)
            else:
                self._group.apply(self._take(rates), scale=scale)
            # Shards answer these once the step is whole.
            for backing, step in itertools.zip_longest(self.backings.values(), steps):
                backing.ahead.follow(step)

    def end_step(self) -> None:
        self.discard()
        if self._buffers_changed:
            with phases.during(phases.ALL_REDUCE):
                share(list(self.replica.model.buffers()))
            self._buffer_versions, self._buffers_changed = self._versions(), False
        if self.bounded:
            # The others wait, so that none reads a row that is about to go.
            with phases.during(phases.PUSH):
                comm.lead(self._bound, "keeping to max_rows")

    def discard(self) -> None:
        super().discard()
        self._weighed = dict.fromkeys(self.backings, 0)
        self._in_backward = self._reduced = self._staged = self._any_fault = False

    def settle(self) -> None:
        """Every step has already left the workers equal."""

    def reloaded(self) -> None:
        self.discard()

    def _choose_reducer(self) -> reducers.Reducer:
        replica = self.replica
        if replica.strategy.sharding == 3:
            scattered = sharding.Scattered(replica)
            scattered.on_gradient = self.on_gradient
            return scattered
        if self.backings and not replica.strategy.compression:
            return reducers.Flat(lambda: replica.parameters)
        return reducers.Bucketed(lambda: replica.parameters, compress=bool(replica.strategy.compression))

    @property
    def _group(self) -> TableGroup:
        return next(iter(self.backings.values())).table.group

    def _take(self, rates: Mapping[str, float], scale: float = 1.0) -> list[Step]:
        for backing in self.backings.values():
            backing.table.step += 1
        return [
            Step(each.table, Update.of(columns.scaled(each.take_update(), scale)), rates[name])
            for name, each in self.backings.items()
        ]

    def _bound(self) -> None:
        for table in self.bounded:
            table.evict(table.sizes())

    def _versions(self) -> list[tuple[int, int]]:
        return [(id(buffer), buffer._version) for buffer in self.replica.model.buffers()]

    def on_gradient(self, parameter: torch.Tensor | None = None) -> None:
        super().on_gradient()
        if self._reducer is None or self.replica.strategy.gradient_merge > 1:  # Merged ones are reduced at the step.
            if parameter is not None and not world.rows:  # DDP would note it, and then miss it at the exchange.
                parameter.grad = None
            return
        with self._starting:
            if not self._in_backward:
                self._in_backward = True
                self._reducer.begin(world.rows, self._versions() != self._buffer_versions)
                torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        if parameter is not None:
            self._reducer.note(parameter)

    def _end_backward(self) -> None:
        assert self._reducer is not None
        phases.switch(phases.ALL_REDUCE)
        self._reducer.flush()
        # Behind the callbacks in which DDP and FSDP complete the gradients.
        torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        torch.autograd.Variable._execution_engine.queue_callback(lambda: phases.switch(phases.OTHER))

    def _finish(self) -> None:
        assert self._reducer is not None
        self._in_backward, self._reduced, rows = False, True, self._reducer.rows
        if not rows:
            for name, backing in self.backings.items():
                del backing.gradients[self._weighed[name] :]
        fault, changed = self._reducer.finish(finite.bad_table(self.backings) is not None if self.backings else None)
        self._any_fault |= fault
        self._buffers_changed |= changed
        for name, backing in self.backings.items():
            for update in backing.gradients[self._weighed[name] :]:
                update["gradient"] *= rows / self._reducer.total
            self._weighed[name] = len(backing.gradients)
