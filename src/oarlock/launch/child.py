"""What a launched process runs: `python -m oarlock.launch.child LIFELINE REPORT COMMAND...`.

An error goes to the file REPORT and not to stderr, so that the launcher can show the one that began
the trouble, once. The exit code says whether another attempt could help.
"""

import io
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from oarlock import log
from oarlock.errors import RETRY, OarlockError, exit_code
from oarlock.launch.processes import STOPPED
from oarlock.runtime import tuning
from oarlock.transport import storage

# Looked up and not imported: a command that has not loaded it has joined no job, and has nobody to tell.
_ROLES = "oarlock.parallel.job.roles"


def main(lifeline: str, report: str, *command: str) -> None:
    _die_with_launcher(int(lifeline))
    tuning.keep_freed_memory()
    for stream in (sys.stdout, sys.stderr):  # Whole lines at once, so that the workers' output does not mix.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    try:
        try:
            _run(command)
        except RuntimeError as error:
            roles = sys.modules.get(_ROLES)
            if roles is None or (cause := roles.explain(error)) is error:
                raise
            raise cause from error
    except SystemExit as stop:
        if stop.code in (0, None, *STOPPED):
            raise
        if isinstance(stop.code, int):
            _fail(stop, report, "", stop.code)
        else:
            _fail(stop, report, str(stop.code), 1)
    except OarlockError as error:
        _fail(error, report, f"error: {error}", exit_code(error))
    except BaseException as error:
        code = RETRY if isinstance(error, OSError) and storage.is_transient(error) else 1
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            frames = frames.tb_next
        _fail(error, report, "".join(traceback.format_exception(type(error), error, frames)).rstrip(), code)


def _run(command: Sequence[str]) -> None:
    if command[0] == "--server":
        from oarlock.table.remote.server import serve

        log.to_stderr()
        log.logger.setLevel("WARNING")
        serve(command[1])
    elif command[0] == "-m":
        sys.argv = list(command[1:])
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        _run_script(command)


def _run_script(command: Sequence[str]) -> None:
    """As `python SCRIPT` does. Its module stays `__main__` to the end, for exit hooks and loader processes."""
    path = Path(command[0]).absolute()
    sys.argv = list(command)
    sys.path.insert(0, str(path.resolve().parent))
    script = type(sys)("__main__")
    script.__file__ = str(path)
    sys.modules["__main__"] = script
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(script))


def _fail(error: BaseException, report: str, text: str, code: int) -> None:
    # Written first, so that it is older than the reports of the workers that are about to be told.
    try:
        Path(report).write_text(text, errors="backslashreplace")
    except OSError:
        print(text, file=sys.stderr)
    if (roles := sys.modules.get(_ROLES)) is not None:
        roles.fail(error)
    sys.exit(code)


def _die_with_launcher(lifeline: int) -> None:
    """End this process, and all that it starts, when the launcher goes, even by SIGKILL.

    The launcher holds the other end of the pipe `lifeline`. The watcher is a process, so that it works
    when this one is frozen or already dead.
    """
    if os.fork() == 0:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        os.closerange(0, 3)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


if __name__ == "__main__":
    main(*sys.argv[1:])
