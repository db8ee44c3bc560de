"""Names, routes and interfaces of this host."""

import ipaddress
import re
import socket

import psutil

from oarlock.errors import ConfigError
from oarlock.transport.deadlines import Retry


def split_address(address: str) -> tuple[str, int]:
    """Split `host:port` or `[v6]:port`."""
    match = re.fullmatch(r"(?:\[([0-9A-Za-z:.%]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if match is None or int(match[3]) > 65535:
        raise ConfigError(f"{address!r} is not an address; write HOST:PORT, such as 127.0.0.1:7100")
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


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
            return source_address(split_address(address)[0])
        except OSError as error:
            retry.back_off(str(error))


def is_local(address: str) -> bool:
    return is_loopback(address) or interface_of(address) is not None


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.split("%")[0] == address for entry in entries):
            return str(name)
    return None
