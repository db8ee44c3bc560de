"""Which new ids get a row, and the counts of those that wait for one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.jit import helper, jit
from oarlock.table import options
from oarlock.table.hashing import GOLDEN, HALF, Ids, Ints, Words, frozen, hash_order, mix, scale
from oarlock.table.memory import Memory
from oarlock.table.spec import TableSpec

# An entry is 12 bytes. Growing to the lower load from the higher keeps an id's cost under 22 bytes.
_LOW_LOAD = 0.56
_HIGH_LOAD = 0.8
_LEAST_SIZE = 64


class Waiting:
    """Occurrences of the ids that have no row yet, by open addressing.

    A mark is twice the id's count, plus one if it has occurred since the last sweep. Zero is a free entry.
    """

    def __init__(self, memory: Memory) -> None:
        self._ids = memory.array(_LEAST_SIZE, np.uint64)
        self._marks = memory.array(_LEAST_SIZE, np.uint32)
        self._count = memory.counters(1)

    @property
    def count(self) -> int:
        return int(self._count[0])

    def add(self, ids: Ids, counts: Ints, limit: int) -> Ints:
        """Count occurrences, up to `limit`, and return how many each id had before."""
        self.reserve(self.count + len(ids))
        before, new = _add(self._ids.values, self._marks.values, ids, counts, limit)
        self._count[0] += new
        return before

    def read(self, ids: Ids) -> tuple[Ids, Words]:
        """Those of `ids` that wait, and their marks."""
        marks = _read(self._ids.values, self._marks.values, frozen(ids))
        return ids[marks != 0], marks[marks != 0]

    def remove(self, ids: Ids) -> None:
        self._count[0] -= _remove(self._ids.values, self._marks.values, frozen(ids))

    def sweep(self) -> None:
        """Forget the ids that have not occurred since the last sweep."""
        marks = self._marks.values
        marks[marks & 1 == 0] = 0
        marks &= ~np.uint32(1)
        self._count[0] = np.count_nonzero(marks)
        self._rebuild(self.count)

    def reserve(self, count: int) -> None:
        if count > _HIGH_LOAD * len(self._ids.values):
            self._rebuild(count)

    def export(self, start: int, stop: int) -> tuple[Ids, Words]:
        """The ids in these hash buckets, in hash order, and their marks."""
        ids = self._ids.values
        marks = self._marks.values
        size = len(ids)
        first = start * size >> 32
        last = (stop - 1) * size >> 32
        while marks[(last + 1) % size] and last + 1 - first < size:
            last += 1
        slots = np.arange(first, last + 1) % size
        buckets = mix(ids[slots]) >> HALF
        slots = slots[(marks[slots] != 0) & (buckets >= start) & (buckets < stop)]
        slots = slots[hash_order(ids[slots])]
        return ids[slots], marks[slots]

    def restore(self, ids: Ids, marks: Words) -> None:
        self.reserve(self.count + len(ids))
        self._count[0] += _copy(frozen(ids), frozen(marks), self._ids.values, self._marks.values)

    def clear(self) -> None:
        with self._ids.replacing(_LEAST_SIZE), self._marks.replacing(_LEAST_SIZE):
            self._count[0] = 0

    def _rebuild(self, count: int) -> None:
        size = max(int(count / _LOW_LOAD), _LEAST_SIZE)
        with self._ids.replacing(size) as ids, self._marks.replacing(size) as marks:
            _copy(frozen(self._ids.values), frozen(self._marks.values), ids, marks)


def admit(spec: TableSpec, waiting: Waiting, ids: Ids, counts: Ints, step: int) -> NDArray[np.bool_]:
    """Count this step's occurrences of ids that have no row, and say which have earned one."""
    chances = counts
    if threshold := spec.entry(options.CountFilterEntry):
        before = waiting.add(ids, counts, max(threshold.n, 1))
        chances = np.clip(before + counts - threshold.n + 1, 0, counts)  # Occurrences from the nth on.
    admitted = chances > 0
    if lottery := spec.entry(options.ProbabilityEntry):
        draws = (mix(mix(ids ^ salt(spec, step))) >> np.uint64(11)) * 2.0**-53
        admitted &= draws >= (1 - lottery.p) ** chances
    if threshold:
        waiting.remove(ids[admitted])
    return admitted


def salt(spec: TableSpec, step: int) -> Ids:
    """One number that gives each table and step draws of their own."""
    return mix(np.array([step + 1], np.uint64) * GOLDEN ^ ~np.uint64(spec.key))  # type: ignore[no-any-return]


@helper
def _next(slot: int, size: int) -> int:
    return slot + 1 if slot + 1 < size else 0


@helper
def _probe(keys: Ids, marks: Words, wanted: Any) -> Any:
    slot = scale(mix(wanted) >> HALF, len(keys))
    while marks[slot] != 0 and keys[slot] != wanted:
        slot = _next(slot, len(keys))
    return slot


@jit
def _add(keys: Ids, marks: Words, ids: Ids, counts: Ints, limit: int) -> tuple[Ints, int]:
    before = np.empty(len(ids), np.int64)
    new = 0
    for i in range(len(ids)):
        slot = _probe(keys, marks, ids[i])
        new += marks[slot] == 0
        before[i] = np.int64(marks[slot]) >> 1
        keys[slot] = ids[i]
        marks[slot] = 2 * min(before[i] + counts[i], limit) + 1
    return before, new


@jit
def _read(keys: Ids, marks: Words, ids: Ids) -> Words:
    found = np.empty(len(ids), np.uint32)
    for i in range(len(ids)):
        found[i] = marks[_probe(keys, marks, ids[i])]
    return found


@jit
def _remove(keys: Ids, marks: Words, ids: Ids) -> int:
    removed = 0
    for wanted in ids:
        slot = _probe(keys, marks, wanted)
        if marks[slot] == 0:
            continue
        marks[slot] = 0
        removed += 1
        # The entries that probed past this one are placed anew, so that no tombstone is needed.
        slot = _next(slot, len(keys))
        while marks[slot] != 0:
            key = keys[slot]
            mark = marks[slot]
            marks[slot] = 0
            home = _probe(keys, marks, key)
            keys[home] = key
            marks[home] = mark
            slot = _next(slot, len(keys))
    return removed


@jit
def _copy(ids: Ids, given: Words, keys: Ids, marks: Words) -> int:
    new = 0
    for i in range(len(ids)):
        if given[i] != 0:
            slot = _probe(keys, marks, ids[i])
            new += marks[slot] == 0
            keys[slot] = ids[i]
            marks[slot] = given[i]
    return new
