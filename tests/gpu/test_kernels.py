"""What only a GPU can show. tests/kernels/test_meaning.py runs its cases there too."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from kernel_cases import PEERS, check

from oarlock import ConfigError, kernels

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", PEERS)
def test_tensors_that_fill_the_gpu_match_torch_and_repeat_bit_for_bit(name):
    torch.manual_seed(0)
    x, operator = torch.randn(32, 64, 56, 56, device="cuda"), getattr(kernels, name)
    for dim in (None, (0, 2, 3), 0, (2, 3)):
        check(name, x, dim, np.random.default_rng(0))
        assert torch.equal(operator(x, dim), operator(x, dim))


def test_one_layout_at_any_address():
    """Triton compiles wide loads for tensors that start at a multiple of 16 bytes."""
    room = torch.randn(64 * 256 + 4, device="cuda")
    for start in (0, 1, 4, 2, 0):
        check("amax", room[start:][: 64 * 256].view(64, 256), 1, np.random.default_rng(0))


def test_indices_beyond_32_bits():
    x = torch.zeros(3, 2**30 + 16, dtype=torch.float16, device="cuda")
    x[:, -1] = torch.tensor([1, 2, 3])
    assert kernels.amax(x).item() == 3 and kernels.amax(x, 1).tolist() == [1, 2, 3]
    assert kernels.sum(x, 0)[-2:].tolist() == [0, 6]


def test_they_follow_the_current_stream_and_can_be_captured_in_a_graph():
    x, graph = torch.ones(300, 500, device="cuda"), torch.cuda.CUDAGraph()
    kernels.sum(x)
    with torch.cuda.graph(graph):
        total = kernels.sum(x)
    x.fill_(2)
    graph.replay()
    assert total.item() == 300_000


def test_torch_compile_takes_them_into_one_graph():
    def function(x):
        return kernels.frobenius_norm(kernels.amax(x, 1))

    x = torch.randn(5, 7, device="cuda", requires_grad=True)
    results = torch.compile(function, fullgraph=True, backend="aot_eager")(x), x.amax(1).norm()
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, x)) for y in results))


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ConfigError, match="on one device"):
        kernels.Elementwise("plus", torch.add)(torch.ones(2), torch.ones(2, device="cuda"))
    with pytest.raises(ConfigError, match="offsets must be"):
        kernels.sum.segments(torch.ones(2, device="cuda"), torch.tensor([0, 2]))


def test_the_example_runs_on_the_gpu(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/reduction.py"), run_name="__main__")
    gradient, users = capsys.readouterr().out.splitlines()
    assert float(gradient.split()[-1]) < 1e-6 and "[9.5262, 9.5262, 0.0000, 4.0000], device='cuda" in users
