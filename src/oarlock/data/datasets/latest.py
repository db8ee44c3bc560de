"""Holding out the latest rows, by a column of times."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data.datasets.batching import whole
from oarlock.data.datasets.order import Part
from oarlock.data.datasets.source import Source
from oarlock.data.parsing.faults import quoted
from oarlock.data.parsing.scan import Ints
from oarlock.errors import DataError


@dataclasses.dataclass(frozen=True)
class Latest(Part):
    """One side of a split by time. `late` has a flag for each row of each file."""

    column: str
    late: Sequence[NDArray[np.bool_]]

    def select(self, file: int, first: int, rows: Ints) -> Ints:
        return np.compress(self.late[file].take(first + rows, mode="clip") == self.held_out, rows)

    def __str__(self) -> str:
        return f"{super().__str__()} by {self.column}"


def find_latest(source: Source, parts: Sequence[Part], column: str, fraction: float) -> list[NDArray[np.bool_]]:
    """Flag the latest `fraction` of the good rows that are in `parts`. Of equal times, the last in the files count.

    `source` must keep the column. Every worker reads all of it, and holds about 30 bytes a row meanwhile.
    """
    sizes = [0] * len(source.files)
    places = [np.empty(0, np.int64)]
    times: list[NDArray[Any]] = []
    starts: dict[int, int] = {}
    with contextlib.closing(source.pieces(range(len(source.files)))) as pieces:
        for piece in pieces:
            rows = piece.rows(parts)
            block, bad = piece.parse(rows)
            rows = np.delete(rows, list(bad))
            cells = np.delete(whole(block, source.schema, False)[column], list(bad))
            if (found := _times(cells)) is None or (times and len(found) and found.dtype.kind != times[0].dtype.kind):
                row = next((k for k in range(len(cells)) if _times(cells[[0, k]]) is None), 0)
                raise DataError(
                    f"{piece.chunk.where(rows[row])}, column {column!r}: to order the rows, expected numbers in all "
                    f"of them, or dates such as 2025-01-22 09:30, found {quoted(cells[row])}"
                )
            if len(found):
                times.append(found)
            places.append(starts.setdefault(piece.file, sum(sizes)) + piece.first + rows)
            sizes[piece.file] += piece.chunk.rows
    late = np.zeros(sum(sizes), np.bool_)
    if times:
        order = np.argsort(np.concatenate(times), kind="stable")
        late[np.concatenate(places)[order[len(order) - round(fraction * len(order)) :]]] = True
    return np.split(late, np.cumsum(sizes)[:-1])


def _times(cells: NDArray[Any]) -> NDArray[Any] | None:
    """Numbers, or dates that begin with the year. Any other order of day, month and year could mean two things."""
    import pyarrow as pa
    import pyarrow.compute as pc

    text = pc.utf8_trim_whitespace(pa.array(cells, pa.string()))
    dates = pc.replace_substring(text, "/", "-")
    for values, kind in ((text, pa.float64()), (dates, pa.timestamp("ns")), (dates, pa.timestamp("ns", "UTC"))):
        with contextlib.suppress(pa.ArrowInvalid):
            found: NDArray[Any] = values.cast(kind).to_numpy()
            return None if np.isnan(found).any() else found
    return None
