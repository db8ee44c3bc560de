"""Names, routes and interfaces of this host."""

import ipaddress
import random
import socket
import time

import psutil

from oarlock import cluster
from oarlock.errors import ConfigError, PeerError
from oarlock.log import logger

_jitter = random.Random()  # Our retries must not move the user's random state.


class Retry:
    """Paces the attempts to reach one peer, says whom we wait for, and ends them at the deadline."""

    def __init__(self, whom: str, seconds: float | None = None, *, quiet: bool = False) -> None:
        self._whom = whom
        self._seconds = seconds if seconds is not None else cluster.timeout()
        self._start = time.monotonic()
        self._pause = 0.02
        self._next_log = float("inf") if quiet else 5.0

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


def resolve(host: str) -> list[str]:
    """The addresses of `host`, IPv4 ones if it has any. Raises `OSError` with a cause fit to show."""
    try:
        found = [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError) as error:
        raise OSError(f"the name {host} does not resolve ({error}); is it misspelt, or not in DNS yet?") from None
    return list(dict.fromkeys([address for address in found if ":" not in address] or found))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def source_address(host: str) -> str:
    """This host's address on the route to `host`. Connecting a datagram socket sends nothing."""
    target = resolve(host)[0]
    with socket.socket(family(target), socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))
        return str(probe.getsockname()[0])


def await_source_address(whom: str, address: str) -> str:
    """`source_address`, waiting for a name or a route that does not exist yet."""
    retry = Retry(f"{whom} at {address}")
    while True:
        try:
            return source_address(cluster.split_address(address)[0])
        except OSError as error:
            retry.back_off(str(error))


def is_local(address: str) -> bool:
    return is_loopback(address) or interface_of(address) is not None


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.split("%")[0] == address for entry in entries):
            return str(name)
    return None


def require_token(address: str, what: str) -> None:
    """Tables are served beyond loopback only to those who hold the token."""
    if not is_loopback(address) and cluster.token() is None:
        raise ConfigError(
            f"{what} would be open to the network on {address}. Set OARLOCK_TOKEN to the same secret for "
            "every process of the job, for example the output of `openssl rand -hex 32`"
        )
