"""A barrier in shared memory, made of one POSIX semaphore for each ordered pair of processes.

Arriving and waiting are separate, so that a process can work in between. Whatever a process wrote before it
arrived, the others see once their wait is over.
"""

import ctypes
import time

import numpy as np
from numpy.typing import NDArray

# A semaphore takes 32 bytes. Each has a cache line to itself.
_SEMAPHORE_BYTES = 64


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_int64), ("nanoseconds", ctypes.c_long))


class Barrier:
    """A waiter polls for `spin` seconds, offering its core to any other thread each time, and then sleeps."""

    def __init__(self, memory: NDArray[np.uint8], index: int, size: int, spin: float) -> None:
        self._memory = memory
        self._spin = spin
        # Calls that never block keep the GIL, which another thread might not give back for milliseconds.
        self._quick = ctypes.PyDLL(None)
        self._blocking = ctypes.CDLL(None)
        others = [other for other in range(size) if other != index]
        self._outgoing = [self._semaphore(other * size + index) for other in others]
        self._incoming = {other: self._semaphore(index * size + other) for other in others}
        # Those who have not been seen to arrive since this process last did.
        self.missing: list[int] = []

    @staticmethod
    def bytes_for(size: int) -> int:
        return size * size * _SEMAPHORE_BYTES

    def set_up(self) -> None:
        """Every process calls this, before any arrives."""
        for semaphore in self._incoming.values():
            if self._quick.sem_init(semaphore, 1, 0):
                raise OSError("this system cannot share a semaphore between processes")

    def arrive(self) -> None:
        for semaphore in self._outgoing:
            self._quick.sem_post(semaphore)
        self.missing += self._incoming

    def wait(self, seconds: float) -> bool:
        """Wait at most about this long for the others, and say whether all have arrived."""
        start = time.monotonic()
        while self.missing:
            semaphore = self._incoming[self.missing[-1]]
            if self._quick.sem_trywait(semaphore) == 0:
                self.missing.pop()
            elif (waited := time.monotonic() - start) < self._spin:
                self._blocking.sched_yield()
            elif self._sleep_on(semaphore, seconds - waited):
                self.missing.pop()
            else:
                return False
        return True

    def _sleep_on(self, semaphore: ctypes.c_void_p, seconds: float) -> bool:
        deadline = _Timespec(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return bool(self._blocking.sem_timedwait(semaphore, ctypes.byref(deadline)) == 0)

    def _semaphore(self, place: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._memory.ctypes.data + place * _SEMAPHORE_BYTES)
