"""Collectives that gradients flow through.

A worker's gradient is later multiplied by its weight. The gradients made here allow for that, so that the
sum over workers is the gradient that one process would get.
"""

import weakref
from typing import Any

import torch

from oarlock.nn import context
from oarlock.parallel.loss import graph
from oarlock.profiler import phases
from oarlock.runtime import comm
from oarlock.runtime.world import world

# The nodes that make a collective in backward.
_nodes: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_pending() -> bool:
    """Whether the rest of this backward pass may hold one of these collectives."""
    return any(node.done_in != torch._C._current_graph_task_id() for node in _nodes)


def total(own: torch.Tensor, what: str) -> torch.Tensor:
    """The sum of every worker's `own`."""
    # One more element counts the workers whose part needs a gradient.
    summed = torch.cat([own.detach().reshape(-1), own.new_tensor([own.requires_grad])])
    with phases.during(phases.PEERS):
        comm.all_reduce(summed, what=what)
    result = summed[:-1].view(own.shape)
    if not torch.is_grad_enabled() or not (own.requires_grad or summed[-1]):
        return result
    # A worker whose part is a constant must still join the others in backward.
    tracked = own if own.requires_grad else own.detach().requires_grad_()
    return mark_global(_Total.apply(tracked, result, what))  # type: ignore[no-untyped-call]


def gather(own: torch.Tensor, what: str) -> torch.Tensor:
    """Every worker's `own`, joined along the first dimension."""
    return mark_global(_Gather.apply(own, what))  # type: ignore[no-untyped-call]


def mark_global(result: torch.Tensor, count: torch.Tensor | None = None) -> torch.Tensor:
    """Record that every worker has this same result. A mean gives this worker's `count` of values."""
    if result.grad_fn is not None:
        graph.notes_of(result)[graph.GLOBAL] = count
    return result


def _register(node: Any, what: str) -> None:
    node.what = what
    node.done_in = None
    _nodes.add(node)


def _spread(node: Any, gradient: torch.Tensor) -> torch.Tensor:
    """Sum the workers' weighted gradients of a result that all have used, and divide out this worker's weight."""
    node.done_in = torch._C._current_graph_task_id()
    current = context.backward()
    weight = world.rows if current is None else current.weight
    if current is not None and not current.rows:  # Its loss may be NaN, which multiplying by zero would keep.
        gradient = gradient.nan_to_num(0, 0, 0)
    return total(gradient * weight, f"the gradient of {node.what}") / (weight or 1)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, _: torch.Tensor, result: torch.Tensor, what: str) -> torch.Tensor:
        _register(node, what)
        return result.clone()

    @staticmethod
    def backward(node: Any, *gradients: Any) -> tuple[torch.Tensor, None, None]:
        return _spread(node, gradients[0]), None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, own: torch.Tensor, what: str) -> torch.Tensor:
        with phases.during(phases.PEERS):
            pieces = comm.all_gather_tensors(own, what)
        _register(node, "fleet.all_gather")
        start = sum(map(len, pieces[: comm.index()]))
        node.own = slice(start, start + len(own))
        return torch.cat(pieces)

    @staticmethod
    def backward(node: Any, *gradients: Any) -> tuple[torch.Tensor, None]:
        return _spread(node, gradients[0])[node.own], None
