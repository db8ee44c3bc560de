"""Inputs for the kernels, and the one comparison with torch."""

import torch

from oarlock import kernels

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
LAYOUTS = ["dense", "permuted", "stepped", "broadcast"]
PEERS = {
    "amax": torch.amax,
    "amin": torch.amin,
    "frobenius_norm": lambda x, dim, keepdim=False: torch.linalg.vector_norm(x, 2, dim, keepdim),
    "sum": torch.sum,
    "mean": torch.mean,
    "logsumexp": lambda x, dim, keepdim=False: x.logsumexp([*range(x.ndim or 1)] if dim is None else dim, keepdim),
}


def numbers(shape, rng, ties=False):
    """With `ties`, they take only five values."""
    return torch.tensor(rng.integers(-2, 3, shape) / 2 if ties else rng.normal(size=shape))


def laid_out(x, layout, rng):
    """`x` with other strides. NaN lies between the elements of a stepped one, to show any read of the gaps."""
    if layout == "broadcast":
        return x[tuple(slice(1 if rng.random() < 0.5 else None) for _ in x.shape)].expand(x.shape)
    if layout == "dense" or not x.ndim:
        return x
    steps = rng.integers(1, 3, x.ndim).tolist() if layout == "stepped" else [1] * x.ndim
    margin = int(layout == "stepped")
    order = rng.permutation(x.ndim).tolist()
    room = x.new_empty([x.shape[axis] * steps[axis] + margin for axis in order])
    room.fill_(torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).max)
    room = room.permute([order.index(axis) for axis in range(x.ndim)])
    return room[tuple(slice(margin, None, step) for step in steps)].copy_(x)


def close(ours, exact, terms=1):
    """Equal to a float64 result within rounding. Only float64 itself adds `terms` numbers with no wider type."""
    if not ours.is_floating_point():
        torch.testing.assert_close(ours, exact, rtol=0, atol=0)
        return
    epsilon = torch.finfo(ours.dtype).eps
    tolerance = 8 * epsilon * (terms**0.5 if ours.dtype == torch.float64 else 1)
    torch.testing.assert_close(
        ours, exact.to(ours.dtype), rtol=tolerance, atol=epsilon * 1e-2 + 1e-15 * terms, equal_nan=True
    )


def compare(ours, theirs, inputs, rng):
    """Check results, and their gradients for an incoming one that is neither 1 nor dense."""
    dtype, terms = inputs[0].dtype, max(1, *(x.numel() for x in inputs))
    if not dtype.is_floating_point:
        close(ours(*inputs), theirs(*inputs))
        return
    inputs, wide = ([x.detach().to(kind).requires_grad_() for x in inputs] for kind in (dtype, torch.float64))
    y, exact = ours(*inputs), theirs(*wide)
    assert y.dtype == dtype
    close(y, exact, terms)
    dy = laid_out(numbers(y.shape, rng).to(y), rng.choice(LAYOUTS), rng)
    for pair in zip(torch.autograd.grad(y, inputs, dy), torch.autograd.grad(exact, wide, dy.double()), strict=True):
        close(*pair, terms)


def check(name, x, dim, rng, keepdim=False):
    operator, peer = getattr(kernels, name), PEERS[name]
    compare(lambda x: operator(x, dim, keepdim), lambda x: peer(x, dim, keepdim), [x], rng)
