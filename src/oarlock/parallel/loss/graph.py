"""Questions about the nodes of an autograd graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import xxhash
from torch.utils._pytree import tree_leaves

# `torch.autograd.graph.Node`, whose saved values differ by operator.
Node = Any

# Where `metadata` says that a node's result is the same on every worker.
GLOBAL = "oarlock.global"
# Where it says which call of a distributed model has returned that result.
CALL = "oarlock.call"
# What `data_digest` gives for a result that depends on no worker's rows.
NO_DATA = 0

_LOOKUPS = {"Embedding", "EmbeddingBag", "_Lookup", "_Blank"}
_READS_BY_INDEX = {*_LOOKUPS, "Index", "IndexSelect", "Gather", "Take"}
_ELEMENTWISE = {"Add", "Sub", "Rsub", "Mul", "Div", "Where", "Pow", "Maximum", "Minimum", "Lerp"}
_PICKS = {"Unbind", "Select"}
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


def constant(product: Node) -> torch.Tensor | float:
    """The operand of a product or quotient that needs no gradient."""
    first_is_constant = product.next_functions[0][0] is None
    names = ("_saved_self",) if first_is_constant else ("_saved_other", "_saved_tensor")
    return next((getattr(product, name) for name in names if hasattr(product, name)), 1.0)


def factors(reduction: Node) -> Iterator[Node]:
    """The products with constants that directly make up what a reduction adds."""
    node = reduction
    while len(found := inputs(node)) == 1:
        if operator(node) in ("Mul", "Dot") or (operator(node) == "Div" and node.next_functions[0][0] is not None):
            yield node
        elif node is not reduction and operator(node) not in {"Neg", *_RESHAPES}:
            return
        node = found[0][0]


def data_digest(root: Node, rows: int, is_parameter: Callable[[torch.Tensor], bool]) -> int | None:
    """What data a result depends on, which tells a penalty from a loss over rows.

    It is `NO_DATA` if only parameters and collectives go into it, and None if this worker's rows do. For a result
    such as `weight[chosen]`, which may be either, it is a digest of the data, for the workers to compare.
    Data needs no gradient, so it is not in the graph, and shows only as an operand that is missing.
    """
    readers = []
    for node in below([root], stop=is_global):
        if is_global(node):
            continue
        name = operator(node)
        # This has a line for each row. A digest would not do, since two slices may have the same ids by chance.
        if (CALL in node.metadata or name in _LOOKUPS) and output_shape(node)[:1] == (rows,):
            return None
        if name == "AccumulateGrad" and not is_parameter(node.variable):
            return None
        has_data = any(child is None for child, _ in node.next_functions) and not _operand_is_constant(node)
        if has_data or name in _READS_BY_INDEX:
            readers.append(node)
    digest = xxhash.xxh32()
    for node in readers:
        if not (arrays := _saved_data(node)):
            return None
        for array in arrays:
            digest.update(array.tobytes())
    return (digest.intdigest() or 1) if readers else NO_DATA


def _saved_data(node: Node) -> list[Any]:
    if operator(node) == "_Lookup":
        tally = node.lookup.tally
        return [each.cpu().numpy() if torch.is_tensor(each) else each for each in (tally["ids"], tally["counts"])]
    saved = tree_leaves([getattr(node, name) for name in dir(node) if name.startswith("_saved_")])
    tensors = [each for each in saved if isinstance(each, torch.Tensor) and not each.requires_grad]
    return [each.to_dense().cpu().double().numpy() for each in tensors]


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


def picked_from(node: Node, rows: int) -> Node | None:
    """If a tensor was computed from one row, as in a Python loop over them, the node that made all the rows."""
    shape: tuple[int, ...] = ()
    while shape[:1] != (rows,) or operator(node) in _PICKS:
        if not (found := inputs(node)) or is_global(node):
            return None
        child, shape = found[0]
        if operator(node) in _PICKS and shape[0] == rows and acts_on_first_dimension(node, shape):
            return None if holds_totals(child, shape, rows) else child
        node = child
    return None


def acts_on_first_dimension(node: Node, shape: tuple[int, ...]) -> bool:
    """Whether an operator works along that of its input, which has this shape. With no `dim` it works along all."""
    saved = getattr(node, "_saved_dim", None)
    # Torch gives a negative dimension as an unsigned number.
    dimensions = [each - 2**64 if each >= 2**63 else each for each in tree_leaves(saved or 0)]
    return bool(shape) and any(each % len(shape) == 0 for each in dimensions)


def _reduces_rows(node: Node, shape: tuple[int, ...], rows: int) -> bool:
    # The first dimension may be time, with the rows second.
    return acts_on_first_dimension(node, shape) and (shape[0] == rows or rows not in output_shape(node))
