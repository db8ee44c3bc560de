"""One worker's share of a dataset in memory, and moving rows between workers."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data.parsing.block import Block
from oarlock.data.parsing.scan import Ints, Text
from oarlock.data.schema import Schema
from oarlock.runtime import comm
from oarlock.transport.wire import Message

_ROUND_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True)
class Store:
    """Rows, and the number that each has in the whole dataset."""

    block: Block
    numbers: Ints

    def exchange(self, owners: Ints, schema: Schema) -> "Store":
        """Send each row to its owner, in rounds of bounded size. Every worker must call this."""
        sizes = comm.all_gather_json(self.block.nbytes, "the size of each worker's rows")
        rounds = max(sizes) // _ROUND_BYTES + 1
        builder = Builder(schema)
        for done, rows in enumerate(np.array_split(np.arange(len(self.block)), rounds)):
            shares = (rows[owners[rows] == worker] for worker in range(comm.size()))
            parcels = [_pack(self.block.take(mine), self.numbers[mine]) for mine in shares]
            for k, parcel in enumerate(comm.exchange_messages(parcels, "rows being shuffled"), 1):
                builder.add(*_unpack(parcel), (done + k / comm.size()) / rounds)
        return builder.finish(self.block.absent)

    def gather(self, rows: Ints, schema: Schema) -> Block:
        """Some rows of each worker, in the order of the dataset. Every worker must call this."""
        parcels = [_pack(self.block.take(rows), self.numbers[rows])] * comm.size()
        blocks, numbers = zip(*map(_unpack, comm.exchange_messages(parcels, "a sample of rows")), strict=True)
        block = dataclasses.replace(Block.join(blocks), absent=self.block.absent)
        return block.take(np.argsort(np.concatenate(numbers)))


class Builder:
    """Collects rows into one store, without holding two copies at the end.

    It reserves what the rows so far predict. Pages that are never written cost nothing.
    """

    def __init__(self, schema: Schema) -> None:
        self.absent: frozenset[str] = frozenset()
        self._empty = Block.empty(schema)
        self._kinds = _stored_arrays(self._empty, np.empty(0, np.int64))
        self._buffers = [np.empty(0, np.uint8) for _ in self._kinds]
        self._sizes = [0] * len(self._kinds)
        self._counts: list[NDArray[Any]] = []

    def add(self, block: Block, numbers: Ints, progress: float) -> None:
        """Append rows. With them, about the fraction `progress` of all rows is here."""
        self.absent |= block.absent
        for k, raw in enumerate(map(_raw, _stored_arrays(block, numbers))):
            start = self._sizes[k]
            end = self._sizes[k] + len(raw)
            old = self._buffers[k]
            if end > len(old):
                self._buffers[k] = np.empty(int(1.25 * end / max(progress, 1e-3)), np.uint8)
                self._buffers[k][:start] = old[:start]
            self._buffers[k][start:end] = raw
            self._sizes[k] = end
        # Most data has one id in every cell, and then the counts take no memory.
        most = int(block.counts.max(initial=0))
        uniform = most <= 1 and len(block.ids) == block.counts.size
        ones = np.broadcast_to(np.uint8(1), block.counts.shape)
        self._counts.append(ones if uniform else block.counts.astype(np.min_scalar_type(most)))

    def finish(self, absent: frozenset[str]) -> Store:
        """All that was added."""
        rows = sum(map(len, self._counts))
        for buffer, size in zip(self._buffers, self._sizes, strict=True):
            buffer.resize(size, refcheck=False)
        values, lengths, ids, weights, text, numbers = (
            _shaped(buffer, kind, rows) for buffer, kind in zip(self._buffers, self._kinds, strict=True)
        )
        if any(any(counts.strides) for counts in self._counts if counts.size):
            counts = np.concatenate(self._counts)
        else:
            counts = np.broadcast_to(np.uint8(1), (rows, self._empty.counts.shape[1]))
        return Store(Block(values, counts, lengths, ids, weights, text, absent), numbers)


def _stored_arrays(block: Block, numbers: Ints) -> tuple[NDArray[Any], ...]:
    """What a builder keeps as bytes: all but the counts."""
    return block.numbers, block.lengths, block.ids, block.weights, block.text, numbers


def _raw(array: NDArray[Any]) -> Text:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _shaped(raw: Text, like: NDArray[Any], rows: int) -> NDArray[Any]:
    values = raw.view(like.dtype)
    return values.reshape(rows, like.shape[1]) if like.ndim == 2 else values


def _pack(block: Block, numbers: Ints) -> Message:
    return Message({}, {str(place): array for place, array in enumerate((*block.arrays, numbers))})


def _unpack(parcel: Message) -> tuple[Block, Ints]:
    *arrays, numbers = parcel.arrays.values()
    return Block(*arrays), numbers  # type: ignore[arg-type]
