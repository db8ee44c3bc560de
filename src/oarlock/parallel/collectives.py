"""Collectives for users' code. Every worker calls each, in the same order."""

import builtins
from typing import Any, TypeVar, cast

import numpy as np
import torch

from oarlock.errors import ConfigError
from oarlock.nn import context
from oarlock.parallel.job import roles
from oarlock.parallel.loss import summing
from oarlock.profiler import phases
from oarlock.runtime import comm

T = TypeVar("T")

_FOLDS: dict[str, Any] = {"sum": builtins.sum, "max": max, "min": min}


def barrier_worker() -> None:
    """Wait until every worker has got here."""
    roles.worker()
    with phases.during(phases.PEERS):
        comm.barrier("fleet.barrier_worker")


def all_reduce(value: T, op: str = "sum") -> T:
    """The "sum", "max" or "min" over workers of a tensor, an array or a number. It has no gradient."""
    roles.worker()
    if op not in _FOLDS:
        raise ConfigError(f"fleet.all_reduce: op is {op!r}; it must be one of {', '.join(_FOLDS)}")
    with phases.during(phases.PEERS):
        return _fold(value, op)


def _fold(value: T, op: str) -> T:
    if isinstance(value, torch.Tensor):
        result = value.detach().clone(memory_format=torch.contiguous_format)
        _reduce(result, op)
        return cast(T, result)
    if isinstance(value, int | float):
        # A total may be the int 0 on a worker that had no rows and a float on the others.
        numbers = comm.all_gather_json(value, "fleet.all_reduce")
        return cast(T, _FOLDS[op](numbers))
    array = np.array(value, order="C")
    _reduce(torch.from_numpy(array), op)
    return cast(T, array.tolist() if isinstance(value, list) else array[()])


def _reduce(tensor: torch.Tensor, op: str) -> None:
    what = f"fleet.all_reduce, the {op} of {_describe(tensor, *tensor.shape)}"
    comm.barrier(what)
    comm.all_reduce(tensor, op, what)


def _describe(tensor: torch.Tensor, *shape: object) -> str:
    """For the name of a call, which workers compare. Gloo would abort on tensors that differ, or mix them up."""
    return f"{tensor.device.type} {str(tensor.dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"


@context.never_compiled
def all_gather(tensor: torch.Tensor) -> torch.Tensor:
    """Join the workers' tensors along their first dimension, which may differ. Gradients flow back to each."""
    roles.worker()
    tensor = torch.atleast_1d(tensor)
    if comm.size() == 1:
        return tensor
    return summing.gather(_real(tensor), f"fleet.all_gather of {_describe(tensor, ':', *tensor.shape[1:])}")


@context.never_compiled
def mean(values: torch.Tensor, weight: torch.Tensor | None = None) -> torch.Tensor:
    """The weighted mean of every worker's `values`, with the gradient that it has in one process.

    Use it for a figure to log, and for a loss that is reduced by hand: sample weights, tokens, or only some rows.
    Values of weight 0 are ignored, even NaN, and a mean of nothing is 0. In the async and geo modes no
    step waits, so a mean that needs a gradient is this worker's alone.

    Examples:
        >>> losses, clicked = torch.tensor([1.0, 9.0, 3.0]), torch.tensor([1.0, 0.0, 1.0])
        >>> fleet.mean(losses, weight=clicked)
        tensor(2.)
    """
    roles.worker()
    values = _widened(values)
    if weight is None:
        values = _real(values)
        total = values.sum()
        count = values.new_tensor(values.numel())
    else:
        # Weights of shape [rows] weigh the rows of [rows, n], where broadcasting would match them to n.
        if weight.ndim > values.ndim or any(w not in (1, v) for w, v in zip(weight.shape, values.shape, strict=False)):
            raise ConfigError(f"fleet.mean: weights {list(weight.shape)} do not fit values {list(values.shape)}")
        weight = weight.detach().to(values).reshape(*weight.shape, *[1] * (values.ndim - weight.ndim)).expand_as(values)
        total = _real(values.where(weight != 0, 0) * weight).sum()
        count = _real(weight).sum()
    all_total, all_count = _over_workers(torch.stack([total, count]), "fleet.mean")
    all_count = all_count.detach()
    result = all_total / all_count.where(all_count != 0, 1)
    return summing.mark_global(result.to(values.dtype), count)


@context.never_compiled
def sum(values: torch.Tensor) -> torch.Tensor:
    """The sum of every worker's `values`, with the gradient that it has in one process.

    In the async and geo modes no step waits, so a sum that needs a gradient is this worker's alone.

    Examples:
        >>> fleet.sum(torch.tensor([1.0, 9.0, 3.0]))
        tensor(13.)
    """
    roles.worker()
    values = _widened(values)
    return summing.mark_global(_over_workers(_real(values).sum(), "fleet.sum").to(values.dtype))


def _over_workers(own: torch.Tensor, what: str) -> torch.Tensor:
    if comm.size() == 1 or (not comm.lockstep() and own.requires_grad):
        return own
    with phases.during(phases.PEERS):
        comm.barrier(what)
    return summing.total(own.to("cpu", torch.float64), what).to(own.device)


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without the blank rows that stand in for an empty slice."""
    return torch.atleast_1d(tensor)[:0] if context.on_blank_rows() else tensor
