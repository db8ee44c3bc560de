"""From distinct rows to one vector for each cell, and back.

`places` gives, for each id of the batch, its row among the distinct ones, or -1 for padding. Cell c
holds the ids from `offsets[c]` to `offsets[c + 1]`. `factors` is empty, or one weight for each id.
"""

from typing import Literal, NamedTuple

import numpy as np
import torch

from oarlock.kernels.jit import helper, jit
from oarlock.table.hashing import Floats, Ints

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
    pooled = np.empty((len(cells.offsets) - 1, rows.shape[1]), np.float32)
    (_max if pooling == "max" else _sum)(rows, *cells, pooled)
    return pooled


def unpool(rows: Floats, cells: Cells, pooling: Pooling, gradient: torch.Tensor) -> Floats:
    """The gradient of each distinct row, summed in the order of the batch."""
    totals = np.zeros(rows.shape, np.float32)
    if not gradient.numel():
        return totals
    # The gradient of a tensor that went into `cat` is a slice of a wider one. It is read where it lies.
    lines = gradient.reshape(len(gradient), -1)
    if lines.stride(1) != 1:
        lines = lines.contiguous()
    stride, width = lines.stride(0), lines.shape[1]
    flat = lines.as_strided([(len(lines) - 1) * stride + width], [1]).numpy()
    if pooling == "max":
        _max_backward(rows, *cells, pool(rows, cells, pooling), flat, stride, width // rows.shape[1], totals)
    else:
        _sum_backward(*cells, flat, stride, width // rows.shape[1], totals)
    return totals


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
    for cell in range(len(pooled)):
        empty = True
        for i in range(offsets[cell], offsets[cell + 1]):
            if places[i] < 0:
                continue
            row, factor = np.uint64(places[i]), _factor(factors, i)
            if empty:
                for j in range(rows.shape[1]):
                    pooled[cell, j] = factor * rows[row, j]
            else:
                for j in range(rows.shape[1]):
                    pooled[cell, j] += factor * rows[row, j]
            empty = False
        if empty:
            for j in range(rows.shape[1]):
                pooled[cell, j] = 0


@jit
def _sum_backward(
    places: Ints, offsets: Ints, factors: Floats, gradient: Floats, stride: int, slots: int, totals: Floats
) -> None:
    dim = totals.shape[1]
    for line in range((len(offsets) - 1) // slots):
        for slot in range(slots):
            cell, start = line * slots + slot, np.uint64(line * stride + slot * dim)
            for i in range(offsets[cell], offsets[cell + 1]):
                if places[i] >= 0:
                    row, factor = np.uint64(places[i]), _factor(factors, i)
                    for j in range(dim):
                        totals[row, j] += factor * gradient[start + np.uint64(j)]


@jit
def _max(rows: Floats, places: Ints, offsets: Ints, factors: Floats, pooled: Floats) -> None:
    for cell in range(len(pooled)):
        empty = True
        for j in range(rows.shape[1]):
            pooled[cell, j] = 0
        for i in range(offsets[cell], offsets[cell + 1]):
            if places[i] >= 0:
                for j in range(rows.shape[1]):
                    value = _factor(factors, i) * rows[places[i], j]
                    pooled[cell, j] = value if empty else np.maximum(pooled[cell, j], value)
                empty = False


@jit
def _max_backward(
    rows: Floats, places: Ints, offsets: Ints, factors: Floats, pooled: Floats,
    gradient: Floats, stride: int, slots: int, totals: Floats,
) -> None:  # fmt: skip
    dim = totals.shape[1]
    for cell in range(len(pooled)):
        start = cell // slots * stride + cell % slots * dim
        for j in range(dim):
            ties = 0
            for i in range(offsets[cell], offsets[cell + 1]):
                ties += places[i] >= 0 and _factor(factors, i) * rows[places[i], j] == pooled[cell, j]
            for i in range(offsets[cell], offsets[cell + 1]):
                if places[i] >= 0 and _factor(factors, i) * rows[places[i], j] == pooled[cell, j]:
                    totals[places[i], j] += _factor(factors, i) * gradient[start + j] / np.float32(ties)
