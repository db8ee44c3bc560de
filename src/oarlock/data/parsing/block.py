"""Parsed rows as packed arrays."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data.parsing.scan import Floats, Ints, Text
from oarlock.data.schema import Schema
from oarlock.kernels.jit import jit


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """Parsed rows as packed arrays.

    Attributes:
        numbers: `[rows, n]`: the dense values, the weight if the schema has one, and the labels.
        counts: `[rows, slots]`: how many ids each cell has.
        lengths: `[rows, n]`: how many bytes each kept column has, and then the group.
        ids: The ids of every cell, row by row.
        weights: One for each id, or none at all.
        text: The bytes that `lengths` counts, row by row.
        absent: The label, weight and group columns that a file being scored did not have.
    """

    numbers: Floats
    counts: NDArray[Any]
    lengths: NDArray[np.int32]
    ids: Ints
    weights: Floats
    text: Text
    absent: frozenset[str] = frozenset()

    @staticmethod
    def empty(schema: Schema) -> "Block":
        """A block with no rows."""
        return Block(
            np.empty((0, schema.dense_width + bool(schema.weight) + len(schema.label_names)), np.float32),
            np.empty((0, len(schema.slot_names)), np.int32),
            np.empty((0, len(schema.keep_names) + bool(schema.group)), np.int32),
            np.empty(0, np.int64),
            np.empty(0, np.float32),
            np.empty(0, np.uint8),
        )

    @staticmethod
    def join(blocks: Sequence["Block"]) -> "Block":
        """The rows of one or more blocks, in order."""
        if len(blocks) == 1:
            return blocks[0]
        arrays: list[Any] = [np.concatenate(parts) for parts in zip(*(block.arrays for block in blocks), strict=True)]
        return Block(*arrays, absent=frozenset().union(*(block.absent for block in blocks)))  # type: ignore[misc]

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def arrays(self) -> tuple[NDArray[Any], ...]:
        return self.numbers, self.counts, self.lengths, self.ids, self.weights, self.text

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays if 0 not in array.strides)

    @property
    def _has_even_counts(self) -> bool:
        """Whether `counts` is one number broadcast, which is how a `Store` keeps them if every cell has one id."""
        return self.counts.size > 0 and not any(self.counts.strides)

    @functools.cached_property
    def id_starts(self) -> Ints:
        """Where each row's ids start, and where the last row's end."""
        if self._has_even_counts:
            return np.arange(len(self) + 1) * int(self.counts[0].sum())
        return offsets_of(self.counts.sum(axis=1, dtype=np.int64))

    @functools.cached_property
    def _text_starts(self) -> Ints:
        return offsets_of(self.lengths.sum(axis=1, dtype=np.int64))

    def take(self, rows: Ints) -> "Block":
        """A copy of some rows, in the order given."""

        def ragged(values: NDArray[Any], starts: Ints) -> NDArray[Any]:
            return gather(values, starts[rows], starts[rows + 1])

        if self._has_even_counts:
            counts = np.full((len(rows), self.counts.shape[1]), self.counts[0, 0], np.int32)
        else:
            counts = self.counts.take(rows, axis=0).astype(np.int32, copy=False)
        return Block(
            self.numbers.take(rows, axis=0),
            counts,
            self.lengths.take(rows, axis=0),
            ragged(self.ids, self.id_starts),
            ragged(self.weights, self.id_starts) if len(self.weights) else self.weights,
            ragged(self.text, self._text_starts) if len(self.text) else self.text,
            self.absent,
        )


def offsets_of(sizes: NDArray[Any]) -> Ints:
    """Where each of some runs starts when they lie end to end, and where the last one ends."""
    offsets = np.zeros(sizes.size + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def gather(values: NDArray[Any], starts: Ints, ends: Ints) -> NDArray[Any]:
    """The runs `values[start:end]`, end to end."""
    starts = starts.ravel()
    ends = ends.ravel()
    result = np.empty(int((ends - starts).sum()), values.dtype)
    if len(result):
        _gather(values, starts, ends, result)
    return result


@jit
def _gather(values: NDArray[Any], starts: Ints, ends: Ints, result: NDArray[Any]) -> None:
    done = 0
    for run in range(len(starts)):
        start = starts[run]
        size = ends[run] - starts[run]
        for k in range(size):
            result[np.uint64(done + k)] = values[np.uint64(start + k)]
        done += size


def by_row(items: NDArray[Any], sizes: NDArray[Any], rows: int) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Reorder items that lie slot by slot, in cells of these sizes, to lie row by row. Return them and their counts."""
    by_slot = sizes.astype(np.int32, copy=False).reshape(-1, rows)
    result = np.empty_like(items)
    counts = np.empty(by_slot.shape[::-1], np.int32)
    _interleave(items, by_slot, offsets_of(by_slot.sum(axis=1)), result, counts)
    return result, counts


@jit
def _interleave(
    items: NDArray[Any], by_slot: NDArray[np.int32], cursors: Ints, result: NDArray[Any], counts: NDArray[np.int32]
) -> None:
    done = 0
    for row in range(counts.shape[0]):
        for slot in range(counts.shape[1]):
            count = by_slot[slot, row]
            source = cursors[slot]
            # An empty cell copies an item too, which the next overwrites. A branch on it could not be predicted.
            if max(done, source) < len(items):
                result[np.uint64(done)] = items[np.uint64(source)]
            for k in range(1, count):
                result[np.uint64(done + k)] = items[np.uint64(source + k)]
            counts[row, slot] = count
            cursors[slot] = source + count
            done += count
