"""One shard of one table."""

from collections.abc import Collection
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.jit import jit
from oarlock.table import admission, eviction, optimizers, options
from oarlock.table.columns import Columns, layout
from oarlock.table.hashing import Floats, Ids, Ints, Words, frozen, hash_order
from oarlock.table.rows import CLICKS, SEEN, SHOWS, WEIGHT, Rows, prefetch_row
from oarlock.table.spec import TableSpec

# What a lookup makes of an id that has no row and need not be admitted: zeros, its first value, or a new row.
Missing = Literal["zeros", "first", "create"]

_UNTOLD = frozen(np.empty(0, np.float32))


class Shard:
    """Not thread-safe, and it trusts its arguments: `columns.problem` checks them first."""

    def __init__(self, spec: TableSpec, step: int = 0) -> None:
        self.spec = spec
        # How many steps the table has taken. Every shard hears of every step, even if it has no id in it.
        self.step = step
        self.rows = Rows(spec.dim, spec.state_width, spec.key, spec.init_range)
        self.waiting = admission.Waiting()
        self._scoring = spec.entry(options.ShowClickEntry) or options.ShowClickEntry()

    def pull(self, ids: Ids, missing: Missing) -> Floats:
        if self.spec.filters:
            missing = "zeros"
        if missing == "create":
            self._claim(ids, shows=0)
        return self.rows.pull(ids, first_values=missing == "first")

    def apply(self, update: Columns, step: int, lr: float) -> None:
        """Take step number `step`, counted from 1. The update's ids are distinct."""
        ids, counts = update["ids"], update["counts"]
        trained = rows = self.rows.find(ids) if self.spec.filters else self.rows.recall(ids)
        if self.spec.filters:
            # A row admitted now read as zeros in this step, so the step's gradient is not its own.
            trained, new = rows.copy(), np.flatnonzero(rows < 0)
            rows[new[~admission.admit(self.spec, self.waiting, ids[new], counts[new], step)]] = -2
        self.rows.insert(ids, rows)
        if (counted := self.spec.entry(options.CountFilterEntry)) and (
            step // counted.forget_every > self.step // counted.forget_every
        ):
            self.waiting.sweep()
        self.step = max(self.step, step)
        matrix = self.rows.matrix
        told = (frozen(update["shows"]), frozen(update["clicks"])) if "shows" in update else (_UNTOLD, _UNTOLD)
        _tally(matrix.words, matrix.floats, rows, frozen(counts), *told, self.step)
        if "gradient" in update:
            optimizers.update(self.spec.optimizer, lr, matrix.floats, trained, update["gradient"])
        else:
            optimizers.add(self.spec.optimizer, self.spec.dim, matrix.floats, trained, update["difference"])

    def read(self, ids: Ids, names: Collection[str]) -> dict[str, NDArray[Any]]:
        """The columns of those ids that have a row."""
        rows = self.rows.find(ids)
        return self._columns(rows[rows >= 0], names)

    def write(self, columns: Columns) -> None:
        """Set these columns, bypassing admission. A new row counts as shown once, just now."""
        rows = self._claim(columns["ids"], shows=1)
        for name, values in columns.items():
            if name != "ids":
                cells, start = self._place(name)
                _scatter(cells, rows, start, frozen(_as_words(values)))
        if self.waiting.count:
            self.waiting.remove(columns["ids"])

    def export(self, start: int, stop: int, names: Collection[str]) -> dict[str, NDArray[Any]]:
        """The rows in these hash buckets, in hash order."""
        rows = self.rows.in_buckets(start, stop)
        return self._columns(rows[hash_order(self._columns(rows, ["ids"])["ids"])], names)

    def shrink(self, decay: float, min_score: float, max_idle: int | None) -> int:
        """Decay the counts and drop weak or idle rows. Returns how many went."""
        self.waiting.sweep()
        oldest = 0 if max_idle is None else self.step - max_idle + 1
        return self._keep(eviction.decay(self.rows, self._scoring, decay, min_score, oldest))

    def histogram(self, digits: list[int]) -> Ints:
        return eviction.histogram(self.rows, self._scoring, digits)

    def evict(self, digits: list[int]) -> int:
        return self._keep(eviction.at_least(self.rows, self._scoring, digits))

    def _keep(self, wanted: NDArray[np.bool_]) -> int:
        if dropped := len(wanted) - int(np.count_nonzero(wanted)):
            self.rows.keep(wanted)
        return dropped

    def _claim(self, ids: Ids, shows: int) -> Ints:
        rows, before = self.rows.find(ids), self.rows.count
        self.rows.insert(ids, rows)
        self.rows.matrix.words[before : self.rows.count, SEEN] = self.step
        self.rows.matrix.floats[before : self.rows.count, SHOWS] = shows
        return rows

    def _place(self, name: str) -> tuple[Words, int]:
        starts = {"ids": 0, "shows": SHOWS, "clicks": CLICKS, "seen": SEEN, "weight": WEIGHT}
        return self.rows.matrix.words, starts.get(name, WEIGHT + self.spec.dim)

    def _columns(self, rows: Ints, names: Collection[str]) -> dict[str, NDArray[Any]]:
        result = {}
        for name in names:
            dtype, tail = layout(self.spec)[name]
            result[name] = np.empty((len(rows), *tail), dtype)
            cells, start = self._place(name)
            _gather(cells, rows, start, _as_words(result[name]))
        return result


def _as_words(column: NDArray[Any]) -> Words:
    """The column as the cells that it fills in each row. Ids fill two, low half first."""
    column = np.ascontiguousarray(column)
    return (column if column.ndim == 2 else column[:, None]).view(np.uint32)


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


@jit
def _gather(cells: Words, rows: Ints, start: int, result: Words) -> None:
    for i in range(len(rows)):
        prefetch_row(cells, rows, i)
        source = cells[rows[i], start:]
        for j in range(result.shape[1]):
            result[i, j] = source[j]


@jit
def _scatter(cells: Words, rows: Ints, start: int, values: Words) -> None:
    for i in range(len(rows)):
        target = cells[rows[i], start:]
        for j in range(values.shape[1]):
            target[j] = values[i, j]
