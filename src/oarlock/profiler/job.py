"""How the profiler reaches the other workers. `Job` serves a lone worker; `fleet.init` sets `current` to a subclass."""

from typing import Any

from oarlock.profiler.record import record


class Job:
    index = 0
    size = 1

    def __init__(self) -> None:
        # On worker 0: for each window, by its number, the parts of its trace that have come, by worker.
        self.parts: dict[int, dict[int, dict[str, Any]]] = {}

    def snapshots(self) -> dict[int, dict[str, Any]]:
        """The record of each worker that can be had."""
        return {self.index: record.snapshot()}

    def hand_in(self, window: int, part: dict[str, Any]) -> None:
        """Give worker 0 this worker's part of a trace."""
        self.parts.setdefault(window, {})[self.index] = part | {"offset": 0.0}

    def check(self) -> None:
        """Raise if another worker has failed."""

    def settings(self) -> dict[str, Any]:
        """What the verdict's advice depends on: the strategy's keys that are not default, and the count of servers."""
        return {}


current = Job()
