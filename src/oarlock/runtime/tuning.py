"""Settings that hold for a whole process: malloc, the collector, torch's threads and its matrix library.

Only Oarlock's commands and its launcher change them. A library call leaves them as the user's program has them.
"""

import contextlib
import ctypes
import functools
import gc
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock.runtime import cgroups, environment

if TYPE_CHECKING:
    import torch

# The numbers of glibc's options.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
# A network with this many parameters takes, on one core, as long for a row as the reader and the tables do.
_LIGHT = 25_000
# With this many for each thread, twice the threads gain more than it costs to take turns with the servers.
_HEAVY = 200_000
# The CPU family of AMD's Zen 5. Zen 4 is the only earlier one with AVX-512.
_ZEN_5 = 26


def cores() -> int:
    """The cores that this process may use, a container's quota included."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([count, *cgroups.cores_allowed()])


def threads_fill_cores(workers: int = 1) -> bool:
    """Whether this many workers, each with as many threads for torch as this one, leave no core for another thread."""
    import torch

    threads = torch.get_num_threads()
    has_whole_share = threads > 1 and environment.variable("OARLOCK_THREADS") == str(threads)
    return has_whole_share or threads * workers >= max(cores(), 2)


@functools.cache
def amd_family() -> int:
    """The CPU's family number if it is AMD's, and otherwise 0."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        if family := re.search(r"AuthenticAMD\ncpu family\s*: (\d+)", file.read(200)):
            return int(family[1])
    return 0


def fit_threads(model: "torch.nn.Module") -> None:
    """Have torch give up one thread if the network is light, or take the servers' cores too if it is heavy.

    Idle OpenMP threads spin, so the reader and the servers either have cores of their own or take turns with torch.
    Going from n threads to n - 1 adds 1 / (n (n - 1)) of the network's time on one, and taking turns adds the
    reader's time. The choice depends on the model and not on timings, since the count can change how sums round.
    """
    import torch

    if not environment.threads_are_ours():
        return
    threads = torch.get_num_threads()
    size = sum(parameter.numel() for parameter in model.parameters() if parameter.is_cpu)
    if threads_fill_cores() and size < _LIGHT * threads * (threads - 1):
        torch.set_num_threads(threads - 1)
    elif environment.most_threads() >= 2 * threads and size >= _HEAVY * threads:
        torch.set_num_threads(environment.most_threads())


def fit_matmul(model: "torch.nn.Module") -> None:
    """Use oneDNN where MKL leaves AVX-512 unused, which costs a quarter of a Zen 4's speed and half of a Zen 5's.

    Torch's only switch to oneDNN is the one that also permits it to round to bfloat16. It does so only on CPUs with
    AMX, and a trial makes sure. On a GPU the same switch would permit TF32, so a host with one is left alone.
    """
    import torch

    backends = torch.backends
    # A call costs about 20 µs more in oneDNN, which takes a layer of this many weights to win back.
    large = 1 << 14 if amd_family() >= _ZEN_5 else 1 << 17
    if (
        any(parameter.ndim > 1 and parameter.numel() >= large for parameter in model.parameters())
        and amd_family()
        and backends.cpu.get_cpu_capability() == "AVX512"
        and backends.mkl.is_available()
        and backends.mkldnn.matmul.fp32_precision == backends.cuda.matmul.fp32_precision == "none"  # type: ignore[attr-defined]
        and not torch.cuda.is_available()
    ):
        torch.set_float32_matmul_precision("medium")
        identity = torch.eye(256, dtype=torch.float32, device="cpu")
        every_bit = torch.full_like(identity, 1 + 2**-23)
        if not torch.equal(every_bit @ identity, every_bit) or not torch.equal(identity @ every_bit, every_bit):
            torch.set_float32_matmul_precision("highest")


def keep_freed_memory() -> None:
    """Have glibc reuse the buffers of one step in the next, unless the user has tuned it.

    Left alone it hands them back to the system, and each step then pays for their page faults again.
    """
    if (libc := _glibc()) is not None and not environment.malloc_is_tuned():
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 128 << 20)


def return_freed_memory() -> None:
    """Hand freed memory back to the system. This changes no setting."""
    if (libc := _glibc()) is not None:
        libc.malloc_trim(0)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Import within this, and the garbage collector ignores what was imported from then on.

    Walking torch's objects again and again costs a second in all: as they are imported, in training, and at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "gnu_get_libc_version") else None
