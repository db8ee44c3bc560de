"""Stepping tables from a plain torch optimizer that holds their handles, as `Adam(model.parameters())` does."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oarlock.errors import ConfigError, NonFiniteError
from oarlock.nn import capture, context
from oarlock.nn.backing import Backing
from oarlock.nn.handle import Handle
from oarlock.nn.updates import is_finite
from oarlock.table import columns
from oarlock.table.columns import Columns

# Kept in a parameter group, so that it is stored with the optimizer's state.
_PEAK_RATE = "peak_lr"
# The key of our hook among an optimizer's own. Torch numbers those from 0, so it cannot clash.
_HOOK_ID = -1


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


def layer_of(parameter: torch.Tensor) -> Layer | None:
    """The table that this parameter stands for, if it trains and no wrapper steps it."""
    return _watched.get(id(parameter)) if parameter.requires_grad else None


def rate_factor(group: dict[str, Any], optimizer: torch.optim.Optimizer) -> float:
    """What the rate of a table in this group is multiplied by: the group's rate, as a share of its highest so far.

    So a schedule or a warm-up reaches the table, and none takes it above the rate that it was given.
    """
    if group.get("lr") is None:  # Some optimizers choose their own rates.
        return 1.0
    rate = float(group["lr"])
    if "max_lr" in group:  # OneCycleLR ignores the optimizer's own rate.
        peak = float(group["max_lr"])
    else:
        first = group[_PEAK_RATE] if _PEAK_RATE in group else _first_rate(optimizer)
        peak = max(first, rate, float(group.get("initial_lr", 0)))
    group[_PEAK_RATE] = peak
    return rate / peak if peak else 0.0


def _first_rate(optimizer: torch.optim.Optimizer) -> float:
    """The `lr` that the optimizer was made with, which a warm-up may have lowered since, or 0 if we cannot tell."""
    given = optimizer.defaults.get("lr")
    unspecified = getattr(inspect.signature(type(optimizer)).parameters.get("lr"), "default", None)
    one_rate = len({float(group["lr"]) for group in optimizer.param_groups}) == 1
    return float(given) if one_rate and given is not None and given is not unspecified else 0.0


def outside_model(table: str) -> ConfigError:
    return ConfigError(
        f"table {table!r} is not part of the distributed model, so each worker would train its own. "
        "Wrap one module that holds it too, or freeze it"
    )


def refuse_eval(table: Layer) -> None:
    if table.handle.read_in_eval and table.handle.requires_grad and table.handle.grad is None:
        raise ConfigError(
            f"table {table.name!r} was looked up in eval() mode, so this step would not train it. "
            "Call model.train() first, or freeze the table with requires_grad_(False)"
        )


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_queue_last)
    register_optimizer_step_post_hook(_after_step)


@context.never_compiled
def _queue_last(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Take the gradients after the optimizer's own hooks, which may clip them."""
    if _watched:
        optimizer._optimizer_step_pre_hooks.pop(_HOOK_ID, None)
        optimizer._optimizer_step_pre_hooks[_HOOK_ID] = _before_step


@context.never_compiled
def _before_step(
    optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not _watched:
        return None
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
            capture.refuse_step()
            refuse_eval(table)
            if not _taken.get(optimizer):  # Or this is the parent's `step`, and its subclass's has the gradient.
                table.handle.refuse_parted_graph(table.name)
            update = table.handle.take_gradient()
            if update is not None:
                _check_optimizer(optimizer, table)
                rate = table._backing.spec.optimizer.lr * rate_factor(group, optimizer)
                steps.append(_Step(table, columns.scaled(update, -1 if group.get("maximize") else 1), rate))
    if not steps:  # A subclass's `step` that calls its parent's comes here twice, and `_taken` must survive that.
        return
    _taken.pop(optimizer, None)  # Left by a step that raised.
    # A GradScaler leaves it to a fused optimizer to unscale, and to skip a step that overflowed.
    if getattr(optimizer, "found_inf", False):
        return
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        steps = [step._replace(update=columns.scaled(step.update, 1 / float(scale))) for step in steps]
    for step in steps:
        if not is_finite(step.update):
            _renew_captured()
            raise NonFiniteError(f"the gradient of table {step.table.name!r} is not finite, so nothing was updated")
    _taken[optimizer] = steps


def _renew_captured() -> None:
    for table in list(_watched.values()):
        table.handle.renew_captured()


def _check_optimizer(optimizer: torch.optim.Optimizer, table: Layer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ConfigError(f"LBFGS cannot train table {table.name!r}; freeze the table, or choose another optimizer")
    group = table._backing.table.group
    if group.workers > 1 or not group.lockstep:
        raise ConfigError(
            f"table {table.name!r} is shared with other processes, so step it through fleet.distributed_optimizer"
        )


@context.never_compiled
def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if _watched:
        _renew_captured()
    if not _taken:
        return
    steps = _taken.pop(optimizer, [])
    for engine in dict.fromkeys(step.table._backing.engine for step in steps):
        own = {step.table.name: step for step in steps if step.table._backing.engine is engine}
        engine.commit({name: step.update for name, step in own.items()}, {name: step.lr for name, step in own.items()})
        engine.end_step()
