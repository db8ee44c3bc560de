"""`fleet.watch`: the folders of an endless job, as they arrive."""

import glob
import os
import time
from collections.abc import Iterator
from pathlib import Path

from oarlock import comm
from oarlock.errors import ConfigError
from oarlock.log import logger
from oarlock.table.options import check_number

_REMINDER_SECONDS = 600.0


def watch(pattern: str | os.PathLike[str], *, marker: str | None = "_SUCCESS", every: float = 5.0) -> Iterator[Path]:
    """Yield each folder that matches a glob, once it is complete, and wait for more for ever. For `run.passes`.

    Folders come in sorted order, and one that is not complete holds up those after it. One that first appears
    after its turn comes next, so no data is dropped. Names that begin with `.` or `_` are passed over, and so is a
    folder that holds no others, as after an hour without traffic.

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
    pattern, every = os.path.expanduser(pattern), check_number("fleet.watch", "every", every, 0.001)  # noqa: PTH111
    if "://" in pattern:
        raise ConfigError(f"fleet.watch looks at mounted folders; for {pattern}, give run.passes your own generator")
    if not glob.has_magic(pattern):
        raise ConfigError(f"fleet.watch takes a glob that matches each pass's folder, such as {Path(pattern, '*')}")
    return _watch(pattern, marker, every)


def _watch(pattern: str, marker: str | None, every: float) -> Iterator[Path]:
    taken: set[str] = set()
    said, said_at = "", 0.0
    while True:
        ready, awaited = [], f"more of {pattern}"
        for name in sorted(set(glob.glob(pattern)) - taken):  # noqa: PTH207 (pathlib's takes no absolute pattern)
            if (path := Path(name)).name.startswith("_") or (marker is not None and not path.is_dir()):
                continue
            if marker is not None and not (path / marker).exists():
                awaited = str(path / marker)
                break
            ready.append(name)
        taken.update(ready)
        for path in filter(Path.exists, map(Path, ready)):  # A backlog can outlast its oldest folders.
            if not path.is_dir() or any(path.glob("[!._]*")):
                yield path
            elif comm.index() == 0:  # A dataset would refuse it, at every restart.
                logger.info("passing over %s, which holds no data", path)
        if not ready:
            if comm.index() == 0 and (awaited != said or time.monotonic() - said_at > _REMINDER_SECONDS):
                logger.info("waiting for %s", awaited)
                said, said_at = awaited, time.monotonic()
            time.sleep(every)
