"""The table behind a `SparseEmbedding`: fetching rows for it, and changing them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from oarlock.data.slots import Slots
from oarlock.nn import plan
from oarlock.nn.ahead import Ahead
from oarlock.nn.plan import Plan
from oarlock.runtime import comm
from oarlock.table import columns
from oarlock.table.api import Step, Table, TableGroup, Update, ids_to_tensor
from oarlock.table.columns import Columns
from oarlock.table.copies import Copies
from oarlock.table.hashing import Floats, Ids
from oarlock.table.shard import Missing, Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.local import LocalGroup

T = TypeVar("T")

_WAITING = "waiting_"


class Backing:
    """Starts with a shard of its own. `move` hands its rows to the job's shards."""

    def __init__(self, spec: TableSpec, table: Table | None = None) -> None:
        self.table = table or LocalGroup().create(spec)
        # Set by the wrappers.
        self.copies: Copies | None = None
        self.is_distributed = False
        self.has_optimizer = False
        self.on_gradient: Callable[[], None] = lambda: None
        self.flush: Callable[[], None] = lambda: None
        self.ahead = Ahead(self.table)
        # Counts the changes made outside steps.
        self.changes = 0

    @property
    def spec(self) -> TableSpec:
        return self.table.spec

    def fetch(self, wanted: Plan, slots: Slots | None, padding: int | None, *, training: bool) -> Floats:
        """The rows of `wanted`. If they are a dataset's `slots`, work on the next batch starts too."""
        # A row is stored by its first step, so that what a worker reads never depends on how far the
        # others have got. Only a table that no optimizer steps stores rows as they are looked up.
        missing: Missing = "zeros" if not training else "first" if self.has_optimizer else "create"
        upcoming = [] if slots is None else [(later, plan.prepare(later, padding)) for later in slots._ahead()]
        if self.copies is not None and training:
            return self.copies.pull(wanted.ids, lambda count: [made.result().ids for _, made in upcoming[:count]])
        if self.copies is not None and len(self.copies):
            self.flush()  # Evaluation reads the servers, which must have what this worker has trained.
        if slots is None:
            return self.table.pull(ids_to_tensor(wanted.ids), missing)().weight.numpy()
        return self.ahead.rows(slots, wanted.ids, missing, upcoming)

    @property
    def steps_alone(self) -> bool:
        """Whether no other process has a part in a step."""
        return self.table.group.workers == 1 and self.table.group.lockstep

    def step(self, update: Columns, lr: float) -> None:
        """Apply one step, for a table that `steps_alone`."""
        self.has_optimizer = True
        self.table.step += 1
        step = Step(self.table, Update.of(update), lr)
        with self.table.group.together():
            self.table.group.apply([step])
            self.ahead.follow(step)
        if self.spec.max_rows is not None:
            self.table.evict(self.table.sizes())

    def no_update(self) -> Columns:
        """The gradients and counts of a step that looked nothing up."""
        counted = ("shows", "clicks") if self.spec.counts_clicks else ()
        return columns.empty(self.spec, ("ids", "counts", "gradient", *counted))

    def note_change(self) -> None:
        """The table changes outside a step, so all that was fetched is outdated. Call `flush` first."""
        self.changes, self.ahead = self.changes + 1, Ahead(self.table)
        if self.copies is not None:
            self.copies.clear()

    def change(self, action: Callable[[], T], what: str) -> T:
        """Change the table outside a step. Every worker calls this, and worker 0 does it while all stand still."""
        self.flush()
        self.note_change()
        if self.table.group.private:
            result, self.table.step = action(), self.table.sizes().step
            return result
        self.table.sizes()  # Its reply proves that this worker's pushes have arrived.
        comm.barrier(what)
        result, self.table.step = comm.lead(lambda: (action(), self.table.sizes().step), what)
        return result

    def move(self, group: TableGroup, name: str, key: str) -> None:
        """Continue on `group`'s shards, with worker 0's rows."""
        old, self.table = self.table, group.create(dataclasses.replace(self.spec, name=name), key)
        # Rows that a trial forward has made must not depend on who had which slice.
        if not group.private and not self.changes:
            held = np.concatenate(
                [columns.empty(self.spec, ["ids"])["ids"], *(piece["ids"] for piece in old.export(["ids"]))]
            )
            old.pull(ids_to_tensor(np.concatenate(comm.all_gather_arrays(held, "setting up a table"))), "create")()

        def copy() -> None:
            self.table.reset(old.sizes())
            for names in (columns.FULL, columns.WAITING):
                for piece in old.export(names):
                    self.table.write(piece)
                    comm.still_leading()

        self.change(copy, "setting up a table")

    def read(self, ids: Ids) -> Floats:
        self.flush()
        step = max(1, (32 << 20) // (4 * self.spec.dim))
        return np.concatenate([self.table.pull(piece, "zeros")().weight for piece in ids_to_tensor(ids).split(step)])

    def gather(self, names: tuple[str, ...]) -> dict[str, NDArray[Any]]:
        """These columns of the whole table, in this process's memory."""
        self.flush()
        return columns.concatenate([columns.empty(self.spec, names), *self.table.export(names)])

    def snapshot(self) -> dict[str, NDArray[Any]]:
        waiting = {_WAITING + name: array for name, array in self.gather(columns.WAITING).items()}
        return self.gather(columns.FULL) | waiting | {"step": np.array(self.table.sizes().step)}

    def snapshot_names(self) -> list[str]:
        return [*columns.FULL, *(_WAITING + name for name in columns.WAITING), "step"]

    def restore(self, snapshot: Mapping[str, NDArray[Any]]) -> str | None:
        """Replace the table's contents, or say why they do not fit."""
        rows = {name: snapshot[name] for name in columns.FULL}
        waiting = {name: snapshot[_WAITING + name] for name in columns.WAITING}
        if problem := columns.problem(self.spec, rows, rows) or columns.problem(self.spec, waiting, waiting):
            return problem

        def replace() -> None:
            self.table.reset(Sizes(len(rows["ids"]), len(waiting["ids"]), int(snapshot["step"])))
            self.table.write(rows)
            self.table.write(waiting)

        self.change(replace, "load_state_dict")
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has all the rows, in a shard of its own, and belongs to no job."""
        return _rebuild, (self.spec, self.snapshot())


def _rebuild(spec: TableSpec, snapshot: Mapping[str, NDArray[Any]]) -> Backing:
    backing = Backing(spec)
    backing.restore(snapshot)
    return backing
