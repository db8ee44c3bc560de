"""Oarlock's reductions beside torch's, in float32: on the CPU with torch's thread count, or on a GPU.

    python benchmarks/kernels.py [--cuda] [OPERATOR...]

On the CPU it exits with 1 if a bar is missed. The bars: with backward, amax is 5 times and the norm 3 times as fast as
torch's (geometric means); no forward takes over 1.15 times torch's; a first call takes under 3 s, or 0.5 s
from the cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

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


def host_seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def call_seconds(action):
    """From a call on an idle GPU until its result is there, Python included."""
    torch.cuda.synchronize()
    return host_seconds(lambda: (action(), torch.cuda.synchronize()))


def gpu_seconds(action):
    """The GPU's own time. It first reads 4 GB, which empties its cache and lets the host get ahead."""
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.empty(1 << 30, device="cuda").sum()
    first.record()
    action()
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1e3


def medians(actions, clock, seconds):
    """The median time of each action. They take turns, so that a slow spell of the machine hits them all."""
    times = [[] for _ in actions]
    end = time.perf_counter() + seconds
    while len(times[0]) < 12 or time.perf_counter() < end:
        for action, taken in zip(actions, times, strict=True):
            taken.append(clock(action))
    return [statistics.median(taken[1:]) for taken in times]


def compare(name, shape, dim, device, clock):
    """Our seconds and torch's, forward and then with backward."""
    x = torch.randn(shape, device=device)
    pair = (getattr(kernels, name), PEERS[name])
    leaf = x.detach().requires_grad_()
    exact = PEERS[name](x.double(), dim).float()
    torch.testing.assert_close(pair[0](x, dim), exact)
    dy = torch.randn_like(exact)

    def forward(operator):
        operator(x, dim)

    def with_backward(operator):
        operator(leaf, dim).backward(dy)
        leaf.grad = None  # Each pays for freeing its own gradient.

    seconds = 0.6 if device == "cpu" else 0.1
    return [medians([partial(run, operator) for operator in pair], clock, seconds) for run in (forward, with_backward)]


def table(name, device, clock):
    """Print a line for each case. Returns the speed-up with backward, and the slowest forward over torch's."""
    scale, digits, unit = (1e3, 2, "ms") if device == "cpu" else (1e6, 0, "µs")
    print(f"\n{f'{name}, {unit}':32}{'forward':>24}{'with backward':>24}")
    ratios = []
    for shape, dim in CASES:
        pairs = compare(name, shape, dim, device, clock)
        cells = [f"{scale * ours:.{digits}f} / {scale * its:.{digits}f} = {ours / its:.2f}" for ours, its in pairs]
        print(f"{'x'.join(map(str, shape)) + ', ' + str(dim):32}{cells[0]:>24}{cells[1]:>24}")
        ratios.append([ours / its for ours, its in pairs])
    forwards, backwards = zip(*ratios, strict=True)
    speedup = 1 / statistics.geometric_mean(backwards)
    print(f"with backward {speedup:.1f} times as fast; the slowest forward takes {max(forwards):.2f} of torch's")
    return speedup, max(forwards)


def first_calls(name):
    """Seconds with an empty cache, and the median of three with the cache that this leaves."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", FIRST_CALL.format(name)]
        env = os.environ | {"OARLOCK_CACHE": cache}
        cold, *cached = (float(subprocess.check_output(command, env=env)) for _ in range(4))
    return cold, statistics.median(cached)


def on_cpu(names):
    missed = []
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; ours / torch's")
    for name in names:
        (speedup, slowest) = table(name, "cpu", host_seconds)
        (cold, cached) = first_calls(name)
        print(f"first call {cold:.2f} s, from the cache {cached:.2f} s")
        bars = {
            "with backward": speedup >= SPEEDUPS.get(name, 0),
            "forward": slowest <= 1.15,
            "first call": cold < 3,
            "from the cache": cached < 0.5,
        }
        missed += [f"{name}: {bar}" for bar, met in bars.items() if not met]
    sys.exit(f"\nmissed: {'; '.join(missed)}" if missed else 0)


def on_gpu(names):
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}; ours / torch's")
    for title, clock in (("The GPU's own time", gpu_seconds), ("A whole call", call_seconds)):
        print(f"\n== {title}")
        for name in names:
            table(name, "cuda", clock)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("operators", nargs="*", default=list(SPEEDUPS))
    options = parser.parse_args()
    (on_gpu if options.cuda else on_cpu)(options.operators)
