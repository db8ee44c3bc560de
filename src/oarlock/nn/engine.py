"""The sparse half of a step: fetching rows for a model's tables, and committing their gradients together."""

import collections
from collections.abc import Callable, Mapping

from oarlock.data.slots import Slots
from oarlock.errors import ConfigError
from oarlock.nn import plan
from oarlock.nn.plan import Plan
from oarlock.nn.prefetch import RowPrefetcher, Upcoming
from oarlock.nn.updates import on_gpu, squares
from oarlock.runtime import background, comm
from oarlock.table import columns
from oarlock.table.api import Step, Table, TableGroup, Update, ids_to_tensor
from oarlock.table.columns import Columns
from oarlock.table.hashing import Floats
from oarlock.table.shard import Missing, Sizes
from oarlock.table.stores.copies import Copies

# A step's gradients and counts, and its learning rates, each by the table's name.
Updates = Mapping[str, Columns]
Rates = Mapping[str, float]


class Engine:
    """Steps tables in lockstep: each lookup sees every earlier step of every worker.

    A step is `fetch` for each lookup, perhaps `squared_norm`, `commit` unless it is skipped, and `end_step`.
    A table that belongs to no distributed model has an engine of its own.

    Attributes:
        has_optimizer: Whether anything is known to step these tables.
        is_distributed: Whether the tables are a distributed model's.
        on_gradient: Tells that model that backward has reached a table.
    """

    def __init__(self, group: TableGroup) -> None:
        self.group = group
        self.tables: dict[str, Table] = {}
        self.has_optimizer = False
        self.is_distributed = False
        self.on_gradient: Callable[[], None] = lambda: None
        self._prefetchers: dict[str, RowPrefetcher] = {}
        self._staged = False

    def add(self, table: Table) -> None:
        self.tables[table.spec.name] = table
        self.forget(table)

    def remove(self, table: Table) -> None:
        del self.tables[table.spec.name]
        del self._prefetchers[table.spec.name]

    def forget(self, table: Table) -> None:
        """The table changes outside a step, so all that was fetched from it is outdated."""
        self._prefetchers[table.spec.name] = RowPrefetcher(table)

    def fetch(self, table: Table, wanted: Plan, slots: Slots | None, padding: int | None, *, training: bool) -> Floats:
        """The rows of `wanted`. If its ids are a dataset's `slots`, work on the next batches starts too."""
        missing = self.missing(training=training)
        if slots is None:
            return table.pull(ids_to_tensor(wanted.ids), missing)().weight.numpy()
        upcoming = self._upcoming(table, slots, padding)
        return self._prefetchers[table.spec.name].rows(slots, wanted.ids, missing, upcoming)

    def missing(self, *, training: bool) -> Missing:
        """What a lookup makes of an id that has no row."""
        if not training:
            return "zeros"
        # A row is stored by its first step, so that what a worker reads never depends on how far the
        # others have got. Only a table that no optimizer steps stores rows as they are looked up.
        return "first" if self.has_optimizer else "create"

    def offer(self, updates: Updates) -> None:
        """Exchange the gradients that `commit` will most likely be given, while the dense ones are on their way."""
        self.group.offer({self._table(name): Update.of(update) for name, update in updates.items()})

    def squared_norm(self, updates: Updates, rates: Rates) -> float:
        """The squared norm of the step's gradients, once they are summed by id. `commit` must follow."""
        if self.group.workers == 1:
            return sum(map(squares, updates.values()))
        # Only an id's shard can sum what several workers have for it.
        self._staged = True
        return self.group.stage(self._next_steps(updates, rates))

    def commit(self, updates: Updates, rates: Rates, scale: float = 1.0) -> None:
        """Step the tables on their gradients times `scale`. It need not wait for the shards."""
        self.has_optimizer = True
        known: dict[str, Step] = {}
        can_run_ahead = all(self._prefetchers[self._table(name).spec.name].can_run_ahead for name in updates)
        with self.group.together(background=can_run_ahead):
            if self._staged:
                self.group.apply([], scale=scale)
            elif updates and self.group.workers > 1:
                self.group.apply(self._next_steps(updates, rates), scale=scale)
            elif updates:  # A lone worker scales the step itself, so that its prefetchers can replay it exactly.
                steps = self._next_steps({name: columns.scaled(each, scale) for name, each in updates.items()}, rates)
                known = {name: step for name, step in zip(updates, steps, strict=True) if not on_gpu(updates[name])}
                self.group.apply(steps)
            # Ask for the next batches' rows in the same exchange. Shards answer once they have applied the step.
            for name, prefetcher in self._prefetchers.items():
                prefetcher.follow(known.get(name))
        self.group.finish_step()

    def end_step(self) -> None:
        self._staged = False
        bounded = [table for table in self.tables.values() if table.spec.max_rows is not None]

        def evict() -> None:
            for table in bounded:
                table.evict(table.sizes())

        if self.group.private:
            evict()
        elif bounded:  # The others wait, so that none reads a row that is about to go.
            comm.lead(evict, "keeping to max_rows")

    def flush(self) -> None:
        """Bring the shards up to date with this worker's steps. In lockstep they are."""

    def shard_rows(self) -> list[int]:
        """How many rows each shard has, over all the tables."""
        return [sum(rows) for rows in zip(*(table.shard_rows() for table in self.tables.values()), strict=True)]

    def _upcoming(self, table: Table, slots: Slots, padding: int | None) -> Upcoming:
        if background.cores_are_full and not self.group.remote and table.spec.memory is None:
            return []  # Nothing would be gained by starting early.
        shards = self.group.shards
        return [(batch, plan.prepare(batch, slots._key, padding, shards)) for batch in slots._batches_ahead()]

    def _table(self, name: str) -> Table:
        if name not in self.tables:
            raise ConfigError(
                f"table {name!r} has since become part of another distributed model. "
                "Wrap one module that holds every user of the table, and give it one optimizer"
            )
        return self.tables[name]

    def _next_steps(self, updates: Updates, rates: Rates) -> list[Step]:
        steps = [Step(self._table(name), Update.of(update), rates[name]) for name, update in updates.items()]
        for step in steps:
            step.table.step += 1
        return steps


