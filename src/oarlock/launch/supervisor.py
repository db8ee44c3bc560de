"""Running one host's processes: start them, restart them after a kill, and leave none behind."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from oarlock import log
from oarlock.errors import RETRY, ConfigError
from oarlock.launch.layout import Layout, Role, roles
from oarlock.log import logger
from oarlock.runtime import environment
from oarlock.transport import deadlines

STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGINT)
# How long workers get to leave by themselves after one has raised.
_GRACE_SECONDS = 5.0


@dataclasses.dataclass
class _Process:
    name: str
    popen: "subprocess.Popen[bytes]"
    report: Path

    @property
    def code(self) -> int | None:
        return self.popen.poll()

    @property
    def is_worker(self) -> bool:
        return self.name.startswith("worker")

    def signal(self, number: int, *, group: bool = False) -> None:
        # The group's watcher keeps its number from being reused while we may still signal it.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if group:
                os.killpg(self.popen.pid, number)
            else:
                self.popen.send_signal(number)

    def describe(self) -> str:
        name = self.name.replace("-", " ")
        code = self.code or 0
        if code < 0:
            hint = " (out of memory?)" if code == -signal.SIGKILL else ""
            return f"{name} was killed by {signal.Signals(-code).name}{hint}"
        text = self.report.read_text() if self.report.exists() else ""
        if text.startswith("error: "):
            return text
        return f"{name} failed:\n{text}" if text else f"{name} exited with status {code}"


def supervise(command: Sequence[str], layout: Layout, folder: Path | None = None) -> int:
    """Run `python COMMAND` as this host's workers, beside its servers, and return an exit code.

    A job that loses a process is restarted, until it has failed `max_restarts` more times without a new
    checkpoint. On several hosts each launcher restarts its own processes, which then wait for the others.
    Errors are also logged under `folder`.
    """
    log.to_stderr()
    if command[0] != "-m" and not Path(command[0]).is_file():
        raise ConfigError(f"there is no script {command[0]}")
    if command[0].endswith(".toml"):
        raise ConfigError(f"{command[0]} is a job file and no script; give it to `oarlock train`")
    restarts = 0
    # Attempts since the last new checkpoint.
    fruitless = 0
    with tempfile.TemporaryDirectory(prefix="oarlock-") as scratch, _signals() as signals:
        progress = Path(scratch, "progress")
        while True:
            with roles(command, layout, restarts, progress) as planned:
                code, summary = _attempt(planned, Path(scratch, str(restarts)), signals)
            fruitless = 1 if progress.exists() else fruitless + 1
            progress.unlink(missing_ok=True)
            if code in STOPPED and not signals and layout.nnodes > 1 and environment.stopped_hosts_return():
                code = RETRY
                summary = "another host was asked to stop"
            again = code == RETRY and not signals
            if again and fruitless <= layout.max_restarts:
                _tell(f"{summary}; restarting from the last checkpoint, if there is one", folder)
                restarts += 1
                continue
            if summary and again and restarts:
                summary += f"\ngiving up after {fruitless - 1} restarts without a new checkpoint"
            if summary:
                _tell(summary, folder)
            return code


def _attempt(planned: Sequence[Role], scratch: Path, signals: list[int]) -> tuple[int, str]:
    scratch.mkdir()
    lifeline, held = os.pipe()
    processes: list[_Process] = []
    try:
        for role in planned:
            report = scratch / role.name
            arguments = [sys.executable, "-P", "-m", "oarlock.launch.child", str(lifeline), str(report), *role.command]
            # A session of its own: Ctrl-C reaches only us, and one signal ends all that it has started.
            popen = subprocess.Popen(
                arguments, env=role.environment, stdin=subprocess.DEVNULL, pass_fds=[lifeline], start_new_session=True
            )
            processes.append(_Process(role.name, popen, report))
        return _watch(processes, signals)
    finally:
        for process in sorted(processes, key=lambda process: not process.is_worker):
            process.signal(signal.SIGKILL, group=True)
            process.popen.wait()
        os.close(lifeline)
        os.close(held)


def _watch(processes: Sequence[_Process], signals: list[int]) -> tuple[int, str]:
    """Wait until the attempt has ended, and return its exit code and what to tell the user."""
    workers = [process for process in processes if process.is_worker]
    deadline = None
    while any(worker.code is None for worker in workers):
        time.sleep(0.02)
        if signals and deadline is None:
            logger.info("stopping; signal again to stop at once, without a checkpoint")
            deadline = time.monotonic() + deadlines.timeout()
            for worker in workers:
                worker.signal(signal.SIGTERM)
        if len(signals) > 1 or (deadline is not None and time.monotonic() > deadline):
            break
        if any(_failed(process) for process in processes):
            # After a kill there is nothing to wait for. After an error, scripts get to clean up.
            for _ in deadlines.polls(0 if any((process.code or 0) < 0 for process in processes) else _GRACE_SECONDS):
                if all(worker.code is not None for worker in workers):
                    break
            break
    if all(worker.code == 0 for worker in workers):
        return 0, ""
    failed = sorted(filter(_failed, processes), key=_blame)
    if failed and 0 < (code := failed[0].code or 0) != RETRY:
        return code, failed[0].describe()
    if signals or not failed:
        return 128 + (signals[0] if signals else signal.SIGTERM), ""
    return RETRY, failed[0].describe()


def _failed(process: _Process) -> bool:
    """A server has no reason to end before the workers, and a worker that was asked to stop has not failed."""
    return process.code is not None and not (process.is_worker and process.code in (0, *STOPPED))


def _blame(process: _Process) -> tuple[int, int]:
    """Orders failures from cause to effect: a mistake, then a kill, then the loss of a peer."""
    code = process.code or 0
    rank = 2 if code == RETRY else 1 if code <= 0 else 0
    return rank, process.report.stat().st_mtime_ns if process.report.exists() else 0


def _tell(summary: str, folder: Path | None) -> None:
    logger.error("%s", summary)
    if folder is not None:
        with contextlib.suppress(OSError), (folder / ".lock").open("r+") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)  # Our processes have ended, so whoever holds it is another job.
            with (folder / "logs" / "launcher.log").open("a") as file:
                file.write(f"{time.strftime('%F %T')} {summary}\n")


@contextlib.contextmanager
def _signals() -> Iterator[list[int]]:
    received: list[int] = []
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup a hang-up means nothing.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
