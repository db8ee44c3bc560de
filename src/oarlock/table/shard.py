"""One shard of one table."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.errors import ConfigError
from oarlock.kernels.jit import jit
from oarlock.runtime import headroom
from oarlock.table import admission, cells, eviction, optimizers, options, penalty, precision
from oarlock.table.cells import CLICKS, SEEN, SHOWS, ids_of, prefetch_row
from oarlock.table.columns import WAITING, Columns, take
from oarlock.table.hashing import BUCKETS, Floats, Ids, Ints, Words, frozen
from oarlock.table.memory import Memory, PrivateMemory
from oarlock.table.rows import Rows
from oarlock.table.spec import TableSpec

# What a lookup makes of an id that has no row and need not be admitted: zeros, its first value, or a new row.
Missing = Literal["zeros", "first", "create"]

_UNTOLD = frozen(np.empty(0, np.float32))
# The memory that is left is checked whenever a shard of some size has grown by a little.
_LEAST_WATCHED_BYTES = 32 << 20
_WATCH_EVERY_BYTES = 4 << 20
# What a checkpoint takes, and the steps until all workers stop.
_SPARE_BYTES = 192 << 20


class Sizes(NamedTuple):
    rows: int
    waiting: int
    step: int

    @classmethod
    def total(cls, shards: Iterable["Sizes"]) -> "Sizes":
        rows, waiting, steps = zip(*shards, strict=True)
        return cls(sum(rows), sum(waiting), max(steps))


class Overwritten(NamedTuple):
    """What a step on `ids` changes: the rows of those that have one, marks of waiting ids, and the count of steps."""

    ids: Ids
    cells: Words
    waiting: tuple[Ids, Words]
    step: int


class Shard:
    """Not thread-safe, and it trusts its arguments: `columns.problem` checks them first.

    Args:
        on_host: How many of the table's shards share this host's memory. Their indexes grow at about the same step.
    """

    def __init__(self, spec: TableSpec, memory: Memory | None = None, on_host: int = 1) -> None:
        memory = memory or PrivateMemory()
        self.spec = spec
        self.rows = Rows(spec, memory)
        self.waiting = admission.Waiting(memory)
        self._step = memory.counters(1)
        self._on_host = on_host
        self._scoring = spec.entry(options.ShowClickEntry) or options.ShowClickEntry()
        self._watched_at = _LEAST_WATCHED_BYTES
        # Set once it is about to exhaust its host's memory.
        self.shortage: str | None = None

    @property
    def step(self) -> int:
        """How many steps the table has taken. Every shard hears of every step, even if it has no id in it."""
        return int(self._step[0])

    def sizes(self) -> Sizes:
        return Sizes(self.rows.count, self.waiting.count, self.step)

    def disk_use(self) -> list[int] | None:
        """If rows may be on disk: the steps, the ids looked up, the rows read, and the nanoseconds waited for them."""
        return None

    def read_ahead(self, ids: Ids) -> None:
        """These very ids will be pulled soon."""

    def reset(self, sizes: Sizes) -> None:
        """Empty the shard, and make room for the rows that are about to be written."""
        self.rows.clear()
        self.waiting.clear()
        self._step[0] = sizes.step
        self._watched_at = _LEAST_WATCHED_BYTES
        self.shortage = None
        if (needed := sizes.rows * self.rows.row_bytes) > _LEAST_WATCHED_BYTES and needed > headroom.available():
            raise ConfigError(f"{self._describe_shortage(sizes.rows)}. {headroom.ADVICE}")
        self.rows.reserve(sizes.rows)
        self.waiting.reserve(sizes.waiting)

    def pull(self, ids: Ids, missing: Missing, *, with_state: bool = False) -> Columns:
        weight = np.empty((len(ids), self.spec.dim), np.float32)
        state = np.zeros((len(ids), self.spec.state_width * with_state), np.float32)
        self.pull_into(weight, state, ids, missing)
        return {"weight": weight, "state": state}

    def pull_into(self, weight: Floats, state: Floats, ids: Ids, missing: Missing) -> None:
        """Fill `weight` and `state`. An id without a row leaves `state` alone."""
        if self.spec.filters:
            missing = "zeros"
        if missing == "create":
            self._claim(ids, shows=0)
        narrow = self.spec.is_narrow
        stored = np.empty((len(ids), self.spec.weight_cells), np.uint32) if narrow else weight.view(np.uint32)
        rows = self.rows.pull(ids, stored, state.view(np.uint32), first_values=missing == "first")
        if narrow:
            weight[:] = precision.from_cells(self.spec, stored)
        if self.spec.has_penalty and self.rows.count:
            matrix = self.rows.matrix
            rates = matrix.floats[rows, -1:].copy()
            rates[rows < 0] = 0
            found = {"weight": weight, "state": rates, "seen": matrix.words[rows, SEEN]}
            weight[:] = penalty.caught_up(self.spec.dtype, found, self.step)

    def apply(
        self, update: Columns, step: int, lr: float, keep: Callable[[Overwritten], None] | None = None, worker: int = 0
    ) -> None:
        """Take step number `step`, counted from 1. The update's ids are distinct. `keep` gets what would undo it.

        In the async modes each `worker` has a step of that number, and so needs draws of its own for admission.
        """
        ids = update["ids"]
        counts = update["counts"]
        rows_before = self.rows.count
        marks = self._marks_at_stake(ids, step) if keep is not None else None
        rows = self.rows.find(ids) if self.spec.filters else self.rows.recall(ids)
        trained = rows
        if self.spec.filters:
            # A row admitted now read as zeros in this step, so the step's gradient is not its own.
            trained = rows.copy()
            new = np.flatnonzero(rows < 0)
            admitted = admission.admit(self.spec, self.waiting, ids[new], counts[new], step + (worker << 32))
            rows[new[~admitted]] = -2
        self.rows.insert(ids, rows)
        if keep is not None and marks is not None:
            keep(Overwritten(ids, cells.copy_rows(self.rows.matrix.words[:rows_before], rows), marks, self.step))
        if self._sweeps_at(step):
            self.waiting.sweep()
        self._step[0] = max(self.step, step)
        matrix = self.rows.matrix
        if self.spec.is_narrow or self.spec.has_penalty:
            self._train_copy(trained, update, step, lr)
        else:
            self._train(optimizers.Target.in_table(matrix.floats, self.spec.dim), trained, update, lr)
        told = (frozen(update["shows"]), frozen(update["clicks"])) if "shows" in update else (_UNTOLD, _UNTOLD)
        _tally(matrix.words, matrix.floats, rows, frozen(counts), *told, self.step)
        if self.spec.memory is None:
            self._watch_memory()

    def put_back(self, before: Overwritten) -> None:
        """Undo the latest step."""
        rows = self.rows.find(np.setdiff1d(before.ids, ids_of(before.cells)))
        wanted = np.ones(self.rows.count, bool)
        wanted[rows[rows >= 0]] = False
        self._keep(wanted)
        self.rows.copy_in(before.cells)
        self.waiting.remove(before.ids)
        self.waiting.put(*before.waiting)
        self._step[0] = before.step

    def read(self, ids: Ids, names: Collection[str]) -> dict[str, NDArray[Any]]:
        """The columns of those ids that have a row."""
        rows = self.rows.find(ids)
        return cells.gather(self.spec, self.rows.matrix.words, rows[rows >= 0], names, self.step)

    def write(self, columns: Columns) -> None:
        """Set these columns, bypassing admission. A new row counts as shown once, just now."""
        if "marks" in columns:
            self.waiting.put(columns["ids"], columns["marks"])
            return
        rows = self._claim(columns["ids"], shows=1, first_values="weight" not in columns)
        cells.scatter(self.spec, self.rows.matrix.words, rows, columns)
        if self.waiting.count:
            self.waiting.remove(columns["ids"])

    def export(self, start: int, stop: int, names: Collection[str]) -> dict[str, NDArray[Any]]:
        """The rows in these hash buckets, or the waiting ids if their marks are asked for, in hash order."""
        if "marks" in names:
            return dict(zip(WAITING, self.waiting.export(start, stop), strict=True))
        return cells.gather(self.spec, self.rows.matrix.words, self.rows.in_buckets(start, stop), names, self.step)

    def shrink(self, decay: float, min_score: float, max_idle: int | None) -> int:
        """Decay the counts and drop weak or idle rows. Returns how many went."""
        self.sweep()
        return self._keep(self._decay(self.rows.words, decay, min_score, max_idle))

    def sweep(self) -> None:
        self.waiting.sweep()

    def idle_lengths(self, now: int) -> Ints:
        return eviction.idle_lengths(self.rows.words, now)

    def histogram(self, cutoff: eviction.Cutoff) -> Ints:
        return eviction.histogram(self.rows.words, self._scoring, cutoff)

    def evict(self, cutoff: eviction.Cutoff) -> int:
        return self._keep(eviction.at_least(self.rows.words, self._scoring, cutoff))

    def _marks_at_stake(self, ids: Ids, step: int) -> tuple[Ids, Words]:
        return self.waiting.export(0, BUCKETS) if self._sweeps_at(step) else self.waiting.read(ids)

    def _sweeps_at(self, step: int) -> bool:
        counted = self.spec.entry(options.CountFilterEntry)
        return counted is not None and step // counted.forget_every > self.step // counted.forget_every

    def _train(self, target: optimizers.Target, rows: Ints, update: Columns, lr: float) -> None:
        if "gradient" in update:
            optimizers.update(self.spec.optimizer, lr, target, rows, update["gradient"])
        else:
            optimizers.add(self.spec.optimizer, self.spec.dim, target, rows, update["difference"])

    def _train_copy(self, rows: Ints, update: Columns, step: int, lr: float) -> None:
        """Train a float32 copy of the rows that has caught up with the penalty, and round it."""
        if self.spec.filters:
            update = take(update, np.flatnonzero(rows >= 0))
            rows = rows[rows >= 0]
        copy = cells.gather(self.spec, self.rows.matrix.words, rows, ("weight", "state", "seen"), self.step)
        if self.spec.has_penalty:
            copy["weight"] = penalty.caught_up("float32", copy, self.step - 1)
        self._train(optimizers.Target(copy["weight"], copy["state"]), np.arange(len(rows)), update, lr)
        if self.spec.has_penalty:
            copy["state"][:, -1] = penalty.rates(self.spec.optimizer, lr, copy["state"][:, 0])
        if self.spec.is_narrow:
            copy["weight"] = precision.after_step(self.spec, copy["weight"], update["ids"], step)
        cells.scatter(self.spec, self.rows.matrix.words, rows, copy)

    def _watch_memory(self) -> None:
        size = self.rows.count * self.rows.row_bytes
        if size >= self._watched_at:
            self._watched_at = size + _WATCH_EVERY_BYTES
            soon = self.rows.count + _SPARE_BYTES // 8 // self.rows.row_bytes
            if headroom.available() < _SPARE_BYTES + self._on_host * self.rows.index_growth(soon):
                self.shortage = self._describe_shortage(self.rows.count)
                headroom.report(self.shortage)

    def _describe_shortage(self, rows: int) -> str:
        return (
            f"table {self.spec.name!r} is running out of memory: a shard's {rows:,} rows take "
            f"{rows * self.rows.row_bytes / 1e6:,.0f} MB, and {headroom.available() / 1e6:,.0f} MB are left"
        )

    def _decay(self, rows: Words, decay: float, min_score: float, max_idle: int | None) -> NDArray[np.bool_]:
        oldest = 0 if max_idle is None else self.step - max_idle + 1
        return eviction.decay(rows, self._scoring, decay, min_score, oldest)

    def _keep(self, wanted: NDArray[np.bool_]) -> int:
        if dropped := len(wanted) - int(np.count_nonzero(wanted)):
            self.rows.keep(wanted)
        return dropped

    def _claim(self, ids: Ids, shows: int, first_values: bool = True) -> Ints:
        rows = self.rows.find(ids)
        before = self.rows.count
        self.rows.insert(ids, rows, first_values=first_values)
        self.rows.matrix.words[before : self.rows.count, SEEN] = self.step
        self.rows.matrix.floats[before : self.rows.count, SHOWS] = shows
        return rows


@jit
def _tally(words: Words, floats: Floats, rows: Ints, counts: Ints, shows: Floats, clicks: Floats, step: int) -> None:
    for i in range(len(rows)):
        prefetch_row(words, rows, i)
        if rows[i] >= 0:
            row = np.uint64(rows[i])
            words[row, SEEN] = step
            floats[row, SHOWS] += shows[i] if len(shows) else np.float32(counts[i])
            if len(clicks):
                floats[row, CLICKS] += clicks[i]
