"""A worker's calls to shards. Each reply says what the shard's host did when, so servers keep no record."""

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.profiler.record import Span, add, record

QUEUEING, WORKERS, LOOKUP, UPDATE = "queueing", "waiting for workers", "lookup", "update"
NETWORK, OTHER = "network", "other"
ALL = (QUEUEING, WORKERS, LOOKUP, UPDATE, OTHER, NETWORK)
_WORK = {"pull": LOOKUP, "read": LOOKUP, "push": UPDATE, "dense": UPDATE}


def parts(method: str) -> tuple[str, str, str]:
    """What lies between the four times in a reply."""
    return QUEUEING, WORKERS, _WORK.get(method, OTHER)


class Handled(NamedTuple):
    """One call in a message. `served` is by the host's clock: when it came, had its turn, could run, and was done."""

    method: str
    served: Sequence[float]
    moved: int


def note(shard: str, start: float, end: float, message: Sequence[Handled]) -> None:
    """Record a message that left at `start` and was answered at `end`."""
    with record.lock:
        tally = record.shards.setdefault(shard, {})
        if message[0].method not in _WORK:  # Saving and the like would swamp the figures for training.
            add(tally, OTHER, end - start, end - start, sum(call.moved for call in message))
        else:
            network = max(end - start - (message[-1].served[-1] - message[0].served[0]), 0.0)
            add(tally, NETWORK, network, network)
            for method, (came, turn, ready, done), moved in message:
                add(tally, QUEUEING, turn - came, turn - came)
                add(tally, WORKERS, ready - turn, ready - turn)
                add(tally, _WORK.get(method, OTHER), done - ready, done - ready, moved)
    if record.spans is not None:
        for place, (method, served, moved) in enumerate(message):
            track = f"calls to {shard}" + (f", part {place + 1}" if place else "")
            record.spans.append(Span(track, method, start, end, {"shard": shard, "served": [*served], "bytes": moved}))
