"""Tables for scoring. One never changes, so any number of threads can read it without a lock.

Its rows lie in the stored order, which is that of their hashes, so loading needs no sorting and finding an id
needs only a directory of where each range of hashes starts. A delta makes a new table out of the old.

`table.rows` will not do here. It is built to grow and to be written, so it needs a lock, loads by inserting every
id, and keeps counts, optimizer state and free index entries: `4 * dim + 31` bytes a row or more, to our `4 * dim + 12`.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.data import Slots
from oarlock.errors import ConfigError, StoreError
from oarlock.kernels.jit import jit
from oarlock.kernels.runs import add_scaled
from oarlock.nn import plan
from oarlock.nn.backing import Backing
from oarlock.nn.embedding import SparseEmbedding, tables_of
from oarlock.nn.pooling import NO_FACTORS
from oarlock.ps.client import Client
from oarlock.ps.table import Sizes, Table
from oarlock.store import Reader, merging
from oarlock.table import columns, memory
from oarlock.table.columns import Columns
from oarlock.table.hashing import HALF, Floats, Ids, Ints, frozen, mix, prefetch, scale
from oarlock.table.shard import Missing
from oarlock.table.spec import TableSpec

# Small enough for a merge to stay in the processor's cache.
_PIECE_BYTES = 1 << 20
_ROWS_A_RANGE = 2


class ServedRows:
    """The table `name` of `reader`, made of `pieces`."""

    def __init__(self, reader: Reader, name: str, pieces: Iterable[Columns]) -> None:
        stored = reader.manifest.tables[name]
        count, dim, filled = stored.rows, stored.spec["dim"], 0
        self.ids: Ids = memory.zeros(count, np.uint64)
        self.weight: Floats = memory.zeros(count * dim, np.float32).reshape(count, dim)
        self._starts: Ints = memory.zeros(count // _ROWS_A_RANGE + 2, np.int64)
        for piece in pieces:
            start, filled = filled, filled + len(piece["ids"])
            if filled <= count:
                self.ids[start:filled], self.weight[start:filled] = piece["ids"], piece["weight"]
        if filled != count or not _index(self.ids, self._starts):
            raise StoreError(f"{reader.path} is damaged: table {name!r} does not come to {count:,} rows in order")

    def after(self, delta: Reader, name: str) -> "ServedRows":
        stored = delta.manifest.tables[name]
        if not stored.parts and not stored.removed_parts:
            return self
        empty: Columns = {"ids": self.ids[:0], "weight": self.weight[:0]}
        return ServedRows(delta, name, merging.applied(self.pieces(), [(delta.rows(name), delta.removed(name))], empty))

    def pieces(self) -> Iterator[dict[str, NDArray[Any]]]:
        step = max(_PIECE_BYTES // (4 * self.weight.shape[1]), 1)
        for start in range(0, len(self.ids), step):
            yield {"ids": self.ids[start : start + step], "weight": self.weight[start : start + step]}

    def sums(self, wanted: Ids, offsets: Ints, factors: Floats) -> Floats:
        """Each cell's weighted sum of rows, as in `nn.pooling`. An unknown id adds nothing."""
        return _sum(self._starts, self.ids, self.weight, frozen(wanted), offsets, factors)


def copy_with(model: torch.nn.Module, tables: Mapping[str, ServedRows]) -> torch.nn.Module:
    """A copy of `model` for scoring. It reads `tables`, which the caller must keep alive, and has no other rows."""
    replacements: dict[int, Any] = {}
    for name, module in tables_of(model).items():
        spec = module._backing.spec
        replacements[id(module._backing)] = Backing(spec, _ServedTable(spec, tables[name]) if name in tables else None)
    model = copy.deepcopy(model, replacements).cpu().eval()
    for name, module in tables_of(model).items():
        plain = type(module) is SparseEmbedding and module._like.dtype == torch.float32
        if name in tables and plain and module.pooling == "sum" and not _holds(tables[name], module.padding_id):
            vars(module)["forward"] = functools.partial(_forward, module, weakref.proxy(tables[name]))
    return model


def _holds(rows: ServedRows, padding: int | None) -> bool:
    """Training never stores the padding id, but a table that was loaded, as from Paddle, may have a row for it."""
    return padding is not None and bool(rows.sums(np.array([padding], np.uint64), np.arange(2), NO_FACTORS).any())


def _forward(module: SparseEmbedding, rows: ServedRows, ids: Slots | torch.Tensor, **counts: Any) -> torch.Tensor:
    """The usual lookup in one step. Finding the distinct ids first pays only for gradients and remote shards."""
    if not isinstance(ids, Slots):
        return SparseEmbedding.forward(module, ids)
    return torch.from_numpy(rows.sums(*plan.checked(ids)).reshape(*ids._shape, module.dim))


class _ServedTable(Table):
    def __init__(self, spec: TableSpec, rows: ServedRows) -> None:
        super().__init__(Client.private(), spec)
        # Modules have reference cycles, through which an old table would live until the collector's next full pass.
        self._rows: ServedRows = weakref.proxy(rows)

    def pull(self, ids: Ids, missing: Missing, *, with_state: bool = False) -> Callable[[], columns.Columns]:
        return lambda: {"weight": self._rows.sums(ids, np.arange(len(ids) + 1), NO_FACTORS)}

    def sizes(self) -> Sizes:
        return Sizes(len(self._rows.ids), 0, 0)

    def export(self, names: Sequence[str]) -> Iterator[dict[str, NDArray[Any]]]:
        if tuple(names) != columns.MODEL:
            raise ConfigError("a Predictor's tables hold ids and weights only; use fleet.load for a table to copy")
        return self._rows.pieces()


@jit
def _index(ids: Ids, starts: Ints) -> bool:
    """Fill the directory, and say whether the ids are in order."""
    for row in range(len(ids)):
        if row and mix(ids[row]) <= mix(ids[row - 1]):
            return False
        starts[scale(mix(ids[row]) >> HALF, len(starts) - 1) + 1] += 1
    for place in range(1, len(starts)):
        starts[place] += starts[place - 1]
    return True


@jit
def _sum(starts: Ints, ids: Ids, weight: Floats, wanted: Ids, offsets: Ints, factors: Floats) -> Floats:
    # An id costs three cache misses, each known only after the last. A pass for each lets all ids' overlap.
    places, dim = np.empty(len(wanted), np.int64), weight.shape[1]
    for i in range(len(wanted)):
        places[i] = scale(mix(wanted[i]) >> HALF, len(starts) - 1)
        prefetch(starts, places[i])
    for i in range(len(wanted)):
        prefetch(ids, starts[np.uint64(places[i])])
    for i in range(len(wanted)):
        row, end = starts[np.uint64(places[i])], starts[np.uint64(places[i] + 1)]
        while row < end and ids[np.uint64(row)] != wanted[i]:
            row += 1
        places[i] = row if row < end else -1
        prefetch(weight, row * dim)
    sums = np.zeros((len(offsets) - 1, dim), np.float32)
    for cell in range(len(sums)):
        for i in range(offsets[cell], offsets[cell + 1]):
            if places[i] >= 0:
                factor = factors[i] if len(factors) else np.float32(1)
                add_scaled(sums, cell * dim, weight, places[i] * dim, factor, dim)
    return sums
