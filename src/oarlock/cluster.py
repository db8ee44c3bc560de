"""Who this process is and who else is there. No other module reads the environment."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from oarlock.errors import ConfigError


def timeout() -> float:
    """Seconds that any wait for another process may take."""
    text = os.environ.get("OARLOCK_TIMEOUT") or "300"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e8:
            return float(text)
    raise ConfigError(f"OARLOCK_TIMEOUT is {text!r}; set it to a number of seconds above 0, such as 300")


def polls(seconds: float, pause: float = 0.02) -> Iterator[None]:
    """Yield at once, and then after every `pause`, until `seconds` have passed."""
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        yield


@functools.cache
def cache_folder() -> Path:
    """A writable folder for compiled kernels. It holds code, so a shared /tmp is used only if the folder is ours."""
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "oarlock")  # noqa: PTH111
    shared = Path(tempfile.gettempdir(), f"oarlock-cache-{os.getuid()}")
    for folder in (Path(os.environ.get("OARLOCK_CACHE") or user), shared):
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            if folder != shared or (folder.lstat().st_uid == os.getuid() and not folder.lstat().st_mode & 0o022):
                return folder
    private = Path(tempfile.mkdtemp(prefix="oarlock-cache-"))
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    return private
