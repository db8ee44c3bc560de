"""One worker's copy of a model."""

import contextlib
import weakref
from collections.abc import Callable

import torch

from oarlock.errors import ConfigError
from oarlock.nn import capture, context
from oarlock.nn.dropout import RowDropout
from oarlock.nn.embedding import tables_of
from oarlock.nn.handle import dense_only
from oarlock.parallel import recompute
from oarlock.parallel.exchange import drift
from oarlock.parallel.exchange.late_check import LateCheck
from oarlock.parallel.layers import batch_norm, random_numbers
from oarlock.parallel.loss import mixing
from oarlock.parallel.loss.merging import Merger
from oarlock.parallel.loss.terms import Loss
from oarlock.parallel.loss.weighting import Weighting
from oarlock.parallel.precision import Precision
from oarlock.parallel.strategy import DistributedStrategy
from oarlock.profiler import phases
from oarlock.runtime import background, comm, tuning
from oarlock.runtime.world import world


class Replica:
    """What one worker knows about a distributed model.

    Attributes:
        parameters: The dense ones, with any that only the optimizer has.
        owned: The `id` of each of those, and of each table's handle.
        held_tables: Those whose handle a wrapped optimizer has. Any of the model's optimizers steps the others.
        in_step: Whether other workers take the same steps on other slices of the same batches.
        splits_batches: Whether an update is put together from several slices, of one worker or of many.
        rows: The size of the slice that the model was last called on with gradients, since the last step.
        rates: Gives the optimizer's learning rates.
        flush: Applies the batches that gradient merging holds.
        steps: How many updates the optimizer has made.
        statistics: Batch norm's running statistics as they were before this step, if a step may be skipped.
    """

    def __init__(self, model: torch.nn.Module, strategy: DistributedStrategy) -> None:
        self.model = model
        self.strategy = strategy
        self.tables = tables_of(model)
        self.parameters: dict[str, torch.Tensor] = {}
        self.handles = {name: table.handle for name, table in self.tables.items()}
        self.owned = set(map(id, self.handles.values()))
        self.held_tables: set[str] = set()
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.in_step = comm.size() > 1 and strategy.mode == "sync" and strategy.local_sgd is None
        self.splits_batches = self.in_step or strategy.gradient_merge > 1
        self.rows: int | None = None
        self._had_rows = False
        self._has_stepped = False
        self.rates: Callable[[], list[float]] = list
        self.flush: Callable[[], None] = lambda: None
        self.steps = 0
        self._calls = 0
        self._check_supported()
        self._check_same()
        on_cpu = any(parameter.is_cpu for parameter in dense_only(model.parameters()))
        background.set_cores_full(on_cpu and tuning.threads_fill_cores(1 if world.host is None else world.host.size))
        drift.share([*dense_only(model.parameters()), *model.buffers()])
        self.global_norms = batch_norm.use_global_batch(model) if self.in_step else []
        may_skip = strategy.amp == "fp16" or strategy.on_nonfinite == "skip"
        self.statistics = batch_norm.StatisticsBackup(model.modules() if may_skip else [])
        self._step_has_begun = False
        if comm.size() > 1:
            random_numbers.vary_dropout(model)
        self._drops_by_row = False
        for path, module in model.named_modules():
            if isinstance(module, RowDropout):
                module.path = path
                self._drops_by_row = True
        recompute.apply(model, strategy.recompute)
        self.precision = Precision(strategy.amp) if strategy.amp else None
        self.late_check = LateCheck()
        self.weighting = Weighting()
        self.mixing = mixing.Search()
        self.merger = None
        if strategy.gradient_merge > 1:
            self.merger = Merger(self.parameters, self.handles, self.weighting, in_step=self.in_step)
        self.watches_backward = self.splits_batches or strategy.amp == "fp16"
        # Sharding replaces the parameters. An optimizer that was made before is pointed at the new ones.
        self.replaced: dict[torch.Tensor, torch.Tensor] = {}

    @property
    def is_plain(self) -> bool:
        """Whether a call needs nothing of ours, so that `torch.compile` can keep it in one graph."""
        return comm.size() == 1 and not (self.watches_backward or self.tables or self.precision or self._drops_by_row)

    @property
    def has_tables_on_gpu(self) -> bool:
        """Whether it has tables, and all their rows are on this worker's GPU."""
        return comm.size() == 1 and bool(self.tables) and all(table._backing.on_gpu for table in self.tables.values())

    def check_capture(self) -> None:
        """Raise unless a CUDA graph could replay this model's backward pass."""
        if self.watches_backward:
            raise ConfigError('a CUDA graph cannot hold the training of several workers, gradient_merge or amp "fp16"')
        if len(self.optimizers) > 1 and (unheld := sorted(self.tables.keys() - self.held_tables)):
            raise capture.refusal(unheld[0], "each optimizer would step it. Give its parameters to one of them")

    @property
    def has_rows(self) -> bool:
        """Whether any of the slices behind the gradients had rows. It outlasts a step, for another optimizer's."""
        gradients = (handle.grad for handle in self.handles.values())  # A table may be called apart from its model.
        return self._had_rows or self.last_rows() > 0 or any(each is not None and len(each) for each in gradients)

    def note_rows(self, rows: int) -> None:
        """A slice of this size may add to the gradients."""
        self._had_rows = rows > 0 or (self._had_rows and not self._has_stepped)
        self._has_stepped = False

    def last_rows(self) -> int:
        """The size of this step's slice: as the model saw it, or else as the dataset handed it out."""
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
        self._has_stepped = True
        self.steps = steps
        self._calls = 0
        self._step_has_begun = False
        self.statistics.take()  # For a script that calls the model's parts directly, and never the model.

    def check_drift(self) -> None:
        """Raise if workers that should be equal are not. Every worker calls this."""
        if self.in_step:
            drift.check({} if self.replaced else self.parameters, self.rates())

    def add(self, parameters: dict[str, torch.Tensor]) -> None:
        self.parameters |= parameters
        self.owned |= set(map(id, parameters.values()))
        if self.precision is not None:
            self.precision.adopt(parameters.values())

    def begin_call(self, rows: int | None, scope: contextlib.ExitStack) -> context.Forward:
        """Set up one call of the model. Closing `scope` undoes that."""
        model = self.model
        if torch.is_grad_enabled() and not self._step_has_begun:
            self._step_has_begun = True
            self.statistics.take()  # The script may have loaded others since the last step.
        if rows is None:  # The inputs do not show their size, and 0 would mean blank rows.
            rows = self.last_rows() or 1
        call = context.Forward(rows)
        if self._drops_by_row and model.training:
            call = context.Forward(rows, self._first_row(rows), (self.steps, self._calls))
            self._calls += 1
        scope.enter_context(context.in_forward(call))
        if not rows:  # Global batch norms leave the blank rows out themselves.
            scope.enter_context(batch_norm.statistics_kept(set(model.modules()) - set(self.global_norms)))
        varies_dropout = comm.size() > 1 and model.training
        if varies_dropout or self.precision is not None:
            device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
            if varies_dropout:
                scope.enter_context(random_numbers.own_random_numbers(device))
            if self.precision is not None:
                scope.enter_context(self.precision.autocast(device))
        return call

    def _first_row(self, rows: int) -> int:
        if not self.in_step:  # There is no global batch, so give each worker a range of its own.
            return comm.index() << 32
        with phases.during(phases.PEERS):
            return sum(comm.roll_call(rows, "a forward with dropout in train() mode")[: comm.index()])

    def _check_supported(self) -> None:
        if self.tables and self.strategy.local_sgd is not None:
            raise ConfigError('local_sgd cannot average tables; use mode "geo", which does the same for them')
        if self.tables and self.strategy.sharding == 3:
            raise ConfigError("sharding 3 is for models without tables, whose rows are sharded already; use sharding 1")
        for path, module in self.model.named_modules():
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse:
                raise ConfigError(f"{path} has sparse=True; use oarlock.SparseEmbedding, or set sparse=False")

    def _check_same(self) -> None:
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        if lazy := [name for name, tensor in tensors if torch.nn.parameter.is_lazy(tensor)]:
            raise ConfigError(f"{lazy[0]} has no shape yet; run the model once before fleet.distributed_model")
        mine = [f"{name} {tensor.dtype}{list(tensor.shape)}" for name, tensor in tensors] + [*self.tables]
        first, *others = comm.all_gather_json(mine, "fleet.distributed_model")
        for index, theirs in enumerate(others, 1):
            if theirs != first:
                difference = ", ".join(sorted({*first} ^ {*theirs})[:4]) or "the order of their parameters"
                raise ConfigError(f"workers 0 and {index} built different models; they differ in {difference}")
