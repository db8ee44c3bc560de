"""The update rules of `table.optimizers`, in Triton."""

# mypy: ignore-errors
# Triton reads annotations as its own declarations, so these functions cannot have Python's.

import triton
import triton.language as tl

from oarlock.table.stores.gpu.row_kernels import WEIGHT, cells_of, tile

# Keeps 0/0 out of a row whose gradient is zero, when a user has set eps or beta to 0.
_TINY = tl.constexpr(1e-30)


@triton.jit
def _decayed(gradients, weights, column, inside, decay):
    weight = tl.load(weights + column, inside, 0.0)
    return tl.load(gradients + column, inside, 0.0) + decay * weight, weight


@triton.jit
def _add_to(cell, amount, real):
    """Add to one cell of each row. Several threads read that cell, and all must do so before one writes it."""
    total = tl.load(cell, real, 0.0) + amount
    tl.debug_barrier()
    tl.store(cell, total, real)
    return total


@triton.jit(do_not_specialize=["count"])
def update(
    rows,
    count,
    pages,
    all_gradients,
    lr,
    decay,
    settings,
    RULE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Step the rows, which are distinct. `table._settings` gives the rule's own."""
    i = tile(TILE)[:, None]
    row = tl.load(rows + i, i < count, -1)
    real = row >= 0
    weights = cells_of(pages, row, WIDTH, PAGE_ROWS, tl.float32) + WEIGHT
    state = weights + DIM
    gradients = all_gradients + i * DIM
    if RULE == "RowAdagrad":
        squares = tl.zeros((TILE, 1), tl.float32)
        for first in range(0, DIM, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            g, weight = _decayed(gradients, weights, column, real & (column < DIM), decay)
            squares += tl.sum(g * g, 1, keep_dims=True)
        total = _add_to(state, squares / DIM, real)
        rate = lr / tl.maximum(tl.sqrt(settings[0] + total) + settings[1], _TINY)
    elif RULE == "Adam":
        steps = _add_to(state + 2 * DIM, 1.0, real).to(tl.float64)
        rate = (lr / (1 - tl.exp(steps * settings[3]))).to(tl.float32)
        correction = tl.sqrt(1 - tl.exp(steps * settings[4])).to(tl.float32)
    else:
        rate = lr
    for first in range(0, DIM, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = real & (column < DIM)
        g, weight = _decayed(gradients, weights, column, inside, decay)
        if RULE == "Adagrad":
            totals = tl.load(state + column, inside, 0.0) + g * g
            tl.store(state + column, totals, inside)
            weight -= rate * g / tl.maximum(tl.sqrt(settings[0] + totals) + settings[1], _TINY)
        elif RULE == "Adam":
            mean = tl.load(state + column, inside, 0.0)
            square = tl.load(state + DIM + column, inside, 0.0)
            mean += settings[0] * (g - mean)
            square += settings[1] * (g * g - square)
            tl.store(state + column, mean, inside)
            tl.store(state + DIM + column, square, inside)
            weight -= rate * mean / tl.maximum(tl.sqrt(square) / correction + settings[2], _TINY)
        elif RULE == "FTRL":
            z = tl.load(state + column, inside, 0.0)
            n = tl.load(state + DIM + column, inside, 0.0)
            after = tl.sqrt(n + g * g)
            z += g - g * g / tl.maximum(after + tl.sqrt(n), _TINY) / lr * weight
            tl.store(state + column, z, inside)
            tl.store(state + DIM + column, n + g * g, inside)
            excess = z - tl.minimum(tl.maximum(z, -settings[1]), settings[1])
            weight = -excess / tl.maximum((settings[0] + after) / lr + settings[2], _TINY)
        else:
            weight -= rate * g
        tl.store(weights + column, weight, inside)