class DelayedEngine(Engine):
    """Holds a worker's steps until `send`, and waits for no other worker.

    Args:
        local_steps: For geo mode, how many steps the worker takes on its own copies of rows between two sends.
    """

    def __init__(self, group: TableGroup, local_steps: int | None) -> None:
        super().__init__(group)
        self._local_steps = local_steps
        self._copies: dict[str, Copies] = {}
        self._held: list[Step] = []
        # The tables that this worker has stepped since it last had a reply.
        self._stepped: set[str] = set()
        self._unsent = 0
        self._replies: collections.deque[Callable[[], Mapping[str, Sizes]]] = collections.deque()

    def forget(self, table: Table) -> None:
        super().forget(table)
        if self._local_steps is not None:
            self._copies[table.spec.name] = Copies(table, self._local_steps)

    def fetch(self, table: Table, wanted: Plan, slots: Slots | None, padding: int | None, *, training: bool) -> Floats:
        copies = self._copies.get(table.spec.name)
        if copies is not None and training:
            upcoming = [] if slots is None else self._upcoming(table, slots, padding)
            return copies.pull(wanted.ids, lambda count: [made.result().ids for _, made in upcoming[:count]])
        if copies is not None and len(copies):
            self.flush()  # Evaluation reads the servers, which must have what this worker has trained.
        return super().fetch(table, wanted, slots, padding, training=training)

    def squared_norm(self, updates: Updates, rates: Rates) -> float:
        return sum(map(squares, updates.values()))

    def commit(self, updates: Updates, rates: Rates, scale: float = 1.0) -> None:
        for name, unscaled in updates.items():
            table = self._table(name)
            table.step += 1
            self._stepped.add(name)
            update = columns.scaled(unscaled, scale)
            if name in self._copies:
                # A flush since the lookups, as for `len`, has dropped the copies to be trained.
                self._copies[name].pull(update["ids"], lambda _: [])
                self._copies[name].train(update, rates[name])
            else:
                self._held.append(Step(table, Update.of(update), rates[name]))

    def end_step(self) -> None:
        self._unsent += 1  # A skipped step counts too, or `max_ahead` would stall the others.

    def send(self) -> None:
        """Start to send the steps that are held, and to fetch the next batches' rows."""
        steps = self._held
        self._held = []
        if self._unsent:
            for name, copies in self._copies.items():
                if (differences := copies.drain()) is not None:
                    steps.append(Step(self._table(name), Update.of(differences), copies.lr))
            self._replies.append(self.group.apply(steps, covered=self._unsent))
        self._unsent = 0
        for prefetcher in self._prefetchers.values():
            prefetcher.follow()

    def receive(self, *, leaving: int = 0) -> None:
        """Wait for the replies to what was sent, but for the last few, and keep the tables to `max_rows`."""
        while len(self._replies) > leaving:
            sizes = self._replies.popleft()()
            for name, table in self.tables.items():
                # A shard's count is the highest of the workers'. One that fell behind would add no time to it.
                if name not in self._stepped and table.key in sizes:
                    table.step = max(table.step, sizes[table.key].step)
                if table.spec.max_rows is not None:
                    table.evict(sizes[table.key])
            self._stepped = set()

    def flush(self) -> None:
        if self._unsent:
            with self.group.together():
                self.send()
        self.receive()


def no_update(table: Table) -> Columns:
    """The gradients and counts of a step that looked nothing up."""
    counted = ("shows", "clicks") if table.spec.counts_clicks else ()
    return columns.empty(table.spec, ("ids", "counts", "gradient", *counted))
