"""Which new ids get a row, and the counts of those that wait for one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.jit import helper, jit
from oarlock.table import memory, options
from oarlock.table.hashing import GOLDEN, HALF, Ids, Ints, Words, frozen, hash_order, mix, scale
from oarlock.table.spec import TableSpec

# An entry is 12 bytes. Growing to the lower load from the higher keeps an id's cost under 22 bytes.
_LOW_LOAD, _HIGH_LOAD = 0.56, 0.8


class Waiting:
    """Occurrences of the ids that have no row yet, by open addressing.

    A mark is twice the id's count, plus one if it has occurred since the last sweep. Zero is a free entry.
    """

    def __init__(self) -> None:
        self._ids: Ids = memory.zeros(64, np.uint64)
        self._marks: Words = memory.zeros(64, np.uint32)
        self.count = 0

    def add(self, ids: Ids, counts: Ints, limit: int) -> Ints:
        """Count occurrences, up to `limit`, and return how many each id had before."""
        self.reserve(self.count + len(ids))
        before, new = _add(self._ids, self._marks, ids, counts, limit)
        self.count += new
        return before

    def remove(self, ids: Ids) -> None:
        self.count -= _remove(self._ids, self._marks, frozen(ids))

    def sweep(self) -> None:
        """Forget the ids that have not occurred since the last sweep."""
        self._marks[self._marks & 1 == 0] = 0
        self._marks &= ~np.uint32(1)
        self.count = int(np.count_nonzero(self._marks))
        self._rebuild(self.count)

    def reserve(self, count: int) -> None:
        if count > _HIGH_LOAD * len(self._ids):
            self._rebuild(count)

    def export(self, start: int, stop: int) -> tuple[Ids, Words]:
        """The ids in these hash buckets, in hash order, and their marks."""
        size = len(self._ids)
        first, last = start * size >> 32, (stop - 1) * size >> 32
        while self._marks[(last + 1) % size] and last + 1 - first < size:
            last += 1
        slots = np.arange(first, last + 1) % size
        buckets = mix(self._ids[slots]) >> HALF
        slots = slots[(self._marks[slots] != 0) & (buckets >= start) & (buckets < stop)]
        slots = slots[hash_order(self._ids[slots])]
        return self._ids[slots], self._marks[slots]

    def restore(self, ids: Ids, marks: Words) -> None:
        self.reserve(self.count + len(ids))
        self.count += _copy(frozen(ids), frozen(marks), self._ids, self._marks)

    def _rebuild(self, count: int) -> None:
        size = max(int(count / _LOW_LOAD), 64)
        ids, marks = memory.zeros(size, np.uint64), memory.zeros(size, np.uint32)
        _copy(frozen(self._ids), frozen(self._marks), ids, marks)
        self._ids, self._marks = ids, marks


def admit(spec: TableSpec, waiting: Waiting, ids: Ids, counts: Ints, step: int) -> NDArray[np.bool_]:
    """Count this step's occurrences of ids that have no row, and say which have earned one."""
    chances = counts
    if threshold := spec.entry(options.CountFilterEntry):
        before = waiting.add(ids, counts, max(threshold.n, 1))
        chances = np.clip(before + counts - threshold.n + 1, 0, counts)  # Occurrences from the nth on.
    admitted = chances > 0
    if lottery := spec.entry(options.ProbabilityEntry):
        salt = mix(np.array([step + 1], np.uint64) * GOLDEN ^ ~np.uint64(spec.key))
        draws = (mix(mix(ids ^ salt)) >> np.uint64(11)) * 2.0**-53
        admitted &= draws >= (1 - lottery.p) ** chances
    if threshold:
        waiting.remove(ids[admitted])
    return admitted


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
        keys[slot], marks[slot] = ids[i], 2 * min(before[i] + counts[i], limit) + 1
    return before, new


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
            key, mark = keys[slot], marks[slot]
            marks[slot] = 0
            home = _probe(keys, marks, key)
            keys[home], marks[home] = key, mark
            slot = _next(slot, len(keys))
    return removed


@jit
def _copy(ids: Ids, given: Words, keys: Ids, marks: Words) -> int:
    new = 0
    for i in range(len(ids)):
        if given[i] != 0:
            slot = _probe(keys, marks, ids[i])
            new += marks[slot] == 0
            keys[slot], marks[slot] = ids[i], given[i]
    return new
