"""Finding operators that combine a slice's rows with each other, as in-batch negatives or `x - x.mean(0)` do.

No weighting can make such a loss that of the whole batch. The search covers the whole graph, so it is made only in
the first backward passes.
"""

import math
from collections.abc import Callable

import torch

from oarlock.parallel.loss import graph
from oarlock.parallel.loss.graph import NO_DATA, Node
from oarlock.parallel.loss.terms import Loss

_PASSES = 4
_ALONG_A_DIMENSION = {
    *("Sum", "Mean", "Std", "Var", "StdMean", "VarMean", "Amax", "Amin", "Logsumexp", "LinalgVectorNorm"),
    *("Softmax", "LogSoftmax", "Topk", "Cumsum", "Logcumsumexp"),
}
_BATCH_NORMS = {"NativeBatchNorm", "CudnnBatchNorm", "NativeBatchNormLegit"}
_GATHER = "where one process would use the whole batch, which fleet.all_gather gives"


class Search:
    def __init__(self) -> None:
        self._passes = 0
        self._normalised_passes = 0

    def problem(self, loss: Loss, rows: int, is_parameter: Callable[[torch.Tensor], bool]) -> str | None:
        """Why the loss cannot be split between workers, if the search finds a reason."""
        # With very few rows, any dimension may have their size.
        if self._passes == _PASSES or rows < 4:
            return None
        self._passes += 1
        reductions = [node for term in loss.terms if term.problem is None for node in term.nodes]
        # In one batch, weights may add up to one by chance, so it takes several.
        self._normalised_passes += any(_has_normalised_weights(node, rows) for node in reductions)
        if self._normalised_passes == _PASSES - 1:
            return "has weights that were normalised over this worker's rows"

        def has_rows(node: Node) -> bool:
            return graph.data_digest(node, rows, is_parameter) != NO_DATA

        for node in graph.below(reductions, stop=graph.is_global):
            is_squared_norm = graph.operator(node) == "LinalgVectorNorm" and not graph.output_shape(node)
            if node not in reductions and not is_squared_norm and _mixes(node, rows, has_rows):
                return f"combines this worker's rows in {graph.operator(node).lower()}, {_GATHER}"
        return None


def _mixes(node: Node, rows: int, has_rows: Callable[[Node], bool]) -> bool:
    name = graph.operator(node)
    found = graph.inputs(node)
    if not found or found[0][1][:1] != (rows,):
        return False
    source, shape = found[0]
    if name == "Mm":
        return len(found) == 2 and graph.output_shape(node) == (rows, rows) and all(has_rows(n) for n, _ in found)
    if name in _BATCH_NORMS:
        return bool(node._saved_training) and has_rows(source)
    # If another dimension has that size too, the first may be time.
    across = name in _ALONG_A_DIMENSION and rows not in shape[1:] and graph.acts_on_first_dimension(node, shape)
    return across and has_rows(source)


def _has_normalised_weights(reduction: Node, rows: int) -> bool:
    """Whether a sum's weights add up to one, or a mean's average one."""
    for node in graph.factors(reduction):
        weights = torch.as_tensor(graph.constant(node))
        total = weights.float().mean() if graph.operator(reduction) == "Mean" else weights.sum()
        is_mask = bool(((weights == 0) | (weights == 1)).all())
        # Weights that are not one for each row, such as those of tasks, may well add up to one.
        if weights.shape[:1] == (rows,) and not is_mask and math.isclose(float(total), 1, rel_tol=1e-5):
            return True
    return False
