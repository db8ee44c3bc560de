"""The rows of a shard that are on disk: an index in memory, over a file of segments.

Rows are written together, to a segment that is free, and never changed there. One that comes back to memory leaves a
gap. When the file is mostly gaps, the rows of the emptiest segments are written again, into fewer.

What is written together is in hash order. So a range of hashes, as a checkpoint reads it, is a few long reads.
"""

import functools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from oarlock.errors import ConfigError, StoreError
from oarlock.kernels.jit import jit
from oarlock.kernels.runs import copy
from oarlock.table.cells import copy_rows, id_at, ids_of, prefetch_row
from oarlock.table.hashing import Ids, Ints, Words, mix
from oarlock.table.id_map import IdMap
from oarlock.table.memory import Memory
from oarlock.table.stores.disk.file import BLOCK, ScratchFile, whole_blocks

_MOST_SEGMENT_BYTES = 4 << 20
# Segments in use may have room for this many times the rows. Then the emptiest three always fit in two.
_MOST_ROOM = 1.75
_MERGED = 3
# What is known of a segment: its rows that are live, those that were written, and the number of that write.
_LIVE, _FILLED, _WRITE = range(3)


class Early(NamedTuple):
    """Rows that are being read ahead, from these places in rising order, after this many writes to the file."""

    places: Words
    writes: int
    rows: "Future[Words]"


class ColdRows:
    """A row's place is its number in the file, counted from 1. Rows have the cells of those in memory.

    Args:
        batch: About how many rows are added at a time.
    """

    def __init__(self, width: int, batch: int, memory: Memory, file: ScratchFile) -> None:
        self.index = IdMap(memory, frugal=True)
        self._width = width
        self._file = file
        self._segment_bytes = whole_blocks(max(min(batch * 4 * width, _MOST_SEGMENT_BYTES), 4 * width, BLOCK))
        self.segment_rows = self._segment_bytes // (4 * width)
        self._table = memory.array(3, np.int64)
        self._writes = memory.counters(1)

    @property
    def _segments(self) -> Ints:
        return self._table.values.reshape(-1, 3)

    @property
    def _layout(self) -> tuple[Ints, int]:
        return self._segments, self.segment_rows

    def read_ahead(self, places: Words) -> Early:
        """`places` rise."""
        return Early(places, int(self._writes[0]), _reader().submit(self._read, places))

    def read(self, ids: Ids, places: Words, early: Early | None = None) -> Words:
        """The rows of these ids, which are at these places."""
        if early is None or early.rows.exception() is not None:  # The file may have shrunk under it.
            rows = self._read(places)
        else:
            rows, late = _pick(places, early.places, early.rows.result(), early.writes, *self._layout)
            if len(late):
                rows[late] = self._read(places[late])
        if ids_of(rows).tobytes() != ids.tobytes():
            raise StoreError("the disk has not given back the rows that a table wrote to it; check the disk")
        return rows

    def add(self, cells: Words, among: Ints | None = None) -> None:
        """Write these rows, or some `among` them, in place of any with their ids. A failure leaves the index alone."""
        among = np.arange(len(cells)) if among is None else among
        ids = _ids_at(cells, among)
        order = np.argsort(mix(ids))
        among = among[order]
        ids = ids[order]
        starts = range(0, len(ids), self.segment_rows)
        chosen = self._free_segments(len(starts))
        for segment, start in zip(chosen, starts, strict=True):
            self._writes[0] += 1
            piece = copy_rows(cells, among[start : start + self.segment_rows])
            self._segments[segment] = 0, len(piece), self._writes[0]
            self._file.write(segment * self._segment_bytes, piece)
        firsts = np.array(chosen, np.int64)[:, None] * self.segment_rows + 1
        places = (firsts + np.arange(self.segment_rows)).reshape(-1)[: len(ids)]
        _leave(self.index.put(ids, places.astype(np.uint32)), *self._layout)
        self._segments[chosen, _LIVE] = self._segments[chosen, _FILLED]

    def remove(self, ids: Ids) -> None:
        _leave(self.index.remove(ids), *self._layout)

    def scan(self) -> Iterator[Words]:
        """Every row, a segment at a time. Meanwhile the rows at hand may be removed, or added again."""
        return map(self._live_rows, np.flatnonzero(self._segments[:, _LIVE]).tolist())

    def reclaim(self) -> None:
        """Close gaps until the file is small enough for its rows."""
        allowed = int(_MOST_ROOM * self.index.count / self.segment_rows) + _MERGED - 1
        while len(used := np.flatnonzero(self._segments[:, _LIVE])) > allowed:
            emptiest = used[np.argsort(self._segments[used, _LIVE], kind="stable")[:_MERGED]]
            self.add(np.concatenate([self._live_rows(segment) for segment in emptiest.tolist()]))
        if self._file.size > (allowed + _MERGED) * self._segment_bytes:
            for segment in used[used >= allowed].tolist():  # It goes to the first free one.
                self.add(self._live_rows(segment))
            self._file.truncate(allowed * self._segment_bytes)

    def clear(self) -> None:
        self._file.truncate(0)
        self.index.clear()
        self._segments[:, _LIVE] = 0

    def _read(self, places: Words) -> Words:
        segments, slots = np.divmod(places.astype(np.int64) - 1, self.segment_rows)
        return self._file.read(segments * self._segment_bytes + slots * (4 * self._width), self._width)

    def _live_rows(self, segment: int) -> Words:
        places = (segment * self.segment_rows + 1 + np.arange(self._segments[segment, _FILLED])).astype(np.uint32)
        rows = self._read(places)
        rows = rows.compress(self.index.get(ids_of(rows)) == places, 0)
        if len(rows) != self._segments[segment, _LIVE]:
            raise StoreError("the disk has not given back the rows that a table wrote to it; check the disk")
        return rows

    def _free_segments(self, count: int) -> list[int]:
        """The first that are free."""
        while len(free := np.flatnonzero(self._segments[:, _LIVE] == 0)) < count:
            known = self._table.values
            with self._table.replacing(2 * len(known)) as larger:
                larger[: len(known)] = known
        if count and (free[count - 1] + 1) * self.segment_rows >= 2**32:
            raise ConfigError("a shard holds at most 2 billion rows on disk; use more servers")
        return [*map(int, free[:count])]


