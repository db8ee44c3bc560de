"""Walking several tables side by side. Each is a stream of pieces in hash order, so none is ever held whole."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.table import columns
from oarlock.table.columns import Columns
from oarlock.table.hashing import Ids, hash_order, mix

Pieces = Iterable[Columns]


def applied(base: Pieces, deltas: Sequence[tuple[Pieces, Pieces]], empty: Columns) -> Iterator[Columns]:
    """The rows of `base` after each delta's `(changed, removed)` in turn. `empty` is a piece with no rows."""
    for window in _side_by_side([base, *(stream for delta in deltas for stream in delta)], empty):
        ids = np.concatenate([piece["ids"] for piece in window])
        # A window has the base's rows, and then each delta's changed rows and removed ids.
        is_row = np.repeat([k == 0 or k % 2 == 1 for k in range(len(window))], [len(piece["ids"]) for piece in window])
        places = np.where(is_row, is_row.cumsum() - 1, -1)  # Among the weights, or -1 for a removal.
        order = hash_order(ids)  # It is stable, so the last entry of an id is its newest.
        ordered = ids[order]
        newest = order[np.append(ordered[1:] != ordered[:-1], True)]
        newest = newest[is_row[newest]]
        weights = np.concatenate([piece["weight"] for piece in (window[0], *window[1::2])])
        yield {"ids": ids[newest], "weight": weights.take(places[newest], 0)}


def differences(old: Pieces, new: Pieces, empty: Columns) -> Iterator[tuple[Columns, Columns]]:
    """Piece by piece, the rows of `new` that `old` lacks or has with other bits, and the ids that only `old` has."""
    for before, after in _side_by_side([old, new], empty):
        kept = np.zeros(len(before["ids"]), np.bool_)
        same = np.zeros(len(after["ids"]), np.bool_)
        if len(kept):
            places = np.searchsorted(mix(before["ids"]), mix(after["ids"])).clip(max=len(kept) - 1)
            found = before["ids"][places] == after["ids"]
            kept[places[found]] = True
            same = found & (_rows(before["weight"])[places] == _rows(after["weight"]))
        yield columns.take(after, np.flatnonzero(~same)), {"ids": before["ids"][~kept]}


def _rows(weights: NDArray[Any]) -> NDArray[Any]:
    """Each row as one string of bytes. As floats, 0.0 would equal -0.0."""
    return np.ascontiguousarray(weights).view(f"V{weights.itemsize * weights.shape[1]}")[:, 0]


def _side_by_side(streams: Sequence[Pieces], empty: Columns) -> Iterator[list[Columns]]:
    """Cut the streams at the same hashes. No window is empty in all of them."""
    cursors = [_Cursor(stream, empty) for stream in streams]
    while ends := [cursor.hashes[-1] for cursor in cursors if cursor.fill()]:
        bound = min(ends)
        yield [cursor.take(bound) for cursor in cursors]


class _Cursor:
    def __init__(self, pieces: Pieces, empty: Columns) -> None:
        self._pieces = iter(pieces)
        self._piece = empty
        self.hashes: Ids = empty["ids"]

    def fill(self) -> bool:
        """Whether there are more rows."""
        while not len(self.hashes) and (piece := next(self._pieces, None)) is not None:
            self._piece = piece
            self.hashes = mix(piece["ids"])
        return len(self.hashes) > 0

    def take(self, bound: np.uint64) -> Columns:
        """The rows at hand whose hashes are at most `bound`."""
        count = int(self.hashes.searchsorted(bound, "right"))
        piece = self._piece
        self._piece = {name: array[count:] for name, array in piece.items()}
        self.hashes = self.hashes[count:]
        return {name: array[:count] for name, array in piece.items()}
