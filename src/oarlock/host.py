"""Fitting a process to its host: the cores that it may use, and how it takes memory."""

import contextlib
import ctypes
import math
import os
import platform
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


def keep_freed_memory() -> None:
    """Have glibc reuse the buffers of one step in the next, unless the user has tuned it.

    Left alone it hands them back to the system, and each step then pays for their page faults again.
    """
    if platform.libc_ver()[0] == "glibc" and not cluster.malloc_is_tuned():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 128 << 20)
