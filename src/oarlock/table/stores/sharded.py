"""What all tables that are made of shards have in common: moving whole tables in pieces, and keeping to `max_rows`."""

import abc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.errors import ConfigError
from oarlock.table import columns, eviction
from oarlock.table.api import Pulled
from oarlock.table.columns import Columns
from oarlock.table.hashing import BUCKETS, Floats, Ids, Ints, by_shard, frozen, hash_order, shard_bounds
from oarlock.table.shard import Sizes
from oarlock.table.spec import TableSpec

# Eviction goes this far below `max_rows`, so that its scan of the table is paid for by many steps.
_LOW_WATER = 0.9
_MIN_WAITING = 1 << 18
# The least number that float16 would round to infinity.
_FLOAT16_LIMIT = 65520


class ShardedTable(abc.ABC):
    """A subclass says how to reach the shards: each abstract method does on all of them what `Shard`'s does on one."""

    def __init__(self, spec: TableSpec, key: str | None, shards: int) -> None:
        self.spec = spec
        self.key = key or spec.name
        self.step = 0
        self._count = shards

    @abc.abstractmethod
    def sizes(self) -> Sizes: ...

    def read_ahead(self, ids: torch.Tensor) -> None:  # noqa: B027
        pass

    def export(self, names: Sequence[str], first: int = 0, stride: int = 1) -> Iterator[dict[str, NDArray[Any]]]:
        sizes = self.sizes()
        total = sizes.waiting if "marks" in names else sizes.rows
        pieces = -(-total // self._rows_per_piece(names))
        for piece in range(first, pieces, stride):
            rows = columns.concatenate(self._export(piece * BUCKETS // pieces, (piece + 1) * BUCKETS // pieces, names))
            yield rows if self._count == 1 else columns.take(rows, hash_order(rows["ids"]))

    def write(self, rows: Columns) -> None:
        if problem := columns.problem_to_write(self.spec, rows):
            raise ConfigError(f"table {self.spec.name!r}: {problem}")
        if self.spec.dtype == "float16" and "weight" in rows and not columns.all_below(rows["weight"], _FLOAT16_LIMIT):
            raise ConfigError(f"table {self.spec.name!r}: a weight is too large for float16; use dtype 'bfloat16'")
        count = self._rows_per_piece(list(rows))
        for start in range(0, len(rows["ids"]), count):
            self._write(self.split({name: array[start : start + count] for name, array in rows.items()}))

    def reset(self, sizes: Sizes) -> None:
        self._reset(Sizes(sizes.rows // self._count, sizes.waiting // self._count, sizes.step))

    def evict(self, sizes: Sizes) -> None:
        if (limit := self.spec.max_rows) is None:
            return
        if sizes.rows > limit:
            half_life = eviction.half_life(self._idle_lengths(sizes.step))
            keep = max(int(limit * _LOW_WATER), 1)
            self._evict(eviction.find_cutoff(keep, sizes.step, half_life, self._histogram))
        if sizes.waiting > max(4 * limit, _MIN_WAITING):
            self._sweep()

    def split(self, rows: Columns) -> list[Columns]:
        """Each shard's share of `rows`."""
        if self._count == 1:
            return [rows]
        order, spans = self._spans(rows["ids"])
        grouped = rows if order is None else columns.take(rows, order)
        return [{name: array[span] for name, array in grouped.items()} for span in spans]

    def _spans(self, ids: Ids) -> tuple[Ints | None, list[slice]]:
        """The order that groups `ids` by shard, and each shard's span in it. A step's ids need no order."""
        if self._count == 1:
            return None, [slice(None)]
        order = None
        bounds = shard_bounds(frozen(ids), self._count)
        if not len(bounds):
            order, bounds = by_shard(frozen(ids), self._count)
        return order, list(itertools.starmap(slice, itertools.pairwise(bounds.tolist())))

    def _rows_per_piece(self, names: Sequence[str]) -> int:
        empty = columns.empty(self.spec, names).values()
        return max(columns.PIECE_BYTES // sum(array.itemsize * int(np.prod(array.shape[1:])) for array in empty), 1)

    @abc.abstractmethod
    def _export(self, start: int, stop: int, names: Sequence[str]) -> Sequence[Columns]: ...

    @abc.abstractmethod
    def _write(self, shares: Sequence[Columns]) -> None: ...

    @abc.abstractmethod
    def _reset(self, sizes: Sizes) -> None: ...

    @abc.abstractmethod
    def _idle_lengths(self, now: int) -> Ints: ...

    @abc.abstractmethod
    def _histogram(self, cutoff: eviction.Cutoff) -> Ints: ...

    @abc.abstractmethod
    def _evict(self, cutoff: eviction.Cutoff) -> None: ...

    @abc.abstractmethod
    def _sweep(self) -> None: ...


def as_asked(weight: Floats, state: Floats, order: Ints | None) -> Pulled:
    """Rows that were fetched in `order`, back in the order of the ids."""
    if order is not None:
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        weight = weight.take(places, 0)
        state = state.take(places, 0)
    return Pulled(torch.from_numpy(weight), torch.from_numpy(state))
