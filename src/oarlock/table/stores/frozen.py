"""Tables for scoring. One never changes, so any number of threads can read it without a lock.

Its rows lie in the stored order, which is that of their hashes, so loading needs no sorting and finding an id
needs only a directory of where each range of hashes starts.

A `Shard` will not do here. It is built to grow and to be written, so it needs a lock, loads by inserting every
id, and keeps counts, optimizer state and free index entries: `4 * dim + 31` bytes a row or more, to our `4 * dim + 12`.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.errors import ConfigError
from oarlock.kernels.jit import jit
from oarlock.kernels.runs import add_scaled
from oarlock.table import columns, memory
from oarlock.table.api import Pulled, ids_to_array
from oarlock.table.columns import Columns
from oarlock.table.hashing import HALF, Floats, Ids, Ints, frozen, mix, prefetch, scale
from oarlock.table.shard import Missing, Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.local import LocalGroup

# Small enough for a merge to stay in the processor's cache.
_PIECE_BYTES = 1 << 20
_ROWS_A_RANGE = 2
_NO_FACTORS: Floats = np.empty(0, np.float32)


class FrozenRows:
    """`whole` says whether the `pieces` came to `count` rows in hash order. If not, nothing may be looked up."""

    def __init__(self, count: int, dim: int, pieces: Iterable[Columns]) -> None:
        self.ids: Ids = memory.zeros(count, np.uint64)
        self.weight: Floats = memory.zeros(count * dim, np.float32).reshape(count, dim)
        self._starts: Ints = memory.zeros(count // _ROWS_A_RANGE + 2, np.int64)
        filled = 0
        for piece in pieces:
            start = filled
            filled += len(piece["ids"])
            if filled <= count:
                self.ids[start:filled] = piece["ids"]
                self.weight[start:filled] = piece["weight"]
        self.whole = filled == count and _index(self.ids, self._starts)

    def pieces(self) -> Iterator[dict[str, NDArray[Any]]]:
        step = max(_PIECE_BYTES // (4 * self.weight.shape[1]), 1)
        for start in range(0, len(self.ids), step):
            yield {"ids": self.ids[start : start + step], "weight": self.weight[start : start + step]}

    def find(self, wanted: Ids) -> Ints:
        """Each id's row, or -1."""
        return _find(self._starts, self.ids, self.weight, frozen(wanted))

    def sums(self, wanted: Ids, offsets: Ints, factors: Floats = _NO_FACTORS) -> Floats:
        """Each cell's weighted sum of rows, as in `nn.pooling`. An unknown id adds nothing."""
        return _sum(self._starts, self.ids, self.weight, frozen(wanted), offsets, factors)


class FrozenTable:
    """The caller keeps `rows` alive."""

    def __init__(self, spec: TableSpec, rows: FrozenRows) -> None:
        self.spec = spec
        self.key = spec.name
        self.step = 0
        self.group = LocalGroup()
        # Modules have reference cycles, through which old rows would live until the collector's next full pass.
        self._rows: FrozenRows = weakref.proxy(rows)

    def pull(self, ids: torch.Tensor, missing: Missing, *, with_state: bool = False) -> Callable[[], Pulled]:
        weight = torch.from_numpy(self._rows.sums(ids_to_array(ids), np.arange(len(ids) + 1)))
        return lambda: Pulled(weight, weight[:, :0])

    def read(self, ids: Ids, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        if not set(names) <= set(columns.MODEL):
            self._refuse()
        rows = self._rows.find(ids)
        return {name: getattr(self._rows, name)[rows[rows >= 0]] for name in names}

    def export(self, names: Sequence[str], first: int = 0, stride: int = 1) -> Iterator[dict[str, NDArray[Any]]]:
        if tuple(names) != columns.MODEL:
            self._refuse()
        return itertools.islice(self._rows.pieces(), first, None, stride)

    def sizes(self) -> Sizes:
        return Sizes(len(self._rows.ids), 0, 0)

    def shard_rows(self) -> list[int]:
        return [len(self._rows.ids)]

    def drop(self) -> None:
        """The rows are not this table's to free."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "a Predictor's tables hold ids and weights only; use fleet.load for a table to copy or change"
        )

    write = reset = shrink = evict = _refuse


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
def _find(starts: Ints, ids: Ids, weight: Floats, wanted: Ids) -> Ints:
    # An id costs three cache misses, each known only after the last. A pass for each lets all ids' overlap.
    places = np.empty(len(wanted), np.int64)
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
        prefetch(weight, row * weight.shape[1])
    return places


@jit
def _sum(starts: Ints, ids: Ids, weight: Floats, wanted: Ids, offsets: Ints, factors: Floats) -> Floats:
    places = _find(starts, ids, weight, wanted)
    dim = weight.shape[1]
    sums = np.zeros((len(offsets) - 1, dim), np.float32)
    for cell in range(len(sums)):
        for i in range(offsets[cell], offsets[cell + 1]):
            if places[i] >= 0:
                factor = factors[i] if len(factors) else np.float32(1)
                add_scaled(sums, cell * dim, weight, places[i] * dim, factor, dim)
    return sums
