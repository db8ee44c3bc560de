"""What the operators compute, against torch in float64. Every back end runs all of this file."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from kernel_cases import FLOATS, LAYOUTS, PEERS, check, compare, laid_out, numbers

from oarlock import kernels
from oarlock.kernels.tracing import FUNCTIONS

# No shrinking: a failure prints a small case anyway, and the interpreter is slow.
properties = settings(max_examples=25, deadline=None, derandomize=True, database=None, phases=[Phase.generate])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("rank", range(7))
def test_every_set_of_axes(device, rank, rng):
    """amax, whose gradient runs both kinds of kernel, on each set, and the other operators in turn."""
    others = itertools.cycle(name for name in PEERS if name != "amax")
    for mask in itertools.product([False, True], repeat=rank):
        dim = tuple(int(axis) - rank * int(rng.integers(2)) for axis in rng.permutation(rank) if mask[axis])
        for name in ("amax", next(others)):
            x = numbers(rng.integers(2, 4, rank).tolist(), rng, ties=True).to(device, torch.float32)
            check(name, laid_out(x, rng.choice(LAYOUTS), rng), dim or None, rng, keepdim=bool(rng.integers(2)))


@st.composite
def shapes_and_axes(draw):
    """Sizes lie around the width of a vector and of four."""
    shape = []
    for _ in range(draw(st.integers(0, 6))):
        sizes = [size for size in (1, 2, 3, 5, 15, 16, 17, 33, 64, 70) if size * math.prod(shape) < 1500]
        shape.append(draw(st.sampled_from(sizes)))
    axis = st.integers(-max(len(shape), 1), max(len(shape), 1) - 1)
    several = st.lists(axis, min_size=1, unique_by=lambda axis: axis % max(len(shape), 1)).map(tuple)
    return draw(st.permutations(shape)), draw(st.one_of(several, axis, st.none()))


@pytest.mark.parametrize("name", PEERS)
@properties
@given(case=shapes_and_axes(), layout=st.sampled_from(LAYOUTS), ties=st.booleans(), keepdim=st.booleans())
def test_any_shape_and_layout(device, name, case, layout, ties, keepdim):
    (shape, dim), rng = case, np.random.default_rng(case[0])
    x = numbers(shape, rng, ties).to(device, torch.float32)
    check(name, laid_out(x, layout, rng), dim, rng, keepdim)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*itertools.product(PEERS, FLOATS[1:]), *itertools.product(["amax", "amin"], [torch.int32, torch.int64])],
    ids=str,
)
def test_other_dtypes(device, name, dtype, rng):
    for shape, dim, layout in [((3, 70), 1, "dense"), ((9, 37), 0, "dense"), ((3, 5, 18), (0, 2), "stepped")]:
        if dtype.is_floating_point:
            x = numbers(shape, rng)
        else:  # Neighbours that a float could not tell apart, at the end of the range where the identity lies.
            end = torch.iinfo(dtype).min if name == "amax" else torch.iinfo(dtype).max - 99
            x = torch.tensor(rng.integers(0, 100, shape)) + end
        check(name, laid_out(x.to(device, dtype), layout, rng), dim, rng)


@pytest.mark.parametrize("name", ["amax", "logsumexp"])
@pytest.mark.parametrize(("shape", "dim"), [((70_001,), 0), ((4100, 17), 0), ((3, 4200), 0), ((5, 2, 7001), (0, 2))])
def test_slices_that_are_cut_into_blocks_and_parts(device, name, shape, dim, rng):
    check(name, numbers(shape, rng, ties=name == "amax").to(device, torch.float32), dim, rng)


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize("dim", [0, 1])
def test_nan_in_every_position_and_infinities(device, name, dim, rng):
    for special, size in ((math.nan, 67), (math.inf, 3), (-math.inf, 3)):
        check(name, numbers((size, size), rng).fill_diagonal_(special).to(device, torch.float32), dim, rng)
    for value in (math.inf, -math.inf):
        check(name, torch.full((3, 19), value, device=device), dim, rng)


def test_ties_share_the_incoming_gradient(device):
    x = torch.tensor([[1.0, 5, 5, 5], [2, 2, 7, 3]], device=device, requires_grad=True)
    dy = torch.tensor([6.0, -3], device=device)
    assert torch.autograd.grad(kernels.amax(x, 1), x, dy)[0].tolist() == [[0, 2, 2, 2], [0, 0, -3, 0]]
    assert torch.autograd.grad(kernels.amin(x, 1), x, dy)[0].tolist() == [[6, 0, 0, 0], [-1.5, -1.5, 0, 0]]


def test_the_gradient_of_the_norm_at_zero_is_zero(device):
    x = torch.tensor([[0.0, 0], [3, 4]], device=device, requires_grad=True)
    kernels.frobenius_norm(x, 1).backward(torch.tensor([7.0, 10], device=device))
    torch.testing.assert_close(x.grad.cpu(), torch.tensor([[0.0, 0], [6, 8]]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_long_sums_keep_their_accuracy(device, dtype):
    """A running total would stall in the half types, and be thousands of roundings off in the others."""
    tenths = torch.full((1 << 16, 2), 0.1, dtype=dtype, device=device)
    exact, roundings = float(tenths[0, 0]) * (1 << 16), 64 if dtype == torch.float64 else 1
    totals = [*kernels.sum(tenths, 0).tolist(), kernels.sum(tenths).item() / 2]
    assert totals == pytest.approx([exact] * 3, rel=roundings * torch.finfo(dtype).eps, abs=0)


def test_the_norm_of_float32_neither_overflows_nor_vanishes(device):
    x = torch.tensor([[3e30, 4e30], [3e-30, 4e-30]], device=device)
    torch.testing.assert_close(kernels.frobenius_norm(x, 1).cpu(), torch.tensor([5e30, 5e-30]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", PEERS)
def test_empty_tensors(device, name, rng):
    check(name, torch.empty(0, 3, device=device), 1, rng)
    if name not in ("amax", "amin"):
        check(name, torch.empty(2, 0, 3, device=device), 1, rng)
        check(name, torch.empty(0, 3, device=device), None, rng)


@pytest.mark.parametrize("name", PEERS)
@settings(properties, max_examples=6)
@given(
    lengths=st.lists(st.sampled_from([2, 0, 1, 5, 70]), min_size=1, max_size=4),
    row=st.sampled_from([(3,), (), (16,), (2, 19)]),
    layout=st.sampled_from(LAYOUTS),
)
def test_segments(device, name, lengths, row, layout):
    rng = np.random.default_rng(lengths)
    x = laid_out(numbers((sum(lengths), *row), rng, ties=True).to(device, torch.float32), layout, rng)
    offsets = torch.tensor(
        [0, *itertools.accumulate(lengths)], device=device, dtype=torch.int32 if row else torch.int64
    )

    def one_at_a_time(x):
        return torch.stack([PEERS[name](part, (0,)) if len(part) else part.sum(0) - 7 for part in x.split(lengths)])

    compare(lambda x: getattr(kernels, name).segments(x, offsets, empty=-7), one_at_a_time, [x], rng)


def test_an_empty_segment_gives_the_identity_or_what_is_asked(device):
    x, offsets = torch.ones(3, device=device), torch.tensor([0, 0, 3, 3], device=device)
    assert kernels.sum.segments(x, offsets).tolist() == [0, 3, 0]
    assert kernels.sum.segments(x[:0], offsets[:1]).tolist() == []
    assert kernels.amax.segments(x.int(), offsets, empty=-math.inf).tolist() == [-(2**31), 1, -(2**31)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_element_equals_the_constant_that_it_was_rounded_from(device, dtype):
    known = kernels.Reduction(
        "known",
        transform=lambda x: torch.where((x == -999.9) | (abs(x) <= 0.3), 0, x),
        combine=torch.add,
        identity=0,
        gradient=lambda x, y, dy: dy * ((x != -999.9) & (abs(x) > 0.3)),
    )
    x = torch.tensor([1, -999.9, 3, -0.3], dtype=dtype, device=device, requires_grad=True)
    assert known(x).item() == 4
    assert torch.autograd.grad(known(x), x, create_graph=True)[0].tolist() == [1, 0, 1, 0]


def blend(a, b, t):
    return a + t * (b - a)


fused_blend = kernels.Elementwise("blend", blend, gradient=lambda a, b, t, y, dy: (dy - dy * t, dy * t, dy * (b - a)))


@properties
@given(case=shapes_and_axes(), seed=st.integers(0, 99))
def test_a_map_broadcasts_and_sums_the_gradients_of_what_it_broadcast(device, case, seed):
    shape, rng = case[0], np.random.default_rng(seed)
    shapes = [[size if rng.random() < 0.7 else 1 for size in shape[rng.integers(3) :]] for _ in range(3)]
    inputs = [laid_out(numbers(s, rng, ties=True).to(device, torch.float32), rng.choice(LAYOUTS), rng) for s in shapes]
    compare(fused_blend, blend, inputs, rng)


FORMULAS = {
    name: getattr(torch, name)
    for name in FUNCTIONS.keys() - {"add", "clamp", "div", "maximum", "minimum", "mul", "pow", "sub", "where"}
} | {
    "arithmetic": lambda x: torch.div(torch.sub(x, 0.5), torch.add(torch.mul(x, 0), 4)),
    "clamp": lambda x: x.clamp(min=-1, max=2),
    "extremes": lambda x: torch.maximum(x.sign(), torch.minimum(x.sign() * 2, x)),
    "conditions": lambda x: torch.where((x >= -1) & ~(x > 2) | (x != x), 3, -x),
    "whole power": lambda x: x**-3,
    "other power": lambda x: torch.pow(abs(x), 0.25),
    "power of two": lambda x: 2**x,
}
FORMULAS = dict(sorted(FORMULAS.items()))
# One kernel for all of them, to compile once.
formula = kernels.Elementwise(
    "formula", lambda x, k: sum(torch.where(k == i, f(x), 0) for i, f in enumerate(FORMULAS.values()))
)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_every_function_that_a_functor_can_use(device, dtype):
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny / 4, limits.tiny, 1e-9, 1e-4, 0.3, 0.7, 1, 1.5, 2, 9, 30, 88, 89, 110, 709, 750, limits.max]
    x = torch.tensor([*sizes, *(-size for size in sizes), math.inf, -math.inf, math.nan], dtype=dtype, device=device)
    results = formula(x, torch.arange(len(FORMULAS), dtype=dtype, device=device)[:, None])
    # Powers go through a logarithm, whose rounding the exponential magnifies.
    for (name, function), result in zip(FORMULAS.items(), results, strict=True):
        rtol = limits.eps * (400 if "power" in name else 4 if device == "cpu" else 100)
        exact = function(x.double()).to(dtype)
        torch.testing.assert_close(
            result, exact, rtol=rtol, atol=limits.tiny, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
        )
