"""L2 on the whole table, at no cost for the rows that a step does not touch.

Every step multiplies each row by `exp(-rate)`, where `rate` is `l2` times the row's step size. That changes only when
the row is updated. So a row keeps its rate as the last number of its state, and is stored as that update left it.
Whoever reads it applies the steps since.

Columns with `seen` hold weights as they are stored, which lets a checkpoint resume bit for bit. All others hold the
weights of today.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.table import options, precision
from oarlock.table.columns import Columns
from oarlock.table.hashing import Floats, Words
from oarlock.table.spec import TableSpec

# A row that has shrunk by more than this power of e reads as zeros. Denormal floats would slow the whole model.
MOST_EXPONENT = 20.0


def remaining(rates: Floats, seen: Words, step: int) -> Floats:
    """`[rows, 1]`: the share of each row that is left at the end of a step."""
    exponents = rates * np.maximum(step + 1 - seen.astype(np.int64), 0).astype(np.float32)
    shares = np.exp(-np.minimum(exponents, MOST_EXPONENT))
    return np.asarray(shares * (exponents < MOST_EXPONENT))[:, None]


def rates(rule: options.SparseOptimizer, lr: float, totals: Any) -> Any:
    """Those of rows that have just been updated, from their accumulators: an array or a tensor."""
    assert isinstance(rule, options.RowAdagrad)
    return lr * rule.l2 / ((rule.initial_accumulator_value + totals) ** 0.5 + max(rule.eps, 1e-30))


def caught_up(dtype: str, stored: Columns, step: int) -> Floats:
    """The weights of columns that have `state` and `seen` too."""
    weights = stored["weight"] * remaining(stored["state"][:, -1], stored["seen"], step)
    return weights if dtype == "float32" else precision.widen(dtype, precision.narrow(dtype, weights))


def hides_steps(spec: TableSpec, names: Any) -> bool:
    """Whether these columns hold weights that differ from the stored ones."""
    return spec.has_penalty and "weight" in names and "seen" not in names


def settled(dtype: str, stored: Columns, step: int) -> dict[str, NDArray[Any]]:
    """A checkpoint's columns, as a table without the penalty would have them."""
    if "seen" not in stored:
        return dict(stored)
    return {**stored, "weight": caught_up(dtype, stored, step), "state": stored["state"][:, :-1]}
