"""Finding gradients that must not be applied."""

import math
from collections.abc import Mapping

import torch

from oarlock.errors import NonFiniteError
from oarlock.nn.updates import is_finite
from oarlock.table.columns import Columns


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This worker's part of a tensor that may be sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def error(step: int, fault: str, since: str = "") -> NonFiniteError:
    return NonFiniteError(
        f"step {step}: the gradient of {fault} is not finite, so nothing was updated.{since} "
        "Look for NaN in the data (an empty cell is NaN in batch.dense) or lower the learning rate, "
        'or set the strategy\'s on_nonfinite to "skip"'
    )


def bad_table(updates: Mapping[str, Columns | None]) -> str | None:
    for name, update in updates.items():
        if update is not None and not is_finite(update):
            return f"table {name!r}"
    return None


def bad_parameter(parameters: Mapping[str, torch.Tensor]) -> str | None:
    gradients = {name: local(parameter.grad) for name, parameter in parameters.items() if parameter.grad is not None}
    # A sum is the cheapest test. It can overflow on finite values, so a bad one is only a reason to look closer.
    sums = [gradient.sum() for gradient in gradients.values()]
    if not sums:
        return None
    total = sum(sums[1:], sums[0]) if sums[0].is_cuda else sum(map(float, sums))  # A GPU is waited for only once.
    if math.isfinite(total):
        return None
    return next((f"parameter {name!r}" for name, gradient in gradients.items() if not gradient.isfinite().all()), None)
