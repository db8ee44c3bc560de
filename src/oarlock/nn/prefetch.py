"""Fetching the rows of the batches to come, while this one trains."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import torch

from oarlock.data.slots import Key, Slots
from oarlock.nn.plan import Plan, work_for
from oarlock.runtime import background
from oarlock.table import optimizers, precision
from oarlock.table.api import Pulled, Step, Table, ids_to_tensor
from oarlock.table.columns import Columns
from oarlock.table.hashing import Floats, Ids, frozen, places_in
from oarlock.table.shard import Missing

# Batches to come, each with the plan for one selection from it.
Upcoming = list[tuple[Slots, "Future[Plan]"]]


class _Request(NamedTuple):
    """A pull that has been started when the table was at `step`."""

    ids: Ids
    step: int
    # Whether `wait` gives the rows' optimizer state too.
    with_state: bool
    wait: Callable[[], Pulled]


class RowPrefetcher:
    """Fetches one table's rows ahead. They miss any step that is taken before they are used.

    In the async modes they may miss one of this worker's steps. In lockstep they must be current, so they are asked
    for right after a step. A lone worker knows the whole of each step, and can do better: it fetches a step early,
    and replays that step on the rows that it has fetched.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        group = table.group
        spec = table.spec
        # Admission, eviction and the penalty depend on what only the shards know.
        is_plain = not spec.filters and spec.max_rows is None and not spec.has_penalty
        self._replays = group.lockstep and group.workers == 1 and is_plain
        # The gradients and learning rate to replay.
        self._last_update: tuple[Columns, float] | None = None
        # The step that they are from. It lags the table's if Ctrl-C has cut a step short.
        self._last_step = 0
        self._upcoming: dict[Key | None, tuple[Missing, Upcoming]] = {}
        # For a table on disk: the last batch that is known, for each selection that has been looked up.
        self._furthest: dict[object, Future[Plan]] = {}

    @property
    def can_run_ahead(self) -> bool:
        """Whether the next step can begin before the shards have taken this one."""
        return self._replays and any(upcoming for _, upcoming in self._upcoming.values())

    def rows(self, slots: Slots, ids: Ids, missing: Missing, upcoming: Upcoming) -> Floats:
        """The rows of the distinct `ids` of `slots`. `upcoming` has the plans for the same selection."""
        request = self._usable(slots, slots._key, ids, missing) or self._pull(ids, missing, with_state=False)
        work_for(slots).pop((self, slots._key, missing), None)
        stepping = torch.is_grad_enabled() and missing == "first"
        # Rows must not be created ahead, since a loop may never get to the next batch.
        remote = self._table.group.remote and missing != "create"
        if remote or (stepping and self._replays and not background.cores_are_full):
            self._upcoming[slots._key] = missing, upcoming
            if not torch.is_grad_enabled():  # No step will come between this batch and the next.
                self._fetch(1)
        if self._table.spec.memory is not None and upcoming:
            self._furthest[slots._key] = upcoming[-1][1]
            if not stepping:
                self._read_ahead()
        found = request.wait()
        if request.with_state and request.step != self._table.step and self._last_update is not None:
            update, lr = self._last_update
            target = optimizers.Target(found.weight.numpy(), found.state.numpy())
            rows = places_in(frozen(ids), frozen(update["ids"]))
            spec = self._table.spec
            optimizers.update(spec.optimizer, lr, target, rows, update["gradient"])
            if spec.is_narrow:  # Rounding leaves the rows that the step did not touch as they are.
                return precision.widen(spec.dtype, precision.after_step(spec, target.weights, ids, self._table.step))
        return found.weight.numpy()

    def follow(self, step: Step | None = None) -> None:
        """A step has just been sent. Ask for what the lookups since the last would want from the next batches.

        A lone worker gives the `step`, as the shards will take it.
        """
        self._last_update = (step.update.columns(), step.lr) if step is not None and self._replays else None
        self._last_step = self._table.step
        # In lockstep, the end of this step may yet evict from a bounded table.
        self._fetch(0 if self._table.group.lockstep and self._table.spec.max_rows is not None else 2)
        self._read_ahead()

    def _read_ahead(self) -> None:
        furthest = self._furthest
        self._furthest = {}
        for planned in furthest.values():
            if not planned.exception():
                self._table.read_ahead(ids_to_tensor(planned.result().ids))

    def _fetch(self, most: int) -> None:
        """Start to pull the next batch's rows, and where rows may miss a step, those of the one after it too."""
        upcoming = self._upcoming
        self._upcoming = {}
        for key, (missing, ahead) in upcoming.items():
            replayed = self._last_update is not None and missing == "first"
            batches = 2 if replayed or not self._table.group.lockstep else 1
            for slots, planned in ahead[: min(most, batches)]:
                if not planned.exception() and not self._usable(slots, key, ids := planned.result().ids, missing):
                    work_for(slots)[self, key, missing] = self._pull(ids, missing, with_state=replayed)

    def _pull(self, ids: Ids, missing: Missing, *, with_state: bool) -> _Request:
        wait = self._table.pull(ids_to_tensor(ids), missing, with_state=with_state)
        return _Request(ids, self._table.step, with_state, wait)

    def _usable(self, slots: Slots, key: Key | None, ids: Ids, missing: Missing) -> _Request | None:
        """The rows that were fetched ahead, unless they are outdated. A validation batch may wait for many steps."""
        request: _Request | None = work_for(slots).get((self, key, missing))
        if request is None or request.ids is not ids:
            return None
        can_replay = request.with_state and self._last_update is not None and self._last_step == self._table.step
        most_lag = 1 if can_replay or not self._table.group.lockstep else 0
        return request if self._table.step - request.step <= most_lag else None
