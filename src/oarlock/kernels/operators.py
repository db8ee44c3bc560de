"""The reductions that come with Oarlock."""

import math
from typing import Any

import torch

from oarlock.kernels.reductions import BuiltIn


def _share_among_ties(x: Any, y: Any, dy: Any) -> Any:
    return dy / (x == y).sum() * (x == y)


amax = BuiltIn(
    "amax",
    """The largest element, as `torch.amax`. Ties share the gradient equally.

    Examples:
        >>> x = torch.tensor([[1.0, 5.0, 5.0], [7.0, 2.0, 3.0]], requires_grad=True)
        >>> kernels.amax(x, dim=1).backward(torch.tensor([6.0, 1.0]))
        >>> x.grad
        tensor([[0., 3., 3.],
                [1., 0., 0.]])
    """,
    combine=torch.maximum,
    identity=-math.inf,
    gradient=_share_among_ties,
    allow_empty=False,
    integers=True,
)

amin = BuiltIn(
    "amin",
    "The smallest element, as `torch.amin`. Ties share the gradient equally.",
    combine=torch.minimum,
    identity=math.inf,
    gradient=_share_among_ties,
    allow_empty=False,
    integers=True,
)

frobenius_norm = BuiltIn(
    "frobenius_norm",
    "The root of the sum of squares, as `torch.linalg.vector_norm`. Its gradient at zero is zero.",
    transform=torch.square,
    combine=torch.add,
    identity=0,
    finish=torch.sqrt,
    gradient=lambda x, y, dy: dy * (x / torch.where(y == 0, math.inf, y)),
)

sum = BuiltIn("sum", "The sum, as `torch.sum`.", combine=torch.add, identity=0, gradient=lambda x, y, dy: dy)

mean = BuiltIn(
    "mean",
    "The mean, as `torch.mean`.",
    combine=torch.add,
    identity=0,
    finish=lambda total, n: total / n,
    gradient=lambda x, y, dy, n: dy / n,
)


def _add_exponentials(a: Any, b: Any) -> Any:
    """A state (top, total) stands for exp(top) * total. Equal tops may be infinite, and cannot be subtracted."""
    shrink = torch.exp(torch.where(a[0] == b[0], 0, -abs(a[0] - b[0])))
    return torch.maximum(a[0], b[0]), torch.where(a[0] < b[0], a[1] * shrink + b[1], a[1] + b[1] * shrink)


logsumexp = BuiltIn(
    "logsumexp",
    "The log of the sum of exponentials, as `torch.logsumexp`, in one pass and without overflow.",
    transform=lambda x: (x, 1),
    combine=_add_exponentials,
    identity=(-math.inf, 0),
    finish=lambda state: state[0] + torch.log(state[1]),
    gradient=lambda x, y, dy: dy * torch.exp(x - y),
)
