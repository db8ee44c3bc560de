"""From distinct rows to one vector for each cell, and back.

`places` gives, for each id of the batch, its row among the distinct ones, or -1 for padding. Cell c
holds the ids from `offsets[c]` to `offsets[c + 1]`. `factors` is empty, or one weight for each id.
"""

from typing import Literal, NamedTuple

import numpy as np
import torch

from oarlock import kernels
from oarlock.kernels.jit import helper, jit
from oarlock.kernels.runs import add_scaled, borrowed, set_scaled
from oarlock.table.hashing import Floats, Ints, frozen

Pooling = Literal["sum", "mean", "max"]
NO_FACTORS: Floats = np.empty(0, np.float32)


class Cells(NamedTuple):
    places: Ints
    offsets: Ints
    factors: Floats

    def pooled_by(self, pooling: Pooling) -> "Cells":
        """A mean is a sum whose factors add up to one in each cell."""
        return self._replace(factors=_shares(*self)) if pooling == "mean" else self


def pool(rows: Floats, cells: Cells, pooling: Pooling) -> Floats:
    if _needs_max(cells, pooling):
        return _max(rows, *_one_id_each(cells))[1].numpy()
    pooled = np.empty((len(cells.offsets) - 1, rows.shape[1]), np.float32)
    _sum(frozen(rows), *cells, pooled)
    return pooled


def unpool(rows: Floats, cells: Cells, pooling: Pooling, gradient: torch.Tensor) -> Floats:
    """The gradient of each distinct row, summed in the order of the batch."""
    if _needs_max(cells, pooling):
        cells, offsets = _one_id_each(cells)
        vectors, top = _max(rows, cells, offsets)
        # What autograd would call, had we kept a vector for each id since forward.
        gradient = torch.ops.oarlock.amax_backward(vectors, top, gradient.reshape_as(top), vectors.shape, [0], offsets)
    totals = np.zeros(rows.shape, np.float32)
    if not gradient.numel():
        return totals
    # The gradient of a tensor that went into `cat` is a slice of a wider one. It is read where it lies.
    lines = gradient.reshape(len(gradient), -1)
    if lines.stride(1) != 1:
        lines = lines.contiguous()
    stride = lines.stride(0)
    width = lines.shape[1]
    flat = lines.as_strided([(len(lines) - 1) * stride + width], [1]).numpy()
    _sum_backward(*cells, flat, stride, width // rows.shape[1], totals)
    return totals


def _needs_max(cells: Cells, pooling: Pooling) -> bool:
    """Where no cell has two ids, the maximum is the sum, which is cheaper."""
    return pooling == "max" and np.diff(cells.offsets).max(initial=0) > 1


def _one_id_each(cells: Cells) -> tuple[Cells, torch.Tensor]:
    """A cell for each id that is not padding, and the offsets of the given cells among those."""
    real = cells.places >= 0
    places = cells.places[real]
    factors = cells.factors[real] if len(cells.factors) else NO_FACTORS
    offsets = np.concatenate([[0], np.cumsum(real)])[cells.offsets]
    return Cells(places, np.arange(len(places) + 1), factors), torch.from_numpy(offsets)


def _max(rows: Floats, ids: Cells, offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each id's vector, and each cell's maximum."""
    vectors = torch.from_numpy(pool(rows, ids, "sum"))
    return vectors, kernels.amax.segments(vectors, offsets, empty=0)


@helper
def _factor(factors: Floats, i: int) -> np.float32:
    return factors[np.uint64(i)] if len(factors) else np.float32(1)


@jit
def _shares(places: Ints, offsets: Ints, factors: Floats) -> Floats:
    shares = np.zeros(len(places), np.float32)
    for cell in range(len(offsets) - 1):
        total = np.float32(0)
        for i in range(offsets[cell], offsets[cell + 1]):
            if places[i] >= 0:
                total += _factor(factors, i)
        if total != 0:
            for i in range(offsets[cell], offsets[cell + 1]):
                shares[i] = _factor(factors, i) / total
    return shares


@jit
def _sum(rows: Floats, places: Ints, offsets: Ints, factors: Floats, pooled: Floats) -> None:
    dim = rows.shape[1]
    factors = borrowed(factors)
    for cell in range(len(pooled)):
        empty = True
        for i in range(np.uint64(offsets[cell]), np.uint64(offsets[cell + 1])):
            if places[i] < 0:
                continue
            if empty:
                set_scaled(pooled, cell * dim, rows, places[i] * dim, _factor(factors, i), dim)
            else:
                add_scaled(pooled, cell * dim, rows, places[i] * dim, _factor(factors, i), dim)
            empty = False
        if empty:
            for j in range(dim):
                pooled[cell, j] = 0


@jit
def _sum_backward(
    places: Ints, offsets: Ints, factors: Floats, gradient: Floats, stride: int, slots: int, totals: Floats
) -> None:
    dim = totals.shape[1]
    factors = borrowed(factors)
    for line in range((len(offsets) - 1) // slots):
        for slot in range(slots):
            cell = line * slots + slot
            start = line * stride + slot * dim
            for i in range(np.uint64(offsets[np.uint64(cell)]), np.uint64(offsets[np.uint64(cell + 1)])):
                if places[i] >= 0:
                    add_scaled(totals, places[i] * dim, gradient, start, _factor(factors, i), dim)
