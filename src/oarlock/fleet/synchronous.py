"""Sync mode: every step is the one that a single process would take on the whole batch."""

import itertools
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from oarlock.errors import ConfigError
from oarlock.fleet import backward, drift, finite, reducers, sharding, summing
from oarlock.fleet.losses import Loss
from oarlock.fleet.modes import Mode
from oarlock.fleet.replica import share
from oarlock.nn import context
from oarlock.nn.context import Backward
from oarlock.profiler import phases
from oarlock.runtime import comm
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
        self._reduced = False
        self._staged = False
        # With a model on a GPU, its parameters' gradients and its tables' come on different threads.
        self._lock = threading.Lock()
        self._table_fault = False
        # The workers whose own dense gradients were not finite.
        self._dense_faults: set[int] = set()
        self._drifted = False
        self._buffers_changed = False
        self._buffer_versions = self._versions()
        for handle in self.handles.values():
            handle.partial = self._reducer is not None and replica.merger is None

    def adopt(self, parameters: list[torch.Tensor]) -> None:
        if self.replica.replaced and not all(map(sharding.is_sharded, parameters)):
            raise ConfigError("with sharding 3, every parameter of the optimizer must belong to the model")
        super().adopt(parameters)

    def review(self, merged: Backward | None) -> str | None:
        if self._reducer is None:
            return super().review(merged)
        if not self._reduced:
            self._reducer.begin(merged or self._weigh_without_backward())
            self._finish()
        self.take_updates()
        if self._drifted:
            self._drifted = False
            self.replica.check_drift()
        # With sharding 3 a worker sees only its part of each gradient, so the others might not agree on a fault.
        sharded = bool(self.replica.replaced)
        dense = None if sharded else finite.bad_parameter(self.replica.parameters)
        if sharded and self._dense_faults:
            dense = "a sharded parameter"
        if not dense and not self._table_fault:
            return None
        own = dense if comm.index() in self._dense_faults else None
        faults = comm.all_gather_json(finite.bad_table(self.updates) or own, "a check for NaN")
        if named := [f"{fault} on worker {index}" for index, fault in enumerate(faults) if fault]:
            return "; ".join(named)
        # Without `dense`, the fault was in a table's gradient that has been cleared since.
        return dense and f"{dense}, summed over the workers,"

    def _weigh_without_backward(self) -> Backward:
        """This worker has skipped backward, or has set `.grad` itself."""
        has_gradients = any(parameter.grad is not None for parameter in self.replica.parameters.values())
        return self.replica.weigh(Loss(), self.replica.last_rows() if has_gradients else 0)[0]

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
            self._buffer_versions = self._versions()
            self._buffers_changed = False
        if self.bounded:
            # The others wait, so that none reads a row that is about to go.
            with phases.during(phases.PUSH):
                comm.lead(self._bound, "keeping to max_rows")

    def discard(self) -> None:
        super().discard()
        self._reduced = False
        self._staged = False
        self._table_fault = False
        self._dense_faults = set()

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
        return reducers.Buckets(lambda: replica.parameters, compress=bool(replica.strategy.compression))

    @property
    def _group(self) -> TableGroup:
        return next(iter(self.backings.values())).table.group

    def _take(self, rates: Mapping[str, float], scale: float = 1.0) -> list[Step]:
        for backing in self.backings.values():
            backing.table.step += 1
        return [
            Step(each.table, Update.of(columns.scaled(self.updates[name], scale)), rates[name])
            for name, each in self.backings.items()
        ]

    def _bound(self) -> None:
        for table in self.bounded:
            table.evict(table.sizes())

    def _versions(self) -> list[tuple[int, int]]:
        equal = {id(buffer) for norm in self.replica.global_norms for buffer in norm.buffers(recurse=False)}
        return [(id(buffer), buffer._version) for buffer in self.replica.model.buffers() if id(buffer) not in equal]

    def on_gradient(self, parameter: torch.Tensor | None = None) -> None:
        super().on_gradient()
        current = context.backward()
        if current is None and self.replica.watches_backward:
            raise ConfigError("this backward pass began out of Oarlock's sight; call loss.backward()")
        # Merged gradients are reduced at the step.
        if self._reducer is None or current is None or self.replica.merger is not None:
            return
        with self._lock:
            if self._finish not in current.afterwards:
                self._reducer.begin(current)
                current.afterwards.append(self._finish)
            if parameter is not None:
                # Workers must start their collectives in one order, whichever parameters each has used.
                alone = backward.watches_one() and not self.replica.global_norms
                self._reducer.note(parameter, may_send=alone and not summing.is_pending())

    def _finish(self) -> None:
        assert self._reducer is not None
        self._reduced = True
        for name, handle in self.handles.items():
            # Clipping reads the gradient on all workers together, so each must have one.
            if handle.partial and handle.requires_grad and handle.own_gradient() is None:
                handle.set_gradient(self.backings[name].no_update())
        fault = finite.bad_table({name: handle.own_gradient() for name, handle in self.handles.items()})
        weights = [] if self.replica.replaced else self._reducer.trainable()
        own = reducers.Notes(
            table_fault=fault is not None,
            buffers_changed=self._versions() != self._buffer_versions,
            fingerprint=drift.fingerprint(weights, self.replica.rates()),
        )
        with phases.during(phases.ALL_REDUCE):
            notes = self._reducer.finish(own)
        self._table_fault |= any(note.table_fault for note in notes)
        self._dense_faults |= {worker for worker, note in enumerate(notes) if note.dense_fault}
        self._buffers_changed |= any(note.buffers_changed for note in notes)
        self._drifted = len({note.fingerprint for note in notes}) > 1
