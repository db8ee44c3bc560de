"""The update rules, each a kernel of its own so that a job compiles only the one it uses.

A kernel takes a `Target`, the row of each gradient there (negative to skip it), and its settings.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from oarlock.kernels.jit import helper, jit
from oarlock.kernels.runs import add_scaled, borrowed, copy, sum_of_squares
from oarlock.table import options
from oarlock.table.cells import WEIGHT, prefetch_row
from oarlock.table.hashing import Floats, Ints, frozen

# Keeps 0/0 out of a row whose gradient is zero, when a user has set eps or beta to 0.
_TINY = np.float32(1e-30)


class Target(NamedTuple):
    """The matrices that hold rows' weights and their state, and the column at which each starts."""

    weights: Floats
    states: Floats
    weight_at: int = 0
    state_at: int = 0

    @classmethod
    def in_table(cls, cells: Floats, dim: int) -> "Target":
        return cls(cells, cells, WEIGHT, WEIGHT + dim)


def update(rule: options.SparseOptimizer, lr: float, target: Target, rows: Ints, gradients: Floats) -> None:
    common = (tuple(target), rows, frozen(gradients), np.float32(lr), np.float32(rule.weight_decay))
    match rule:
        case options.SGD():
            _sgd(*common)
        case options.Adagrad():
            _adagrad(*common, np.float32(rule.initial_accumulator_value), np.float32(rule.eps))
        case options.RowAdagrad():
            _row_adagrad(*common, np.float32(rule.initial_accumulator_value), np.float32(rule.eps))
        case options.Adam():
            _adam(*common, *rule.betas, np.float32(rule.eps))
        case options.FTRL() if lr > 0:  # The rule divides by the rate, and a warm-up may start at 0.
            _ftrl(*common, np.float32(rule.beta), np.float32(rule.l1), np.float32(rule.l2))


def sent_whole(rule: options.SparseOptimizer, dim: int) -> slice:
    """The columns of a row's weights and state in which workers' differences do not add up.

    Each worker would forget the same old value, and the sum of their changes would overshoot more at every exchange.
    So a worker sends its own value of these, and the last one counts.
    """
    match rule:
        case options.Adam():  # Its two moving averages.
            return slice(dim, 3 * dim)
        case options.FTRL():  # Its weights, which every step works out anew.
            return slice(0, dim)
    return slice(0, 0)


def add(rule: options.SparseOptimizer, dim: int, target: Target, rows: Ints, differences: Floats) -> None:
    """Add the differences in weights and state that a worker made to its copies."""
    trained = (rows >= 0) & differences.any(1)
    chosen = rows[trained]
    weights = target.weights[:, target.weight_at : target.weight_at + dim]
    states = target.states[:, target.state_at :]
    values = np.hstack([weights[chosen], states[chosen]])
    values[:, sent_whole(rule, dim)] = 0
    values += differences[trained]
    weights[chosen] = values[:, :dim]
    states[chosen] = values[:, dim:]


@helper
def _split(target: Any, rows: Ints, i: int, dim: int) -> tuple[Floats, Floats]:
    """The weights and the state of `rows[i]`."""
    weights = borrowed(target[0])
    states = borrowed(target[1])
    row = np.uint64(rows[i])
    return weights[row][target[2] : target[2] + dim], states[row][target[3] :]


@jit
def _sgd(target: Any, rows: Ints, gradients: Floats, lr: Any, decay: Any) -> None:
    dim = gradients.shape[1]
    for i in range(len(rows)):
        prefetch_row(target[0], rows, i)
        if rows[i] >= 0:
            weight, _ = _split(target, rows, i, dim)
            for j in range(dim):
                weight[j] -= lr * (gradients[i, j] + decay * weight[j])


@jit
def _adagrad(target: Any, rows: Ints, gradients: Floats, lr: Any, decay: Any, start: Any, eps: Any) -> None:
    dim = gradients.shape[1]
    for i in range(len(rows)):
        prefetch_row(target[0], rows, i)
        if rows[i] >= 0:
            weight, total = _split(target, rows, i, dim)
            for j in range(dim):
                g = gradients[i, j] + decay * weight[j]
                total[j] += g * g
                weight[j] -= lr * g / max(np.sqrt(start + total[j]) + eps, _TINY)


@jit
def _row_adagrad(target: Any, rows: Ints, gradients: Floats, lr: Any, decay: Any, start: Any, eps: Any) -> None:
    weights, states, weight_at, state_at = target
    dim = gradients.shape[1]
    width = weights.shape[1]
    decayed = np.empty(dim, np.float32)
    for i in range(len(rows)):
        prefetch_row(weights, rows, i)
        if rows[i] >= 0:
            row = np.uint64(rows[i])
            weight = rows[i] * width + weight_at
            copy(decayed, 0, gradients, i * dim, dim)
            if decay:
                add_scaled(decayed, 0, weights, weight, decay, dim)
            total = states[row, np.uint64(state_at)] + sum_of_squares(decayed, 0, dim) / np.float32(dim)
            states[row, np.uint64(state_at)] = total
            add_scaled(weights, weight, decayed, 0, -lr / max(np.sqrt(start + total) + eps, _TINY), dim)


@jit
def _adam(target: Any, rows: Ints, gradients: Floats, lr: Any, decay: Any, b1: float, b2: float, eps: Any) -> None:
    dim = gradients.shape[1]
    gain1 = np.float32(1 - b1)
    gain2 = np.float32(1 - b2)
    for i in range(len(rows)):
        prefetch_row(target[0], rows, i)
        if rows[i] >= 0:
            weight, state = _split(target, rows, i, dim)
            first = state[:dim]
            second = state[dim:]
            state[2 * dim] += 1
            steps = float(state[2 * dim])
            rate = np.float32(lr / (1 - math.pow(b1, steps)))
            correction = np.float32(math.sqrt(1 - math.pow(b2, steps)))
            for j in range(dim):
                g = gradients[i, j] + decay * weight[j]
                first[j] += gain1 * (g - first[j])
                second[j] += gain2 * (g * g - second[j])
                weight[j] -= rate * first[j] / max(np.sqrt(second[j]) / correction + eps, _TINY)


@jit
def _ftrl(target: Any, rows: Ints, gradients: Floats, lr: Any, decay: Any, beta: Any, l1: Any, l2: Any) -> None:
    dim = gradients.shape[1]
    for i in range(len(rows)):
        prefetch_row(target[0], rows, i)
        if rows[i] >= 0:
            weight, state = _split(target, rows, i, dim)
            z = state[:dim]
            n = state[dim:]
            for j in range(dim):
                g = gradients[i, j] + decay * weight[j]
                before = np.sqrt(n[j])
                after = np.sqrt(n[j] + g * g)
                # after - before, in a form that does not cancel when n is large.
                sigma = g * g / max(after + before, _TINY) / lr
                z[j] += g - sigma * weight[j]
                n[j] += g * g
                excess = z[j] - min(max(z[j], -l1), l1)
                weight[j] = -excess / max((beta + after) / lr + l2, _TINY)
