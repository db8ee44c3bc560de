"""`fleet.distributed_optimizer`: one optimizer for a model's dense parameters and its tables."""

from collections.abc import Callable
from typing import Any

import torch

from oarlock import comm
from oarlock.errors import ConfigError, NonFiniteError
from oarlock.fleet.replica import Replica, distributed_model, replica_of
from oarlock.log import logger
from oarlock.table.options import check_number


def distributed_optimizer(optimizer: torch.optim.Optimizer | None, model: torch.nn.Module) -> "DistributedOptimizer":
    """Wrap `optimizer` so that `step()` also steps the model's tables. Every worker calls this.

    Pass None for a model that has nothing but tables. Give schedulers the optimizer that this returns.
    """
    if isinstance(optimizer, DistributedOptimizer) or not isinstance(optimizer, torch.optim.Optimizer | None):
        raise ConfigError("fleet.distributed_optimizer takes a plain torch optimizer, and then the model")
    replica = replica_of(distributed_model(model))
    assert replica is not None
    return DistributedOptimizer(optimizer or torch.optim.SGD([{"params": []}]), replica)


class DistributedOptimizer(torch.optim.Optimizer):
    """The wrapped optimizer's `param_groups`, and then one for each table, whose "lr" a scheduler can drive.

    Attributes:
        steps: How many steps it has been asked to take.
        skipped: How many of those it skipped because a gradient was not finite.
    """

    def __init__(self, inner: torch.optim.Optimizer, replica: Replica) -> None:
        super().__init__([{"params": []}], inner.defaults)
        self._inner, self._replica = inner, replica
        self.steps = self.skipped = 0
        self._table_groups: list[dict[str, Any]] = [
            inner.defaults | {"params": [], "table": name, "lr": table._backing.spec.optimizer.lr}
            for name, table in replica.tables.items()
        ]
        self._link()
        for table in replica.tables.values():
            table._backing.has_optimizer = True

    def _link(self) -> None:
        self._dense_groups = [group for group in self._inner.param_groups if group["params"]]
        self.param_groups = self._dense_groups + self._table_groups
        self.state = self._inner.state
        # A learned loss scale, say, may be the optimizer's and not the model's.
        self._replica.adopt(
            (f"param_groups[{g}][{p}] of the optimizer", parameter)
            for g, group in enumerate(self._dense_groups)
            for p, parameter in enumerate(group["params"])
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_inner"):  # The base class calls this before we have one.
            self._inner.add_param_group(param_group)
            self._link()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)
        self._replica.mode.discard()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update dense parameters and tables, or neither if a gradient is not finite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        comm.check()
        mode = self._replica.mode
        self.steps += 1
        if (fault := mode.review()) is None:
            mode.push({group["table"]: _rate(group) for group in self._table_groups})
            if self._dense_groups:
                self._inner.step()
        elif self._replica.strategy.on_nonfinite == "skip":
            self.skipped += 1
            if comm.index() == 0 or not comm.lockstep():
                logger.warning("skipped step %d: the gradient of %s is not finite", self.steps, fault)
        else:
            mode.discard()
            raise NonFiniteError(
                f"step {self.steps}: the gradient of {fault} is not finite, so nothing was updated. "
                'Look for NaN in the data or lower the learning rate, or set the strategy\'s on_nonfinite to "skip"'
            )
        mode.end_step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The dense state and the tables' learning rates. The rows' own state is in the model's tables."""
        tables = [dict(group) for group in self._table_groups]
        return self._inner.state_dict() | {"table_groups": tables, "steps": self.steps, "skipped": self.skipped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        stored = {group["table"]: group for group in state_dict.get("table_groups", ())}
        for group in self._table_groups:
            group.update(stored.get(group["table"], {}))
        self.steps, self.skipped = state_dict.get("steps", 0), state_dict.get("skipped", 0)
        self._link()


def _rate(group: dict[str, Any]) -> float:
    return check_number(f"table {group['table']!r}", "lr", float(group["lr"]))
