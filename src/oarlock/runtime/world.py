"""What this process knows about the job that it is part of."""

import collections
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oarlock.runtime.health import Peers
    from oarlock.runtime.host_group import HostGroup


@dataclasses.dataclass
class World:
    peers: "Peers | None" = None  # None for a lone worker.
    host: "HostGroup | None" = None  # The workers that share memory with this one.
    lockstep: bool = True
    # Rows in the slice being trained, which weigh this worker's gradient.
    rows: int = 1
    # The sizes of the last slices that datasets have handed out, newest last, while a pass lasts.
    noted: collections.deque[int] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=32))
    # Told of a dataset or sampler that is about to begin a pass.
    on_pass: Callable[[object], None] | None = None
    # True while a model runs on made-up rows because its slice is empty. They must leave no trace.
    standing_in: bool = False


world = World()


def index() -> int:
    return world.peers.index if world.peers else 0


def size() -> int:
    return world.peers.size if world.peers else 1


def lockstep() -> bool:
    """Whether workers may wait for each other at every step. False in the async and geo modes."""
    return world.lockstep


def note_rows(rows: int | None) -> None:
    """Tell the wrappers the size of the slice that a dataset hands out, or None at the end of its pass."""
    if rows is not None:
        world.rows = rows
        world.noted.append(rows)
    else:
        world.rows = 1
        world.noted.clear()


def note_pass(data: object) -> None:
    if world.on_pass is not None:
        world.on_pass(data)


def check() -> None:
    """Raise if another worker is known to have failed."""
    if world.peers:
        world.peers.check()


def abort(error: BaseException) -> None:
    """Make every other worker raise, rather than wait for this one."""
    if world.peers:
        world.peers.abort(error)
