"""The table of timings."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from oarlock.errors import ConfigError
from oarlock.profiler import job, phases
from oarlock.profiler.record import OWN, TOTAL, Tally, merged, record

Sort = Literal["total", "count", "mean", "min", "max", "own", "share", "bytes", "name"]


@dataclasses.dataclass(frozen=True)
class Timing:
    """One line of `stats()`. Times are in seconds.

    Attributes:
        own: `total`, less the time of the timers inside this one.
        share: `total` as a fraction: of the steps for a phase, of the calls for a shard, and of the time
            inside any of the user's timers for one of those.
        bytes: The arrays that went to a shard and came back.
    """

    count: int
    total: float
    mean: float
    min: float
    max: float
    own: float
    share: float
    bytes: int


class Stats(Mapping[Any, Timing]):
    """What `stats()` returns: a mapping from names to `Timing`s, which prints as a table."""

    def __init__(self, timings: Mapping[Any, Timing]) -> None:
        self._timings = timings

    def __getitem__(self, key: Any) -> Timing:
        return self._timings[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._timings)

    def __len__(self) -> int:
        return len(self._timings)

    def __repr__(self) -> str:
        lines = [["name", "count", "total s", "own s", "mean ms", "min ms", "max ms", "share", "MB"]]
        for key, t in self.items():
            each = [f"{1000 * seconds:.3f}" for seconds in (t.mean, t.min, t.max)]
            moved = f"{t.bytes / 1e6:,.1f}" if t.bytes else ""
            name = key if isinstance(key, str) else ": ".join(key)
            lines.append([name, f"{t.count:,}", f"{t.total:.3f}", f"{t.own:.3f}", *each, f"{t.share:.1%}", moved])
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in lines
        )


def stats(by: Literal["thread", "worker"] | None = None, sort: Sort = "total") -> Stats:
    """This process's timings since `reset`: the user's timers, `step/PHASE`, and `shard/WHAT` for its calls to shards.

    Args:
        by: "thread" gives keys `(thread, name)`. "worker" asks all workers, and gives keys such as
            `("worker 1", "step/forward")` and `("server 0", "shard/lookup")`; any one worker may call it.
        sort: A field of `Timing`, largest first, or "name". It orders the lines of each kind.
    """
    if by not in (None, "thread", "worker") or sort not in get_args(Sort):
        raise ConfigError(f'stats takes by=None, "thread" or "worker", and a sort among {", ".join(get_args(Sort))}')
    snapshots = job.current.snapshots() if by == "worker" else {job.current.index: record.snapshot()}
    # Each group's thread, worker or shard, its tally, and the seconds of which its shares are fractions.
    groups: list[tuple[str, Tally, float]] = []
    for index, snapshot in snapshots.items():
        who = f"worker {index}"
        timers = snapshot["timers"]
        if by != "thread":
            timers = {who: merged(timers.values())}
        groups += [(place, tally, _whole(tally)) for place, tally in timers.items()]
        named = {name if name not in phases.ALL else f"step/{name}": row for name, row in snapshot["phases"].items()}
        steps = named[phases.STEP][TOTAL] if phases.STEP in named else _whole(named)
        groups.append(("training" if by == "thread" else who, named, steps))
    shards = _by_shard(list(snapshots.values()))
    if by is None:
        shards = {"": merged(shards.values())}
    for shard, tally in shards.items():
        groups.append((shard, {f"shard/{name}": row for name, row in tally.items()}, _whole(tally)))

    result: dict[Any, Timing] = {}
    for place, tally, whole in groups:
        lines = [(name, _timing(row, whole)) for name, row in sorted(tally.items())]
        for name, timing in sorted(lines, key=lambda line: -getattr(line[1], sort, 0)):
            if ((place, name) if by else name) in result:  # A user's timer, such as "step", keeps its name.
                name += " (Oarlock)"
            result[(place, name) if by else name] = timing
    return Stats(result)


def _by_shard(snapshots: list[dict[str, Any]]) -> dict[str, Tally]:
    names = sorted({name for snapshot in snapshots for name in snapshot["shards"]}, key=lambda name: (len(name), name))
    return {name: merged(snapshot["shards"].get(name, {}) for snapshot in snapshots) for name in names}


def _whole(tally: Tally) -> float:
    return sum(row[OWN] for row in tally.values())


def _timing(row: list[float], whole: float) -> Timing:
    count, total, own, least, most, moved = row
    return Timing(int(count), total, total / count, least, most, own, total / whole if whole else 0.0, int(moved))