@jit
def _pick(
    places: Words, read_places: Words, read_rows: Words, writes: int, segments: Ints, segment_rows: int
) -> tuple[Words, Ints]:
    """The rows at `places`, from those that were read after so many writes, and which of them are still to be read."""
    width = read_rows.shape[1]
    rows = np.empty((len(places), width), np.uint32)
    late = np.empty(len(places), np.int64)
    count = 0
    at = 0
    for i in range(len(places)):
        # Most often both lists are the same.
        if at >= len(read_places) or read_places[at] != places[i]:
            at = int(np.searchsorted(read_places, places[i]))
        was_read = at < len(read_places) and read_places[at] == places[i]
        if was_read and segments[(np.int64(places[i]) - 1) // segment_rows, _WRITE] <= writes:
            copy(rows, i * width, read_rows, at * width, width)
        else:
            late[count] = i
            count += 1
        at += 1
    return rows, late[:count]


@jit
def _ids_at(cells: Words, rows: Ints) -> Ids:
    ids = np.empty(len(rows), np.uint64)
    for i in range(len(rows)):
        prefetch_row(cells, rows, i)
        ids[i] = id_at(cells, rows[i])
    return ids


@jit
def _leave(places: Words, segments: Ints, segment_rows: int) -> None:
    for place in places:
        segments[(np.int64(place) - 1) // segment_rows, _LIVE] -= 1


@functools.cache
def _reader() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "oarlock-disk")


os.register_at_fork(after_in_child=_reader.cache_clear)
