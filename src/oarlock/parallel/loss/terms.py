"""Taking a loss apart into its reductions over rows, by reading its autograd graph.

A worker's loss covers only its slice. How its gradient counts in the update depends on whether it is a sum
or a mean, and on how many values the mean has. `weighting` works that out from what is found here.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from oarlock.parallel.loss import graph, scales
from oarlock.parallel.loss.graph import NO_DATA, Node
from oarlock.parallel.loss.scales import Scale

# Torch's codes for the `reduction` of a loss function.
_MEAN = 1
_SUM = 2
_LINEAR = {
    *("Add", "Sub", "Rsub", "Neg", "Alias", "Clone", "ToCopy", "Where", "NanToNum", "Copy", "CopySlices"),
    *("View", "Reshape", "ReshapeAlias", "UnsafeView", "Squeeze", "Unsqueeze", "Expand"),
    *("Stack", "Cat", "Select", "Slice", "Unbind", "Sum", "Mean"),
}
_SUMS = {"Sum", "Nansum", "Dot"}
_NORMS = {"LinalgVectorNorm", "Norm"}
_NONLINEAR_REDUCTIONS = {*_NORMS, "Dist", "Std", "Var", "Max", "Min", "Amax", "Amin", "Median", "Logsumexp", "Prod"}


@dataclasses.dataclass
class Term:
    """One reduction over this worker's rows, or a penalty that every worker has.

    Attributes:
        nodes: Those that give it. A loop over the rows has one for each.
        count: What a mean divides by: its number of values, or their total weight. None for a sum.
        data: From `graph.data_digest`. A sum is a penalty if all workers have the same.
        problem: Why it cannot be split between workers, unless it is a penalty.
        scales: The constants that it is multiplied by. One may be a count, which makes a sum a mean.
        learned: Products with a learned weight above it, each with the place of that weight among its inputs.
    """

    nodes: list[Node]
    count: float | None = None
    data: int | None = None
    problem: str | None = None
    scales: list[Scale] = dataclasses.field(default_factory=list)
    learned: tuple[tuple[Node, int], ...] = ()


@dataclasses.dataclass
class Loss:
    """What a loss is made of.

    Attributes:
        global_counts: This worker's `count` for each `fleet.mean` in it, and None for each `fleet.sum`.
        has_penalty: Whether a parameter itself is added to it.
        has_unknown: Whether a part comes from the user's own autograd function. It counts as a mean over rows.
        is_nonlinear_in_global: Whether a function such as `sqrt` is applied to a `fleet.mean` or `fleet.sum`.
        problem: Why it cannot be split between workers.
    """

    terms: list[Term] = dataclasses.field(default_factory=list)
    global_counts: list[float | None] = dataclasses.field(default_factory=list)
    has_penalty: bool = False
    has_unknown: bool = False
    is_nonlinear_in_global: bool = False
    problem: str | None = None


class _Path(NamedTuple):
    """What lies between the loss and a node."""

    products: tuple[Node, ...] = ()
    learned: tuple[tuple[Node, int], ...] = ()


def take_apart(
    roots: Sequence[torch.Tensor],
    gradients: Sequence[torch.Tensor | None],
    rows: int,
    is_parameter: Callable[[torch.Tensor], bool],
) -> Loss:
    reader = _Reader(rows, is_parameter)
    for root, gradient in zip(roots, gradients, strict=True):
        if root.grad_fn is not None and root.numel() == 1:
            reader.read(root.grad_fn)
        elif root.grad_fn is not None and gradient is not None and bool((gradient == 1).all()):
            reader.loss.terms.append(Term([root.grad_fn]))
        else:  # The gradient comes from a loss that we cannot see.
            reader.loss.has_unknown = True
    return reader.finish()


class _Reader:
    """Walks down from a loss through linear operators, and makes a term of each reduction over rows that it meets."""

    def __init__(self, rows: int, is_parameter: Callable[[torch.Tensor], bool]) -> None:
        self.loss = Loss()
        self._rows = rows
        self._is_parameter = is_parameter
        self._seen: set[tuple[Node, _Path]] = set()
        self._waiting: list[tuple[Node, _Path]] = []
        self._paths: list[tuple[Term, _Path]] = []
        self._loops: dict[tuple[Node, _Path], Term] = {}
        self._total_weights: list[float] = []

    def read(self, root: Node) -> None:
        # Not recursive, since a loss that was added up in a loop is as deep as the loop is long.
        self._waiting.append((root, _Path()))
        while self._waiting:
            visit = self._waiting.pop()
            if visit not in self._seen:
                self._seen.add(visit)
                self._visit(*visit)

    def finish(self) -> Loss:
        # Only now, because label smoothing divides a sum by the total weight of the term beside it.
        for term, path in self._paths:
            # A mean of several terms divides by a constant, unless there is one for each row.
            is_loop = any(term is loop for loop in self._loops.values())
            above = [product for product in path.products if is_loop or graph.operator(product) != "Mean"]
            if products := [*above, *_products_within(term.nodes[0])]:
                counts = [self._rows, *self._total_weights, *_countable(term.nodes[0])]
                term.scales = [scales.of(product, counts) for product in products]
        return self.loss

    def _visit(self, node: Node, path: _Path) -> None:
        name = graph.operator(node)
        found = graph.inputs(node)
        if graph.is_global(node):
            count = node.metadata[graph.GLOBAL]
            self.loss.global_counts.append(None if count is None else float(count))
        elif not found:
            self.loss.has_penalty = True
        elif getattr(node, "_saved_reduction", None) in (_MEAN, _SUM):
            self._visit_torch_loss(node, found[0][1], path)
        elif (name in _SUMS or name == "Mean") and not graph.holds_totals(*found[0], self._rows):
            count = math.prod(found[0][1]) / max(math.prod(graph.output_shape(node)), 1)
            self._add(node, count if name == "Mean" else None, path)
        elif name in ("Mul", "Div", "Dot"):
            self._visit_product(node, path)
        elif _is_sum_of_powers(node) or (name in ("Unbind", "Select") and self._picked_from(node) is found[0][0]):
            self._add(node, None, path)
        elif name in _LINEAR:
            above = path._replace(products=(*path.products, node)) if name == "Mean" else path
            self._waiting += [(child, above) for child, _ in found]
        else:
            self._visit_other(node, name, path)

    def _visit_other(self, node: Node, name: str, path: _Path) -> None:
        found = graph.inputs(node)
        of_totals = all(graph.holds_totals(child, shape, self._rows) for child, shape in found)
        users_own = isinstance(node, torch.autograd.function.BackwardCFunction)
        if users_own and of_totals:
            self._waiting += [(child, path) for child, _ in found]
        elif name == "CompiledFunction":
            self._add(node, None, path, "is reduced within torch.compile, which hides whether it is a sum or a mean")
        elif users_own:
            self.loss.has_unknown = True
        elif of_totals and name not in _NONLINEAR_REDUCTIONS:
            self._add(node, None, path, f"applies {name.lower()} to a sum or mean of this worker's rows")
        elif name in _NONLINEAR_REDUCTIONS:
            self._add(node, None, path, f"takes the {name.lower()} of this worker's rows")
        else:
            self._add(node, None, path, "reduces this worker's rows in a way that is not a plain sum or mean")

    def _visit_torch_loss(self, node: Node, shape: tuple[int, ...], path: _Path) -> None:
        count = float(math.prod(shape))
        if hasattr(node, "_saved_total_weight"):  # Class weights and ignore_index are in it.
            count = float(node._saved_total_weight)
            self._total_weights.append(count)
        self._add(node, count if node._saved_reduction == _MEAN else None, path)

    def _visit_product(self, node: Node, path: _Path) -> None:
        operands = [child for child, _ in node.next_functions]
        commutes = graph.operator(node) != "Div"
        if len(operands) == 1 or operands[1] is None:
            self._waiting.append((operands[0], path._replace(products=(*path.products, node))))
        elif commutes and operands[0] is None:
            self._waiting.append((operands[1], path._replace(products=(*path.products, node))))
        elif operands[0] is not None and self._data(operands[1]) == NO_DATA:
            self._visit_weighted(node, 1, path)
        elif commutes and self._data(operands[0]) == NO_DATA:
            self._visit_weighted(node, 0, path)
        else:
            self._add(node, None, path, "multiplies or divides by a sum or mean of this worker's rows")

    def _visit_weighted(self, node: Node, place: int, path: _Path) -> None:
        weight = node.next_functions[place][0]
        self.loss.is_nonlinear_in_global |= any(map(graph.is_global, graph.below([weight])))
        self._waiting.append((node.next_functions[1 - place][0], path._replace(learned=(*path.learned, (node, place)))))

    def _add(self, node: Node, count: float | None, path: _Path, problem: str | None = None) -> None:
        term = Term([node], count, problem=problem, learned=path.learned)
        if problem is None and count in (None, 1) and (whole := self._picked_from(node)) is not None:
            # A loop over the rows is one sum, however many rows a worker has.
            if (whole, path) in self._loops:
                self._loops[whole, path].nodes.append(node)
                return
            self._loops[whole, path] = term
            term.count = None
        elif count is None:  # A mean needs no such test: any weights that add up to one leave a penalty as it is.
            term.data = self._data(node)
        if term.data == NO_DATA and any(map(graph.is_global, graph.below([node]))):
            self.loss.is_nonlinear_in_global = True
            return
        self.loss.terms.append(term)
        self._paths.append((term, path))

    def _picked_from(self, node: Node) -> Node | None:
        return graph.picked_from(node, self._rows)

    def _data(self, node: Node) -> int | None:
        return graph.data_digest(node, self._rows, self._is_parameter)


def _is_sum_of_powers(node: Node) -> bool:
    """Whether it is `x.norm(1)` or `x.norm() ** 2`."""
    exponent = 1
    if graph.operator(node) == "Pow":
        exponent = getattr(node, "_saved_exponent", 0)
        node = node.next_functions[0][0]
    return graph.operator(node) in _NORMS and getattr(node, "_saved_ord", getattr(node, "_saved_p", None)) == exponent


def _products_within(reduction: Node) -> list[Node]:
    """Those by one number that come just before a sum or mean, as in `(losses / len(y)).sum()`."""
    if graph.operator(reduction) not in ("Sum", "Mean"):
        return []
    return [node for node in graph.factors(reduction) if not getattr(graph.constant(node), "ndim", 0)]


def _countable(reduction: Node) -> list[float]:
    """What a script may have counted to turn this sum into a mean: its values, or their weights or masks."""
    if graph.operator(reduction) == "Pow":
        reduction = reduction.next_functions[0][0]
    summed, shape = graph.inputs(reduction)[0]
    counts: list[float] = [math.prod(shape[:end]) for end in range(1, len(shape) + 1)]
    counts.append(math.prod(shape[:1] + shape[2:]))  # All but the classes.
    weights = [graph.constant(node) for node in graph.factors(reduction)]
    for node in (reduction, summed):
        if hasattr(node, "_saved_ignore_index"):
            weights.append(node._saved_target != node._saved_ignore_index)
        elif hasattr(node, "_saved_reduction"):
            weights.append(getattr(node, "_saved_weight", 0))
        elif graph.operator(node) == "MaskedFill":
            weights.append(~node._saved_mask)
        elif graph.operator(node) == "Where":
            weights.append(node._saved_condition if node.next_functions[0][0] is not None else ~node._saved_condition)
    return counts + [float(each.sum()) for each in weights if isinstance(each, torch.Tensor) and each.ndim]
