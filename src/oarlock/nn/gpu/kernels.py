"""The Triton kernels of pooling. `offsets` and `factors` may be None, for one id in each cell and no weights."""

# mypy: ignore-errors
# Triton reads annotations as its own declarations, so these functions cannot have Python's.

import triton
import triton.language as tl

from oarlock.table.stores.gpu.row_kernels import tile

# An id's gradients are added one after another, but whole blocks of this many have been added up beforehand.
BLOCK = tl.constexpr(128)


@triton.jit
def _weighted(matrix, lines, factors, i, wanted, column, DIM: tl.constexpr):
    """Line `lines[i]` of the matrix times `factors[i]`, and whether there is such a line."""
    line = tl.load(lines + i, wanted, -1)
    values = tl.load(matrix + line[:, None] * DIM + column, (line >= 0)[:, None] & (column < DIM), 0.0)
    if factors is not None:
        values *= tl.load(factors + i, line >= 0, 0.0)[:, None]
    return values, line >= 0


@triton.jit(do_not_specialize=["count"])
def pool(
    out,
    count,
    rows,
    places,
    offsets,
    factors,
    MAX: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write each cell's sum or maximum, or zeros if it is empty."""
    cell = tile(TILE)
    for first in range(0, DIM, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        if offsets is None:
            result, _ = _weighted(rows, places, factors, cell, cell < count, column, DIM)
        else:
            i = tl.load(offsets + cell, cell < count, 0)
            end = tl.load(offsets + cell + 1, cell < count, 0)
            result = tl.zeros((TILE, COLUMNS), tl.float32)
            filled = cell < 0
            while tl.max(end - i) > 0:
                values, real = _weighted(rows, places, factors, i, i < end, column, DIM)
                if MAX:
                    larger = tl.maximum(result, values, propagate_nan=tl.PropagateNan.ALL)
                    result = tl.where(real[:, None], tl.where(filled[:, None], larger, values), result)
                    filled = filled | real
                else:
                    result += values
                i += 1
        tl.store(out + cell[:, None] * DIM + column, result, (cell < count)[:, None] & (column < DIM))


@triton.jit(do_not_specialize=["count"])
def sum_blocks(
    out, count, gradient, cells, factors, places, DIM: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr
):
    """Add up each block of the sorted occurrences that belongs to one id. A program takes one block."""
    block = tl.program_id(0).to(tl.int64)
    if tl.load(places + block * BLOCK) == tl.load(places + block * BLOCK + BLOCK - 1):
        i = block * BLOCK + tl.arange(0, BLOCK)
        for first in range(0, DIM, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            values, _ = _weighted(gradient, cells, factors, i, i >= 0, column, DIM)
            tl.store(out + block * DIM + column, tl.sum(values, 0, keep_dims=True), column < DIM)


@triton.jit(do_not_specialize=["count"])
def sum_by_id(
    out,
    count,
    gradient,
    cells,
    factors,
    starts,
    counts,
    blocks,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write the total of each id's occurrences, which lie together from its start."""
    place = tile(TILE)
    for first in range(0, DIM, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        i = tl.load(starts + place, place < count, 0)
        end = i + tl.load(counts + place, place < count, 0)
        total = tl.zeros((TILE, COLUMNS), tl.float32)
        while tl.max(end - i) > 0:
            whole = (i % BLOCK == 0) & (i + BLOCK <= end)
            values, _ = _weighted(gradient, cells, factors, i, (i < end) & ~whole, column, DIM)
            total += values + tl.load(
                blocks + (i // BLOCK)[:, None] * DIM + column, whole[:, None] & (column < DIM), 0.0
            )
            i += tl.where(whole, BLOCK, 1)
        tl.store(out + place[:, None] * DIM + column, total, (place < count)[:, None] & (column < DIM))
