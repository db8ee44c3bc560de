"""Large arrays that grow without being copied, and hold only the memory that has been written."""

import contextlib
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE = 2 << 20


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


class Matrix:
    """Rows of 32-bit cells, seen both as `floats` and as `words`."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._pages = _map(4 * width)
        self._view()

    def reserve(self, rows: int) -> None:
        """Make room for `rows`. Views taken before this call must not be used after it."""
        if rows <= len(self.words):
            return
        size = max(rows, len(self.words) * 5 // 4 + 1024) * 4 * self._width
        size += -size % (_HUGE_PAGE if size > _HUGE_PAGE else mmap.PAGESIZE)
        del self.floats, self.words
        try:
            self._pages.resize(size)  # mremap moves the pages, so the table is never held twice.
            _advise(self._pages)
        except (BufferError, SystemError):  # A traceback still holds a view, or the system has no mremap.
            old, self._pages = self._pages, _map(size)
            self._pages.write(old)
        finally:
            self._view()

    def _view(self) -> None:
        rows = len(self._pages) // (4 * self._width)
        self.words = np.frombuffer(self._pages, np.uint32, rows * self._width).reshape(rows, self._width)
        self.floats = self.words.view(np.float32)
