"""How much more memory this process can take before the kernel kills it, and whether a table is running out of it."""

import psutil

from oarlock.log import logger
from oarlock.runtime import cgroups

ADVICE = (
    'Give the table a `memory` such as "2GB" and a `folder` for the rest of its rows (table.memory and table.folder '
    "in a job), or add servers on other hosts"
)

# The first shortage that a shard has reported. A run then checkpoints and stops.
shortage: str | None = None


def available() -> int:
    """The least that the host and this process's control groups have left. Cached files count as free."""
    on_host = int(psutil.virtual_memory().available + psutil.swap_memory().free)
    return min([on_host, *cgroups.memory_left()])


def report(message: str) -> None:
    global shortage
    if shortage is None:
        logger.warning("%s. %s", message, ADVICE)
        shortage = message
