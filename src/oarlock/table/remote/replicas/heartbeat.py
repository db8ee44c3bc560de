"""Finding out within seconds that a process has died, frozen or been cut off.

The beats come from compiled code that never takes the GIL, so a process that is merely busy goes on beating.
"""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable

import numpy as np
from numba import types
from numpy.typing import NDArray

from oarlock.errors import OarlockError
from oarlock.kernels.jit import jit
from oarlock.transport import deadlines
from oarlock.transport.caller import Caller, Unreached
from oarlock.transport.listener import Listener

_BEAT_MILLISECONDS = 100
# Accepting a connection does take the GIL, so the first beat may be this late.
_FIRST_BEAT_SECONDS = 10.0

_poll = types.ExternalFunction("poll", types.int32(types.uintp, types.uintp, types.int32))
_write = types.ExternalFunction("write", types.intp(types.int32, types.uintp, types.uintp))


def beat_for(listener: Listener) -> None:
    """Let a `Heartbeat` watch this process at the listener's address."""

    def beat(descriptor: int) -> None:
        _beat(np.array([descriptor, select.POLLIN], np.int32))

    beat(-1)  # Compiled now, and not while someone waits.
    listener.on_watch = lambda connection: beat(connection.fileno())


@jit
def _beat(pollfd: NDArray[np.int32]) -> None:
    """Write a byte now and then, until either side closes the socket. The bytes mean nothing, so they skip TLS."""
    while _write(pollfd[0], pollfd.ctypes.data, 1) == 1 and _poll(pollfd.ctypes.data, 1, _BEAT_MILLISECONDS) <= 0:
        pass


class Heartbeat:
    """Watches one peer from a thread of its own, and calls `on_loss` each time that it falls silent.

    Attributes:
        is_lost: Whether it is silent now.
        last_before_loss: When it was last heard before that, by `time.monotonic`.
    """

    def __init__(self, caller: Caller, on_loss: Callable[[], None]) -> None:
        self._caller = caller
        self._on_loss = on_loss
        self._silence = deadlines.silence()
        self._heard = time.monotonic()
        self._stopped = threading.Event()
        self.is_lost = False
        self.last_before_loss = self._heard
        threading.Thread(target=self._watch, name="oarlock-heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while True:
            patience = self._silence if self.is_lost else max(self._silence, _FIRST_BEAT_SECONDS)
            with contextlib.suppress(Unreached, OarlockError, OSError), self._caller.watch(patience) as connection:
                self._listen(connection, patience)
            if not self.is_lost and not self._stopped.is_set():
                self.last_before_loss = self._heard
                self.is_lost = True
                self._on_loss()
            if self._stopped.wait(_BEAT_MILLISECONDS / 1000):
                return

    def _listen(self, connection: socket.socket, patience: float) -> None:
        arrivals = select.poll()
        arrivals.register(connection, select.POLLIN)
        # Waits are counted, and the clock is not read, in case it was this process that stood still.
        missed = 0
        while missed * _BEAT_MILLISECONDS < patience * 1000 and not self._stopped.is_set():
            if not arrivals.poll(_BEAT_MILLISECONDS):
                missed += 1
                continue
            if not os.read(connection.fileno(), 4096):
                return
            missed = 0
            patience = self._silence
            self._heard = time.monotonic()
            self.is_lost = False
