"""Tables for scoring. One never changes, so any number of threads can read it without a lock.

Its rows lie in the stored order, which is that of their hashes, so loading needs no sorting and finding an id
needs only a directory of where each range of hashes starts.

A `Shard` will not do here. It is built to grow and to be written, so it needs a lock, loads by inserting every
id, and keeps counts, optimizer state and free index entries: `4 * dim + 31` bytes a row or more, to our `4 * dim + 12`.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.errors import ConfigError
from oarlock.kernels.jit import jit
from oarlock.kernels.runs import set_scaled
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


class FrozenRows(NamedTuple):
    """Rows in hash order. `starts` is the directory."""

    ids: Ids
    starts: Ints
    weight: Floats

    @classmethod
    def allocate(cls, rows: int, dim: int, allocator: Callable[[int, Any], Any] = memory.zeros) -> "FrozenRows":
        """`allocator` gives so many items of a type. They are zeros, or else what an earlier `fill` left."""
        ids = allocator(rows, np.uint64)
        starts = allocator(rows // _ROWS_A_RANGE + 2, np.int64)
        return cls(ids, starts, allocator(rows * dim, np.float32).reshape(rows, dim))

    def fill(self, pieces: Iterable[Columns]) -> bool:
        """Say whether the pieces fit exactly, and are in hash order. If not, nothing may be looked up."""
        filled = 0
        for piece in pieces:
            start = filled
            filled += len(piece["ids"])
            if filled <= len(self.ids):
                self.ids[start:filled] = piece["ids"]
                self.weight[start:filled] = piece["weight"]
        return filled == len(self.ids) and _index(self.ids, self.starts)

    def pieces(self) -> Iterator[Columns]:
        step = max(_PIECE_BYTES // (4 * self.weight.shape[1]), 1)
        for start in range(0, len(self.ids), step):
            yield {"ids": self.ids[start : start + step], "weight": self.weight[start : start + step]}

    def holds(self, wanted: Ids) -> NDArray[np.bool_]:
        return _find(self.starts, self.ids, self.weight, frozen(wanted)) >= 0

    def copy_into(self, target: Floats, wanted: Ids) -> Ints:
        """Write the row of each id that is here into its row of `target`. Return each id's place here, or -1."""
        return _copy(self.starts, self.ids, self.weight, frozen(wanted), target)


class Rows(Protocol):
    def __len__(self) -> int: ...
    def pieces(self) -> Iterator[Columns]: ...
    def look_up(self, ids: Ids) -> tuple[Floats, NDArray[np.bool_]]:
        """Each id's row, and whether it has one. An unknown id gets zeros."""


class FrozenTable:
    """The caller keeps `rows` alive."""

    def __init__(self, spec: TableSpec, rows: Rows) -> None:
        self.spec = spec
        self.key = spec.name
        self.step = 0
        self.group = LocalGroup()
        # Modules have reference cycles, through which old rows would live until the collector's next full pass.
        self._rows: Rows = weakref.proxy(rows)

    def pull(self, ids: torch.Tensor, missing: Missing, *, with_state: bool = False) -> Callable[[], Pulled]:
        weight = torch.from_numpy(self._rows.look_up(ids_to_array(ids))[0])
        return lambda: Pulled(weight, weight[:, :0])

    def read_ahead(self, ids: torch.Tensor) -> None:
        pass

    def read(self, ids: Ids, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        if not set(names) <= set(columns.MODEL):
            self._refuse()
        weight, found = self._rows.look_up(ids)
        return {name: (ids if name == "ids" else weight)[found] for name in names}

    def export(self, names: Sequence[str], first: int = 0, stride: int = 1) -> Iterator[dict[str, NDArray[Any]]]:
        if tuple(names) != columns.MODEL:
            self._refuse()
        return itertools.islice(map(dict, self._rows.pieces()), first, None, stride)

    def sizes(self) -> Sizes:
        return Sizes(len(self._rows), 0, 0)

    def shard_rows(self) -> list[int]:
        return [len(self._rows)]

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
def _copy(starts: Ints, ids: Ids, weight: Floats, wanted: Ids, target: Floats) -> Ints:
    places = _find(starts, ids, weight, wanted)
    dim = weight.shape[1]
    for i in range(len(wanted)):
        if places[i] >= 0:
            set_scaled(target, i * dim, weight, places[i] * dim, np.float32(1), dim)
    return places
