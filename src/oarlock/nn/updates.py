"""A table's gradients and counts between backward and the step. For a table on a GPU they are tensors there."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from oarlock.table import api, columns

# The names are those of `columns.layout`.
Update = Mapping[str, Any]

# Optimizers square gradients, and the square of anything larger is infinite in float32.
LARGEST_GRADIENT = 1e18


def on_gpu(update: Update) -> bool:
    return isinstance(update["ids"], torch.Tensor)


def merge(updates: Sequence[Update]) -> Update:
    """Sum updates by id, in the order given."""
    devices = [update["ids"].device for update in updates if on_gpu(update)]
    if len(updates) == 1 or not devices:
        return columns.merge(updates)
    from oarlock.nn.gpu import plan

    # An update that is empty, or has been gathered from all workers, is on the host.
    as_tensors = [api.Update.of(update)._asdict().items() for update in updates]
    return plan.merge([{name: each.to(devices[0]) for name, each in own if each is not None} for own in as_tensors])


def without_fillers(update: Update) -> Update:
    """On a GPU an update is filled up with entries that have a count of zero. Finding them makes the host wait."""
    if not on_gpu(update):
        return update
    real = update["counts"] > 0
    return {name: column[real.to(column.device)] for name, column in update.items()}


def to_host(update: Update) -> Update:
    if not on_gpu(update):
        return update
    return api.Update(**{name: column.cpu() for name, column in without_fillers(update).items()}).columns()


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
