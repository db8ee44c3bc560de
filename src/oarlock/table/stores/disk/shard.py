"""A shard with a bound on its memory. Each row is either in memory, where `Shard` works on it, or on disk.

A step's rows are all brought to memory first, so where a row has been makes no difference to its bits.
"""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.errors import ConfigError, OarlockError, StoreError
from oarlock.table import cells, columns, eviction
from oarlock.table.cells import SEEN, SHOWS, ids_of, row_cells
from oarlock.table.columns import Columns
from oarlock.table.hashing import Floats, Ids, Ints, Words, distinct, frozen, hash_order
from oarlock.table.memory import Memory, PrivateMemory
from oarlock.table.shard import Missing, Overwritten, Shard, Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.disk import ranking
from oarlock.table.stores.disk.cold import ColdRows, Early
from oarlock.table.stores.disk.file import ScratchFile

# This share of the rows in memory goes to disk at a time, and is sorted in runs of at most so many bytes.
_SPILLED_SHARE = 1 / 8
_MOST_BYTES_AT_ONCE = 16 << 20
# The rest of `memory` is for choosing and sorting them.
_ROWS_SHARE = 0.95
# Rows that were read ahead for a batch that never came are let go after this many steps, or further batches.
_EXPECTED_STEPS = 16
_MOST_EXPECTED = 256
_RECENT_PULLS = 2
# The counts of `disk_use`.
_STEPS, _LOOKED_UP, _READ, _WAITED = range(4)


@dataclasses.dataclass(eq=False)
class _Batch:
    """Ids that are about to be pulled, or have just been. What is known of them spares looking for each again.

    Attributes:
        on_disk: None of the others was there, when the shard's count of departures was `as_of`.
        as_of: None until the ids have been looked for.
    """

    ids: Ids
    step: int
    on_disk: Ids
    as_of: int | None
    early: Early | None = None

    def has(self, ids: Ids) -> bool:
        return self.ids.tobytes() == ids.tobytes()  # Several times as quick as `np.array_equal`.


def new_shard(spec: TableSpec) -> Shard:
    """One that belongs to this process."""
    return Shard(spec) if spec.memory is None else SpillingShard(spec, PrivateMemory(), ScratchFile(spec.folder))


