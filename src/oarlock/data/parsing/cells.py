"""Cells of text, from CSV, Parquet or memory, and their conversion to ids and numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data.parsing import faults as fault
from oarlock.data.parsing.faults import Faults, report
from oarlock.data.parsing.hashing import hash_text, seeds_of
from oarlock.data.parsing.scan import (
    MAX_ROW_IDS,
    Floats,
    Ints,
    Text,
    byte,
    is_missing,
    is_space,
    read_number,
    skip_spaces,
)
from oarlock.data.parsing.traits import EMPTY, UNUSUAL, traits_of
from oarlock.kernels.jit import helper, jit
from oarlock.kernels.runs import borrowed


class Hashed(NamedTuple):
    """The ids of some cells.

    Attributes:
        ids: Row by row.
        counts: How many each cell has.
        traits: Those of each column.
        unusual: For each id that may have another spelling: its place in `ids`, its span, its row and its column.
    """

    ids: Ints
    counts: NDArray[np.int32]
    traits: Ints
    unusual: Ints


class Cells(NamedTuple):
    """A table of cells. Cell `[row, column]` has the items from `first` to `last`; item k is `text[starts[k]:ends[k]]`.

    A cell from a list column has any number of items. Any other has one, which a list separator may divide.
    """

    text: Text
    starts: Ints
    ends: Ints
    first: Ints
    last: Ints

    @staticmethod
    def single(text: Text, starts: Ints, ends: Ints) -> "Cells":
        """Cells of one item each, from `[rows, columns]` spans."""
        first = np.arange(starts.size).reshape(starts.shape)
        return Cells(text, starts.ravel(), ends.ravel(), first, first + 1)

    def hashed(self, spaces: tuple[str, ...], separator: str | None) -> Hashed:
        """Hash each id as it is written. Empty text gives no id."""
        counts = np.empty(self.first.shape, np.int32)
        found = np.zeros(len(spaces), np.int64)
        mark = _bytes(separator)
        room = int((self.last - self.first).sum())
        if len(mark):
            room += int((self.ends - self.starts).sum()) // 2  # Each further id takes a separator and a letter.
        ids = np.empty(room, np.int64)
        unusual = np.empty((room, 5), np.int64)
        if not counts.size:
            return Hashed(ids[:0], counts, found, unusual[:0])
        total, unusual_total = _hash_cells(*self, mark, seeds_of(spaces), ids, counts, found, unusual)
        return Hashed(ids[:total], counts, found, unusual[:unusual_total])

    def texts(self, column: int, rows: int | None = None) -> list[str]:
        """The distinct items in the first `rows` cells of a column, for a closer look in Python."""
        cells = zip(self.first[:rows, column].tolist(), self.last[:rows, column].tolist(), strict=True)
        items = (
            self.text[self.starts[k] : self.ends[k]].tobytes() for first, last in cells for k in range(first, last)
        )
        return [item.decode(errors="replace").strip() for item in dict.fromkeys(items)]

    def numbers(
        self, names: Sequence[str], widths: Sequence[int], separator: str | None, point: str, faults: Faults
    ) -> Floats:
        """The numbers, `[rows, sum(widths)]`, with NaN for missing ones. An empty `point` allows `.` and `,`."""
        numbers = np.full((len(self.first), sum(widths)), np.nan, np.float32)
        table = faults.table()
        if numbers.size:
            _read_cells(*self, _bytes(separator), np.array(widths, np.int64), ord(point or "\0"), numbers, table)
            faults.add_table(table, self.text, names)
        return numbers


def check_id_limit(counts: NDArray[np.int32], total: int, faults: Faults) -> None:
    """Mark the rows that have too many ids."""
    if total > MAX_ROW_IDS:
        sizes = counts.sum(axis=1)
        faults.add(sizes > MAX_ROW_IDS, lambda row: f"expected at most {MAX_ROW_IDS:,} ids, found {sizes[row]:,}")


def _bytes(separator: str | None) -> Text:
    return np.frombuffer(bytearray((separator or "").encode()), np.uint8)


@helper
def _piece(text: Text, at: int, end: int, mark: Text, size: int) -> tuple[int, int, int]:
    """The trimmed span up to the next list separator, which is `size` long, and where the next piece starts."""
    stop = end
    if size:
        for place in range(at, end - size + 1):
            matched = 0
            while matched < size and byte(text, place + matched) == byte(mark, matched):
                matched += 1
            if matched == size:
                stop = place
                break
    start = skip_spaces(text, at, stop)
    after = stop + size
    while stop > start and is_space(byte(text, stop - 1)):
        stop -= 1
    return start, stop, after


@jit
def _hash_cells(
    text: Text,
    starts: Ints,
    ends: Ints,
    first: Ints,
    last: Ints,
    mark: Text,
    seeds: NDArray[np.uint64],
    ids: Ints,
    counts: NDArray[np.int32],
    found: Ints,
    unusual: Ints,
) -> tuple[int, int]:
    text = borrowed(text)
    mark = borrowed(mark)
    seeds = borrowed(seeds)
    total = 0
    unusual_total = 0
    for row in range(first.shape[0]):
        for column in range(first.shape[1]):
            before = total
            for item in range(first[row, column], last[row, column]):
                at = starts[item]
                end = ends[item]
                while at < end:
                    start, stop, at = _piece(text, at, end, mark, len(mark))
                    if start < stop:
                        ids[total] = hash_text(text, start, stop, seeds, column)
                        traits = traits_of(text, start, stop)
                        found[column] |= traits & ~(1 << UNUSUAL)
                        if traits >> UNUSUAL:
                            for k, value in enumerate((total, start, stop, row, column)):
                                unusual[unusual_total, k] = value
                            unusual_total += 1
                        total += 1
            counts[row, column] = total - before
            found[column] |= np.int64(total == before) << EMPTY
    return total, unusual_total


@jit
def _read_cells(
    text: Text,
    starts: Ints,
    ends: Ints,
    first: Ints,
    last: Ints,
    mark: Text,
    widths: Ints,
    point: int,
    numbers: Floats,
    table: Ints,
) -> None:
    text = borrowed(text)
    mark = borrowed(mark)
    for row in range(first.shape[0]):
        place = 0
        for column in range(first.shape[1]):
            width = widths[column]
            found = 0
            present = False
            for item in range(first[row, column], last[row, column]):
                at = starts[item]
                end = ends[item]
                while True:
                    # A single number is never divided: the separator could be its sign or its decimal mark.
                    start, stop, at = _piece(text, at, end, mark, len(mark) if width > 1 else 0)
                    value, after, valid = read_number(text, start, stop, point)
                    if valid and after == stop:
                        present = True
                        if found < width:
                            numbers[row, place + found] = value
                    elif not is_missing(text, start, stop) and table[row, 0] == 0:
                        report(table, row, fault.NUMBER, column, start, stop)
                    found += 1
                    if at >= end + (1 if width > 1 and len(mark) else 0):
                        break
            if present and found != width and table[row, 0] == 0:
                report(table, row, fault.WIDTH, column, width, found)
            place += width
