"""Memory that the workers of one host share: one sparse file without a name, of which each maps the parts it needs.

It is a memfd. So it takes no room in /dev/shm, it goes when the last worker does however that ends, and the only way
to it is through a worker's entry in /proc, which is closed to other users.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import resource
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

# The file is cut into slots, each far larger than a host's memory. Only the pages that are used take any.
SLOT_BYTES = 1 << 43
SLOTS = 1 << 19
HUGE_PAGE = 2 << 20

_LEAST_MAPPED = 16 << 20
_PUNCH_HOLE = 0x01 | 0x02  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


@functools.cache
def _libc() -> ctypes.CDLL:
    """Python's own `mmap` holds a descriptor for each mapping, and many tables would use them all up."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    return libc


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), f"shared memory: {os.strerror(ctypes.get_errno())}")
    return result


def host_number() -> int:
    """The same for the processes that can reach each other through /proc. A container is a host of its own."""
    namespaces = [Path("/proc/self/ns", name).stat().st_ino for name in ("pid", "net")]
    identity = f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {namespaces} {os.geteuid()}"
    return xxhash.xxh64_intdigest(identity.encode()) >> 1 | 1


class Arena:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def create(cls) -> "Arena":
        """Raises `OSError` where the system has no such files, or limits their size."""
        if not hasattr(os, "memfd_create") or resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
            raise OSError(errno.ENOTSUP, "it needs Linux, and no limit on the size of files")
        arena = cls(os.memfd_create("oarlock"))
        os.fchmod(arena.descriptor, 0o600)
        os.ftruncate(arena.descriptor, SLOTS * SLOT_BYTES)
        return arena

    @classmethod
    def open(cls, pid: int, descriptor: int) -> "Arena":
        """The arena that another process of this user's has created."""
        return cls(os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR))

    def map(self, offset: int, size: int) -> NDArray[np.uint8]:
        """These bytes, which stay mapped while any view of them lives."""
        libc = _libc()
        # A huge page must have the same alignment in memory as in the file, so take room to align in.
        room = size + HUGE_PAGE
        start = _checked(libc.mmap(None, room, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
        address = start + -start % HUGE_PAGE
        pages = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(pages, libc.munmap, start, room).atexit = False
        access = mmap.PROT_READ | mmap.PROT_WRITE
        _checked(libc.mmap(address, size, access, mmap.MAP_SHARED | _MAP_FIXED, self.descriptor, offset))
        return np.ctypeslib.as_array(pages)

    def free(self, offset: int, size: int) -> None:
        """Give these bytes' memory back to the system. They read as zeros afterwards."""
        _checked(_libc().fallocate(self.descriptor, _PUNCH_HOLE, offset, size))

    def try_lock(self, first: int, count: int, *, exclusive: bool) -> bool:
        """Take `count` numbered locks against the other processes. The system releases those of one that dies."""
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self.descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB, count, first)
            return True
        return False

    def unlock(self, first: int, count: int) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN, count, first)


class Region:
    """A stretch of an arena whose used part may grow. Growing copies nothing, and earlier views stay good."""

    def __init__(self, arena: Arena, offset: int, limit: int) -> None:
        self._arena = arena
        self._offset = offset
        self._limit = limit
        self._bytes: NDArray[np.uint8] = np.empty(0, np.uint8)

    def first(self, size: int) -> NDArray[np.uint8]:
        """Its first `size` bytes."""
        if size > len(self._bytes):
            if size > self._limit:
                raise MemoryError(f"an array of {size:,} bytes does not fit in shared memory")
            # Addresses cost nothing, while a new mapping must fault every page in again.
            self._bytes = self._arena.map(self._offset, min(max(8 * size, _LEAST_MAPPED), self._limit))
        return self._bytes[:size]

    def free(self, start: int, size: int) -> None:
        self._arena.free(self._offset + start, size)

    def clear(self) -> None:
        self.free(0, self._limit)


def use_huge_pages(array: NDArray[Any], start: int = 0) -> None:
    """Put the huge pages that lie wholly in a region's `array` in place, from byte `start` on. Linux may decline.

    Most systems give shared memory small pages only, unless asked in this way. Each would cost every process a fault,
    and rows that are read at random would nearly all miss the TLB.
    """
    start -= start % HUGE_PAGE
    whole = array.reshape(-1).view(np.uint8)[start : array.nbytes - array.nbytes % HUGE_PAGE]
    if len(whole):
        whole[::HUGE_PAGE].max()  # Linux skips a huge page of which no part has been touched.
        _libc().madvise(whole.ctypes.data, len(whole), _MADV_COLLAPSE)
