"""A hash table from any uint64 to a row of floats.

Rows lie packed in order of arrival. The index is open addressing with linear probing: an entry is the
top half of the id's hash over the row's number plus one, so zero marks a free entry and no id is
special. Entries lie in nearly the order of their hashes, so that growing the index and saving a table
are both sequential walks.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.errors import ConfigError
from oarlock.kernels.jit import helper, jit
from oarlock.table import memory
from oarlock.table.hashing import GOLDEN, HALF, LOW, Floats, Ids, Ints, Words, frozen, mix, prefetch, scale

# A row's cells: the id in two, then these, then its weights, then its optimizer's state.
SHOWS, CLICKS, SEEN, WEIGHT = 2, 3, 4, 5
MAX_ROWS = 3_000_000_000
_MAX_LOAD = 0.7
AHEAD = 12


class Rows:
    """Not thread-safe. A row's number holds until `keep` is called."""

    def __init__(self, dim: int, state_width: int, key: int, init_range: float) -> None:
        self.matrix = memory.Matrix(WEIGHT + dim + state_width)
        self._first = (dim, np.uint64(key), np.float32(init_range))
        self._index: Ids = memory.zeros(1024, np.uint64)
        self.count = 0

    def find(self, ids: Ids) -> Ints:
        """Each id's row, or -1."""
        return _find(self._index, self.matrix.words, frozen(ids))

    def insert(self, ids: Ids, rows: Ints) -> None:
        """Give a row with its first value to each id whose entry of `rows` is -1, and note it there."""
        if missing := int(np.count_nonzero(rows == -1)):
            self.reserve(self.count + missing)
            self.count = _insert(
                self._index, self.matrix.words, self.matrix.floats, self.count, frozen(ids), rows, *self._first
            )

    def reserve(self, count: int) -> None:
        """Call before inserting ids in hash order: they would pile up in one corner of a small index."""
        if count > MAX_ROWS:
            raise ConfigError(f"a shard holds at most {MAX_ROWS:,} rows; use more servers")
        self.matrix.reserve(count)
        if count > _MAX_LOAD * len(self._index):
            larger = memory.zeros(1 << int(count / _MAX_LOAD).bit_length(), np.uint64)
            _rehash(self._index, larger)
            self._index = larger

    def weights(self, ids: Ids, rows: Ints, *, first_values: bool) -> Floats:
        """The rows' weights. A missing row reads as its first value, or else as zeros."""
        result = np.empty((len(ids), self._first[0]), np.float32)
        _gather(self.matrix.floats, frozen(ids), rows, result, *self._first[1:], first_values)
        return result

    def in_buckets(self, start: int, stop: int) -> Ints:
        """The rows whose hashes' top halves are in `range(start, stop)`, in nearly the order of those."""
        return _walk(self._index, start, stop)

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        """Drop the other rows and close the gaps, so that new rows take their place."""
        self._index.fill(0)
        self.count = _compact(self._index, self.matrix.words, wanted)


@helper
def id_at(words: Words, row: Any) -> Any:
    return np.uint64(words[row, 0]) | (np.uint64(words[row, 1]) << HALF)


@helper
def prefetch_row(cells: NDArray[Any], rows: Ints, i: int) -> None:
    """Start loading the row that a loop over `rows` will reach soon."""
    if i + AHEAD < len(rows):
        start = rows[i + AHEAD] * cells.shape[1]
        prefetch(cells, start)
        prefetch(cells, start + min(16, cells.shape[1] - 1))
        prefetch(cells, start + min(32, cells.shape[1] - 1))


@helper
def _probe(index: Ids, words: Words, wanted: Any) -> Any:
    """The entry that holds `wanted`, or the free one where it belongs."""
    tag = mix(wanted) >> HALF
    slot = scale(tag, len(index))
    while index[slot] != 0 and (index[slot] >> HALF != tag or id_at(words, np.int64(index[slot] & LOW) - 1) != wanted):
        slot = (slot + 1) & (len(index) - 1)
    return slot


