"""A run's folder: its lock, its status file and its logs. Used on worker 0 alone."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TextIO

from oarlock.checkpoint import disk, nesting
from oarlock.errors import ConfigError, PeerError, StoreError
from oarlock.log import logger
from oarlock.transport import deadlines, storage

# A killed predecessor may take a moment to let go.
_LOCK_SECONDS = 2.0


class Folder:
    # A notebook that builds its Run again is the same job, so the new one takes over from the old.
    _open: ClassVar[dict[Path, "Folder"]] = {}

    def __init__(self, path: Path) -> None:
        disk.check_local(path)
        self._path = path.resolve()
        if (earlier := self._open.get(self._path)) is not None:
            earlier.close()
        self._stack = contextlib.ExitStack()
        try:
            (path / "logs").mkdir(parents=True, exist_ok=True)
            self._lock(path)
            disk.check_renames(path / "logs")
            handler = logging.FileHandler(path / "logs" / "run.log", encoding="utf-8")
        except BaseException as error:
            self._stack.close()
            if not isinstance(error, OSError):
                raise
            fault = f"cannot use {path} for the run: {error.strerror}"
            if storage.is_transient(error):
                raise PeerError(f"{fault}; check its storage, and run again") from None
            if error.errno == errno.EACCES:
                fault += f" to user {os.geteuid()} (on Kubernetes, give `oarlock k8s` the volume's owner as --user)"
            raise StoreError(f"{fault}; choose a folder where files can be written, renamed and locked") from None
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logger.addHandler(handler)
        self._stack.callback(handler.close)
        self._stack.callback(logger.removeHandler, handler)
        self._open[self._path] = self
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._status: Callable[[], dict[str, Any]] | None = None

    def last_status(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(nesting.parse_json((self._path / "status.json").read_bytes()))
        return {}

    def publish(self, status: Callable[[], dict[str, Any]]) -> None:
        """Write `status()` now, and then every second until the folder is closed."""

        def repeat() -> None:
            while not self._closed.wait(1):
                self.write_status()

        self._status = status
        self.write_status()
        threading.Thread(target=repeat, name="oarlock-status", daemon=True).start()

    def write_status(self) -> None:
        # A status that cannot be written is no reason to stop training.
        with self._writing, contextlib.suppress(OSError, StoreError):
            if self._status is not None:
                disk.replace_file(self._path / "status.json", json.dumps(self._status()) + "\n", sync=False)

    def close(self) -> None:
        self._closed.set()
        self.write_status()
        with self._writing:
            self._status = None
        self._stack.close()
        if self._open.get(self._path) is self:
            del self._open[self._path]

    def _lock(self, path: Path) -> None:
        """Take the folder's lock. Refuse if its holder is alive, as a changing status file shows, and otherwise wait.

        A file server keeps the lock of a host that has vanished for a while.
        """
        file = self._stack.enter_context((path / ".lock").open("a+"))
        # Other workers wait for this one meanwhile, and should hear the cause.
        seconds = deadlines.timeout() / 2
        start = time.monotonic()
        first_write = self._last_write()
        warned = False
        while not _try_lock(file):
            waited = time.monotonic() - start
            file.seek(0)
            holder = file.read(200)
            if waited < _LOCK_SECONDS:
                first_write = self._last_write()
            elif self._last_write() != first_write:
                raise ConfigError(f"another job is using {path} ({holder}); stop it, or give this one another folder")
            elif waited > seconds:
                raise PeerError(f"{path} is still locked by {holder}, which is frozen or gone; end it, or run again")
            elif not warned:
                logger.warning("waiting up to %g s for the lock on %s: %s shows no sign of life", seconds, path, holder)
                warned = True
            time.sleep(0.05)
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        with contextlib.suppress(OSError):
            file.flush()
        self._stack.enter_context(disk.claim(self._path / ".lock", file.fileno()))

    def _last_write(self) -> int | None:
        # NFS answers `stat` from a cache, but asks the server about a file that is opened.
        with contextlib.suppress(OSError), (self._path / "status.json").open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return None


def _try_lock(file: TextIO) -> bool:
    try:
        # Unlike flock, this kind of lock is not inherited by a loader's processes, which may outlive us.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def restarts_after(status: Mapping[str, Any]) -> int:
    """Going on from a finished run is no restart."""
    if "restarts" not in status:
        return 0
    return int(status["restarts"]) + (0 if status.get("finished") else 1)
