"""A hash table from any uint64 to a 32-bit number, by open addressing. Zero marks a free entry."""

from typing import Any

import numpy as np

from oarlock.kernels.jit import helper, jit
from oarlock.kernels.runs import borrowed
from oarlock.table.hashing import HALF, Ids, Words, frozen, hash_order, mix, prefetch, scale
from oarlock.table.memory import Memory

# An entry is 12 bytes. Growing to the lower load from the higher keeps an id's cost under 22 bytes.
_LOW_LOAD = 0.56
_HIGH_LOAD = 0.8
_LEAST_SIZE = 64
_ENTRIES_AT_ONCE = 1 << 19
_AHEAD = 16


class IdMap:
    """Entries lie in nearly the order of their hashes, so growing and exporting are sequential walks.

    Args:
        frugal: Free the old entries as they are copied, so that growing never holds them twice.
            An interruption then loses some.
    """

    def __init__(self, memory: Memory, *, frugal: bool = False) -> None:
        self._ids = memory.array(_LEAST_SIZE, np.uint64)
        self._numbers = memory.array(_LEAST_SIZE, np.uint32)
        self._count = memory.counters(1)
        self._frugal = frugal

    @property
    def count(self) -> int:
        return int(self._count[0])

    @property
    def room(self) -> int:
        """How many ids it can hold before it grows."""
        return int(_HIGH_LOAD * len(self._ids.values))

    def get(self, ids: Ids) -> Words:
        """Each id's number, or zero."""
        return _get(self._ids.values, self._numbers.values, frozen(ids))

    def put(self, ids: Ids, numbers: Words) -> Words:
        """Returns the numbers that these replace."""
        self.reserve(self.count + len(ids))
        replaced = _put(self._ids.values, self._numbers.values, frozen(ids), frozen(numbers))
        self._count[0] += np.count_nonzero(numbers) - len(replaced)
        return replaced

    def remove(self, ids: Ids) -> Words:
        """Returns the numbers of those that were here."""
        removed = _remove(self._ids.values, self._numbers.values, frozen(ids))
        self._count[0] -= len(removed)
        return removed

    def reserve(self, count: int) -> None:
        """Call before putting ids in hash order: they would pile up in one corner of a small table."""
        if count > self.room:
            self._rebuild(count)

    def export(self, start: int, stop: int) -> tuple[Ids, Words]:
        """The ids in these hash buckets, in hash order, and their numbers."""
        ids = self._ids.values
        numbers = self._numbers.values
        size = len(ids)
        first = start * size >> 32
        last = (stop - 1) * size >> 32
        while numbers[(last + 1) % size] and last + 1 - first < size:
            last += 1
        slots = np.arange(first, last + 1) % size
        buckets = mix(ids[slots]) >> HALF
        slots = slots[(numbers[slots] != 0) & (buckets >= start) & (buckets < stop)]
        slots = slots[hash_order(ids[slots])]
        return ids[slots], numbers[slots]

    def clear(self) -> None:
        with self._ids.replacing(_LEAST_SIZE), self._numbers.replacing(_LEAST_SIZE):
            self._count[0] = 0

    def _rebuild(self, count: int) -> None:
        size = max(int(count / _LOW_LOAD), _LEAST_SIZE)
        with self._ids.replacing(size) as ids, self._numbers.replacing(size) as numbers:
            for start in range(0, len(self._ids.values), _ENTRIES_AT_ONCE):
                part = slice(start, start + _ENTRIES_AT_ONCE)
                _put(ids, numbers, frozen(self._ids.values[part]), frozen(self._numbers.values[part]))
                if self._frugal:
                    self._ids.discard(part)
                    self._numbers.discard(part)


@helper
def _next(slot: int, size: int) -> int:
    return slot + 1 if slot + 1 < size else 0


@helper
def _probe(keys: Ids, numbers: Words, wanted: Any) -> Any:
    """The entry that holds `wanted`, or the free one where it belongs."""
    slot = scale(mix(wanted) >> HALF, len(keys))
    while numbers[np.uint64(slot)] != 0 and keys[np.uint64(slot)] != wanted:
        slot = _next(slot, len(keys))
    return slot


@helper
def _prefetch_later(keys: Ids, numbers: Words, ids: Ids, i: int) -> None:
    slot = scale(mix(ids[np.uint64(min(i + _AHEAD, len(ids) - 1))]) >> HALF, len(keys))
    prefetch(keys, slot)
    prefetch(keys, slot + 7)  # Probing often runs on into the next cache line.
    prefetch(numbers, slot)


@jit
def _get(keys: Ids, numbers: Words, ids: Ids) -> Words:
    keys = borrowed(keys)
    numbers = borrowed(numbers)
    ids = borrowed(ids)
    found = np.empty(len(ids), np.uint32)
    for i in range(len(ids)):
        _prefetch_later(keys, numbers, ids, i)
        found[i] = numbers[_probe(keys, numbers, ids[i])]
    return found


@jit
def _put(keys: Ids, numbers: Words, ids: Ids, given: Words) -> Words:
    """Skips the ids whose number is zero."""
    keys = borrowed(keys)
    numbers = borrowed(numbers)
    ids = borrowed(ids)
    replaced = np.empty(len(ids), np.uint32)
    count = 0
    for i in range(len(ids)):
        _prefetch_later(keys, numbers, ids, i)
        if given[i] != 0:
            slot = _probe(keys, numbers, ids[i])
            replaced[count] = numbers[slot]
            count += numbers[slot] != 0
            keys[slot] = ids[i]
            numbers[slot] = given[i]
    return replaced[:count]


@helper
def _distance(start: int, end: int, size: int) -> int:
    return end - start + size * (end < start)


@jit
def _remove(keys: Ids, numbers: Words, ids: Ids) -> Words:
    keys = borrowed(keys)
    numbers = borrowed(numbers)
    ids = borrowed(ids)
    size = len(keys)
    removed = np.empty(len(ids), np.uint32)
    count = 0
    for i in range(len(ids)):
        _prefetch_later(keys, numbers, ids, i)
        gap = _probe(keys, numbers, ids[i])
        if numbers[gap] == 0:
            continue
        removed[count] = numbers[gap]
        count += 1
        # The entries that have probed past the gap move back, so that no tombstone is needed.
        slot = _next(gap, size)
        while numbers[slot] != 0:
            home = scale(mix(keys[slot]) >> HALF, size)
            if _distance(home, slot, size) >= _distance(gap, slot, size):
                keys[gap] = keys[slot]
                numbers[gap] = numbers[slot]
                gap = slot
            slot = _next(slot, size)
        numbers[gap] = 0
    return removed[:count]
