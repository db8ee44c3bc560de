"""`fleet.distributed_optimizer`: one optimizer for a model's dense parameters and its tables."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oarlock import kernels
from oarlock.errors import ConfigError
from oarlock.log import logger
from oarlock.nn import capture, context, stepping
from oarlock.nn.context import Backward
from oarlock.parallel.exchange import finite, late_check
from oarlock.parallel.groups import Groups
from oarlock.parallel.model import DistributedModel, distributed_model, replica_of
from oarlock.profiler import phases
from oarlock.runtime import comm
from oarlock.table import columns
from oarlock.table.options import check_number


def distributed_optimizer(optimizer: torch.optim.Optimizer | None, model: torch.nn.Module) -> "DistributedOptimizer":
    """Wrap `optimizer` so that `step()` also steps the model's tables. Every worker calls this.

    None will do for a model that has nothing but tables. A scheduler may be given either optimizer.

    Examples:
        >>> model = fleet.distributed_model(torch.nn.Sequential(oarlock.SparseEmbedding(8), torch.nn.Linear(8, 1)))
        >>> optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()), model)
        >>> model(torch.tensor([7, 2**62, 7])).mean().backward()
        >>> optimizer.step()  # dense and sparse
        >>> len(model[0])
        2
    """
    if isinstance(optimizer, DistributedOptimizer) or not isinstance(optimizer, torch.optim.Optimizer | None):
        raise ConfigError("fleet.distributed_optimizer takes a plain torch optimizer, and then the model")
    replica = replica_of(distributed_model(model))
    assert replica is not None
    return DistributedOptimizer(optimizer or torch.optim.SGD([{"params": []}]), replica)


class DistributedOptimizer(torch.optim.Optimizer):
    """The wrapped optimizer's `param_groups`, and then one for each table, whose "lr" a scheduler can drive.

    Attributes:
        steps: How many updates it has been asked to make. With `gradient_merge`, several calls make one.
        skipped: How many of those it skipped because a gradient was not finite.
        grad_norm: With `clip_norm`, the norm of the last update's gradients before clipping.
    """

    def __init__(self, inner: torch.optim.Optimizer, replica: DistributedModel) -> None:
        super().__init__([{"params": []}], inner.defaults)
        self._replica = replica
        self._groups = Groups(inner, replica)
        # Stored with a checkpoint. Without dense parameters, which optimizer was given makes no difference.
        self._kind = type(inner).__name__ if self._groups.dense else "SGD"
        self.grad_norm: float | None = None
        self.steps = 0
        self.skipped = 0
        replica.optimizers.add(self)
        replica.flush = self._flush
        replica.rates = self._groups.rates
        self._link()
        # A GradScaler then sets `found_inf` before it calls `step`, which lets us refuse it.
        self._step_supports_amp_scaling = bool(replica.tables)
        self._stepping = False
        if replica.tables:
            inner.register_step_pre_hook(self._refuse_bypass)
        replica.statistics.take()
        replica.mode.engine.has_optimizer = True
        for table in replica.tables.values():
            stepping.unwatch(table)
        phases.claim()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        if not hasattr(self, "_groups"):  # The base class is setting itself up.
            return []
        self._groups.reconcile()
        return self._groups.dense + self._groups.tables

    @param_groups.setter
    def param_groups(self, _: object) -> None:
        """Only the base class assigns to it."""

    def _link(self) -> None:
        """Bring `state` and the model's replica up to date with the groups."""
        self.state = self._groups.state
        self._replica.held_tables |= self._groups.held.keys()
        # A learned loss scale, say, may be the optimizer's and not the model's.
        self._replica.adopt(
            (f"param_groups[{g}][{p}] of the optimizer", parameter)
            for g, group in enumerate(self._groups.dense)
            for p, parameter in enumerate(group["params"])
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_groups"):
            self._groups.add(param_group)
            self._link()

    def zero_grad(self, set_to_none: bool = True) -> None:
        with self._others_tables_kept():
            self._replica.mode.discard()
        others = self._others_tables()
        for name, handle in self._replica.handles.items():
            if name not in others:
                handle.zero_captured(set_to_none=set_to_none)
        inner = self._groups.optimizer
        if set_to_none and type(inner).zero_grad is torch.optim.Optimizer.zero_grad:
            # All that torch's would do, without the profiler's record, which costs a small model 3% of a step.
            for group in inner.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        else:
            inner.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update dense parameters and tables, or neither if a gradient is not finite."""
        if self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks:
            return self.profile_hook_step(DistributedOptimizer._step)(self, closure)
        return self._step(closure)

    # This keeps torch from wrapping every call in `profile_hook_step`, whose cost the inner step has paid already.
    step.hooked = True  # type: ignore[attr-defined]

    @context.never_compiled
    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        capture.refuse_step()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        comm.check()
        if hasattr(self, "found_inf"):
            raise ConfigError('a GradScaler cannot unscale tables; drop it, and set the strategy\'s amp to "fp16"')
        if not self._replica.model.training:  # A table in eval() within a model that trains is frozen on purpose.
            for table in self._replica.tables.values():
                stepping.refuse_eval(table)
        if not self._accumulating:  # No backward pass has run in Python, so any gradient is a replay's.
            for name in self._replica.handles.keys() - self._others_tables():
                self._replica.handles[name].refuse_parted_graph(name)
        merger = self._replica.merger
        if merger is None:
            with self._others_tables_kept():
                self._update(None)
        else:
            merger.take(self._replica.last_rows())
            self._replica.mode.discard()
            if merger.batches == self._replica.strategy.gradient_merge:
                self._flush()
        phases.note_step()
        self._replica.late_check.raise_for_fault(leaving=late_check.STEPS_AHEAD)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The dense state and the tables' learning rates. With `sharding`, every worker must call it.

        The rows' own state is in the model's tables.
        """
        state = self._groups.state_dict()
        own: dict[str, Any] = {"steps": self.steps, "skipped": self.skipped}
        if (precision := self._replica.precision) is not None:
            own["loss_scale"] = {self._replica.strategy.amp: [precision.scale, precision.good_steps]}
        return state | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._groups.load_state_dict(state_dict)
        self.steps = state_dict.get("steps", 0)
        self.skipped = state_dict.get("skipped", 0)
        self._replica.end_step(self.steps)
        scaling = state_dict.get("loss_scale", {}).get(self._replica.strategy.amp)
        if scaling and self._replica.precision is not None:
            self._replica.precision.scale, self._replica.precision.good_steps = scaling
        self._link()

    @property
    def _accumulating(self) -> bool:
        """Whether some training is not yet in the model that all workers share."""
        return self._replica.mode.accumulating

    def _others_tables(self) -> set[str]:
        """Those that another of the model's optimizers holds."""
        return self._replica.held_tables - self._groups.held.keys()

    @contextlib.contextmanager
    def _others_tables_kept(self) -> Iterator[None]:
        """Set their gradients aside."""
        handles = [self._replica.handles[name] for name in self._others_tables()]
        gradients = [handle.take_gradient() for handle in handles]
        try:
            yield
        finally:
            for handle, gradient in zip(handles, gradients, strict=True):
                if gradient is not None:
                    handle.set_gradient(gradient)

    def _refuse_bypass(self, *_: object) -> None:
        if not self._stepping:
            raise ConfigError("step the optimizer that fleet.distributed_optimizer returned, or the tables never train")

    def _flush(self) -> None:
        """Make an update of the batches that gradient merging holds, however few."""
        merger = self._replica.merger
        if merger is not None and merger.batches:
            try:
                self._update(merger.give())
            finally:
                self.zero_grad()  # Or the next batch would be added to the mean of these.

    def _update(self, merged: Backward | None) -> None:
        mode = self._replica.mode
        self.steps += 1
        with phases.during(phases.DENSE):
            try:
                if self._can_check_late():
                    self._commit_unless_gpu_objects()
                else:
                    self._check_and_commit(merged)
            except BaseException:
                mode.discard()
                raise
            mode.end_step()
        self._replica.end_step(self.steps)

    def _check_and_commit(self, merged: Backward | None) -> None:
        precision = self._replica.precision
        fault = self._replica.mode.review(merged)
        overflowed = precision is not None and precision.adjust_scale(finite=fault is None)
        if fault is None:
            self._commit()
        else:
            self._skip(fault, overflowed=overflowed)

    def _can_check_late(self) -> bool:
        """Whether the host need not know if this step is skipped."""
        replica = self._replica
        strategy = replica.strategy
        if not replica.has_tables_on_gpu or replica.watches_backward or len(replica.optimizers) > 1:
            return False
        if strategy.on_nonfinite == "skip" or strategy.clip_norm is not None:
            return False
        specs = [table._backing.spec for table in replica.tables.values()]
        if any(spec.has_penalty or spec.max_rows is not None for spec in specs):
            return False
        devices = {each.device for each in (*replica.parameters.values(), *replica.handles.values())}
        return len(devices) == 1 and (not self._groups.dense or late_check.can_skip(self._groups.optimizer))

    def _commit_unless_gpu_objects(self) -> None:
        replica = self._replica
        replica.mode.collect(None)
        with replica.late_check.guarding(self.steps, replica.mode.updates, replica.parameters, self._groups.optimizer):
            self._commit()

    def _commit(self) -> None:
        strategy = self._replica.strategy
        self._groups.reconcile()
        rates = {group["table"]: _rate(group) for group in self._groups.tables}
        updates = self._replica.mode.updates
        for name, group in self._groups.held.items():
            if group.get("maximize") and name in updates:
                updates[name] = columns.scaled(updates[name], -1)
        scale = 1.0 if strategy.clip_norm is None else self._clip(strategy.clip_norm, rates)
        # The user's optimizer goes first: if it raises, no row has moved.
        if self._groups.dense:
            self._stepping = True
            try:
                self._groups.optimizer.step()
            finally:
                self._stepping = False
        self._replica.mode.commit(rates, scale)

    def _skip(self, fault: str, *, overflowed: bool) -> None:
        if not overflowed and self._replica.strategy.on_nonfinite != "skip":
            raise finite.error(self.steps, fault)
        self.skipped += 1
        self._replica.statistics.restore()
        if not overflowed and (comm.index() == 0 or not self._replica.mode.one_optimizer):
            logger.warning("skipped step %d: the gradient of %s is not finite", self.steps, fault)

    @torch.no_grad()
    def _clip(self, limit: float, rates: dict[str, float]) -> float:
        """Clip the dense gradients, and return the factor, for the tables to use too."""
        parameters = [parameter for group in self._groups.dense for parameter in group["params"]]
        gradients = [finite.local(parameter.grad) for parameter in parameters if parameter.grad is not None]
        squares = _squared_norm(gradients)
        if self._replica.replaced:
            comm.all_reduce(squares, what="the norm of the gradients")
        self.grad_norm = math.sqrt(float(squares) + self._replica.mode.sparse_squares(rates))
        if (factor := min(limit / (self.grad_norm + 1e-6), 1.0)) < 1 and gradients:
            torch._foreach_mul_(gradients, factor)
        return factor


def _squared_norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    """Ours sums in float64, in an order that no thread count changes. On a GPU, torch's takes one launch for all."""
    if all(gradient.is_cpu and gradient.is_floating_point() for gradient in gradients):
        return torch.tensor(math.fsum(float(kernels.frobenius_norm(g)) ** 2 for g in gradients), dtype=torch.float64)
    return torch.nn.utils.get_total_norm(gradients).double().square().cpu()


def _rate(group: dict[str, Any]) -> float:
    return check_number(f"table {group['table']!r}", "lr", float(group["lr"]))