class SpillingShard(Shard):
    """A lookup for training moves rows, so it is a write. Any other reads the disk and leaves them where they are."""

    def __init__(self, spec: TableSpec, memory: Memory, file: ScratchFile) -> None:
        super().__init__(spec, memory)
        assert spec.memory is not None
        self._width = row_cells(spec)
        self._capacity = int(spec.memory * _ROWS_SHARE) // (4 * self._width)
        self._cold = ColdRows(self._width, int(self._capacity * _SPILLED_SHARE), memory, file)
        self._use = memory.counters(4)
        # Set by `reset`, if more rows are to be written than memory holds.
        self._loads_to_disk = memory.counters(1)
        self._unfinished = memory.counters(1)
        # How many times ids that were not on disk have gone there, in any process.
        self._departures = memory.counters(1)
        self._expected: dict[bytes, _Batch] = {}
        self._pulled: collections.deque[_Batch] = collections.deque(maxlen=_RECENT_PULLS)

    def sizes(self) -> Sizes:
        return Sizes(self.rows.count + self._cold.index.count, self.waiting.count, self.step)

    def disk_use(self) -> list[int]:
        return [*map(int, self._use)]

    def reset(self, sizes: Sizes) -> None:
        self._unfinished[0] = 0
        with self._changing():
            self._cold.clear()
            fits = sizes.rows <= self._capacity
            self._loads_to_disk[0] = not fits
            super().reset(sizes if fits else sizes._replace(rows=0))
            self._cold.index.reserve(0 if fits else sizes.rows)

    def read_ahead(self, ids: Ids) -> None:
        for key, stale in list(self._expected.items()):
            if stale.step + _EXPECTED_STEPS < self.step or len(self._expected) >= _MOST_EXPECTED:
                del self._expected[key]
        positions, places = self._on_disk(ids)
        order = np.argsort(places)
        batch = _Batch(ids.copy(), self.step, ids[positions[order]], int(self._departures[0]))
        self._expected[_sample(ids)] = batch
        if len(places):
            batch.early = self._cold.read_ahead(places[order])

    def pull_into(self, weight: Floats, state: Floats, ids: Ids, missing: Missing) -> None:
        batch = self._expected.pop(_sample(ids), None)
        if batch is None or not batch.has(ids):
            batch = _Batch(ids.copy(), self.step, ids[:0].copy(), as_of=None)
        if missing == "zeros":
            self._check_whole()
            super().pull_into(weight, state, ids, missing)
            positions, places = self._on_disk(ids)
            found = self._columns(self._cold.read(ids[positions], places, batch.early), ("weight", "state"))
            weight[positions] = found["weight"]
            state[positions] = found["state"][:, : state.shape[1]]
            return
        with self._changing():
            self._pulled.append(batch)
            self._spill()
            self._use[_LOOKED_UP] += len(ids)
            self._bring(self._may_be_on_disk(batch), batch.early)
            batch.on_disk = ids[:0].copy()
            batch.as_of = int(self._departures[0])
            batch.early = None
            super().pull_into(weight, state, ids, missing)

    def apply(
        self, update: Columns, step: int, lr: float, keep: Callable[[Overwritten], None] | None = None, worker: int = 0
    ) -> None:
        with self._changing():
            ids = update["ids"]
            # Most often they have just been pulled, and are still in memory.
            pulled = next((batch for batch in self._pulled if batch.has(ids)), None)
            self._bring(self._not_in_memory(ids) if pulled is None else self._may_be_on_disk(pulled))
            super().apply(update, step, lr, keep, worker)
            self._use[_STEPS] += 1
            if pulled is not None:
                self._pulled.remove(pulled)  # Its rows need no longer be kept from leaving.
            self._spill()

    def put_back(self, before: Overwritten) -> None:
        with self._changing():
            self._bring(before.ids)
        super().put_back(before)

    def read(self, ids: Ids, names: Collection[str]) -> dict[str, NDArray[Any]]:
        self._check_whole()
        positions, places = self._on_disk(ids)
        from_disk = self._columns(self._cold.read(ids[positions], places), names)
        return columns.concatenate([super().read(ids, names), from_disk])

    def write(self, columns: Columns) -> None:
        with self._changing():
            fits = self.sizes().rows + len(columns["ids"]) <= self._capacity
            if "marks" in columns or (fits and not self._cold.index.count and not self._loads_to_disk[0]):
                super().write(columns)
            else:
                self._write_through(columns)

    def export(self, start: int, stop: int, names: Collection[str]) -> dict[str, NDArray[Any]]:
        self._check_whole()
        if "marks" in names or not self._cold.index.count:
            return super().export(start, stop, names)
        in_memory = self.rows.matrix.words[self.rows.in_buckets(start, stop)]
        rows = np.concatenate([in_memory, self._cold.read(*self._cold.index.export(start, stop))])
        return cells.gather(self.spec, rows, hash_order(ids_of(rows)), names, self.step)

    def shrink(self, decay: float, min_score: float, max_idle: int | None) -> int:
        with self._changing():
            dropped = super().shrink(decay, min_score, max_idle)
            for rows in self._cold.scan():
                wanted = self._decay(rows, decay, min_score, max_idle)
                if decay != 1:
                    self._cold.add(rows[wanted])
                dropped += self._drop(rows[~wanted])
            self._cold.reclaim()
        return dropped

    def idle_lengths(self, now: int) -> Ints:
        return sum((eviction.idle_lengths(rows, now) for rows in self._cold.scan()), super().idle_lengths(now))

    def histogram(self, cutoff: eviction.Cutoff) -> Ints:
        counts = (eviction.histogram(rows, self._scoring, cutoff) for rows in self._cold.scan())
        return sum(counts, super().histogram(cutoff))

    def evict(self, cutoff: eviction.Cutoff) -> int:
        with self._changing():
            dropped = super().evict(cutoff)
            for rows in self._cold.scan():
                dropped += self._drop(rows[~eviction.at_least(rows, self._scoring, cutoff)])
            self._cold.reclaim()
        return dropped

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Ctrl-C can come between a row's leaving one place and its reaching the other. A disk's error cannot."""
        self._check_whole()
        self._unfinished[0] = 1
        try:
            yield
        except (StoreError, ConfigError):
            self._unfinished[0] = 0
            raise
        self._unfinished[0] = 0

    def _check_whole(self) -> None:
        if self._unfinished[0]:
            raise OarlockError(f"table {self.spec.name!r} was interrupted while rows moved; load a checkpoint or model")

    def _on_disk(self, ids: Ids) -> tuple[Ints, Words]:
        """Which of `ids` are there, and at what places."""
        if not self._cold.index.count or not len(ids):
            return np.empty(0, np.int64), np.empty(0, np.uint32)
        absent = np.flatnonzero(self.rows.find(ids) < 0)
        places = self._cold.index.get(ids[absent])
        found = np.flatnonzero(places)
        return absent[found], places[found]

    def _may_be_on_disk(self, batch: _Batch) -> Ids:
        return batch.on_disk if batch.as_of == self._departures[0] else self._not_in_memory(batch.ids)

    def _not_in_memory(self, ids: Ids) -> Ids:
        """The index of the rows in memory is the smaller, and so the quicker to ask."""
        return ids[self.rows.find(ids) < 0] if self._cold.index.count else ids[:0]

    def _bring(self, ids: Ids, early: Early | None = None) -> None:
        if not len(ids):
            return
        places = self._cold.index.get(ids)
        found = np.flatnonzero(places)
        if not len(found):
            return
        wanted = ids[found]
        began = time.perf_counter_ns()
        rows = self._cold.read(wanted, places[found], early)
        self._use[_WAITED] += time.perf_counter_ns() - began
        self._use[_READ] += len(wanted)
        self.rows.copy_in(rows)
        self._cold.remove(wanted)

    def _spill(self) -> None:
        """If memory is over its bound, move the rows that are least likely to be needed."""
        if self.rows.count <= self._capacity:
            return
        self._cold.reclaim()
        leaving = self._choose_leaving()
        size = self._cold.segment_rows
        if len(leaving) > size and self.rows.count - len(leaving) // size * size <= self._capacity:
            leaving = leaving[: len(leaving) // size * size]
        wanted = np.ones(self.rows.count, np.bool_)
        at_once = max(_MOST_BYTES_AT_ONCE // (4 * self._width * size), 1) * size
        try:
            for start in range(0, len(leaving), at_once):
                self._cold.add(self.rows.words, leaving[start : start + at_once])
                wanted[leaving[start : start + at_once]] = False
        finally:
            self._keep(wanted)

    def _choose_leaving(self) -> Ints:
        """The rows with the worst ranks, less those of the batches at hand if there is room. It counts a departure."""
        # A little more than the share, so that there are rows enough for whole segments.
        staying = ranking.best(self.rows.words, int(self._capacity * (1 - 1.25 * _SPILLED_SHARE)), self.step)
        at_hand = [*self._pulled, *self._expected.values()]
        needed = self.rows.find(np.concatenate([np.empty(0, np.uint64), *(batch.ids for batch in at_hand)]))
        with_needed = staying.copy()
        with_needed[needed[needed >= 0]] = True
        self._departures[0] += 1
        if np.count_nonzero(with_needed) > self._capacity * (1 - _SPILLED_SHARE / 2):
            return np.flatnonzero(~staying)
        for batch in at_hand:  # What was known of them still holds.
            if batch.as_of == self._departures[0] - 1:
                batch.as_of = int(self._departures[0])
        return np.flatnonzero(~with_needed)

    def _write_through(self, given: Columns) -> None:
        """Rows that are not in memory go straight to disk. In a checkpoint's order they would pile up in the index."""
        in_memory = self.rows.find(given["ids"]) >= 0
        super().write(columns.take(given, np.flatnonzero(in_memory)))
        others = columns.take(given, np.flatnonzero(~in_memory))
        ids, numbers, _ = distinct(frozen(others["ids"]))
        rows = np.zeros((len(ids), self._width), np.uint32)
        rows[:, SEEN] = self.step
        rows.view(np.float32)[:, SHOWS] = 1
        positions, places = self._on_disk(ids)
        rows[positions] = self._cold.read(ids[positions], places)
        cells.scatter(self.spec, rows, numbers, others)
        self._departures[0] += 1
        self._cold.add(rows)
        self.waiting.remove(ids)
        self._cold.reclaim()

    def _drop(self, rows: Words) -> int:
        self._cold.remove(ids_of(rows))
        return len(rows)

    def _columns(self, rows: Words, names: Collection[str]) -> dict[str, NDArray[Any]]:
        return cells.gather(self.spec, rows, np.arange(len(rows)), names, self.step)


def _sample(ids: Ids) -> bytes:
    """Enough of a batch's ids to tell it from others, nearly always."""
    return ids[:: len(ids) // 16 + 1].tobytes()
