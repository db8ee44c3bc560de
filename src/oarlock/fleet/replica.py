"""`fleet.distributed_model`: one worker's copy of a model, and what keeps it in step with the others."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from oarlock.errors import ConfigError
from oarlock.fleet import backward, drift, layers, nested, recompute, runtime, standin
from oarlock.fleet import inputs as origins
from oarlock.fleet.losses import Loss
from oarlock.fleet.merging import Merger
from oarlock.fleet.precision import Precision
from oarlock.fleet.weighting import Weighting
from oarlock.nn import context
from oarlock.nn.dropout import RowDropout
from oarlock.nn.embedding import tables_of
from oarlock.nn.handle import Handle, dense_only
from oarlock.profiler import phases
from oarlock.runtime import comm, matmul, tuning
from oarlock.runtime.world import world

if TYPE_CHECKING:
    from oarlock.fleet.modes import Mode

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
        setattr(model, _ATTRIBUTE, Replica(model))
        if _before_forward not in model._forward_pre_hooks.values():  # A deep copy has the hooks already.
            model.register_forward_pre_hook(_before_forward, with_kwargs=True, prepend=True)
            model.register_forward_hook(_after_forward, always_call=True)
            model.register_load_state_dict_pre_hook(_before_loading)  # type: ignore[no-untyped-call]
            model.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]
    return model


def replica_of(model: torch.nn.Module) -> "Replica | None":
    return getattr(model, _ATTRIBUTE, None)


class Replica:
    """What one worker knows about a distributed model.

    Attributes:
        parameters: The dense ones, with any that only the optimizer has.
        owned: The `id` of each of those, and of each table's handle.
        in_step: Whether other workers take the same steps on other slices of the same batches.
        splits_batches: Whether an update is put together from several slices, of one worker or of many.
        rows: The size of the slice that the model was last called on with gradients, since the last step.
        rates: Gives the optimizer's learning rates.
        flush: Applies the batches that gradient merging holds.
        steps: How many updates the optimizer has made.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        from oarlock.fleet import modes

        worker = runtime.worker()
        strategy = worker.strategy
        self.model = model
        self.strategy = strategy
        self.tables = tables_of(model)
        self.parameters: dict[str, torch.Tensor] = {}
        self.owned = {id(table.handle) for table in self.tables.values()}
        self.in_step = comm.size() > 1 and strategy.mode == "sync" and strategy.local_sgd is None
        self.splits_batches = self.in_step or strategy.gradient_merge > 1
        self.rows: int | None = None
        self.rates: Callable[[], list[float]] = list
        self.flush: Callable[[], None] = lambda: None
        self.steps = 0
        self._calls = 0
        self._check_same()
        tuning.fit_threads(model, has_tables=bool(self.tables))
        matmul.fit(model)
        group = worker.tables() if self.tables or not world.lockstep else None
        for name, table in self.tables.items():
            assert group is not None
            table._backing.move(group, name, worker.table_key(name))
        share([*dense_only(model.parameters()), *model.buffers()])
        self.global_norms = layers.use_global_batch(model) if self.in_step else []
        if comm.size() > 1:
            layers.draw_apart(model)
        self._drops_by_row = False
        for path, module in model.named_modules():
            if isinstance(module, RowDropout):
                module.path = path
                self._drops_by_row = True
        recompute.apply(model, strategy.recompute)
        self.precision = Precision(strategy.amp) if strategy.amp else None
        self.weighting = Weighting()
        self.merger = Merger(self) if strategy.gradient_merge > 1 else None
        self.watches_backward = self.splits_batches or strategy.amp == "fp16"
        if self.watches_backward:
            backward.watch(self)
        # Sharding replaces the parameters. An optimizer that was made before is pointed at the new ones.
        self.replaced: dict[torch.Tensor, torch.Tensor] = {}
        self.mode: Mode = modes.choose(self, group, worker)
        self._take_on({name: each for name, each in model.named_parameters() if not isinstance(each, Handle)})

    @property
    def is_plain(self) -> bool:
        """Whether a call needs nothing of ours, so that `torch.compile` can keep it in one graph."""
        return comm.size() == 1 and not (self.watches_backward or self.tables or self.precision or self._drops_by_row)

    def last_rows(self) -> int:
        return world.rows if self.rows is None else self.rows

    def weigh(self, loss: Loss, rows: int) -> tuple[context.Backward, list[float]]:
        """How a backward pass counts in the update, and a factor for each term of its loss."""
        if self.merger is not None:
            return self.merger.weigh(loss, rows)
        if self.in_step:
            return self.weighting.weigh(loss, rows)
        return context.Backward(rows, rows), []

    def end_step(self, steps: int) -> None:
        self.rows = None
        self.steps = steps
        self._calls = 0

    def settle(self) -> None:
        """Bring all workers and shards to one model that has seen every batch. Every worker calls this."""
        self.flush()
        self.mode.settle()

    def check_drift(self) -> None:
        """Raise if workers that should be equal are not. Every worker calls this."""
        if self.in_step:
            drift.check({} if self.replaced else self.parameters, self.rates())

    def adopt(self, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Keep these parameters in step too, starting from worker 0's values."""
        if new := {name: parameter for name, parameter in named if id(parameter) not in self.owned}:
            share(list(new.values()))
            self._take_on(new)

    def begin_call(self, rows: int | None, scope: contextlib.ExitStack) -> context.Forward:
        """Set up one call of the model. Closing `scope` undoes that."""
        model = self.model
        rows = self.last_rows() or 1 if rows is None else rows
        call = context.Forward(rows)
        if self._drops_by_row and model.training:
            call = context.Forward(rows, self._first_row(rows), (self.steps, self._calls))
            self._calls += 1
        scope.enter_context(context.in_forward(call))
        if not rows:  # Global batch norms leave the blank rows out themselves.
            scope.enter_context(recompute.statistics_kept(set(model.modules()) - set(self.global_norms)))
        draws_apart = comm.size() > 1 and model.training
        if draws_apart or self.precision is not None:
            device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
            if draws_apart:
                scope.enter_context(layers.own_random_numbers(device))
            if self.precision is not None:
                scope.enter_context(self.precision.autocast(device))
        return call

    def _first_row(self, rows: int) -> int:
        if not self.in_step:
            return comm.index() << 32
        with phases.during(phases.PEERS):
            return sum(comm.roll_call(rows, "a forward with dropout in train() mode")[: comm.index()])

    def _take_on(self, parameters: dict[str, torch.Tensor]) -> None:
        self.parameters |= parameters
        self.owned |= set(map(id, parameters.values()))
        if self.precision is not None:
            self.precision.adopt(parameters.values())
        self.mode.adopt(list(parameters.values()))

    def _check_same(self) -> None:
        if self.tables and self.strategy.local_sgd is not None:
            raise ConfigError('local_sgd cannot average tables; use mode "geo", which does the same for them')
        if self.tables and self.strategy.sharding == 3:
            raise ConfigError("sharding 3 is for models without tables, whose rows are sharded already; use sharding 1")
        for path, module in self.model.named_modules():
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse:
                raise ConfigError(f"{path} has sparse=True; use oarlock.SparseEmbedding, or set sparse=False")
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        if lazy := [name for name, tensor in tensors if torch.nn.parameter.is_lazy(tensor)]:
            raise ConfigError(f"{lazy[0]} has no shape yet; run the model once before fleet.distributed_model")
        mine = [f"{name} {tensor.dtype}{list(tensor.shape)}" for name, tensor in tensors] + [*self.tables]
        first, *others = comm.all_gather_json(mine, "fleet.distributed_model")
        for index, theirs in enumerate(others, 1):
            if theirs != first:
                difference = ", ".join(sorted({*first} ^ {*theirs})[:4]) or "the order of their parameters"
                raise ConfigError(f"workers 0 and {index} built different models; they differ in {difference}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a distributed model is a plain one."""
        return type(None), ()


def share(tensors: Sequence[torch.Tensor]) -> None:
    """Give every worker the values that worker 0 has."""
    if comm.size() == 1:
        return
    with torch.no_grad():
        for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors if tensor.numel()):
            group = [tensor for tensor in tensors if (tensor.dtype, tensor.device) == kind]
            flat = torch.cat([tensor.reshape(-1) for tensor in group])
            comm.broadcast(flat.view(torch.uint8), "sharing worker 0's weights")
            for tensor, values in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(values.view_as(tensor))


def _before_loading(model: torch.nn.Module, *_: object) -> None:
    if (replica := replica_of(model)) is not None and not comm.lockstep():
        replica.mode.settle()


def _after_loading(model: torch.nn.Module, _: object) -> None:
    """Otherwise, in the async modes, each worker would send the change as a difference, and the servers add them."""
    if (replica := replica_of(model)) is not None:
        replica.mode.reloaded()


class _OpenCalls(threading.local):
    """The calls of distributed models that a thread is in, innermost last."""

    def __init__(self) -> None:
        self.stack: list[tuple[Replica, context.Forward, contextlib.ExitStack]] = []


_open = _OpenCalls()


def _before_forward(model: torch.nn.Module, inputs: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if (replica := replica_of(model)) is None:
        return None
    rows = standin.count_rows(inputs, named)
    if rows is not None and torch.is_grad_enabled():
        world.rows = rows
        replica.rows = rows
        origins.note(model, (*inputs, *named.values()))
    if torch.compiler.is_compiling() and replica.is_plain:
        return None
    _enter(replica, rows)
    return standin.fill((inputs, named)) if rows == 0 else None


@context.never_compiled
def _enter(replica: Replica, rows: int | None) -> None:
    phases.begin(phases.FORWARD, training=torch.is_grad_enabled())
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
        outputs = standin.cut(outputs)
    if replica.watches_backward and any(parameter.requires_grad for parameter in replica.model.parameters()):
        backward.mark(outputs, replica, call)
    if phases.timing():
        phases.switch(phases.LOSS)
        for leaf in [outputs] if isinstance(outputs, torch.Tensor) else nested.leaves(outputs):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(time_backward)
    return outputs


def time_backward(*_: object) -> None:
    """Called within backward, the earlier the better."""
    if phases.begin_backward():
        torch.autograd.Variable._execution_engine.queue_callback(lambda: phases.switch(phases.OTHER))
