"""Taking a loss apart into its reductions over rows, by reading its autograd graph.

A worker's loss covers only its slice. How its gradient counts in the update depends on whether it is a sum
or a mean, and on how many values the mean has. `weighting` works that out from what is found here.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch

from oarlock.parallel.loss import graph
from oarlock.parallel.loss.graph import Node

_MEAN = 1
_SUM = 2
_LINEAR = {
    *("Add", "Sub", "Rsub", "Neg", "Alias", "Clone", "ToCopy", "Where", "NanToNum", "Copy", "CopySlices"),
    *("View", "Reshape", "ReshapeAlias", "UnsafeView", "Squeeze", "Unsqueeze", "Expand"),
    *("Stack", "Cat", "Select", "Slice", "Unbind", "Sum", "Mean"),
}
_NORMS = {"LinalgVectorNorm", "Norm"}
_NONLINEAR_REDUCTIONS = {*_NORMS, "Std", "Var", "Max", "Min", "Amax", "Amin", "Median", "Logsumexp", "Prod"}


class Scale(NamedTuple):
    """A constant by which a sum is divided, or the inverse of one by which it is multiplied.

    Attributes:
        counted: Set if `divisor` equals something that this worker could have counted, such as its rows.
    """

    kind: Literal["number", "tensor", "factor"]
    divisor: float
    counted: float | None = None


@dataclasses.dataclass
class Term:
    """One reduction over this worker's rows.

    Attributes:
        count: What a mean divides by: its number of values, or their total weight. None for a sum.
        scales: For a sum, the constants between it and the loss. One may be a count, which makes it a mean.
        learned: Products with a learned weight above it, each with the place of that weight among its inputs.
    """

    node: Node
    count: float | None
    scales: list[Scale] = dataclasses.field(default_factory=list)
    learned: tuple[tuple[Node, int], ...] = ()


@dataclasses.dataclass
class Loss:
    """What a loss is made of.

    Attributes:
        terms: The reductions that are local to this worker.
        global_counts: This worker's `count` for each `fleet.mean` in it, and None for each `fleet.sum`.
        has_penalty: Whether a part depends on the parameters alone.
        has_unknown: Whether a part comes from an operator that is not known here. It counts as a mean over rows.
        bends_global: Whether a function such as `sqrt` is applied to a `fleet.mean` or `fleet.sum`.
        problem: Why it cannot be split between workers.
    """

    terms: list[Term] = dataclasses.field(default_factory=list)
    global_counts: list[float | None] = dataclasses.field(default_factory=list)
    has_penalty: bool = False
    has_unknown: bool = False
    bends_global: bool = False
    problem: str | None = None


class _Path(NamedTuple):
    """What lies between the loss and a node."""

    products: tuple[Node, ...] = ()
    learned: tuple[tuple[Node, int], ...] = ()


def take_apart(roots: Iterable[torch.Tensor], rows: int, is_parameter: Callable[[torch.Tensor], bool]) -> Loss:
    reader = _Reader(rows, is_parameter)
    for root in roots:
        if root.grad_fn is not None and root.numel() == 1:
            reader.read(root.grad_fn)
        else:
            reader.loss.has_unknown = True
    return reader.finish()


class _Reader:
    def __init__(self, rows: int, is_parameter: Callable[[torch.Tensor], bool]) -> None:
        self.loss = Loss()
        self._rows = rows
        self._is_parameter = is_parameter
        self._seen: set[Node] = set()
        self._waiting: list[tuple[Node, _Path]] = []
        self._sums: list[tuple[Term, _Path]] = []
        self._total_weights: list[float] = []

    def read(self, root: Node) -> None:
        # Not recursive, since a loss that was added up in a loop is as deep as the loop is long.
        self._waiting.append((root, _Path()))
        while self._waiting:
            node, path = self._waiting.pop()
            if node not in self._seen:
                self._seen.add(node)
                self._visit(node, path)

    def finish(self) -> Loss:
        # Only now, because label smoothing divides a sum by the total weight of the term beside it.
        for term, path in self._sums:
            scales = (self._scale(product, term.node) for product in path.products)
            term.scales = [scale for scale in scales if scale is not None]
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
        elif name in ("Sum", "Mean") and not graph.holds_totals(*found[0], self._rows):
            count = math.prod(found[0][1]) / max(math.prod(graph.output_shape(node)), 1)
            self._add(node, count if name == "Mean" else None, path)
        elif name in ("Mul", "Div"):
            self._visit_product(node, path)
        elif name == "Pow" and self._squares_a_norm(node):
            self._add(node, None, path)
        elif name in _LINEAR:
            self._waiting += [(child, path) for child, _ in found]
        elif name in _NONLINEAR_REDUCTIONS:
            self._refuse(node, f"takes the {name.lower()} of this worker's rows")
        elif all(graph.holds_totals(child, shape, self._rows) for child, shape in found):
            if isinstance(node, torch.autograd.function.BackwardCFunction):  # The user's own, or compiled.
                self._waiting += [(child, path) for child, _ in found]
            else:
                self._refuse(node, f"applies {name.lower()} to a sum or mean of this worker's rows")
        elif name == "CompiledFunction":
            self._refuse(node, "is reduced within torch.compile, which hides whether it is a sum or a mean")
        else:
            self.loss.has_unknown = True

    def _visit_torch_loss(self, node: Node, shape: tuple[int, ...], path: _Path) -> None:
        count = float(math.prod(shape))
        if hasattr(node, "_saved_total_weight"):  # Class weights and ignore_index are in it.
            count = float(node._saved_total_weight)
            self._total_weights.append(count)
        self._add(node, count if node._saved_reduction == _MEAN else None, path)

    def _visit_product(self, node: Node, path: _Path) -> None:
        operands = [child for child, _ in node.next_functions]
        if len(operands) == 1 or operands[1] is None:
            self._waiting.append((operands[0], path._replace(products=(*path.products, node))))
        elif graph.operator(node) == "Mul" and operands[0] is None:
            self._waiting.append((operands[1], path._replace(products=(*path.products, node))))
        elif operands[0] is not None and not self._depends_on_rows(operands[1]):
            self._visit_weighted(node, 1, path)
        elif graph.operator(node) == "Mul" and not self._depends_on_rows(operands[0]):
            self._visit_weighted(node, 0, path)
        else:
            self._refuse(node, "multiplies or divides by a sum or mean of this worker's rows")

    def _visit_weighted(self, node: Node, place: int, path: _Path) -> None:
        weight = node.next_functions[place][0]
        self.loss.bends_global |= any(map(graph.is_global, graph.below([weight])))
        self._waiting.append((node.next_functions[1 - place][0], path._replace(learned=(*path.learned, (node, place)))))

    def _squares_a_norm(self, node: Node) -> bool:
        norm = node.next_functions[0][0]
        if graph.operator(norm) not in _NORMS or getattr(node, "_saved_exponent", None) != 2:
            return False
        return getattr(norm, "_saved_ord", getattr(norm, "_saved_p", None)) == 2

    def _add(self, node: Node, count: float | None, path: _Path) -> None:
        # A mean of parameters needs no such test: any weights that add up to one leave it as it is.
        if count is None and not self._depends_on_rows(node):
            self._note_same_everywhere(node)
            return
        term = Term(node, count, learned=path.learned)
        self.loss.terms.append(term)
        if count is None:
            self._sums.append((term, path))

    def _refuse(self, node: Node, problem: str) -> None:
        if self._depends_on_rows(node):
            self.loss.problem = problem
        else:
            self._note_same_everywhere(node)

    def _note_same_everywhere(self, node: Node) -> None:
        if any(map(graph.is_global, graph.below([node]))):
            self.loss.bends_global = True
        else:
            self.loss.has_penalty = True

    def _depends_on_rows(self, node: Node) -> bool:
        return graph.depends_on_rows(node, self._is_parameter)

    def _scale(self, product: Node, total: Node) -> Scale | None:
        constant = _constant(product)
        if isinstance(constant, torch.Tensor) and constant.numel() != 1:  # A weight for each task.
            return None
        value = float(constant)
        if graph.operator(product) == "Mul":
            scale = Scale("factor", 1 / value if value else math.inf)
        else:
            scale = Scale("tensor" if _was_tensor(constant) else "number", value)
        return scale._replace(counted=self._matching_count(scale, total))

    def _matching_count(self, scale: Scale, total: Node) -> float | None:
        if graph.operator(total) == "Pow":
            total = total.next_functions[0][0]
        summed, shape = graph.inputs(total)[0]
        counts: list[float] = [self._rows, *self._total_weights]
        counts += [math.prod(shape[:end]) for end in range(1, len(shape) + 1)]
        counts.append(math.prod(shape[:1] + shape[2:]))  # All but the classes.
        if graph.operator(summed) == "Mul" and len(graph.inputs(summed)) == 1:
            weights = _constant(summed)
            if isinstance(weights, torch.Tensor) and weights.ndim:
                counts.append(float(weights.sum()))
                if not weights.any() and scale.kind == "tensor":  # The divisor was kept from zero.
                    return 0.0
        return next((count for count in counts if math.isclose(count, scale.divisor, rel_tol=1e-5)), None)


def _constant(product: Node) -> torch.Tensor | float:
    """The operand of a product or quotient that needs no gradient."""
    first_is_constant = product.next_functions[0][0] is None
    constant: torch.Tensor | float = product._saved_self if first_is_constant else product._saved_other
    return constant


def _was_tensor(constant: torch.Tensor | float) -> bool:
    """Torch saves a Python number as a 64-bit tensor too, but as one that yields to any other's type."""
    if not isinstance(constant, torch.Tensor):
        return False
    smallest = torch.float16 if constant.is_floating_point() else torch.int8
    return constant.dtype == smallest or torch.result_type(constant, torch.zeros((), dtype=smallest)) != smallest
