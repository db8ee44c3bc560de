"""A table's gradients and counts between backward and the step. For a table on a GPU they are tensors there."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from oarlock.table import columns

# The names are those of `columns.layout`.
Update = Mapping[str, Any]

# Optimizers square gradients, and the square of anything larger is infinite in float32.
LARGEST_GRADIENT = 1e18


def on_gpu(update: Update) -> bool:
    return isinstance(update["ids"], torch.Tensor)


def merge(updates: Sequence[Update]) -> Update:
    """Sum updates by id, in the order given."""
    if len(updates) == 1 or not on_gpu(updates[0]):
        return columns.merge(updates)
    from oarlock.nn.gpu import plan

    return plan.merge(updates)


def squares(update: Update) -> float:
    """The squared norm of its gradients."""
    if on_gpu(update):
        return float(torch.linalg.vector_norm(update["gradient"], dtype=torch.float64)) ** 2
    return columns.squares(update)


def is_finite(update: Update) -> bool | torch.Tensor:
    """Whether an optimizer can take its gradients. For a table on a GPU the answer is a tensor there."""
    if not on_gpu(update):
        return columns.all_below(update["gradient"], LARGEST_GRADIENT)
    if not update["gradient"].numel():
        return True
    return torch.linalg.vector_norm(update["gradient"], torch.inf) < LARGEST_GRADIENT  # type: ignore[no-any-return]
