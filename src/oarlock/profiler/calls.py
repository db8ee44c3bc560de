"""A worker's calls to shards. Each reply says what the shard's host did when, so servers keep no record."""

from collections.abc import Sequence

from oarlock.profiler.record import Span, add, record

QUEUEING = "queueing"
WORKERS = "waiting for workers"
LOOKUP = "lookup"
UPDATE = "update"
NETWORK = "network"
OTHER = "other"
ALL = (QUEUEING, WORKERS, LOOKUP, UPDATE, OTHER, NETWORK)
_WORK = {"pull": LOOKUP, "read": LOOKUP, "push": UPDATE, "dense": UPDATE}


def parts(method: str) -> tuple[str, str, str]:
    """The names of the three intervals between the four times in a reply."""
    return QUEUEING, WORKERS, _WORK.get(method, OTHER)


# One call in a message: its method, its bytes, and by the host's clock when it came, had its turn, could run
# and was done.
Handled = tuple[str, int, Sequence[float]]


def note(shard: str, start: float, end: float, message: Sequence[Handled], *, most_on_network: float) -> None:
    """Record a message that left at `start`, and whose reply had been read at `end`.

    The reply may have lain unread for long, so at most `most_on_network` seconds are put down to the network.
    """
    record.later(_count, shard, end - start, most_on_network, message)
    if record.spans is not None:
        for place, (method, moved, served) in enumerate(message):
            track = f"calls to {shard}" + (f", part {place + 1}" if place else "")
            record.spans.append(Span(track, method, start, end, {"shard": shard, "served": [*served], "bytes": moved}))


def _count(shard: str, seconds: float, most_on_network: float, message: Sequence[Handled]) -> None:
    tally = record.shards.setdefault(shard, {})
    methods, sizes, times = zip(*message, strict=True)
    if methods[0] not in _WORK:  # Saving and the like would swamp the figures for training.
        add(tally, OTHER, seconds, seconds, sum(sizes))
        return
    on_host = times[-1][-1] - times[0][0]
    network = min(max(seconds - on_host, 0.0), most_on_network)
    add(tally, NETWORK, network, network)
    for method, moved, (came, turn, ready, done) in message:
        add(tally, QUEUEING, turn - came, turn - came)
        add(tally, WORKERS, ready - turn, ready - turn)
        add(tally, _WORK.get(method, OTHER), done - ready, done - ready, moved)
