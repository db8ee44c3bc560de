"""`fleet.distributed_model`: one worker's copy of a model, and what keeps it in step with the others."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from oarlock.errors import ConfigError
from oarlock.fleet import inputs as origins
from oarlock.fleet import nested, recompute, runtime, standin
from oarlock.fleet.precision import Precision
from oarlock.nn.embedding import follow_parents, tables_of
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
            follow_parents(model)
    return model


def replica_of(model: torch.nn.Module) -> "Replica | None":
    return getattr(model, _ATTRIBUTE, None)


class Replica:
    def __init__(self, model: torch.nn.Module) -> None:
        from oarlock.fleet import modes

        worker = runtime.worker()
        self.model = model
        self.strategy = worker.strategy
        self.tables = tables_of(model)
        self.parameters: dict[str, torch.Tensor] = {}
        self.paused: list[torch.nn.Module] = []
        self._check_same()
        tuning.fit_threads(model, has_tables=bool(self.tables))
        matmul.fit(model)
        group = worker.tables() if self.tables or not world.lockstep else None
        for name, table in self.tables.items():
            assert group is not None
            table._backing.move(group, name, worker.table_key(name))
        share([*model.parameters(), *model.buffers()])
        recompute.apply(model, self.strategy.recompute)
        self.precision = Precision(self.strategy.amp, model) if self.strategy.amp else None
        # Sharding replaces the parameters. An optimizer that was made before is pointed at the new ones.
        self.replaced: dict[torch.Tensor, torch.Tensor] = {}
        self.mode: Mode = modes.choose(self, group, worker)
        self.parameters = dict(model.named_parameters())
        self.mode.adopt(list(self.parameters.values()))
        # Applies the batches that gradient merging holds. Set by the optimizer.
        self.flush: Callable[[], None] = lambda: None

    def settle(self) -> None:
        """Bring all workers and shards to one model that has seen every batch. Every worker calls this."""
        self.flush()
        self.mode.settle()

    def adopt(self, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Keep these parameters in step too, starting from worker 0's values."""
        known = {id(parameter) for parameter in self.parameters.values()}
        if new := {name: parameter for name, parameter in named if id(parameter) not in known}:
            self.parameters |= new
            share(list(new.values()))
            self.mode.adopt(list(new.values()))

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


def _before_forward(model: torch.nn.Module, inputs: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if (replica := replica_of(model)) is None:
        return None
    if not torch.compiler.is_compiling():
        phases.begin(phases.FORWARD, training=torch.is_grad_enabled())
    rows = standin.count_rows(inputs, named)
    if rows is not None and torch.is_grad_enabled():
        world.rows = rows
        origins.note(model, (*inputs, *named.values()))
    if rows == 0:
        world.standing_in = True
        # Blank rows must not enter running statistics.
        replica.paused = [m for m in model.modules() if m.training and getattr(m, "track_running_stats", False)]
        for module in replica.paused:
            module.training = False
        inputs, named = standin.fill((inputs, named))
    return (inputs, named) if replica.precision is None else replica.precision.enter((inputs, named))


def _after_forward(model: torch.nn.Module, _: Any, outputs: Any) -> Any:
    if (replica := replica_of(model)) is None:
        return None
    if replica.precision is not None:
        outputs = replica.precision.leave(outputs)
    if world.standing_in:
        world.standing_in = False
        for module in replica.paused:
            module.training = True
        outputs = standin.cut(outputs)
    if not torch.compiler.is_compiling() and phases.timing():
        phases.switch(phases.LOSS)
        for leaf in [outputs] if isinstance(outputs, torch.Tensor) else nested.leaves(outputs):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(time_backward)
    return outputs


def time_backward(*_: object) -> None:
    """Called within backward, the earlier the better."""
    if phases.begin_backward():
        torch.autograd.Variable._execution_engine.queue_callback(lambda: phases.switch(phases.OTHER))
