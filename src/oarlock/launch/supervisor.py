"""Running one host's processes: start them, restart them after a kill, and leave none behind."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from oarlock import log
from oarlock.errors import RETRY, ConfigError
from oarlock.launch.layout import PROGRESS, Layout, roles
from oarlock.launch.processes import STOPPED, Process, Processes
from oarlock.log import logger
from oarlock.runtime import environment
from oarlock.transport import deadlines

# How long workers get to leave by themselves after one has raised, or with replicas to hand over their state.
_GRACE_SECONDS = 5.0


def run_with_restarts(command: Sequence[str], layout: Layout, folder: Path | None = None) -> int:
    """Run `python COMMAND` as this host's workers, beside its servers, and return an exit code.

    A job that loses a process is restarted, until it has failed `max_restarts` more times without progress. On
    several hosts each launcher restarts its own processes, which then wait for the others. With replicas, servers
    are replaced one by one and outlast the workers. Errors are also logged under `folder`.
    """
    log.to_stderr()
    if command[0] != "-m" and not Path(command[0]).is_file():
        raise ConfigError(f"there is no script {command[0]}")
    if command[0].endswith(".toml"):
        raise ConfigError(f"{command[0]} is a job file and no script; give it to `oarlock train`")
    restarts = 0
    attempts_since_progress = 0
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="oarlock-")))
        signals = stack.enter_context(_signals())
        planned = stack.enter_context(roles(command, layout, scratch))
        processes = stack.enter_context(contextlib.closing(Processes(planned, scratch)))
        replicated = layout.replicas > 1
        while True:
            attempt = _Attempt(processes, signals, replicated=replicated)
            processes.start_missing(restarts)
            code, summary = attempt.watch()
            processes.end(processes.workers if replicated else processes.everyone)
            attempts_since_progress = 1 if (scratch / PROGRESS).exists() else attempts_since_progress + 1
            (scratch / PROGRESS).unlink(missing_ok=True)
            if code in STOPPED and not signals and layout.nnodes > 1 and environment.stopped_hosts_return():
                code = RETRY
                summary = "another host was asked to stop"
            again = code == RETRY and not signals
            if again and attempts_since_progress <= layout.max_restarts:
                how = "the workers" if replicated else "from the last checkpoint, if there is one"
                _tell(f"{summary}; restarting {how}", folder)
                restarts += 1
                continue
            if summary and again and restarts:
                summary += f"\ngiving up after {attempts_since_progress - 1} restarts without a new checkpoint"
            if summary:
                _tell(summary, folder)
            return code


class _Attempt:
    """One set of workers, from their start to their end."""

    def __init__(self, processes: Processes, signals: list[int], *, replicated: bool) -> None:
        self._processes = processes
        self._signals = signals
        self._replicated = replicated
        self._began = time.time()

    def watch(self) -> tuple[int, str]:
        """Wait until the attempt has ended, and return its exit code and what to tell the user."""
        workers = self._processes.workers
        deadline = None
        while any(worker.code is None for worker in workers):
            time.sleep(0.02)
            if self._signals and deadline is None:
                logger.info("stopping; signal again to stop at once, without a checkpoint")
                deadline = time.monotonic() + deadlines.timeout()
                for worker in workers:
                    worker.signal(signal.SIGTERM)
            if len(self._signals) > 1 or (deadline is not None and time.monotonic() > deadline):
                break
            if self._replicated:
                self._replace_lost()
            if self._failed():
                for _ in deadlines.polls(_GRACE_SECONDS):
                    if not any(map(self._is_awaited, workers)):
                        break
                break
        if all(worker.code == 0 for worker in workers):
            return 0, ""
        failed = sorted(self._failed(), key=_blame)
        code = (failed[0].code or 0) if failed else 0
        if code > 0 and code != RETRY:  # An error, which a restart would only repeat.
            return code, failed[0].describe()
        if self._signals or not failed:
            return 128 + (self._signals[0] if self._signals else signal.SIGTERM), ""
        return RETRY, failed[0].describe()

    def _failed(self) -> list[Process]:
        return [each for each in self._processes.everyone if each.has_failed and not self._is_replaceable(each)]

    def _is_replaceable(self, process: Process) -> bool:
        """A server that has ended on an error would only do so again."""
        return self._replicated and not process.is_worker and process.code is not None and process.code <= 0

    def _replace_lost(self) -> None:
        """Kill the processes that have been frozen for too long, and replace the servers that are gone."""
        for process in self._processes.everyone:
            if process.code is None and process.seconds_frozen() > 2 * deadlines.silence():
                process.signal(signal.SIGKILL)
            if self._is_replaceable(process) and not self._signals:
                logger.warning("%s; starting another", process.describe())
                self._processes.replace(process)

    def _is_awaited(self, worker: Process) -> bool:
        """After an error, scripts get to clean up. After a kill, only what they hand over is worth waiting for."""
        if worker.code is not None:
            return False
        if not self._replicated:
            return not any((process.code or 0) < 0 for process in self._failed())
        handover = Path(worker.role.environment["OARLOCK_HANDOVER"])
        return not worker.seconds_frozen() and not (handover.exists() and handover.stat().st_mtime > self._began)


def _blame(process: Process) -> tuple[int, int]:
    """Orders failures from cause to effect: an error, then a kill, then the loss of a peer, and each by its time."""
    code = process.code or 0
    if code == RETRY:
        rank = 2
    elif code <= 0:
        rank = 1
    else:
        rank = 0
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
