"""The operators as torch sees them, and what they refuse."""

import copy
import pickle

import numpy as np
import pytest
import torch
from kernel_cases import PEERS

from oarlock import ConfigError, kernels

# Torch 2.14's compiler sets these off within itself.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor", "ignore:'_UnionGenericAlias'")

OFFSETS = torch.tensor([0, 1, 1, 4])
scale = kernels.Elementwise("scale", lambda a, b: a * b, gradient=lambda a, b, y, dy: (dy * b, dy * a))


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)), requires_grad=True)


@pytest.mark.parametrize("name", PEERS)
def test_first_and_second_derivatives_match_finite_differences(name):
    operator = getattr(kernels, name)
    for function in (lambda x: operator(x, (0, -1)), lambda x: operator.segments(x, OFFSETS, empty=0)):
        assert torch.autograd.gradcheck(function, leaf(4, 2, 2))
        assert torch.autograd.gradgradcheck(function, leaf(4, 2, 2))


def test_the_derivatives_of_a_map_match_finite_differences():
    assert torch.autograd.gradcheck(scale, (leaf(2, 3), leaf(3)))
    assert torch.autograd.gradgradcheck(scale, (leaf(2, 3), leaf(3)))


@pytest.mark.parametrize("name", PEERS)
def test_opcheck(name):
    x, operators = leaf(3, 4, 2).transpose(0, 1), torch.ops.oarlock
    y = getattr(kernels, name)(x, 0, keepdim=True).detach()
    torch.library.opcheck(getattr(operators, name), (x.detach().requires_grad_(), [0, -1], name == "amax"))
    torch.library.opcheck(getattr(operators, f"{name}_segments"), (x.detach().requires_grad_(), OFFSETS, 0))
    torch.library.opcheck(getattr(operators, f"{name}_backward"), (x.detach(), y, y + 1, x.shape, [0], None))


def test_opcheck_of_a_map():
    torch.library.opcheck(scale._operator, (leaf(2, 3), leaf(3)))


def test_torch_compile_takes_them_into_one_graph_for_any_size():
    def function(x):
        pooled = kernels.amax.segments(scale(x, 3), OFFSETS, empty=0)
        return kernels.frobenius_norm(pooled, -1) + kernels.mean(scale(x, x[0]))

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, x in (("default", leaf(4, 5)), ("fail_on_recompile", leaf(4, 9))):
        with torch.compiler.set_stance(stance):
            results = compiled(x), function(x)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), x)) for y in results))


def test_the_profiler_names_both_passes():
    with torch.autograd.profiler.profile() as profile:
        kernels.amax(leaf(3)).backward()
    assert {"oarlock::amax", "oarlock::amax_backward"} <= {event.name for event in profile.function_events}


def test_vmap():
    x = leaf(3, 4, 5).detach()
    assert torch.equal(torch.vmap(lambda part: kernels.amax(part, -1), 1)(x), x.amax(2).T)
    assert torch.equal(torch.vmap(kernels.amax)(x[0, 0]), x[0, 0])
    assert torch.equal(torch.vmap(scale, (2, None))(x, x[0, :, 0]), x.movedim(2, 0) * x[0, :, 0])


def test_operators_made_from_lambdas_can_be_copied_and_pickled():
    x = leaf(3)
    assert copy.deepcopy(kernels.amax) is kernels.amax
    assert torch.equal(pickle.loads(pickle.dumps(scale))(x, x), x * x)
    total = kernels.Reduction("total", combine=lambda a, b: a + b, identity=0)
    assert torch.equal(pickle.loads(pickle.dumps(total))(x), kernels.sum(x))


def test_a_map_promotes_as_torch_does():
    half, whole = torch.ones(2, dtype=torch.float32), torch.ones(2, dtype=torch.int64)
    for a, b in [(half, half.double()), (half, half.double()[0]), (whole, 2.5), (whole, half), (half, 2)]:
        torch.testing.assert_close(scale(a, b), a * b)


def test_numpys_numbers_count_as_pythons():
    assert scale(torch.tensor([2]), np.float32(2.5)).tolist() == [5]
    assert kernels.amax.segments(torch.ones(4), OFFSETS, empty=np.float32(2.5)).tolist() == [1, 2.5, 1]


X = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.amax(X, 2), "dim 2 is out of range; 2-d input has -2 to 1"),
        (lambda: kernels.sum(X, (1, -1)), r"dim \(1, -1\) names an axis of 2-d input more than once"),
        (lambda: kernels.amin(X[:0], 0), "amin has no value over an empty axis"),
        (lambda: kernels.amax(X[:0]), "amax has no value over an empty axis"),
        (lambda: kernels.amax(X, 1.0), "dim has 1.0"),
        (lambda: kernels.amax(X, True), "dim has True"),
        (lambda: kernels.amax(X, np.arange(2)), "dim has array"),
        (lambda: kernels.amax(X, 0, 1), "keepdim is 1"),
        (lambda: kernels.amax(X.numpy()), "takes a tensor, not ndarray"),
        (lambda: kernels.amax(X.to_sparse()), "takes dense tensors"),
        (lambda: kernels.mean(X.long()), "mean does not take torch.int64"),
        (lambda: kernels.amax.segments(X, OFFSETS), "segment 1 is empty; give its value as `empty`"),
        (lambda: kernels.sum.segments(X, torch.tensor([0, 5])), "from 0 to the number of rows, 4"),
        (lambda: kernels.sum.segments(X, torch.tensor([0, 9, 4])), "must not decrease, but do after index 1"),
        (lambda: kernels.sum.segments(X, OFFSETS.float()), "offsets must be int32 or int64"),
        (lambda: kernels.sum.segments(X[0, 0], OFFSETS), "not a 0-d one"),
        (lambda: kernels.amax.segments(X, OFFSETS, empty="0"), "empty is '0'"),
        (lambda: kernels.amax.segments(X.int(), OFFSETS, empty=0.5), "empty is 0.5, which torch.int32 cannot hold"),
        (lambda: kernels.mean and torch.ops.oarlock.mean_backward(X, X, X, X.shape, [-1], None), r"dims is \[-1\]"),
        (lambda: torch.func.jvp(kernels.amax, (X,), (X,)), "no forward-mode derivative"),
        (lambda: scale(X), "scale takes 2 arguments"),
        (lambda: scale(X, X.T), r"the shapes \(4, 3\) and \(3, 4\) do not broadcast"),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch.func.jvp's own use of it.
def test_bad_calls_are_explained(call, message):
    with pytest.raises(ConfigError, match=message):
        call()
