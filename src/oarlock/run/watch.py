"""`fleet.watch`: the folders of an endless job, as they arrive."""

import contextlib
import contextvars
import glob
import os
import time
from collections.abc import Iterator
from pathlib import Path

from oarlock.errors import ConfigError
from oarlock.log import logger
from oarlock.run.cursor import Tracker
from oarlock.runtime import comm
from oarlock.table.options import check_number

_REMINDER_SECONDS = 600.0

# The run's tracker, which knows the passes from before a restart. It is a context variable, and not an argument, so
# that it reaches a watch through whatever the user has wrapped around that.
_past: contextvars.ContextVar[Tracker | None] = contextvars.ContextVar("past", default=None)


def watch(pattern: str | os.PathLike[str], *, marker: str | None = "_SUCCESS", every: float = 5.0) -> Iterator[Path]:
    """Yield each folder that matches a glob, once it is complete, and wait for more for ever. For `run.passes`.

    Folders come in sorted order, and one that is not complete holds up those after it. One that first appears
    after its turn comes next, so no data is dropped. Names that begin with `.` or `_` are passed over, and so is a
    folder that holds nothing else, as after an hour without traffic.

    Args:
        marker: The file that says a folder is complete. With None, whatever matches is complete, even a
            file, so it must be moved into place in one step.
        every: Seconds between looks.

    Examples:
        >>> from pathlib import Path
        >>> Path("logs/2026-03-01/00").mkdir(parents=True)
        >>> _ = Path("logs/2026-03-01/00/part-0").write_text("clicked,user")
        >>> Path("logs/2026-03-01/00/_SUCCESS").touch()
        >>> next(fleet.watch("logs/*/*")).name
        '00'
    """
    pattern = os.path.expanduser(pattern)  # noqa: PTH111
    every = check_number("fleet.watch", "every", every, 0.001)
    if "://" in pattern:
        raise ConfigError(f"fleet.watch looks at mounted folders; for {pattern}, give run.passes your own generator")
    if not glob.has_magic(pattern):
        raise ConfigError(f"fleet.watch takes a glob that matches each pass's folder, such as {Path(pattern, '*')}")
    return _watch(pattern, marker, every)


@contextlib.contextmanager
def resuming(past: Tracker) -> Iterator[None]:
    """A watch that is asked for a name within this knows the passes from before a restart."""
    token = _past.set(past)
    try:
        yield
    finally:
        _past.reset(token)


def _candidates(pattern: str, taken: set[Path]) -> list[Path]:
    """The paths that match and have not been taken, in sorted order."""
    # The parts of the pattern that have wildcards, counted from its end.
    wild = [place for place, part in enumerate(reversed(Path(pattern).parts), 1) if glob.has_magic(part)]
    found = map(Path, sorted(glob.glob(pattern)))  # noqa: PTH207 (pathlib's takes no absolute pattern)
    paths = [path for path in found if path not in taken and not any(path.parts[-k].startswith("_") for k in wild)]
    past = _past.get()
    if past and any(map(past.is_unfinished, paths)):  # The checkpoint is within it, so a late folder must wait.
        return [path for path in paths if past.is_unfinished(path) or past.is_finished(path)]
    return paths


def _watch(pattern: str, marker: str | None, every: float) -> Iterator[Path]:
    taken: set[Path] = set()
    said = ""
    said_at = 0.0
    while True:
        ready = []
        awaited = f"more of {pattern}"
        past = _past.get()
        for path in _candidates(pattern, taken):
            if marker is None or (path / marker).exists():
                ready.append(path)
            elif path.is_dir() and not (past and past.is_finished(path)):  # Deleting files often leaves their folder.
                awaited = str(path / marker)
                break
        taken.update(ready)
        for path in filter(Path.exists, ready):  # A backlog can outlast its oldest folders.
            if not path.is_dir() or any(path.glob("[!._]*")):
                yield path
            elif comm.index() == 0:  # A dataset would refuse it, at every restart.
                logger.info("passing over %s, which holds no data", path)
        if not ready:
            if comm.index() == 0 and (awaited != said or time.monotonic() - said_at > _REMINDER_SECONDS):
                logger.info("waiting for %s", awaited)
                said = awaited
                said_at = time.monotonic()
            time.sleep(every)
