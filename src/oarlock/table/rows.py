"""A hash table from any uint64 to a row of 32-bit cells.

Rows lie packed, new ones last. The index is open addressing with linear probing: an entry is the
top half of the id's hash over the row's number plus one, so zero marks a free entry and no id is
special. Entries lie in nearly the order of their hashes, so that growing the index and saving a table
are both sequential walks.
"""

import collections
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from oarlock.errors import ConfigError
from oarlock.kernels.jit import helper, intrinsic, jit
from oarlock.kernels.runs import borrowed, copy, splat
from oarlock.table import precision
from oarlock.table.cells import (
    AHEAD,
    UNWANTED,
    WEIGHT,
    first_value,
    id_at,
    ids_of,
    prefetch_cells,
    prefetch_row,
    row_cells,
)
from oarlock.table.hashing import HALF, LOW, ONE, Ids, Ints, Words, frozen, mix, prefetch, scale
from oarlock.table.memory import Memory, PrivateMemory
from oarlock.table.spec import TableSpec

MAX_ROWS = 3_000_000_000
_MAX_LOAD = 0.7
# How many entries of the index one vector comparison covers.
_GROUP = 8
# In the async modes, a step's push comes after the next step's pull.
_RECALLED = 2
_LEAST_INDEX = 1024


class Rows:
    """Not thread-safe. A row's number holds until `keep` or `clear` is called."""

    def __init__(self, spec: TableSpec, memory: Memory) -> None:
        self.matrix = memory.matrix(row_cells(spec))
        self._index = memory.array(_LEAST_INDEX, np.uint64)
        self._count = memory.counters(1)
        self.row_bytes = 4 * row_cells(spec)
        self._seeding = (spec.dim, precision.KINDS[spec.dtype], np.uint64(spec.key), np.float32(spec.init_range))
        # In shared memory another process may renumber the rows, so none are remembered.
        recalled = _RECALLED if isinstance(memory, PrivateMemory) else 0
        self._pulled: collections.deque[tuple[bytes, Ints]] = collections.deque(maxlen=recalled)

    @property
    def count(self) -> int:
        return int(self._count[0])

    @property
    def words(self) -> Words:
        return self.matrix.words[: self.count]

    def find(self, ids: Ids) -> Ints:
        """Each id's row, or -1."""
        return self._find(ids, UNWANTED, UNWANTED, first_values=False)

    def pull(self, ids: Ids, weights: Words, states: Words, *, first_values: bool) -> Ints:
        """Copy the cells of each id's weights, and as much of its state as `states` is wide. Return its row, or -1.

        An id without a row reads as its first value, or else as zeros, and its state is left as it was.
        """
        rows = self._find(ids, weights, states, first_values=first_values)
        if self._pulled.maxlen:
            self._pulled.append((ids.tobytes(), rows))
        return rows

    def copy_in(self, cells: Words) -> None:
        """Write whole rows, each in place of any with its id."""
        rows = np.full(len(cells), -1)
        self.insert(ids_of(cells), rows, first_values=False)
        self.matrix.words[rows] = cells

    def recall(self, ids: Ids) -> Ints:
        """Like `find`, and quick for the ids of a recent `pull`. But an id that got its row since may still be -1."""
        wanted = ids.tobytes() if self._pulled else None
        for k, (pulled, rows) in enumerate(self._pulled):
            if pulled == wanted:
                del self._pulled[k]
                return rows
        return self.find(ids)

    def insert(self, ids: Ids, rows: Ints, *, first_values: bool = True) -> None:
        """Give a row with its first value to each id whose entry of `rows` is -1, and note it there."""
        while True:
            index = self._index.values
            room = min(len(self.matrix.words), int(_MAX_LOAD * len(index)), MAX_ROWS)
            count = _insert(index, self.matrix.words, self.count, room, frozen(ids), rows, self._seeding, first_values)
            if count <= room:
                self._count[0] = count
                return
            self.reserve(count)

    def reserve(self, count: int) -> None:
        """Call before inserting ids in hash order: they would pile up in one corner of a small index."""
        if count > MAX_ROWS:
            raise ConfigError(f"a shard holds at most {MAX_ROWS:,} rows; use more servers")
        self.matrix.reserve(count)
        if size := self.index_growth(count):
            with self._index.replacing(size // 8) as larger:
                _rehash(self._index.values, larger)

    def index_growth(self, count: int) -> int:
        """The bytes of the new index that this many rows need, or 0 if the present one will do."""
        return 8 << int(count / _MAX_LOAD).bit_length() if count > _MAX_LOAD * len(self._index.values) else 0

    def in_buckets(self, start: int, stop: int) -> Ints:
        """The rows whose hashes' top halves are in `range(start, stop)`, in the order of their hashes."""
        return _walk(self._index.values, self.matrix.words, start, stop)

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        """Drop the other rows, and fill their gaps with the last ones. Rows that stay in place cost nothing."""
        self._pulled.clear()
        dropped = np.flatnonzero(~wanted)
        count = len(wanted) - len(dropped)
        _drop(self._index.values, self.matrix.words, self._count, dropped, count + np.flatnonzero(wanted[count:]))

    def clear(self) -> None:
        self._pulled.clear()
        with self._index.replacing(_LEAST_INDEX):
            self._count[0] = 0
        self.matrix.clear()

    def _find(self, ids: Ids, weights: Words, states: Words, *, first_values: bool) -> Ints:
        return _find(self._index.values, self.matrix.words, frozen(ids), weights, states, self._seeding, first_values)


@intrinsic
def _passed(_: Any, index: Any, slot: Any, tag: Any) -> Any:
    """How many of the `_GROUP` entries from `slot` on come before one that is free or has this tag."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(64), _GROUP)
        data = context.make_array(index)(context, builder, args[0]).data
        entries = builder.load(builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer()), align=8)
        tags = splat(builder, args[2], _GROUP)
        same = builder.icmp_unsigned("==", builder.lshr(entries, vector([32] * _GROUP)), tags)
        stops = builder.or_(same, builder.icmp_unsigned("==", entries, vector(None)))
        return builder.zext(builder.cttz(builder.bitcast(stops, ir.IntType(_GROUP)), cgutils.false_bit), args[1].type)

    return types.int64(index, types.int64, types.uint64), build


@helper
def _prefetch_home(index: Ids, wanted: Any) -> None:
    slot = scale(mix(wanted) >> HALF, len(index))
    prefetch(index, slot)
    prefetch(index, slot + _GROUP - 1)


@helper
def _seek(index: Ids, slot: Any, tag: Any) -> Any:
    """The first entry from `slot` on that is free or has this tag. Comparing a group at once spares wrong guesses."""
    while slot + _GROUP <= len(index):
        passed = _passed(index, slot, tag)
        if passed < _GROUP:
            return np.uint64(slot + passed)
        slot += _GROUP
    while index[slot & (len(index) - 1)] != 0 and index[slot & (len(index) - 1)] >> HALF != tag:
        slot += 1
    return np.uint64(slot & (len(index) - 1))


@helper
def _probe(index: Ids, words: Words, wanted: Any) -> Any:
    """The entry that holds `wanted`, or the free one where it belongs."""
    tag = mix(wanted) >> HALF
    slot = _seek(index, scale(tag, len(index)), tag)
    while index[slot] != 0 and id_at(words, np.int64(index[slot] & LOW) - 1) != wanted:
        slot = _seek(index, np.int64(slot) + 1, tag)
    return slot


@helper
def _without_row(rows: Ints) -> Ints:
    """Where `rows` is -1, found without a branch."""
    places = np.empty(len(rows), np.int64)
    count = 0
    for i in range(len(rows)):
        places[np.uint64(count)] = i
        count += rows[i] == -1
    return places[:count]


@helper
def _place(index: Ids, entry: Any) -> None:
    slot = scale(entry >> HALF, len(index))
    while index[slot] != 0:
        slot = (slot + 1) & (len(index) - 1)
    index[slot] = entry


@jit
def _find(index: Ids, words: Words, ids: Ids, weights: Words, states: Words, seeding: Any, first_values: bool) -> Ints:
    """Each id's row. Unless `weights` and `states` are empty, they are filled too."""
    index = borrowed(index)
    words = borrowed(words)
    weights = borrowed(weights)
    dim = weights.shape[1]
    # Two passes, each with one cache miss for an id, so that both can be prefetched: first the entry
    # with the right tag, then the row that proves it.
    rows = np.empty(len(ids), np.int64)
    found = np.empty(len(ids), np.uint64)
    count = 0
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            _prefetch_home(index, ids[i + AHEAD])
        tag = mix(ids[i]) >> HALF
        rows[i] = np.int64(index[_seek(index, scale(tag, len(index)), tag)] & LOW) - 1
        found[np.uint64(count)] = i
        count += rows[i] >= 0
    for k in range(count):
        if k + AHEAD < count:
            prefetch_cells(words, rows[found[k + AHEAD]])
        i = found[k]
        if id_at(words, np.uint64(rows[i])) != ids[i]:
            rows[i] = np.int64(index[_probe(index, words, ids[i])] & LOW) - 1
        if rows[i] >= 0:
            start = rows[i] * words.shape[1] + WEIGHT
            place = np.int64(i)
            copy(weights, place * dim, words, start, dim)
            copy(states, place * states.shape[1], words, start + dim, states.shape[1])
    for i in _without_row(rows) if dim else rows[:0]:
        if first_values:
            first_value(weights, i, 0, ids[i], seeding)
        else:
            for j in range(dim):
                weights[np.uint64(i), j] = 0
    return rows


@jit
def _insert(
    index: Ids, words: Words, count: int, room: int, ids: Ids, rows: Ints, seeding: Any, first_values: bool
) -> int:
    """Return the new count of rows. If that may be over `room`, do nothing."""
    index = borrowed(index)
    words = borrowed(words)
    missing = _without_row(rows)
    if count + len(missing) > room:
        return count + len(missing)
    for k in range(len(missing)):
        if k + AHEAD < len(missing):
            _prefetch_home(index, ids[missing[k + AHEAD]])
        i = missing[k]
        slot = _probe(index, words, ids[i])
        if index[slot] == 0:
            index[slot] = (mix(ids[i]) & ~LOW) | np.uint64(count + 1)
            for j in range(words.shape[1]):
                words[np.uint64(count), j] = 0
            words[count, 0] = ids[i] & LOW
            words[count, 1] = ids[i] >> HALF
            if first_values:
                first_value(words, count, WEIGHT, ids[i], seeding)
            count += 1
        rows[i] = np.int64(index[slot] & LOW) - 1
    return count


@jit
def _rehash(old: Ids, new: Ids) -> None:
    for entry in old:
        if entry != 0:
            _place(new, entry)


@jit
def _walk(index: Ids, words: Words, start: int, stop: int) -> Ints:
    first = scale(start, len(index))
    last = scale(stop - 1, len(index))
    # Probing carries entries past their own slot, as far as the next free one.
    while index[(last + 1) & (len(index) - 1)] != 0 and last + 1 - first < len(index):
        last += 1
    entries = np.empty(last + 1 - first, np.uint64)
    found = 0
    for slot in range(first, last + 1):
        entry = index[np.uint64(slot & (len(index) - 1))]
        entries[np.uint64(found)] = entry
        found += (entry != 0) & (start <= np.int64(entry >> HALF)) & (np.int64(entry >> HALF) < stop)
    # An insertion sort, since no entry is far from its place.
    words = borrowed(words)
    for k in range(1, found):
        entry = entries[np.uint64(k)]
        at = np.uint64(k)
        while at > 0 and _comes_before(words, entry, entries[at - ONE]):
            entries[at] = entries[at - ONE]
            at -= ONE
        entries[at] = entry
    rows = np.empty(found, np.int64)
    for i in range(found):
        rows[i] = np.int64(entries[i] & LOW) - 1
    return rows


@helper
def _comes_before(words: Words, entry: Any, other: Any) -> Any:
    if entry >> HALF != other >> HALF:
        return entry < other
    return mix(id_at(words, (entry & LOW) - ONE)) < mix(id_at(words, (other & LOW) - ONE))


@helper
def _slot_of(index: Ids, words: Words, rows: Ints, k: int) -> Any:
    """Where the index has `rows[k]`. It also starts to load what the later ones of `rows` will need."""
    prefetch(words, rows[min(k + 2 * AHEAD, len(rows) - 1)] * words.shape[1])
    _prefetch_home(index, id_at(words, rows[min(k + AHEAD, len(rows) - 1)]))
    return np.int64(_probe(index, words, id_at(words, rows[k])))


@helper
def _free(index: Ids, gap: int) -> None:
    """Free an entry. Those that have probed past it move back, so that no tombstone is needed."""
    last = len(index) - 1
    slot = (gap + 1) & last
    while index[slot] != 0:
        home = scale(index[slot] >> HALF, len(index))
        if (slot - home) & last >= (slot - gap) & last:
            index[gap] = index[slot]
            gap = slot
        slot = (slot + 1) & last
    index[gap] = 0


@jit
def _drop(index: Ids, words: Words, count: Ints, dropped: Ints, moving: Ints) -> None:
    """The rows in `moving` take the first places of those `dropped`.

    Ctrl-C cannot interrupt a kernel, so the count is changed here too, and always fits the rows.
    """
    index = borrowed(index)
    words = borrowed(words)
    width = words.shape[1]
    for k in range(len(dropped)):
        _free(index, _slot_of(index, words, dropped, k))
    for k in range(len(moving)):
        prefetch_row(words, dropped, k)
        slot = _slot_of(index, words, moving, k)
        index[slot] = (index[slot] & ~LOW) | np.uint64(dropped[k] + 1)
        copy(words, dropped[k] * width, words, moving[k] * width, width)
    count[0] -= len(dropped)
