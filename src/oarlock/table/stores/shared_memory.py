"""A shard's arrays in the arena that a host's workers share.

Every worker builds the same `Shard` over the same slot. Counts and sizes are in the slot's header, so each finds the
arrays as the last writer left them. A slot of zeros is an empty shard.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.runtime.arena import HUGE_PAGE, SLOT_BYTES, Arena, Region, use_huge_pages
from oarlock.table.hashing import Floats, Ints, Words

# A slot begins with regions of this size, for its header and its hash tables. The rest is for the rows.
_REGION_BYTES = 1 << 37
_ROWS_OFFSET = 16 * _REGION_BYTES
_HEADER_BYTES = 512
# Where in a slot the workers say that they have let go of it, with a byte each.
FLAGS_OFFSET = _HEADER_BYTES


class SharedMemory:
    """Hands out the parts of a slot in the order that they are asked for, which is the same in every worker."""

    def __init__(self, arena: Arena, slot: int) -> None:
        self._arena = arena
        self._slot = slot
        self._unused: Ints = arena.map(slot, _HEADER_BYTES).view(np.int64)
        self._offsets = itertools.count(slot + _REGION_BYTES, _REGION_BYTES)

    def counters(self, count: int) -> Ints:
        taken = self._unused[:count]
        self._unused = self._unused[count:]
        return taken

    def array(self, count: int, dtype: Any) -> "_Array":
        regions = [Region(self._arena, next(self._offsets), _REGION_BYTES) for _ in range(2)]
        return _Array(regions, self.counters(2), count, np.dtype(dtype))

    def matrix(self, width: int) -> "_Matrix":
        region = Region(self._arena, self._slot + _ROWS_OFFSET, SLOT_BYTES - _ROWS_OFFSET)
        return _Matrix(region, self.counters(1), width)


class _Array:
    """Its replacement is built in the other of two regions. `header` is the region in use, and the length."""

    def __init__(self, regions: list[Region], header: Ints, first_count: int, dtype: np.dtype[Any]) -> None:
        self._regions = regions
        self._header = header
        self._first_count = first_count
        self._dtype = dtype

    @property
    def values(self) -> NDArray[Any]:
        side, count = self._header.tolist()
        return self._view(side, count or self._first_count)

    @contextlib.contextmanager
    def replacing(self, count: int) -> Iterator[NDArray[Any]]:
        old = int(self._header[0])
        self._regions[1 - old].clear()  # An earlier replacement may have been cut short.
        values = self._view(1 - old, count)
        use_huge_pages(values)
        yield values
        self._header[:] = 1 - old, count
        self._regions[old].clear()

    def discard(self, part: slice) -> None:
        self._regions[self._header[0]].free(part.start * self._dtype.itemsize, self.values[part].nbytes)

    def _view(self, side: int, count: int) -> NDArray[Any]:
        return self._regions[side].first(count * self._dtype.itemsize).view(self._dtype)


class _Matrix:
    """`capacity` holds how many rows it has room for."""

    def __init__(self, region: Region, capacity: Ints, width: int) -> None:
        self._region = region
        self._capacity = capacity
        self._width = width
        self._words: Words = np.empty((0, width), np.uint32)

    @property
    def words(self) -> Words:
        if (rows := int(self._capacity[0])) != len(self._words):
            self._words = self._region.first(rows * 4 * self._width).view(np.uint32).reshape(rows, self._width)
        return self._words

    @property
    def floats(self) -> Floats:
        return self.words.view(np.float32)

    def reserve(self, rows: int) -> None:
        before = self.words
        if rows > len(before):
            # Growing is cheap, and a huge page takes its memory at once, so it grows by little.
            size = (rows + rows // 64 + 1024) * 4 * self._width
            if size > HUGE_PAGE:
                size += -size % HUGE_PAGE
                use_huge_pages(self._region.first(size), before.nbytes)
            self._capacity[0] = size // (4 * self._width)

    def clear(self) -> None:
        self._capacity[0] = 0
        self._region.clear()
