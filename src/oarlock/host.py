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

from oarlock import cluster

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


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


def keep_freed_memory() -> None:
    """Have glibc reuse the buffers of one step in the next, unless the user has tuned it.

    Left alone it hands them back to the system, and each step then pays for their page faults again.
    """
    if (libc := _glibc()) is not None and not cluster.malloc_is_tuned():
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
