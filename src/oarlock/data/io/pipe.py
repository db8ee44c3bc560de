"""Running `pipe_command` on one file."""

import contextlib
import errno
import io
import os
import select
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from typing import Any, cast

from oarlock.errors import DataError, OarlockError, PeerError
from oarlock.runtime import environment
from oarlock.transport import deadlines

_STORAGE_FAULTS = (errno.EIO, errno.ESTALE)


class Stopped(Exception):
    """The reader's consumer has gone away."""


class Filter(io.RawIOBase):
    """The output of a shell command that has a file on its stdin. The shell never sees the file's name.

    The end of the output is reported only once the command has succeeded, so that the half line of
    a filter that died is never blamed on the data. Setting `stop` ends a wait for output.
    """

    def __init__(self, command: str, folder: str | None, name: str, content: Any, direct: bool) -> None:
        self._name = name
        self.stop = threading.Event()
        self._failure: Exception | None = None
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        if direct:
            os.lseek(content.fileno(), 0, os.SEEK_SET)
        # Without pipefail, `broken | cat` would pass for a filter that has nothing to say.
        bash = shutil.which("bash")
        if environment.variable("SLURM_JOB_ID"):
            # Slurm signals all of a job's processes, and the worker still needs rows to reach its checkpoint.
            command = f"trap '' TERM; {command}"
        self._process = subprocess.Popen(
            [bash, "-o", "pipefail", "-c", command] if bash else ["/bin/sh", "-c", command],
            stdin=content if direct else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            bufsize=0,
            cwd=folder,
            env=_environment(),
            process_group=0,
        )
        self._output = cast(io.FileIO, self._process.stdout)
        self._poll = select.poll()
        self._poll.register(self._output, select.POLLIN)
        self._feeder = None if direct else threading.Thread(target=self._feed, args=(content,), daemon=True)
        if self._feeder:
            self._feeder.start()

    def readinto(self, buffer: Any) -> int:
        deadline = time.monotonic() + deadlines.timeout()
        while not self._poll.poll(50):
            self._keep_waiting(deadline)
        if self.stop.is_set():
            raise Stopped
        if size := self._output.readinto(buffer):
            return size
        while self._process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.05)
            self._keep_waiting(deadline)
        if self._failure:
            raise self._failure
        status = self._process.returncode
        if status not in (0, 128 + signal.SIGPIPE):  # `cat | head` ends by SIGPIPE, and means to.
            raise self._error(f"failed with exit status {status}" if status > 0 else f"was killed by signal {-status}")
        return 0

    def close(self) -> None:
        if not self.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._output.close()
            if self._feeder:
                self._feeder.join(deadlines.timeout())
            self._stderr.close()
        super().close()

    def _feed(self, content: Any) -> None:
        stdin: Any = self._process.stdin
        with stdin:
            try:
                while data := memoryview(content.read(1 << 18)):
                    while data:
                        data = data[stdin.write(data) :]
            except BrokenPipeError:
                pass  # The command has read all it wants. Its exit status says whether that is well.
            except Exception as error:
                self._failure = error

    def _keep_waiting(self, deadline: float) -> None:
        if self.stop.is_set():
            raise Stopped
        if time.monotonic() > deadline:
            raise self._error(f"wrote nothing for {deadlines.timeout():g} s (OARLOCK_TIMEOUT sets how long to wait)")

    def _error(self, what: str) -> OarlockError:
        self._stderr.seek(max(self._stderr.seek(0, os.SEEK_END) - 2000, 0))
        said = self._stderr.read().decode(errors="replace").strip()
        stderr = f"Its stderr ends:\n{said}" if said else "Its stderr is empty."
        # The command may read the file itself, and then it is the one that meets a fault of the storage.
        kind = PeerError if any(os.strerror(number) in said for number in _STORAGE_FAULTS) else DataError
        return kind(f"pipe_command {what} on {self._name}. {stderr}")  # Not its text, which may hold a password.


def _environment() -> dict[str, str]:
    """Left alone, Python gives `hash(text)` and the order of a set other values in each process."""
    seed = environment.variable("PYTHONHASHSEED") or ""
    return environment.child_environment({"PYTHONHASHSEED": seed if seed.isdigit() else "0"}, {})
