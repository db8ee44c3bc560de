"""The job's token, and its certificates."""

import hmac
import os
import ssl

from oarlock.errors import ConfigError
from oarlock.transport.net import is_loopback

# The size of a listener's challenge, and of a caller's proof.
PROOF_BYTES = 32


def token() -> bytes | None:
    text = os.environ.get("OARLOCK_TOKEN", "").strip()  # A Secret made from a file often ends in a newline.
    return os.fsencode(text) or None


def proof(secret: bytes | None, challenge: bytes) -> bytes:
    """What a caller sends to show that it holds the token, which itself never travels."""
    return hmac.digest(secret or b"", challenge, "sha256")


def require_token(address: str, what: str) -> None:
    """Tables are served beyond loopback only to those who hold the token."""
    if not is_loopback(address) and token() is None:
        raise ConfigError(
            f"{what} would be open to the network on {address}. Set OARLOCK_TOKEN to the same secret for "
            "every process that takes part, for example the output of `openssl rand -hex 32`"
        )


def certificate_and_key() -> tuple[str | None, str | None]:
    """The paths of the files that a listener uses for TLS."""
    return os.environ.get("OARLOCK_TLS_CERT") or None, os.environ.get("OARLOCK_TLS_KEY") or None


def tls_for_listening() -> ssl.SSLContext | None:
    certificate, key = certificate_and_key()
    if not certificate and not key:
        return None
    if not certificate or not key:
        raise ConfigError("TLS needs both OARLOCK_TLS_CERT and OARLOCK_TLS_KEY, and only one of them is set")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")  # Without one, OpenSSL would ask at the terminal.
    except OSError as error:
        raise ConfigError(f"cannot read OARLOCK_TLS_CERT and OARLOCK_TLS_KEY as a pair of PEM files: {error}") from None
    return context


def tls_for_calling() -> ssl.SSLContext | None:
    authority = os.environ.get("OARLOCK_TLS_CA")
    if not authority and tls_for_listening() is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if authority:
            context.load_verify_locations(authority)
        else:
            context.load_default_certs()
    except OSError as error:
        raise ConfigError(f"cannot read OARLOCK_TLS_CA as a PEM file: {error}") from None
    return context
