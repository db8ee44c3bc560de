"""Threads, forks and imports."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from processes import run

from oarlock import kernels

THREADS_AND_FORKS = """
import os, sys, torch
import oarlock.parallel.optimizer, oarlock.nn.embedding
assert "oarlock.kernels.operators" not in sys.modules, "training that needs no operator pays for them"
from oarlock import kernels

# In float64 a change in the order of a sum is not rounded away.
x = torch.randn(700, 900, dtype=torch.float64, requires_grad=True)
offsets = torch.tensor([0, 1, 300, 350, 700])

def results():
    ys = [kernels.frobenius_norm(x, dim) for dim in (0, 1, None)] + [kernels.frobenius_norm.segments(x, offsets)]
    return [t.detach().numpy().tobytes() for t in (*ys, *torch.autograd.grad(kernels.frobenius_norm(x), x))]

def in_a_child(work):
    if not (child := os.fork()):
        os._exit(0 if work() else 1)
    assert os.waitpid(child, 0)[1] == 0

# OpenMP's threads exist before each fork, and the first comes before any kernel is loaded.
torch.set_num_threads(3)
norm = x.detach().square().sum().sqrt().item()
in_a_child(lambda: abs(kernels.frobenius_norm(x).item() - norm) < 1e-9)
expected = results()
in_a_child(lambda: results() == expected)
for threads in (1, 2, 5):
    torch.set_num_threads(threads)
    assert results() == expected
print("same")
"""


def test_results_are_the_same_bits_on_any_number_of_threads_and_after_a_fork():
    assert run([sys.executable, "-c", THREADS_AND_FORKS], env={"OMP_WAIT_POLICY": "passive"}).stdout == "same\n"


def test_threads_can_share_an_operator():
    inputs = [torch.full((100_000,), float(k)) for k in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert [y.item() for y in pool.map(kernels.sum, inputs, timeout=60)] == [100_000 * k for k in range(40)]


def test_servers_can_compile_without_torch():
    script = "import sys, oarlock.kernels.jit; print('torch' in sys.modules)"
    assert run([sys.executable, "-c", script]).stdout == "False\n"
