"""Cells of text, from CSV, Parquet or memory, and their conversion to ids and numbers."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data.parsing import faults as fault
from oarlock.data.parsing.faults import Faults, report
from oarlock.data.parsing.hashing import hash_text, seeds_of
from oarlock.data.parsing.letters import APOSTROPHE, CLOSE_BRACKET, OPEN_BRACKET, QUOTE, SPACE
from oarlock.data.parsing.scan import (
    MAX_ROW_IDS,
    Floats,
    Ints,
    Text,
    byte,
    find,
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
        edges = np.arange(starts.size + 1)
        return Cells(
            text, starts.ravel(), ends.ravel(), edges[:-1].reshape(starts.shape), edges[1:].reshape(starts.shape)
        )

    def hashed(self, spaces: tuple[str, ...], separators: tuple[str, ...]) -> Hashed:
        """Hash each id as it is written. Empty text gives no id."""
        counts = np.empty(self.first.shape, np.int32)
        found = np.zeros(len(spaces), np.int64)
        room = int(self.last.sum() - self.first.sum())
        if any(separators):
            room += int(self.ends.sum() - self.starts.sum()) // 2  # Each further id takes a separator and a letter.
        ids = np.empty(room, np.int64)
        unusual = np.empty((room, 5), np.int64)
        if not counts.size:
            return Hashed(ids[:0], counts, found, unusual[:0])
        total, unusual_total = _hash_cells(*self, *_marks(separators), seeds_of(spaces), ids, counts, found, unusual)
        return Hashed(ids[:total], counts, found, unusual[:unusual_total])

    def texts(self, column: int, rows: int | None = None) -> list[str]:
        """The distinct items in the first `rows` cells of a column, for a closer look in Python."""
        cells = zip(self.first[:rows, column].tolist(), self.last[:rows, column].tolist(), strict=True)
        items = (
            self.text[self.starts[k] : self.ends[k]].tobytes() for first, last in cells for k in range(first, last)
        )
        return [item.decode(errors="replace").strip() for item in dict.fromkeys(items)]

    def numbers(self, columns: Sequence["NumberColumn"], point: str, faults: Faults) -> Floats:
        """The numbers, side by side, with NaN for missing ones. An empty `point` allows `.` and `,`."""
        numbers = np.full((len(self.first), sum(column.width for column in columns)), np.nan, np.float32)
        if numbers.size:
            names, widths, separators, origins = zip(*columns, strict=True)
            table = faults.table()
            shapes = np.array([widths, origins], np.int64)
            _read_cells(*self, *_marks(separators), shapes, ord(point or "\0"), numbers, table)
            faults.add_table(table, self.text, names)
        return numbers


class NumberColumn(NamedTuple):
    """A column whose cells each hold `width` numbers, from which `origin` is subtracted."""

    name: str
    width: int
    separator: str
    origin: int


def unbracketed(separator: str) -> str:
    """The `,` of the list separator `[,]`. Any other is returned as it is."""
    return separator[1:-1] if len(separator) > 2 and separator[0] + separator[-1] == "[]" else separator


def check_id_limit(counts: NDArray[np.int32], total: int, faults: Faults) -> None:
    """Mark the rows that have too many ids."""
    if total > MAX_ROW_IDS:
        sizes = counts.sum(axis=1)
        faults.add(sizes > MAX_ROW_IDS, lambda row: f"expected at most {MAX_ROW_IDS:,} ids, found {sizes[row]:,}")


@functools.lru_cache(maxsize=256)
def _marks(separators: tuple[str, ...]) -> tuple[Text, Ints]:
    """The separators' bytes, and for each column: where its own start, how many they are, and if it has brackets."""
    text = bytearray()
    marks = []
    for separator in separators:
        inner = unbracketed(separator)
        marks.append((len(text), len(inner.encode()), inner != separator))
        text += inner.encode()
    return np.frombuffer(text, np.uint8), np.array(marks, np.int64)


