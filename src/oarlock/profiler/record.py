"""What this process has measured."""

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from oarlock.runtime import environment

# For each name: count, total, own (the total less that of timers inside it), min, max, bytes. It travels as JSON.
Tally = dict[str, list[float]]
COUNT, TOTAL, OWN, MIN, MAX, BYTES = range(6)
# The first step loads kernels, and the second waits while the shards load those of the first push.
_FIRST_STEPS = 2
_BACKLOG = 256


class Span(NamedTuple):
    """A stretch of `time.perf_counter` on one track of a trace."""

    track: str
    name: str
    start: float
    end: float
    details: dict[str, Any] | None = None


def _nothing() -> dict[str, Any]:
    return {"phases": {}, "shards": {}}


@dataclasses.dataclass
class Record:
    on: bool = True
    lock: "threading.RLock" = dataclasses.field(default_factory=threading.RLock)
    # The user's timers by thread, the phases of steps, and this worker's calls by shard.
    timers: dict[str, Tally] = dataclasses.field(default_factory=dict)
    phases: Tally = dataclasses.field(default_factory=dict)
    shards: dict[str, Tally] = dataclasses.field(default_factory=dict)
    # For each shard that has rows on disk, what `Shard.disk_use` last said.
    disk: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The steps that would mislead the verdict, and their calls: the first ones, and those that wait for a trace to
    # be written.
    left_out: dict[str, Any] = dataclasses.field(default_factory=_nothing)
    # How many more such steps are to come, and the tallies as they stood before the next.
    _steps_to_leave_out: int = _FIRST_STEPS
    _before_step: dict[str, Any] = dataclasses.field(default_factory=_nothing)
    # A list while a `Profiler` records.
    spans: list[Span] | None = None
    # These bring the tallies up to date before they are read.
    flushes: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    # Additions to the tallies that are put off. Made between steps, each would find the CPU's caches cold.
    backlog: list[tuple[Callable[..., None], tuple[Any, ...]]] = dataclasses.field(default_factory=list)

    def flush(self) -> None:
        for action in reversed(self.flushes):
            action()
        self.count_backlog()

    def later(self, count: Callable[..., None], *arguments: Any) -> None:
        """Call `count`, with the lock held, before the tallies are next read."""
        self.backlog.append((count, arguments))
        if len(self.backlog) >= _BACKLOG:
            self.count_backlog()

    def count_backlog(self) -> None:
        with self.lock:
            due = self.backlog[:]
            del self.backlog[: len(due)]  # Other threads may be appending.
            for count, arguments in due:
                count(*arguments)

    def snapshot(self) -> dict[str, Any]:
        self.flush()
        with self.lock:
            timers = {thread: merged([tally]) for thread, tally in self.timers.items()}
            return self._copy_tallies() | {"timers": timers, "left_out": self.left_out, "disk": dict(self.disk)}

    def _copy_tallies(self) -> dict[str, Any]:
        shards = {shard: merged([tally]) for shard, tally in self.shards.items()}
        return {"phases": merged([self.phases]), "shards": shards}

    def leave_out(self, steps: int) -> None:
        """Keep the next steps out of the verdict."""
        self.count_backlog()
        with self.lock:
            self._steps_to_leave_out = steps
            self._before_step = self._copy_tallies()

    def end_step(self) -> None:
        """Add the step that has just been counted to `left_out`, if it is one of those. The caller holds `lock`."""
        if self._steps_to_leave_out:
            before = self._before_step
            now = self._copy_tallies()
            left = self.left_out
            shards = {
                shard: _grown(left["shards"].get(shard, {}), before["shards"].get(shard, {}), tally)
                for shard, tally in now["shards"].items()
            }
            self.left_out = {"phases": _grown(left["phases"], before["phases"], now["phases"]), "shards": shards}
            self._steps_to_leave_out -= 1
            self._before_step = now


def _grown(tally: Tally, before: Tally, now: Tally) -> Tally:
    """`tally`, plus what came between `before` and `now`. Its minima and maxima mean nothing."""
    zeros = [0.0] * (BYTES + 1)
    return {
        name: [a + b - c for a, b, c in zip(tally.get(name, zeros), row, before.get(name, zeros), strict=True)]
        for name, row in now.items()
    }


record = Record(on=environment.timers_on())
os.register_at_fork(after_in_child=lambda: setattr(record, "lock", threading.RLock()))


def add(tally: Tally, name: str, seconds: float, own: float, moved: int = 0) -> None:
    """The caller holds `record.lock`."""
    if (row := tally.get(name)) is None:
        tally[name] = [1, seconds, own, seconds, seconds, moved]
        return
    row[COUNT] += 1
    row[TOTAL] += seconds
    row[OWN] += own
    row[BYTES] += moved
    if seconds < row[MIN]:
        row[MIN] = seconds
    elif seconds > row[MAX]:
        row[MAX] = seconds


def merged(tallies: Iterable[Tally]) -> Tally:
    result: Tally = {}
    for tally in tallies:
        for name, row in tally.items():
            if (known := result.get(name)) is None:
                result[name] = list(row)
            else:
                result[name] = [a + b for a, b in zip(known, row, strict=True)]
                result[name][MIN] = min(known[MIN], row[MIN])
                result[name][MAX] = max(known[MAX], row[MAX])
    return result


def enable(on: bool = True) -> None:
    """Turn this process's timers on or off, Oarlock's own included. They start on, unless `OARLOCK_TIMERS=0`."""
    record.flush()
    record.on = on


def reset() -> None:
    """Forget what this process has measured."""
    record.flush()
    with record.lock:
        record.timers = {}
        record.phases = {}
        record.shards = {}
        record.disk = {}
        record.left_out = _nothing()
        record.leave_out(_FIRST_STEPS)
