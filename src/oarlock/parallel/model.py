"""`fleet.distributed_model`: the hooks on a model, and the mode that keeps it in step with the other workers."""

import contextlib
import threading
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from oarlock.errors import ConfigError
from oarlock.nn import capture, context, updates
from oarlock.nn.engine import Engine
from oarlock.nn.handle import Handle
from oarlock.parallel import backward, empty_slices, nested
from oarlock.parallel import inputs as origins
from oarlock.parallel.exchange import drift
from oarlock.parallel.job import roles
from oarlock.parallel.job.worker import Worker
from oarlock.parallel.modes.asynchronous import Asynchronous
from oarlock.parallel.modes.base import Mode, time_backward
from oarlock.parallel.modes.local_sgd import LocalSgd
from oarlock.parallel.modes.synchronous import Synchronous
from oarlock.parallel.replica import Replica
from oarlock.profiler import phases
from oarlock.runtime import comm
from oarlock.runtime.world import world
from oarlock.table.api import TableGroup
from oarlock.table.remote.table import RemoteGroup
from oarlock.table.stores.local import LocalGroup

M = TypeVar("M", bound=torch.nn.Module)

_ATTRIBUTE = "_oarlock_replica"


def distributed_model(model: M) -> M:
    """Make `model` this worker's copy of the job's model, and return it. Every worker calls this.

    It is the same module, with hooks. It takes worker 0's weights, and its tables move to the job's shards.
    Move it to its device first.

    Examples:
        >>> model = torch.nn.Linear(3, 1)
        >>> fleet.distributed_model(model) is model
        True
    """
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"fleet.distributed_model takes a torch.nn.Module, not a {type(model).__name__}")
    if replica_of(model) is None:
        setattr(model, _ATTRIBUTE, DistributedModel(model, roles.worker()))
        if _before_forward not in model._forward_pre_hooks.values():  # A deep copy has the hooks already.
            model.register_forward_pre_hook(_before_forward, with_kwargs=True, prepend=True)
            model.register_forward_hook(_after_forward, always_call=True)
            model.register_state_dict_pre_hook(_before_storing)  # type: ignore[no-untyped-call]
            model.register_load_state_dict_pre_hook(_before_loading)  # type: ignore[no-untyped-call]
            model.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]
    return model


def replica_of(model: torch.nn.Module) -> "DistributedModel | None":
    return getattr(model, _ATTRIBUTE, None)


class DistributedModel(Replica):
    """A replica that has joined the job: it has a mode, and its tables are on the job's shards."""

    def __init__(self, model: torch.nn.Module, worker: Worker) -> None:
        super().__init__(model, worker.strategy)
        if self.watches_backward:
            backward.watch(self)
        self.mode = self._choose_mode(worker)
        for name, table in self.tables.items():
            table._backing.move(self.mode.engine, name, worker.table_key(name))
        self.mode.adopt({name: each for name, each in model.named_parameters() if not isinstance(each, Handle)})

    def settle(self) -> None:
        """Bring all workers and shards to one model that has seen every batch. Every worker calls this."""
        self.flush()
        self.late_check.raise_for_fault()
        self.mode.settle()

    def adopt(self, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Keep these parameters in step too, starting from worker 0's values."""
        if new := {name: parameter for name, parameter in named if id(parameter) not in self.owned}:
            drift.share(list(new.values()))
            self.mode.adopt(new)

    def _choose_mode(self, worker: Worker) -> Mode:
        if self.strategy.mode != "sync":
            group = worker.tables()
            assert isinstance(group, RemoteGroup)
            return Asynchronous(self, group, worker)
        engine = Engine(self._place_tables(worker) if self.tables else LocalGroup())
        if self.strategy.local_sgd is not None:
            return LocalSgd(self, engine, self.strategy.local_sgd)
        return Synchronous(self, engine)

    def _place_tables(self, worker: Worker) -> TableGroup:
        """On the workers' GPUs if all the tables can be there, and otherwise on the job's usual shards."""
        backings = {name: table._backing for name, table in self.tables.items()}
        gpu, *others = {backing.gpu if backing.fits_gpu else None for backing in backings.values()}
        can_hold = gpu is not None and not others and worker.can_hold_shards
        if not all(comm.roll_call(can_hold, "fleet.distributed_model")):
            return worker.tables()
        from oarlock.table.remote.gpu_shards import GpuShards

        assert gpu is not None
        gpu_bytes = {name: backing.gpu_bytes for name, backing in backings.items()}
        return GpuShards(worker.client_of_workers(), gpu, gpu_bytes, updates.merge)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a distributed model is a plain one."""
        return type(None), ()


def _before_storing(model: torch.nn.Module, *_: object) -> None:
    if (replica := replica_of(model)) is not None:
        replica.late_check.raise_for_fault()


def _before_loading(model: torch.nn.Module, *_: object) -> None:
    if (replica := replica_of(model)) is not None and not comm.lockstep():
        replica.mode.settle()


def _after_loading(model: torch.nn.Module, _: object) -> None:
    if (replica := replica_of(model)) is not None:
        replica.statistics.take()
        # In the async modes each worker would otherwise send the change as training, and the servers add them all up.
        replica.mode.reloaded()


class _OpenCalls(threading.local):
    """The calls of distributed models that a thread is in, innermost last."""

    def __init__(self) -> None:
        self.stack: list[tuple[Replica, context.Forward, contextlib.ExitStack]] = []


_open = _OpenCalls()


def _before_forward(model: torch.nn.Module, inputs: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if (replica := replica_of(model)) is None:
        return None
    rows = empty_slices.count_rows(inputs, named)
    if rows is not None and torch.is_grad_enabled():
        world.rows = rows
        replica.rows = rows
        replica.note_rows(rows)
        origins.note(model, (*inputs, *named.values()))
    if torch.compiler.is_compiling() and replica.is_plain:
        return None
    _enter(replica, rows)
    return empty_slices.fill((inputs, named)) if rows == 0 else None


@context.never_compiled
def _enter(replica: Replica, rows: int | None) -> None:
    if not capture.is_capturing():
        if not replica.model.training:
            replica.late_check.raise_for_fault()
        phases.begin(phases.FORWARD, training=torch.is_grad_enabled())
    else:
        if torch.is_grad_enabled():
            replica.check_capture()
        phases.drop_step()  # Counting it would ask the GPU for times, which a capture forbids.
    with contextlib.ExitStack() as scope:
        call = replica.begin_call(rows, scope)
        _open.stack.append((replica, call, scope.pop_all()))


def _after_forward(model: torch.nn.Module, _: Any, outputs: Any) -> Any:
    replica = replica_of(model)
    if replica is None or (torch.compiler.is_compiling() and replica.is_plain):
        return None
    return _leave(replica, outputs)


@context.never_compiled
def _leave(replica: Replica, outputs: Any) -> Any:
    if not _open.stack or _open.stack[-1][0] is not replica:  # A hook before ours has raised.
        return None
    _, call, scope = _open.stack.pop()
    scope.close()
    if replica.precision is not None:
        outputs = replica.precision.widen(outputs)
    if not call.rows:
        outputs = empty_slices.cut(outputs)
    if replica.watches_backward and any(parameter.requires_grad for parameter in replica.model.parameters()):
        backward.mark(outputs, replica, call)
    if phases.timing():
        phases.switch(phases.LOSS)
        for leaf in [outputs] if isinstance(outputs, torch.Tensor) else nested.leaves(outputs):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(time_backward)
    return outputs
