"""Where a shard keeps its arrays. They grow without being copied, and hold only the memory that has been written."""

import contextlib
import mmap
import sys
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from oarlock.table.hashing import Floats, Ints, Words

_HUGE_PAGE = 2 << 20


class Array(Protocol):
    """An array that is replaced whole, as a hash table is when it grows."""

    @property
    def values(self) -> NDArray[Any]: ...

    def replacing(self, count: int) -> contextlib.AbstractContextManager[NDArray[Any]]:
        """Zeros to fill, which take the place of `values` at the end."""

    def discard(self, part: slice) -> None:
        """Give the memory of these values back to the system. They start at a page."""


class Matrix(Protocol):
    """Rows of 32-bit cells, seen both as `floats` and as `words`."""

    @property
    def words(self) -> Words: ...

    @property
    def floats(self) -> Floats: ...

    def reserve(self, rows: int) -> None:
        """Make room for `rows`. Views taken before this call must not be used after it."""

    def clear(self) -> None: ...


class Memory(Protocol):
    """All that it hands out starts as zeros. A shard has no other state, so processes that share this share it."""

    def counters(self, count: int) -> Ints: ...
    def array(self, count: int, dtype: Any) -> Array: ...
    def matrix(self, width: int) -> Matrix: ...


class PrivateMemory:
    def counters(self, count: int) -> Ints:
        return np.zeros(count, np.int64)

    def array(self, count: int, dtype: Any) -> Array:
        return _Array(count, np.dtype(dtype))

    def matrix(self, width: int) -> Matrix:
        return _Matrix(width)


def _map(size: int) -> mmap.mmap:
    return _advise(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE))


def _advise(pages: mmap.mmap) -> mmap.mmap:
    # Rows are read at random, so with small pages nearly every read would miss the TLB.
    if sys.platform == "linux" and len(pages) >= 2 * _HUGE_PAGE:
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def zeros(count: int, dtype: Any) -> NDArray[Any]:
    """Like `np.zeros`, but the memory goes back to the system as soon as the array is dropped."""
    return np.frombuffer(_map(count * np.dtype(dtype).itemsize), dtype, count)


class _Array:
    def __init__(self, count: int, dtype: np.dtype[Any]) -> None:
        self._pages = _map(count * dtype.itemsize)
        self.values: NDArray[Any] = np.frombuffer(self._pages, dtype, count)

    @contextlib.contextmanager
    def replacing(self, count: int) -> Iterator[NDArray[Any]]:
        new = _Array(count, self.values.dtype)
        yield new.values
        self._pages = new._pages
        self.values = new.values

    def discard(self, part: slice) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED, part.start * self.values.itemsize, self.values[part].nbytes)


class _Matrix:
    def __init__(self, width: int) -> None:
        self._width = width
        self.clear()

    def clear(self) -> None:
        self._pages = _map(4 * self._width)
        self._view()

    def reserve(self, rows: int) -> None:
        if rows <= len(self.words):
            return
        size = max(rows, len(self.words) * 5 // 4 + 1024) * 4 * self._width
        size += -size % (_HUGE_PAGE if size > _HUGE_PAGE else mmap.PAGESIZE)
        del self.floats, self.words
        try:
            self._pages.resize(size)  # mremap moves the pages, so the table is never held twice.
            _advise(self._pages)
        except (BufferError, SystemError):  # A traceback still holds a view, or the system has no mremap.
            old = self._pages
            self._pages = _map(size)
            self._pages.write(old)
        finally:
            self._view()

    def _view(self) -> None:
        rows = len(self._pages) // (4 * self._width)
        self.words = np.frombuffer(self._pages, np.uint32, rows * self._width).reshape(rows, self._width)
        self.floats = self.words.view(np.float32)