@helper
def _place(index: Ids, entry: Any) -> None:
    slot = scale(entry >> HALF, len(index))
    while index[slot] != 0:
        slot = (slot + 1) & (len(index) - 1)
    index[slot] = entry


@helper
def _first_value(target: Floats, row: int, start: int, dim: int, seed: Any, reach: Any) -> None:
    """Uniform in (-reach, reach): element j takes the top 24 bits of the SplitMix64 stream's output j."""
    for j in range(dim):
        bits = np.int32(mix(seed + np.uint64(j + 1) * GOLDEN) >> np.uint64(40))
        target[row, start + j] = np.float32(2 * bits - (2**24 - 1)) * np.float32(2.0**-24) * reach


@jit
def _find(index: Ids, words: Words, ids: Ids) -> Ints:
    # Two passes, each with one cache miss for an id, so that both can be prefetched: first the entry
    # with the right tag, then the row that proves it.
    rows = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            prefetch(index, scale(mix(ids[i + AHEAD]) >> HALF, len(index)))
        tag = mix(ids[i]) >> HALF
        slot = scale(tag, len(index))
        while index[slot] != 0 and index[slot] >> HALF != tag:
            slot = (slot + 1) & (len(index) - 1)
        rows[i] = np.int64(index[slot] & LOW) - 1
    for i in range(len(ids)):
        prefetch_row(words, rows, i)
        if rows[i] >= 0 and id_at(words, rows[i]) != ids[i]:
            rows[i] = np.int64(index[_probe(index, words, ids[i])] & LOW) - 1
    return rows


@jit
def _insert(
    index: Ids, words: Words, floats: Floats, count: int, ids: Ids, rows: Ints, dim: int, key: Any, reach: Any
) -> int:
    for i in range(len(ids)):
        if rows[i] != -1:
            continue
        slot = _probe(index, words, ids[i])
        if index[slot] == 0:
            index[slot] = (mix(ids[i]) & ~LOW) | np.uint64(count + 1)
            for j in range(words.shape[1]):
                words[count, j] = 0
            words[count, 0], words[count, 1] = ids[i] & LOW, ids[i] >> HALF
            _first_value(floats, count, WEIGHT, dim, mix(ids[i] ^ key), reach)
            count += 1
        rows[i] = np.int64(index[slot] & LOW) - 1
    return count


@jit
def _gather(floats: Floats, ids: Ids, rows: Ints, result: Floats, key: Any, reach: Any, first_values: bool) -> None:
    dim = result.shape[1]
    for i in range(len(rows)):
        prefetch_row(floats, rows, i)
        if rows[i] >= 0:
            source = floats[np.uint64(rows[i]), WEIGHT:]
            for j in range(dim):
                result[i, j] = source[j]
        elif first_values:
            _first_value(result, i, 0, dim, mix(ids[i] ^ key), reach)
        else:
            for j in range(dim):
                result[i, j] = 0


@jit
def _rehash(old: Ids, new: Ids) -> None:
    for entry in old:
        if entry != 0:
            _place(new, entry)


@jit
def _walk(index: Ids, start: int, stop: int) -> Ints:
    first, last = scale(start, len(index)), scale(stop - 1, len(index))
    # Probing carries entries past their own slot, as far as the next free one.
    while index[(last + 1) & (len(index) - 1)] != 0 and last + 1 - first < len(index):
        last += 1
    rows = np.empty(last + 1 - first, np.int64)
    found = 0
    for slot in range(first, last + 1):
        entry = index[slot & (len(index) - 1)]
        if entry != 0 and start <= np.int64(entry >> HALF) < stop:
            rows[found] = np.int64(entry & LOW) - 1
            found += 1
    return rows[:found]


@jit
def _compact(index: Ids, words: Words, wanted: NDArray[np.bool_]) -> int:
    count = 0
    for row in range(len(wanted)):
        if row + AHEAD < len(wanted):
            prefetch(index, scale(mix(id_at(words, row + AHEAD)) >> HALF, len(index)))
        if wanted[row]:
            for j in range(words.shape[1]):
                words[count, j] = words[row, j]
            count += 1
            _place(index, (mix(id_at(words, count - 1)) & ~LOW) | np.uint64(count))
    return count
