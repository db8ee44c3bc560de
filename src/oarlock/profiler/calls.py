"""A worker's calls to shards. Each reply says what the shard's host did when, so servers keep no record."""

from collections.abc import Sequence

from oarlock.profiler.record import Span, add, record

QUEUEING, WORKERS, LOOKUP, UPDATE = "queueing", "waiting for workers", "lookup", "update"
NETWORK, OTHER = "network", "other"
ALL = (QUEUEING, WORKERS, LOOKUP, UPDATE, OTHER, NETWORK)
_WORK = {"pull": LOOKUP, "read": LOOKUP, "push": UPDATE, "dense": UPDATE}


def parts(method: str) -> tuple[str, str, str]:
    """What lies between the four times in a reply."""
    return QUEUEING, WORKERS, _WORK.get(method, OTHER)


def note(shard: str, method: str, start: float, end: float, served: Sequence[float], moved: int) -> None:
    """`served` is by the host's clock: when the call came, had its turn, could run, and was done."""
    came, turn, ready, done = served
    with record.lock:
        tally = record.shards.setdefault(shard, {})
        if method not in _WORK:  # Saving and the like would swamp the figures for training.
            add(tally, OTHER, end - start, end - start, moved)
        else:
            network = max(end - start - (done - came), 0.0)
            add(tally, QUEUEING, turn - came, turn - came)
            add(tally, WORKERS, ready - turn, ready - turn)
            add(tally, _WORK[method], done - ready, done - ready, moved)
            add(tally, NETWORK, network, network)
    if record.spans is not None:
        details = {"shard": shard, "served": list(served), "bytes": moved}
        record.spans.append(Span(f"calls to {shard}", method, start, end, details))