@helper
def _trimmed(text: Text, start: int, stop: int) -> tuple[int, int]:
    start = skip_spaces(text, start, stop)
    while stop > start and is_space(byte(text, stop - 1)):
        stop -= 1
    return start, stop


@helper
def _inside_brackets(text: Text, start: int, stop: int) -> tuple[int, int]:
    start, stop = _trimmed(text, start, stop)
    if stop - start > 1 and byte(text, start) == OPEN_BRACKET and byte(text, stop - 1) == CLOSE_BRACKET:
        return _trimmed(text, start + 1, stop - 1)
    return start, stop


@helper
def _piece(text: Text, at: int, end: int, marks: Text, mark: int, size: int, quotes: bool) -> tuple[int, int, int]:
    """The trimmed span up to the next separator, `marks[mark : mark + size]`, and where the next piece starts."""
    stop = end
    close = 0
    if size:
        if quotes or byte(marks, mark) == SPACE:  # Several spaces divide as one does.
            at = skip_spaces(text, at, end)
        if quotes and at < end and (byte(text, at) == QUOTE or byte(text, at) == APOSTROPHE):
            close = find(text, at + 1, end, byte(text, at))
        for place in range(max(at, close), end - size + 1):
            matched = 0
            while matched < size and byte(text, place + matched) == byte(marks, mark + matched):
                matched += 1
            if matched == size:
                stop = place
                break
    after = stop + size
    start, stop = _trimmed(text, at, stop)
    if close and close == stop - 1:
        start, stop = _trimmed(text, start + 1, close)
    return start, stop, after


@jit
def _hash_cells(
    text: Text,
    starts: Ints,
    ends: Ints,
    first: Ints,
    last: Ints,
    marks: Text,
    lists: Ints,
    seeds: NDArray[np.uint64],
    ids: Ints,
    counts: NDArray[np.int32],
    found: Ints,
    unusual: Ints,
) -> tuple[int, int]:
    """Fill the fields of `Hashed`, with the traits in `found`. Return how many ids and unusual ids there are."""
    text = borrowed(text)
    marks = borrowed(marks)
    seeds = borrowed(seeds)
    total = 0
    unusual_total = 0
    for row in range(first.shape[0]):
        for column in range(first.shape[1]):
            before = total
            bracketed = lists[column, 2] != 0
            for item in range(first[row, column], last[row, column]):
                at = starts[item]
                end = ends[item]
                if bracketed:
                    at, end = _inside_brackets(text, at, end)
                while at < end:
                    if lists[column, 1]:
                        start, stop, at = _piece(text, at, end, marks, lists[column, 0], lists[column, 1], bracketed)
                    else:
                        start, stop = _trimmed(text, at, end)
                        at = end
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
    marks: Text,
    lists: Ints,
    shapes: Ints,
    point: int,
    numbers: Floats,
    table: Ints,
) -> None:
    """Fill `numbers`. `marks` and `lists` are from `_marks`, and `shapes` has the widths and then the origins."""
    text = borrowed(text)
    marks = borrowed(marks)
    for row in range(first.shape[0]):
        place = 0
        for column in range(first.shape[1]):
            width = shapes[0, column]
            # A single number is never divided: the separator could be its sign or its decimal mark.
            size = lists[column, 1] if width > 1 else 0
            bracketed = lists[column, 2] != 0
            found = 0
            present = False
            for item in range(first[row, column], last[row, column]):
                at = starts[item]
                end = ends[item]
                if bracketed:
                    at, end = _inside_brackets(text, at, end)
                while True:
                    start, stop, at = _piece(text, at, end, marks, lists[column, 0], size, bracketed)
                    value, after, valid = read_number(text, start, stop, point)
                    if valid and after == stop:
                        present = True
                        if found < width:
                            numbers[row, place + found] = value - shapes[1, column]
                    elif not is_missing(text, start, stop) and table[row, 0] == 0:
                        report(table, row, fault.NUMBER, column, start, stop)
                    found += 1
                    if at >= end + (size > 0):
                        break
            if present and found != width and table[row, 0] == 0:
                report(table, row, fault.WIDTH, column, width, found)
            place += width
