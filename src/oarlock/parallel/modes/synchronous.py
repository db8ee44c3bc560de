"""Sync mode: every step is the one that a single process would take on the whole batch."""

import threading
from collections.abc import Mapping

import torch

from oarlock.errors import ConfigError
from oarlock.nn import context
from oarlock.nn.context import Backward
from oarlock.nn.engine import Engine
from oarlock.parallel import backward
from oarlock.parallel.exchange import drift, finite, fsdp, reducers, sharding
from oarlock.parallel.loss import summing
from oarlock.parallel.loss.terms import Loss
from oarlock.parallel.modes.base import Mode
from oarlock.parallel.replica import Replica
from oarlock.profiler import phases
from oarlock.runtime import comm
from oarlock.runtime.collectives import one_host
from oarlock.table.columns import Columns


class Synchronous(Mode):
    """Gradients are averaged when backward ends, so that code between it and the step sees the global ones."""

    one_optimizer = True

    def __init__(self, replica: Replica, engine: Engine) -> None:
        super().__init__(replica, engine)
        self._reducer = self._choose_reducer() if comm.size() > 1 else None
        self._reduced = False
        # With a model on a GPU, its parameters' gradients and its tables' come on different threads.
        self._lock = threading.Lock()
        self._table_fault = False
        # The workers whose own dense gradients were not finite.
        self._dense_faults: set[int] = set()
        self._drifted = False
        self._buffers_changed = False
        self._buffer_versions = self._versions()
        for handle in self.replica.handles.values():
            handle.partial = self._reducer is not None and replica.merger is None

    @property
    def can_fail_over(self) -> bool:
        return not self.replica.strategy.sharding

    def adopt(self, parameters: dict[str, torch.Tensor]) -> None:
        if self.replica.replaced and not all(map(sharding.is_sharded, parameters.values())):
            raise ConfigError("with sharding 3, every parameter of the optimizer must belong to the model")
        super().adopt(parameters)

    def review(self, merged: Backward | None) -> str | None:
        if self._reducer is None:
            return super().review(merged)
        if not self._reduced:
            self._reducer.begin(merged or self._weigh_without_backward())
            self._finish()
        self._take_updates()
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

    def end_step(self) -> None:
        self.discard()
        if self._buffers_changed:
            with phases.during(phases.ALL_REDUCE):
                drift.share(list(self.replica.model.buffers()))
            self._buffer_versions = self._versions()
            self._buffers_changed = False
        if self.engine.tables:
            with phases.during(phases.PUSH):
                self.engine.end_step()

    def discard(self) -> None:
        super().discard()
        self._reduced = False
        self._table_fault = False
        self._dense_faults = set()

    def settle(self) -> None:
        """Every step has already left the workers equal."""

    def reloaded(self) -> None:
        self.discard()

    def _choose_reducer(self) -> reducers.Reducer:
        replica = self.replica
        if replica.strategy.sharding == 3:
            return fsdp.FullySharded(replica, self.on_gradient)
        return reducers.Buckets(lambda: replica.parameters, compress=bool(replica.strategy.compression))

    def _versions(self) -> list[tuple[int, int]]:
        """Changes when a buffer does. Global batch norms are left out, since they keep theirs equal themselves."""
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
        """Complete the exchange of dense gradients, and learn from it what each worker has found wrong."""
        assert self._reducer is not None
        self._reduced = True
        updates = {name: handle.own_gradient() for name, handle in self.replica.handles.items()}
        fault = finite.bad_table(updates)
        weights = [] if self.replica.replaced else self._reducer.trainable()
        own = reducers.Notes(
            table_fault=fault is not None,
            buffers_changed=self._versions() != self._buffer_versions,
            fingerprint=drift.fingerprint(weights, self.replica.rates()),
            reached=[handle.grad is not None for handle in self.replica.handles.values()],
        )
        with phases.during(phases.ALL_REDUCE):
            notes = self._reducer.finish(own, lambda: self._offer(updates))
        self._table_fault |= any(note.table_fault for note in notes)
        self._dense_faults |= {worker for worker, note in enumerate(notes) if note.dense_fault}
        self._buffers_changed |= any(note.buffers_changed for note in notes)
        self._drifted = len({note.fingerprint for note in notes}) > 1
        for k, (name, handle) in enumerate(self.replica.handles.items()):
            # Workers step a table together, and clipping gathers its gradient from them all. So each needs a part.
            if any(note.reached[k] for note in notes) and (updates[name] is None or handle.is_gathered):
                handle.set_gradient(updates[name] or self._no_update(name))

    def _offer(self, updates: Mapping[str, Columns | None]) -> None:
        """Send the tables' gradients while the dense ones are on their way."""
        # On one host there is no wait to fill. A gradient on a GPU is copied anew for the step, and would go twice.
        if updates and not one_host() and all(each.is_cpu and each.partial for each in self.replica.handles.values()):
            with phases.during(phases.PUSH):
                self.engine.offer({name: update or self._no_update(name) for name, update in updates.items()})
