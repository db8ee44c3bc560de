"""A bound on how far a worker may run ahead of the others, in the modes where no step waits for all."""

import time


class Pace:
    """A worker's push waits while it would put the worker more than `max_ahead` steps ahead of another.

    Workers that have paused do not count. One that has been waited for `patience` seconds without a step is taken
    to have paused, as it may be evaluating. With its next step it joins again, level with the slowest.
    """

    def __init__(self, workers: int, max_ahead: int | None, patience: float | None) -> None:
        self._max_ahead = max_ahead
        self._patience = patience
        # The steps of each worker that has not paused.
        self.steps = dict.fromkeys(range(workers), 0)
        self._awaited_since: dict[int, float] = {}

    def awaited(self, worker: int, steps: int) -> list[int]:
        """Who must move before `worker` may take this many steps."""
        if self._max_ahead is None or worker not in self.steps or not steps:
            return []
        least = self.steps[worker] + steps - self._max_ahead
        behind = [other for other, taken in self.steps.items() if taken < least]
        now = time.monotonic()
        for other in behind:
            waited = now - self._awaited_since.setdefault(other, now)
            if self._patience is not None and waited > self._patience:
                self.pause(other)
        return [other for other in behind if other in self.steps]

    def advance(self, worker: int, steps: int) -> None:
        if steps:
            self._awaited_since.pop(worker, None)
            self.steps[worker] = self.steps.get(worker, min(self.steps.values(), default=0)) + steps

    def pause(self, worker: int) -> None:
        self.steps.pop(worker, None)
        self._awaited_since.pop(worker, None)

    def restart(self, worker: int) -> None:
        """Every worker calls this when all have paused, and so they start level."""
        self.steps[worker] = 0
