"""Fitting a process to its host: its CPU, the cores that it may use, and how it takes memory."""

import contextlib
import ctypes
import functools
import gc
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock.runtime import environment, helpers

if TYPE_CHECKING:
    import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# A network with this many parameters takes, on one core, as long for a row as the reader and the tables do.
_LIGHT = 25_000

_taken_from: int | None = None


def cores() -> int:
    """The cores that this process may use, a container's quota included."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(count, math.ceil(int(quota) / int(period)))
    return count


@functools.cache
def amd_family() -> int:
    """The CPU's family number if it is AMD's, and otherwise 0."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        if family := re.search(r"AuthenticAMD\ncpu family\s*: (\d+)", file.read(200)):
            return int(family[1])
    return 0


def fit_threads(model: "torch.nn.Module", *, has_tables: bool) -> None:
    """OpenMP's idle threads spin, so the helpers either get a core of their own or take turns with the network.

    Going from n threads to n - 1 adds 1 / (n (n - 1)) of the network's time on one, and turns add the helpers' time.
    The choice depends on the model and not on timings, since the count can change how sums are rounded.
    """
    import torch

    global _taken_from
    threads = torch.get_num_threads()
    if _taken_from == threads + 1:
        threads, _taken_from = _taken_from, None
    size = sum(parameter.numel() for parameter in model.parameters() if parameter.is_cpu)
    crowded = threads > 1 and (threads >= cores() or environment.variable("OARLOCK_THREADS") == str(threads))
    if crowded and has_tables and size < _LIGHT * threads * (threads - 1) and environment.threads_are_ours():
        threads, _taken_from, crowded = threads - 1, threads, False
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    helpers.finish()  # So that nothing that is done at once overtakes it.
    helpers.crowded = crowded and size > 0


def keep_freed_memory() -> None:
    """Have glibc reuse the buffers of one step in the next, unless the user has tuned it.

    Left alone it hands them back to the system, and each step then pays for their page faults again.
    """
    if (libc := _glibc()) is not None and not environment.malloc_is_tuned():
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 128 << 20)


def return_freed_memory() -> None:
    """Hand back what `keep_freed_memory` has kept."""
    if (libc := _glibc()) is not None:
        libc.malloc_trim(0)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For a process that is all ours: what is made within this lives for ever, and the collector ignores it.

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
