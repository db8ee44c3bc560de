"""A scratch file without a name. Only its owner can reach it, and it goes with the last process, however that ends.

It bypasses the page cache where the file system allows, so that rows on disk take no memory. Many small reads go to
the disk at once, through Linux's asynchronous I/O. Containers often forbid its successor, io_uring.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numba import types

from oarlock.errors import ConfigError, StoreError
from oarlock.kernels.jit import helper, jit
from oarlock.kernels.runs import copy
from oarlock.table import memory
from oarlock.table.hashing import Ints, Words

# Writes start and end at multiples of this. Most disks let a read do so at a smaller sector.
BLOCK = 4096
# The numbers of io_setup, io_submit, io_getevents and statx.
_CALLS = {"x86_64": (206, 209, 208, 332), "aarch64": (0, 2, 4, 291)}
_AT_EMPTY_PATH = 0x1000
_STATX_DIOALIGN = 0x2000
# Where `struct statx` has the alignments of memory and of offsets, among its 64 words.
_ALIGNMENTS = slice(38, 40)
_IN_FLIGHT = 256
# It holds the widest row.
_BUFFER_BYTES = 2 << 20
# To read over a gap of this size costs a disk less than a second request.
_GAP_BYTES = 4 << 10
# The 64-bit fields of a request, `struct iocb`, and of its outcome, `struct io_event`.
_TAG, _FILE, _BUFFER, _LENGTH, _OFFSET = 0, 2, 3, 4, 5
_RESULT = 2
_EINTR = errno.EINTR
_EIO = errno.EIO

_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 6))
_errno_address = types.ExternalFunction("__errno_location", types.int64())
_memcpy = types.ExternalFunction("memcpy", types.int64(*[types.int64] * 3))

# The kernel's queues that no thread is using, each with its buffer. They are slow to make and to destroy.
_idle_queues: list[tuple[int, Words]] = []
os.register_at_fork(after_in_child=_idle_queues.clear)


class ScratchFile:
    """It is made at its first use, since a table that moves to servers never needs one here. Any thread may read.

    Args:
        path: That of another process's file in the same folder, to open in place of a new one.
    """

    def __init__(self, folder: str | None, path: str | None = None) -> None:
        if sys.platform != "linux" or platform.machine() not in _CALLS:
            raise ConfigError("a table with `memory` needs Linux on x86-64 or ARM64")
        self._folder = folder or default_folder()
        self._owner = os.getpid()
        self._sector = BLOCK
        self._descriptor = None if path is None else self._adopt(os.open(path, os.O_RDWR))

    @property
    def descriptor(self) -> int:
        if self._descriptor is None:
            try:
                Path(self._folder).mkdir(0o700, parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=self._folder) as file:
                    self._descriptor = self._adopt(os.dup(file.fileno()))
            except OSError as error:
                raise ConfigError(
                    f"cannot keep a table's rows in {self._folder}: {error.strerror}; give another `folder`"
                ) from None
        return self._descriptor

    @property
    def path(self) -> str:
        """By which other processes of this user's can open it."""
        return f"/proc/{self._owner}/fd/{self.descriptor}"

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def truncate(self, size: int) -> None:
        self._check_owner()
        os.ftruncate(self.descriptor, size)

    def write(self, offset: int, rows: Words) -> None:
        """Write rows from the start of a block. The rest of their last block is overwritten too."""
        self._check_owner()
        size = whole_blocks(rows.nbytes)
        room = np.empty(size + BLOCK, np.uint8)
        data = room[-room.ctypes.data % BLOCK :][:size]
        data[: rows.nbytes] = rows.reshape(-1).view(np.uint8)
        data[rows.nbytes :] = 0
        try:
            done = 0
            while done < size:
                done += os.pwrite(self.descriptor, data[done:].data, offset + done)
        except OSError as error:
            raise StoreError(
                f"cannot write a table's rows to {self._folder}: {error.strerror}. The checkpoints are untouched; "
                "free some space or give the table another `folder`, and run again"
            ) from None

    def read(self, offsets: Ints, width: int) -> Words:
        """The rows of `width` cells that start at these bytes."""
        rows = np.empty((len(offsets), width), np.uint32)
        if not len(rows):
            return rows
        self._check_owner()
        queue, buffer = _take_queue()
        calls = _CALLS[platform.machine()]
        failure = _read(calls, queue, buffer, self.descriptor, self._sector, offsets, np.argsort(offsets), rows)
        _idle_queues.append((queue, buffer))
        if failure:
            raise StoreError(f"cannot read a table's rows from {self._folder}: {os.strerror(failure)}")
        return rows

    def _adopt(self, descriptor: int) -> int:
        weakref.finalize(self, os.close, descriptor).atexit = False
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        self._sector = _sector_of(descriptor)
        return descriptor

    def _check_owner(self) -> None:
        if os.getpid() != self._owner:
            raise ConfigError("a forked process cannot use a table's rows on disk, which its parent goes on changing")


