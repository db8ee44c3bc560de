"""Running a model on an empty slice.

Ordinary code such as `x.view(len(x), -1)` fails on no rows, and the worker must still take part in the
step. So the model runs on two blank rows, which touch no table, and its outputs are cut back to none.
"""

import dataclasses
from typing import Any

import numpy as np
import torch

from oarlock.data.batch import Batch
from oarlock.data.slots import Slots
from oarlock.parallel import nested
from oarlock.runtime.world import world

# One row would lose its dimension to `squeeze()`.
_ROWS = 2


def count_rows(inputs: tuple[Any, ...], named: dict[str, Any]) -> int | None:
    """How many rows a model is called on."""
    if inputs and isinstance(inputs[0], Batch):
        return len(inputs[0])
    leaves = nested.leaves((inputs, named))
    if ours := [leaf for leaf in leaves if isinstance(leaf, Batch | Slots)]:
        return len(ours[0])
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim]
    if not tensors:
        return world.handed_out
    # Rows need not be the first dimension of the first tensor, so prefer the size of the slice that a dataset last
    # handed out. If no tensor has that size, it was another slice, as it is when a loader reads ahead.
    sizes = [*tensors[0].shape[:2], *(len(tensor) for tensor in tensors if len(tensor))]
    return world.handed_out if world.handed_out in sizes else len(tensors[0])


def fill(inputs: Any) -> Any:
    """Put blank rows into each empty input."""
    return nested.replace(_fill, inputs)


def cut(outputs: Any) -> Any:
    """Take the blank rows out of each output."""

    def one(leaf: Any) -> Any:
        by_row = isinstance(leaf, torch.Tensor) and not isinstance(leaf, torch.nn.Parameter) and leaf.ndim > 0
        return leaf[:0] if by_row and len(leaf) % _ROWS == 0 else leaf

    return nested.replace(one, outputs)


def _fill(leaf: Any) -> Any:
    match leaf:
        case torch.Tensor() if leaf.ndim and not len(leaf):
            return leaf.new_zeros((_ROWS, *leaf.shape[1:]))
        case Slots() if not len(leaf):
            offsets = torch.zeros(_ROWS * len(leaf.names) + 1, dtype=torch.int64)
            slots = Slots(leaf.names, leaf.ids, offsets, leaf.weights, rows=_ROWS)
            return slots[leaf._key] if isinstance(leaf._key, str) else slots
        case Batch() if not len(leaf):
            fields = {field.name: _fill(getattr(leaf, field.name)) for field in dataclasses.fields(leaf)}
            fields["keep"] = {name: np.full(_ROWS, "") for name in leaf.keep}
            return Batch(**fields)
    return leaf
