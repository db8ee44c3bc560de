"""What this process knows about the job that it is part of."""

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
    # The size of the last slice that a dataset handed out or a model was called on, for counting a run's rows.
    rows: int = 1
    # The size of the last slice that a dataset handed out, while its pass lasts.
    handed_out: int | None = None
    # Told of a dataset or sampler that is about to begin a pass.
    on_pass: Callable[[object], None] | None = None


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
    world.handed_out = rows
    world.rows = 1 if rows is None else rows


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
