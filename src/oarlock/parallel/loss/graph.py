"""Questions about the nodes of an autograd graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

# `torch.autograd.graph.Node`, whose saved values differ by operator.
Node = Any

# Where `metadata` says that a node's result is the same on every worker.
GLOBAL = "oarlock.global"

_READS_BY_INDEX = {"Embedding", "EmbeddingBag", "Index", "IndexSelect", "Gather", "Take", "_Lookup", "_Blank"}
_ELEMENTWISE = {"Add", "Sub", "Rsub", "Mul", "Div", "Where", "Pow", "Maximum", "Minimum", "Lerp"}
_RESHAPES = {"View", "Reshape", "ReshapeAlias", "UnsafeView", "Squeeze", "Unsqueeze", "Stack", "Cat"}


def operator(node: Node) -> str:
    """The name of the forward operator, such as "Mean"."""
    name: str = type(node).__name__
    return name.rpartition("Backward")[0] or name


def inputs(node: Node) -> list[tuple[Node, tuple[int, ...]]]:
    """The nodes that made those of its inputs that need a gradient, each with that input's shape."""
    return [
        (child, tuple(child._input_metadata[index].shape)) for child, index in node.next_functions if child is not None
    ]


def output_shape(node: Node) -> tuple[int, ...]:
    return tuple(node._input_metadata[0].shape)


def below(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """Each node that `roots` lead to. One at which to `stop` is given, but not what lies under it."""
    waiting = list(roots)
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        yield node
        if stop(node):
            continue
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)


def notes_of(result: torch.Tensor) -> dict[str, Any]:
    """Where anyone may keep notes with the node that made `result`."""
    node: Node = result.grad_fn
    notes: dict[str, Any] = node.metadata
    return notes


def is_global(node: Node) -> bool:
    return GLOBAL in node.metadata


def depends_on_rows(root: Node, is_parameter: Callable[[torch.Tensor], bool]) -> bool:
    """Whether a result comes from this worker's data, and not only from parameters and collectives.

    Data needs no gradient, so it is not in the graph. It shows as an operand that is missing.
    """
    for node in below([root], stop=is_global):
        if is_global(node):
            continue
        name = operator(node)
        if name == "AccumulateGrad":
            if not is_parameter(node.variable):
                return True
            continue
        has_data = any(child is None for child, _ in node.next_functions) and not _operand_is_constant(node)
        if has_data or name in _READS_BY_INDEX:
            return True
    return False


def _operand_is_constant(node: Node) -> bool:
    """A constant, such as the centre of a penalty, is no larger than the parameter that it is combined with."""
    if hasattr(node, "_saved_reduction"):
        return True
    return operator(node) in _ELEMENTWISE and any(shape == output_shape(node) for _, shape in inputs(node))


def holds_totals(node: Node, shape: tuple[int, ...], rows: int) -> bool:
    """Whether a tensor has been reduced over the rows already, as a stack of several tasks' losses has."""
    while shape:
        found = inputs(node)
        name = operator(node)
        if name in ("Sum", "Mean"):
            return _reduces_rows(node, found[0][1], rows)
        if name not in _RESHAPES:
            found = [(child, its_shape) for child, its_shape in found if its_shape == shape]
        if not found:
            return False
        node, shape = found[0]
    return True


def _reduces_rows(node: Node, shape: tuple[int, ...], rows: int) -> bool:
    # Torch gives a negative dimension as an unsigned number.
    dimensions = [each - 2**64 if each >= 2**63 else each for each in getattr(node, "_saved_dim", None) or [0]]
    if not shape or not any(each % len(shape) == 0 for each in dimensions):
        return False
    # The first dimension may be time, with the rows second.
    return shape[0] == rows or rows not in output_shape(node)
