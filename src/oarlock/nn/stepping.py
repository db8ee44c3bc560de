"""Stepping tables from a plain torch optimizer that holds their handles, as `Adam(model.parameters())` does."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oarlock.errors import ConfigError, NonFiniteError
from oarlock.nn.backing import Backing
from oarlock.nn.handle import Handle
from oarlock.table import columns
from oarlock.table.columns import Columns

# Optimizers square gradients, and the square of anything larger is infinite in float32.
LARGEST_GRADIENT = 1e18
# Kept in a parameter group, so that it is stored with the optimizer's state.
_BASE_RATE = "lr_at_full_table_rate"


class Layer(Protocol):
    """What this module needs of a `SparseEmbedding`."""

    handle: Handle
    _backing: Backing

    @property
    def name(self) -> str: ...


class _Step(NamedTuple):
    table: Layer
    update: Columns
    lr: float


# The tables that no wrapper steps, by the `id` of their handles.
_watched: "weakref.WeakValueDictionary[int, Layer]" = weakref.WeakValueDictionary()
_taken: "weakref.WeakKeyDictionary[torch.optim.Optimizer, list[_Step]]" = weakref.WeakKeyDictionary()


def watch(table: Layer) -> None:
    _register_hooks()
    _watched[id(table.handle)] = table


def unwatch(table: Layer) -> None:
    _watched.pop(id(table.handle), None)


def scheduled_from(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> float | None:
    """The rate that the user gave this group, if a scheduler has since replaced it."""
    if "max_lr" in group:  # OneCycleLR makes up its own initial rate.
        return float(defaults["lr"])
    return float(group["initial_lr"]) if "initial_lr" in group else None


def followed(table_rate: float, rate: float, base: float) -> float:
    """A table's rate changes by the same factor as that of the group that holds its handle."""
    return table_rate * float(rate) / base if base else table_rate


def refuse_eval(table: Layer) -> None:
    if table.handle.read_in_eval and table.handle.requires_grad and table.handle.grad is None:
        raise ConfigError(
            f"table {table.name!r} was looked up in eval() mode, so this step would not train it. "
            "Call model.train() first, or freeze the table with requires_grad_(False)"
        )


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(
    optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not _watched:
        return None
    _taken.pop(optimizer, None)  # Left by a step that raised.
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _take(optimizer)
        return None
    # Lightning runs forward and backward in the closure, so the gradients do not exist yet.
    wrapped = functools.partial(_take_after, closure, optimizer)
    if len(args) > 1:
        return (args[0], wrapped, *args[2:]), kwargs
    return args, kwargs | {"closure": wrapped}


def _take_after(closure: Callable[[], Any], optimizer: torch.optim.Optimizer) -> Any:
    loss = closure()
    _take(optimizer)
    return loss


def _take(optimizer: torch.optim.Optimizer) -> None:
    """Take the tables' gradients out of the dense optimizer's sight."""
    steps = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            table = _watched.get(id(parameter))
            if table is None:
                continue
            refuse_eval(table)
            update = table.handle.take_gradient()
            if update is not None:
                _check_optimizer(optimizer, table)
                steps.append(_Step(table, update, _rate(table, group, optimizer.defaults)))
    if not steps:
        return
    # A GradScaler leaves it to a fused optimizer to unscale, and to skip a step that overflowed.
    if getattr(optimizer, "found_inf", False):
        return
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        steps = [step._replace(update=columns.scaled(step.update, 1 / float(scale))) for step in steps]
    for step in steps:
        if not columns.all_below(step.update["gradient"], LARGEST_GRADIENT):
            raise NonFiniteError(f"the gradient of table {step.table.name!r} is not finite, so nothing was updated")
    _taken[optimizer] = steps


def _check_optimizer(optimizer: torch.optim.Optimizer, table: Layer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ConfigError(f"LBFGS cannot train table {table.name!r}; freeze the table, or choose another optimizer")
    group = table._backing.table.group
    if group.workers > 1 or not group.lockstep:
        raise ConfigError(
            f"table {table.name!r} is shared with other processes, so step it through fleet.distributed_optimizer"
        )


def _rate(table: Layer, group: dict[str, Any], defaults: Mapping[str, Any]) -> float:
    own = table._backing.spec.optimizer.lr
    if group.get("lr") is None:  # Some optimizers choose their own rates.
        return own
    if _BASE_RATE not in group:
        # A warm-up written by hand has lowered the rate before the first step.
        given = max(float(group["lr"]), float(defaults.get("lr") or 0))
        group[_BASE_RATE] = scheduled_from(group, defaults) or given
    return followed(own, group["lr"], group[_BASE_RATE])


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not _taken:
        return
    steps = _taken.pop(optimizer, [])
    for engine in dict.fromkeys(step.table._backing.engine for step in steps):
        own = {step.table.name: step for step in steps if step.table._backing.engine is engine}
        engine.commit({name: step.update for name, step in own.items()}, {name: step.lr for name, step in own.items()})
        engine.end_step()
