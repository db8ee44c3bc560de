"""Fetching the rows of the batches to come, while this one trains."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import torch

from oarlock.data.slots import Slots
from oarlock.nn.plan import Plan, work_for
from oarlock.runtime import background
from oarlock.table import optimizers, precision
from oarlock.table.api import Pulled, Step, Table, ids_to_tensor
from oarlock.table.columns import Columns
from oarlock.table.hashing import Floats, Ids, frozen, places_in
from oarlock.table.shard import Missing

Upcoming = list[tuple[Slots, "Future[Plan]"]]


class _Early(NamedTuple):
    ids: Ids
    step: int
    # Whether `wait` gives the rows' optimizer state too.
    with_state: bool
    wait: Callable[[], Pulled]


class RowPrefetcher:
    """Rows that come early miss the steps in between, and the modes differ in how many that may be.

    Without lockstep they may be one of the worker's own steps old. In lockstep they must be current, but a
    lone worker knows the whole of each step. So it too fetches a step early, and repeats that step on its copy.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        group = table.group
        spec = table.spec
        # Admission, eviction and the penalty depend on what only the shards know.
        is_plain = not spec.filters and spec.max_rows is None and not spec.has_penalty
        self._replays = group.lockstep and group.workers == 1 and is_plain
        self._last: tuple[Columns, float] | None = None
        # The step that `_last` is. It lags the table's if Ctrl-C has cut a step short.
        self._followed = 0
        self._upcoming: dict[object, tuple[Missing, Upcoming]] = {}
        # For a table on disk: the last batch that is known, for each selection that has been looked up.
        self._distant: dict[object, Future[Plan]] = {}

    @property
    def foresees(self) -> bool:
        """Whether the next step can begin before the shards have taken this one."""
        return self._replays and any(upcoming for _, upcoming in self._upcoming.values())

    def rows(self, slots: Slots, ids: Ids, missing: Missing, upcoming: Upcoming) -> Floats:
        """The rows of the distinct `ids` of `slots`. `upcoming` is the same selection from the next batches."""
        early = self._usable(slots, ids, missing) or self._pull(ids, missing, with_state=False)
        work_for(slots).pop((self, slots._key, missing), None)
        stepping = torch.is_grad_enabled() and missing == "first"
        remote = self._table.group.remote and missing != "create"  # A loop may never get to the next batch.
        if remote or (stepping and self._replays and not background.cores_are_full):
            self._upcoming[slots._key] = missing, upcoming
            if not torch.is_grad_enabled():  # No step will come between this batch and the next.
                self._fetch(1)
        if self._table.spec.memory is not None and upcoming:
            self._distant[slots._key] = upcoming[-1][1]
            if not stepping:
                self._read_ahead()
        found = early.wait()
        if early.with_state and early.step != self._table.step and self._last is not None:
            update, lr = self._last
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
        self._last = (step.update.columns(), step.lr) if step is not None and self._replays else None
        self._followed = self._table.step
        # In lockstep, the end of this step may yet evict from a bounded table.
        self._fetch(0 if self._table.group.lockstep and self._table.spec.max_rows is not None else 2)
        self._read_ahead()

    def _read_ahead(self) -> None:
        distant = self._distant
        self._distant = {}
        for planned in distant.values():
            if not planned.exception():
                self._table.read_ahead(ids_to_tensor(planned.result().ids))

    def _fetch(self, most: int) -> None:
        """A reply is taken one step later, so where rows may lag it brings those of the batch after the next."""
        upcoming = self._upcoming
        self._upcoming = {}
        for missing, ahead in upcoming.values():
            replayed = self._last is not None and missing == "first"
            for slots, planned in ahead[: min(most, 1 + (replayed or not self._table.group.lockstep))]:
                if not planned.exception() and not self._usable(slots, ids := planned.result().ids, missing):
                    work_for(slots)[self, slots._key, missing] = self._pull(ids, missing, with_state=replayed)

    def _pull(self, ids: Ids, missing: Missing, *, with_state: bool) -> _Early:
        wait = self._table.pull(ids_to_tensor(ids), missing, with_state=with_state)
        return _Early(ids, self._table.step, with_state, wait)

    def _usable(self, slots: Slots, ids: Ids, missing: Missing) -> _Early | None:
        """The rows that were fetched ahead, unless they are outdated. A validation batch may wait for many steps."""
        early: _Early | None = work_for(slots).get((self, slots._key, missing))
        if early is None or early.ids is not ids:
            return None
        can_replay = early.with_state and self._last is not None and self._followed == self._table.step
        may_lag = can_replay or not self._table.group.lockstep
        return early if self._table.step - early.step <= may_lag else None
