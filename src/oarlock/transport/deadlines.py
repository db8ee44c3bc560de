"""How long a wait for another process may take, and how attempts within it are paced."""

import contextlib
import os
import random
import time
from collections.abc import Iterator

from oarlock.errors import ConfigError, PeerError
from oarlock.log import logger

_jitter = random.Random()  # Our retries must not move the user's random state.


class Retry:
    """Paces the attempts to reach one peer, says whom we wait for, and ends them at the deadline."""

    def __init__(self, whom: str, seconds: float | None = None) -> None:
        self._whom = whom
        self._seconds = seconds if seconds is not None else timeout()
        self._start = time.monotonic()
        self._pause = 0.02
        self._next_log = 5.0

    @property
    def left(self) -> float:
        return self._seconds - (time.monotonic() - self._start)

    def note(self, cause: str) -> None:
        """Record a failed attempt. Raises `PeerError` if it was the last."""
        if self.left <= 0:
            raise PeerError(f"gave up on {self._whom} after {self._seconds:g} s (OARLOCK_TIMEOUT): {cause}")
        if (waited := self._seconds - self.left) >= self._next_log:
            logger.warning("waiting for %s, %.0f of %g s: %s", self._whom, waited, self._seconds, cause)
            self._next_log = waited + min(waited, 30)

    def back_off(self, cause: str) -> None:
        self.note(cause)
        time.sleep(max(0, min(self._pause * _jitter.uniform(0.5, 1), self.left)))
        # Gentle at first, since at start-up the peer is usually a moment away.
        self._pause = min(self._pause * 1.25, 2.0)


def timeout() -> float:
    """Seconds that any wait for another process may take."""
    return _seconds("OARLOCK_TIMEOUT", "300")


def silence() -> float:
    """With replicas, the seconds without a heartbeat after which a process is given up."""
    return _seconds("OARLOCK_SILENCE", "1.5")


def _seconds(variable: str, default: str) -> float:
    text = os.environ.get(variable) or default
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e8:
            return float(text)
    raise ConfigError(f"{variable} is {text!r}; set it to a number of seconds above 0, such as {default}")


def set_timeout(seconds: float) -> None:
    os.environ["OARLOCK_TIMEOUT"] = str(seconds)


def polls(seconds: float, pause: float = 0.02) -> Iterator[None]:
    """Yield at once, and then after every `pause`, until `seconds` have passed."""
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        yield
