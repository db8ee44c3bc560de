"""Oarlock's reductions beside torch's, in float32 on the CPU, with torch's thread count.

    python benchmarks/kernels.py [OPERATOR...]

It exits with 1 if a bar is missed. The bars: with backward, amax is 5 times and the norm 3 times as fast as
torch's (geometric means); no forward takes over 1.15 times torch's; a first call takes under 3 s, or 0.5 s
from the cache.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from oarlock import kernels

CASES = [
    ((4096, 4096), 1),
    ((4096, 4096), 0),
    ((4096, 4096), None),
    ((32, 64, 56, 56), (0, 2, 3)),
    ((4096, 26, 16), 1),
    ((1048576, 8), 1),
]
PEERS = {
    "amax": torch.amax,
    "frobenius_norm": lambda x, dim: torch.linalg.vector_norm(x, dim=dim),
    "amin": torch.amin,
    "sum": torch.sum,
    "mean": torch.mean,
    "logsumexp": lambda x, dim: torch.logsumexp(x, tuple(range(x.ndim)) if dim is None else dim),
}
SPEEDUPS = {"amax": 5, "frobenius_norm": 3}

# Everything after `import torch` is counted: importing Oarlock and Numba, and compiling or loading both passes.
FIRST_CALL = """
import time, torch
x = torch.randn(256, 4096, requires_grad=True)
start = time.perf_counter()
from oarlock import kernels
kernels.{}(x, 1).sum().backward()
print(time.perf_counter() - start)
"""


def milliseconds(actions, seconds=0.6):
    """The median time of each action. They take turns, so that a slow spell of the machine hits them all."""
    times, end = [[] for _ in actions], time.perf_counter() + seconds
    while len(times[0]) < 12 or time.perf_counter() < end:
        for action, taken in zip(actions, times, strict=True):
            start = time.perf_counter()
            action()
            taken.append(time.perf_counter() - start)
    return [1e3 * statistics.median(taken[1:]) for taken in times]


def compare(name, shape, dim):
    """Our time and torch's, forward and then with backward."""
    x = torch.randn(shape)
    pair, leaf = (getattr(kernels, name), PEERS[name]), x.detach().requires_grad_()
    exact = PEERS[name](x.double(), dim).float()
    torch.testing.assert_close(pair[0](x, dim), exact)
    dy = torch.randn_like(exact)

    def with_backward(operator):
        operator(leaf, dim).backward(dy)
        leaf.grad = None  # Each pays for freeing its own gradient.

    forward = milliseconds([lambda operator=operator: operator(x, dim) for operator in pair])
    return *forward, *milliseconds([lambda operator=operator: with_backward(operator) for operator in pair])


def first_calls(name):
    """Seconds with an empty cache, and the median of three with the cache that this leaves."""
    with tempfile.TemporaryDirectory() as cache:
        command, env = [sys.executable, "-c", FIRST_CALL.format(name)], os.environ | {"OARLOCK_CACHE": cache}
        cold, *cached = (float(subprocess.check_output(command, env=env)) for _ in range(4))
    return cold, statistics.median(cached)


def main():
    missed = []
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; ms, ours / torch's")
    for name in sys.argv[1:] or SPEEDUPS:
        print(f"\n{name:32}{'forward':>24}{'with backward':>24}")
        forwards, speedups = [], []
        for shape, dim in CASES:
            times = compare(name, shape, dim)
            cells = [f"{ours:.2f} / {theirs:.2f} = {ours / theirs:.2f}" for ours, theirs in (times[:2], times[2:])]
            print(f"{'x'.join(map(str, shape)) + ', ' + str(dim):32}{cells[0]:>24}{cells[1]:>24}")
            forwards.append(times[0] / times[1])
            speedups.append(times[3] / times[2])
        speedup, (cold, cached) = statistics.geometric_mean(speedups), first_calls(name)
        print(f"with backward {speedup:.1f} times as fast; the slowest forward takes {max(forwards):.2f} of torch's")
        print(f"first call {cold:.2f} s, from the cache {cached:.2f} s")
        bars = {
            "with backward": speedup >= SPEEDUPS.get(name, 0),
            "forward": max(forwards) <= 1.15,
            "first call": cold < 3,
            "from the cache": cached < 0.5,
        }
        missed += [f"{name}: {bar}" for bar, met in bars.items() if not met]
    sys.exit(f"\nmissed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