def default_folder() -> str:
    """Not /tmp, which is often in memory."""
    return os.environ.get("TMPDIR") or "/var/tmp"


def whole_blocks(size: int) -> int:
    return size + -size % BLOCK


def _sector_of(descriptor: int) -> int:
    """Trying a small read would not tell: some file systems serve it through the page cache. Linux 6.1 can say."""
    status = (ctypes.c_uint32 * 64)()
    statx = ctypes.c_long(_CALLS[platform.machine()][3])
    ctypes.CDLL(None).syscall(statx, descriptor, b"", _AT_EMPTY_PATH, _STATX_DIOALIGN, status)
    return min(max(status[_ALIGNMENTS]) or BLOCK, BLOCK)


def _take_queue() -> tuple[int, Words]:
    with contextlib.suppress(IndexError):
        return _idle_queues.pop()
    queue = ctypes.c_int64(0)
    setup = ctypes.c_long(_CALLS[platform.machine()][0])
    if ctypes.CDLL(None, use_errno=True).syscall(setup, ctypes.c_long(_IN_FLIGHT), ctypes.byref(queue)):
        cause = os.strerror(ctypes.get_errno())
        raise StoreError(f"a table on disk needs the system call io_setup: {cause}. See the sysctl fs.aio-max-nr")
    return queue.value, memory.zeros(_BUFFER_BYTES // 4, np.uint32)


@helper
def _errno() -> Any:
    code = np.zeros(1, np.int32)
    _memcpy(code.ctypes.data, _errno_address(), 4)
    return code[0]


@helper
def _perform(calls: Any, queue: int, requests: Ints, count: int) -> Any:
    """Hand the first `count` requests to the disk, and wait for all that it took. Returns an errno, or 0."""
    pointers = np.empty(count, np.int64)
    for k in range(count):
        pointers[k] = requests[k].ctypes.data
    outcomes = np.empty((count, 4), np.int64)
    failure = 0
    sent = 0
    while sent < count and not failure:
        taken = _syscall(calls[1], queue, count - sent, pointers[sent:].ctypes.data, 0, 0)
        failure = _errno() if taken < 0 else 0
        sent += max(taken, 0)
    done = 0
    while done < sent:
        ended = _syscall(calls[2], queue, sent - done, sent - done, outcomes[done:].ctypes.data, 0)
        if ended < 0 and _errno() != _EINTR:
            return _errno()
        done += max(ended, 0)
    for outcome in outcomes[:done]:
        if outcome[_RESULT] != outcome[_TAG]:
            failure = -outcome[_RESULT] if outcome[_RESULT] < 0 else _EIO
    return failure


@helper
def _plan(offsets: Ints, size: int, sector: int, buffer: Words, requests: Ints, places: Ints) -> tuple[int, int]:
    """Ask for as many rows as the queue and the buffer hold. Neighbours share a request.

    Returns the counts of rows and of requests. `places` gets each row's first cell in the buffer.
    """
    count = 0
    used = 0
    end = 0
    for k in range(len(offsets)):
        start = offsets[k] & -sector
        stop = (offsets[k] + size + sector - 1) & -sector
        joins = count > 0 and start <= end + _GAP_BYTES
        more = stop - (end if joins else start)
        if used + more > buffer.nbytes or (count == _IN_FLIGHT and not joins):
            return k, count
        if not joins:
            requests[count, _BUFFER] = np.int64(buffer.ctypes.data) + used
            requests[count, _OFFSET] = start
            count += 1
        used += more
        end = stop
        requests[count - 1, _LENGTH] = end - requests[count - 1, _OFFSET]
        # The tag comes back with the outcome, which must be this many bytes.
        requests[count - 1, _TAG] = requests[count - 1, _LENGTH]
        places[k] = (used - (end - offsets[k])) // 4
    return len(offsets), count


@jit
def _read(
    calls: Any, queue: int, buffer: Words, file: int, sector: int, offsets: Ints, order: Ints, rows: Words
) -> Any:
    """Fill `rows`, in the `order` of their offsets. Returns an errno, or 0."""
    width = rows.shape[1]
    rising = offsets[order]
    requests = np.zeros((_IN_FLIGHT, 8), np.int64)
    requests[:, _FILE] = file << 32
    places = np.empty(len(order), np.int64)
    done = 0
    while done < len(order):
        planned, count = _plan(rising[done:], 4 * width, sector, buffer, requests, places)
        failure = _perform(calls, queue, requests, count)
        if failure:
            return failure
        for k in range(planned):
            copy(rows, order[done + k] * width, buffer, places[k], width)
        done += planned
    return 0
