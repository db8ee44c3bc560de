"""Seeing the loss before its backward pass begins.

Weighting a loss's terms and scaling it for fp16 both start from the loss itself, and torch has no hook that is
given it. So `torch.autograd.backward`, which `loss.backward()` calls, is wrapped, though only in a process with
a model that needs it. A pass that does not reach such a model goes straight through.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from oarlock.nn import context
from oarlock.parallel import nested, precision
from oarlock.parallel.loss import graph, terms, weighting
from oarlock.parallel.loss.graph import Node
from oarlock.parallel.replica import Replica
from oarlock.profiler import phases

_watched: "weakref.WeakSet[Replica]" = weakref.WeakSet()


def watch(replica: Replica) -> None:
    _wrap_torch()
    _watched.add(replica)


def watches_one() -> bool:
    """Whether no other distributed model of this process can start a collective in a backward pass."""
    return len(_watched) == 1


def mark(outputs: Any, replica: Replica, call: context.Forward) -> None:
    """Let backward find out which call made these outputs, whatever has been fetched or run since."""
    for leaf in [outputs] if isinstance(outputs, torch.Tensor) else nested.leaves(outputs):
        if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
            graph.notes_of(leaf)[graph.CALL] = weakref.ref(replica), call


@functools.cache
def _wrap_torch() -> None:
    plain = torch.autograd.backward

    @functools.wraps(plain)
    @context.never_compiled
    def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        roots = _as_list(tensors)
        nested_pass = context.backward() is not None  # As a reentrant checkpoint runs.
        if not _watched or nested_pass or not _trains(kwargs.get("inputs")):
            plain(tensors, grad_tensors, *args, **kwargs)
        else:
            _run(roots, grad_tensors, lambda gradients: plain(roots, gradients, *args, **kwargs))

    torch.autograd.backward = backward


def _as_list(tensors: Any) -> list[Any]:
    if isinstance(tensors, Mapping):
        return list(tensors.values())
    single = isinstance(tensors, torch.Tensor | torch.autograd.graph.GradientEdge)
    return [tensors] if single else list(tensors)


def _trains(inputs: Any) -> bool:
    """Whether a pass with these `inputs` reaches parameters. One for saliency is no concern of the other workers."""
    return not isinstance(inputs, torch.Tensor | Sequence | Mapping) or any(map(_owner, _as_list(inputs)))


def _owner(tensor: torch.Tensor) -> Replica | None:
    return next((replica for replica in _watched if id(tensor) in replica.owned), None)


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or _owner(tensor) is not None


def _run(roots: list[Any], gradients: Any, run: Callable[[Any], None]) -> None:
    """Call `run`, which is torch's own backward, with the loss's terms weighted and scaled."""
    tensors = [root for root in roots if isinstance(root, torch.Tensor) and root.requires_grad]
    nodes = [torch.autograd.graph.get_gradient_edge(tensor).node for tensor in tensors]
    replica, rows = _find_model(nodes)
    if replica is None:
        run(gradients)
        return
    phases.begin_backward()
    loss = terms.Loss()
    if replica.splits_batches:
        given = {} if gradients is None else dict(zip(map(id, roots), _as_list(gradients), strict=True))
        loss = terms.take_apart(tensors, [given.get(id(tensor)) for tensor in tensors], rows, _is_parameter)
    if replica.in_step:
        loss.problem = replica.mixing.problem(loss, rows, _is_parameter)
    current, factors = replica.weigh(loss, rows)
    with contextlib.ExitStack() as stack:
        stack.callback(phases.switch, phases.OTHER)
        stack.enter_context(weighting.applied(loss.terms, factors))
        if replica.precision is not None and replica.precision.scale != 1:
            leaves = [node.variable for node in graph.below(nodes) if graph.operator(node) == "AccumulateGrad"]
            owners = [replica, *map(_owner, leaves)]
            scale = min(owner.precision.scale for owner in owners if owner and owner.precision)
            current = dataclasses.replace(current, loss_scale=scale)
            gradients = precision.scaled(roots, None if gradients is None else _as_list(gradients), scale)
            for leaf in leaves:
                owner = _owner(leaf)
                if owner is None or owner.precision is None:  # A model with fp16 keeps this hook on its own.
                    stack.enter_context(leaf.register_hook(precision.unscale))
        if replica.in_step and not (current.rows or replica.merger or replica.replaced):
            stack.enter_context(_earlier_gradients_kept(replica))
        stack.enter_context(context.in_backward(current))
        run(gradients)
        for finish in current.afterwards:
            finish()


@contextlib.contextmanager
def _earlier_gradients_kept(replica: Replica) -> Iterator[None]:
    """An empty slice's gradients are dropped, and the others' bring back the earlier sum, unless all are empty."""
    earlier = {parameter: parameter.grad for parameter in replica.parameters.values()}
    for parameter in earlier:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in earlier.items():
            if parameter.grad is None:
                parameter.grad = gradient


def _find_model(nodes: list[Node]) -> tuple[Replica | None, int]:
    """A distributed model that the pass reaches, and the rows that the loss covers."""
    calls: dict[context.Forward, Replica] = {}
    owner = None
    for node in graph.below(nodes, stop=lambda node: graph.CALL in node.metadata):
        if graph.CALL in node.metadata:
            reference, call = node.metadata[graph.CALL]
            if (replica := reference()) is not None:
                calls[call] = replica
        elif owner is None and graph.operator(node) == "AccumulateGrad":
            owner = _owner(node.variable)
    if calls:
        return next(iter(calls.values())), max(call.rows for call in calls)
    # The model's parts were called directly, so it has seen no batch.
    return owner, 0 if owner is None else owner.last_rows()
