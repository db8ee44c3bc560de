"""How much more memory this process can take before the kernel kills it, and word that a table is about to."""

import contextlib
import math
from pathlib import Path

import psutil

from oarlock.log import logger

_OWN_GROUPS = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
# By the controller's name, which is empty in version 2: the files of the limit and the use, and the keys' prefix.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}

ADVICE = (
    'Give the table a `memory` such as "2GB" and a `folder` for the rest of its rows (table.memory and table.folder '
    "in a job), or add servers on other hosts"
)

# What a shard has reported. A run then checkpoints and stops.
shortage: str | None = None


def available() -> int:
    """The least that the host and this process's control groups have left. Cached files count as free."""
    left = [psutil.virtual_memory().available + psutil.swap_memory().free]
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _FILES:
                group = Path(path.lstrip("/"))
                left += [_left_in(_MOUNT / controller / each, *_FILES[controller]) for each in (group, *group.parents)]
    return int(min(left))


def report(message: str) -> None:
    global shortage
    if shortage is None:
        logger.warning("%s. %s", message, ADVICE)
        shortage = message


def _left_in(group: Path, limit: str, use: str, prefix: str) -> float:
    try:
        left = int((group / limit).read_text()) - int((group / use).read_text())
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return left + int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"])
    except (OSError, ValueError, KeyError):  # It has no limit, or is not visible from this container.
        return math.inf
