"""Transient faults of storage, such as a reset connection or a stale NFS handle, and trying again after them."""

import errno
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from oarlock.errors import PeerError
from oarlock.log import logger
from oarlock.transport import deadlines

T = TypeVar("T")

_ERRNOS = (
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ECONNRESET,
    errno.ECONNABORTED,
    errno.ECONNREFUSED,
    errno.ENOTCONN,  # A FUSE mount whose process is being restarted.
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EBUSY,  # With the next, what s3fs makes of throttling and of a server's error.
    getattr(errno, "EREMOTEIO", errno.EIO),
)
_HTTP_STATUSES = (408, 429, 500, 502, 503, 504)
# A connection that ended early, in aiohttp and in http.client. Storage packages bring the first, so it is not imported.
_CUT_OFF = {"ClientPayloadError", "ServerConnectionError", "IncompleteRead"}


def is_transient(error: BaseException) -> bool:
    """Whether the same request may succeed later. Storage packages wrap errors, so causes count too."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in _ERRNOS:
            return True
        if isinstance(cause, ConnectionResetError | TimeoutError):
            return True
        if isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_AGAIN:
            return True
        if getattr(cause, "status", None) in _HTTP_STATUSES or getattr(cause, "code", None) in _HTTP_STATUSES:
            return True
        if _CUT_OFF & {kind.__name__ for kind in type(cause).__mro__}:
            return True
        cause = cause.__cause__
    return False


def retrying(action: Callable[[], T], name: object) -> T:
    """Call `action`, which reads `name`, and again after each transient fault. Faults that last are a `PeerError`."""
    deadline = None
    pause = 0.05
    while True:
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
            # Far less than other workers wait for this one, so that the job ends with this error and not their timeout.
            seconds = deadlines.timeout() / 10
            cause = _describe(error)
            if deadline is None:
                deadline = time.monotonic() + seconds
                logger.warning("cannot read %s (%s); trying again for %g s", name, cause, seconds)
            if time.monotonic() >= deadline:
                raise PeerError(
                    f"cannot read {name}, after trying for {seconds:g} s: {cause}. Check its storage, and run again"
                ) from None
        time.sleep(max(min(pause, deadline - time.monotonic()), 0))
        pause = min(2 * pause, 2.0)


def _describe(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(getattr(error, "strerror", None) or error) or type(error).__name__
