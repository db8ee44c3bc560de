"""The processes that a launcher has started."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from oarlock.launch.layout import Role

# The exit codes of a process that was asked to stop.
STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGINT)
# WEXITED only so that asking about a process that has just died is no error.
_ASK_IF_STOPPED = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT


@dataclasses.dataclass
class Process:
    role: Role
    popen: "subprocess.Popen[bytes]"
    report: Path
    _frozen_since: float | None = None

    @property
    def code(self) -> int | None:
        return self.popen.poll()

    @property
    def is_worker(self) -> bool:
        return self.role.name.startswith("worker")

    @property
    def has_failed(self) -> bool:
        """A server has no reason to end before the workers, and a worker that was asked to stop has not failed."""
        return self.code is not None and not (self.is_worker and self.code in (0, *STOPPED))

    def seconds_frozen(self) -> float:
        """For how long it has been seen to be stopped, as SIGSTOP leaves a process."""
        if self.code is not None or not os.waitid(os.P_PID, self.popen.pid, _ASK_IF_STOPPED):
            self._frozen_since = None
            return 0.0
        self._frozen_since = self._frozen_since or time.monotonic()
        return time.monotonic() - self._frozen_since

    def signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def kill(self) -> None:
        """Kill its whole process group. The watcher that `child` forks keeps the group's number from being reused."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()

    def describe(self) -> str:
        name = self.role.name.replace("-", " ")
        code = self.code or 0
        if self._frozen_since is not None:
            return f"{name} was frozen"
        if code < 0:
            hint = " (out of memory?)" if code == -signal.SIGKILL else ""
            return f"{name} was killed by {signal.Signals(-code).name}{hint}"
        if code == 0:
            return f"{name} was asked to stop"
        text = self.report.read_text() if self.report.exists() else ""
        if text.startswith("error: "):
            return text
        return f"{name} failed:\n{text}" if text else f"{name} exited with status {code}"


class Processes:
    """One for each role. All end when this is closed, or when the launcher dies."""

    def __init__(self, roles: Sequence[Role], scratch: Path) -> None:
        self._roles = roles
        self._scratch = scratch
        self._lifeline, self._held = os.pipe()
        self._running: dict[str, Process] = {}

    @property
    def everyone(self) -> list[Process]:
        return list(self._running.values())

    @property
    def workers(self) -> list[Process]:
        return [process for process in self.everyone if process.is_worker]

    def start_missing(self, restarts: int) -> None:
        for role in self._roles:
            if role.name not in self._running:
                self._start(role, restarts)

    def replace(self, server: Process) -> None:
        self.end([server])
        self._start(server.role, 0)

    def end(self, processes: Sequence[Process]) -> None:
        """Workers first, or they would blame a server."""
        for process in sorted(processes, key=lambda process: not process.is_worker):
            self._running.pop(process.role.name).kill()

    def close(self) -> None:
        self.end(self.everyone)
        os.close(self._lifeline)
        os.close(self._held)

    def _start(self, role: Role, restarts: int) -> None:
        report = self._scratch / role.name
        report.unlink(missing_ok=True)
        arguments = [
            sys.executable,
            "-P",
            "-m",
            "oarlock.launch.child",
            str(self._lifeline),
            str(report),
            *role.command,
        ]
        # A session of its own: Ctrl-C reaches only us, and one signal ends all that it has started.
        popen = subprocess.Popen(
            arguments,
            env=role.environment | {"OARLOCK_RESTARTS": str(restarts)},
            stdin=subprocess.DEVNULL,
            pass_fds=[self._lifeline],
            start_new_session=True,
        )
        self._running[role.name] = Process(role, popen, report)
