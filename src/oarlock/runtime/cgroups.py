"""The limits that this process's control groups set, in either version of cgroups."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

_OWN_GROUPS = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
# By version: the files that hold the CPU's quota and then its period.
_CPU_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
# By version: the files of the memory's limit and use, and the prefix of the keys in memory.stat.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}


def cores_allowed() -> Iterator[int]:
    """The cores that each group with a CPU quota allows, rounded up."""
    for version, folder in _groups("cpu"):
        with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
            text = " ".join((folder / name).read_text() for name in _CPU_FILES[version])
            quota, period = map(int, text.split())
            if quota > 0:
                yield math.ceil(quota / period)


def memory_left() -> Iterator[int]:
    """The bytes that each group with a memory limit has left. Cached files count as free."""
    for version, folder in _groups("memory"):
        limit, use, prefix = _MEMORY_FILES[version]
        with contextlib.suppress(OSError, ValueError, KeyError):  # No limit is "max".
            unused = int((folder / limit).read_text()) - int((folder / use).read_text())
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            yield unused + int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"])


def _groups(controller: str) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's group for `controller`, and of each group above it.

    Some folders may not exist: in a container the group's name may be the host's, while the mount begins at the
    container's own group.
    """
    try:
        lines = _OWN_GROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers:
            version = 2
            mount = _MOUNT
        elif controller in controllers.split(","):
            version = 1
            mount = _MOUNT / controller
        else:
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            yield version, mount / level
