"""The job's token, and its certificates."""

import os
from pathlib import Path
from typing import NamedTuple

from oarlock.errors import ConfigError
from oarlock.transport.net import is_loopback


def token() -> bytes | None:
    text = os.environ.get("OARLOCK_TOKEN", "").strip()  # A Secret made from a file often ends in a newline.
    return os.fsencode(text) or None


class Tls(NamedTuple):
    """PEM text. Processes that listen need `certificate` and `key`; callers trust `authority`."""

    authority: bytes | None
    certificate: bytes | None
    key: bytes | None


def tls() -> Tls:
    def read(name: str) -> bytes | None:
        try:
            return Path(path).read_bytes() if (path := os.environ.get(name)) else None
        except OSError as error:
            raise ConfigError(f"cannot read {name}: {error}") from None

    if bool(os.environ.get("OARLOCK_TLS_CERT")) != bool(os.environ.get("OARLOCK_TLS_KEY")):
        raise ConfigError("TLS needs both OARLOCK_TLS_CERT and OARLOCK_TLS_KEY, and only one of them is set")
    return Tls(read("OARLOCK_TLS_CA"), read("OARLOCK_TLS_CERT"), read("OARLOCK_TLS_KEY"))


def require_token(address: str, what: str) -> None:
    """Tables are served beyond loopback only to those who hold the token."""
    if not is_loopback(address) and token() is None:
        raise ConfigError(
            f"{what} would be open to the network on {address}. Set OARLOCK_TOKEN to the same secret for "
            "every process of the job, for example the output of `openssl rand -hex 32`"
        )
