"""What this process knows about the job that it is part of."""

import dataclasses
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oarlock.comm.peers import Peers


@dataclasses.dataclass
class World:
    peers: "Peers | None" = None  # None for a lone worker.
    lockstep: bool = True
    # Rows in the slice being trained, which weigh this worker's gradient, and whether a dataset said so.
    rows: int = 1
    rows_noted: bool = False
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
    world.rows, world.rows_noted = (1, False) if rows is None else (rows, True)


def check() -> None:
    """Raise if another worker is known to have failed."""
    if world.peers:
        world.peers.check()


def abort(error: BaseException) -> None:
    """Make every other worker raise, rather than wait for this one."""
    if world.peers:
        world.peers.abort(error)
