"""Spreading tasks over as many threads as torch is set to use.

They are torch's own, through its stable C interface. A second pool would be slow to wake, and would
compete with torch's threads while they spin after each operator.
"""

import contextlib
import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_Tasks = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_IMPORTED_BY = os.getpid()
_PF_FORKNOEXEC = 0x40

_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2


def run(function: int, tasks: int, grain: int, plan: "ctypes.Array[ctypes.c_int64]") -> None:
    """Call the C `function(first, end, plan)` on ranges that cover `tasks`, about `grain` or more at a time."""
    pool = _pool_after_fork(os.getpid())
    if pool is None:
        _parallel_for(0, tasks, grain, function, plan)
        return
    share = max(grain, -(-tasks // torch.get_num_threads()))
    others = [pool.submit(_Tasks(function), i, min(i + share, tasks), plan) for i in range(share, tasks, share)]
    try:
        _Tasks(function)(0, min(share, tasks), plan)
    finally:  # The caller may free the tensors once we return.
        for other in others:
            other.result()


@functools.cache
def _pool_after_fork(pid: int) -> ThreadPoolExecutor | None:
    """In a forked process OpenMP waits for ever for threads that stayed with the parent, so it gets its own."""
    forked = pid != _IMPORTED_BY
    with contextlib.suppress(OSError):  # The fork may have come before this import.
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        forked |= bool(int(flags) & _PF_FORKNOEXEC)
    return ThreadPoolExecutor(os.cpu_count(), "oarlock-kernels") if forked else None
