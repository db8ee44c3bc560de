"""A packed row: what its 32-bit cells hold, their first values, and copying them to and from named columns."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.jit import helper, jit
from oarlock.kernels.runs import copy
from oarlock.table import penalty, precision
from oarlock.table.columns import Columns, layout
from oarlock.table.hashing import GOLDEN, HALF, Ids, Ints, Words, frozen, mix, prefetch
from oarlock.table.spec import TableSpec

# A row's cells: the id in two, then these, then its weights, then its optimizer's state.
SHOWS = 2
CLICKS = 3
SEEN = 4
WEIGHT = 5
# A loop starts to load the row that it will reach after this many others.
AHEAD = 24
UNWANTED: Words = np.empty((0, 0), np.uint32)
# Rows are copied this many at a time, so that each is read from memory once.
_BLOCK = 256


def first_cells(spec: TableSpec) -> dict[str, int]:
    """Where each column starts in a row."""
    state = WEIGHT + spec.weight_cells
    return {"ids": 0, "shows": SHOWS, "clicks": CLICKS, "seen": SEEN, "weight": WEIGHT, "state": state}


def row_cells(spec: TableSpec) -> int:
    return WEIGHT + spec.weight_cells + spec.state_width


def ids_of(cells: Words) -> Ids:
    return np.ascontiguousarray(cells[:, :2]).view(np.uint64)[:, 0]


def gather(spec: TableSpec, cells: Words, rows: Ints, names: Collection[str], step: int) -> dict[str, NDArray[Any]]:
    """These columns of the rows of a table that has taken so many steps."""
    if penalty.hides_steps(spec, names):
        stored = gather(spec, cells, rows, {*names, "state", "seen"}, step)
        stored["weight"] = penalty.caught_up(spec.dtype, stored, step)
        return {name: stored[name] for name in names}
    kinds = layout(spec)
    result: dict[str, NDArray[Any]] = {name: np.empty((len(rows), *kinds[name][1]), kinds[name][0]) for name in names}
    widens = spec.is_narrow and "weight" in names
    if widens:
        result["weight"] = np.empty((len(rows), spec.weight_cells), np.uint32)
    wanted = {name: as_words(column) for name, column in result.items()}
    _gather(cells, rows, *_arranged(spec, wanted, UNWANTED))
    if widens:
        result["weight"] = precision.from_cells(spec, result["weight"])
    return result


def scatter(spec: TableSpec, cells: Words, rows: Ints, columns: Columns) -> None:
    """Weights may come in 16 bits. Otherwise a table of that type rounds them to the nearest."""
    given = dict(columns)
    if spec.is_narrow and (weight := given.get("weight")) is not None:
        halves = weight if weight.dtype == np.uint16 else precision.narrow(spec.dtype, weight)
        given["weight"] = precision.to_cells(halves)
    words = {name: frozen(as_words(values)) for name, values in given.items()}
    _scatter(cells, rows, *_arranged(spec, words, frozen(UNWANTED)))
    if penalty.hides_steps(spec, given):
        cells[rows, -1] = 0  # Its rate: such a row stays as written until it is next updated.


def _arranged(spec: TableSpec, columns: Mapping[str, Words], absent: Words) -> tuple[tuple[Any, ...], ...]:
    """Every column, so that one compiled kernel serves, and where each starts in a row."""
    starts = first_cells(spec)
    return tuple(columns.get(name, absent) for name in starts), tuple(starts.values())


def as_words(column: NDArray[Any]) -> Words:
    """The column as the cells that it fills in each row. Ids fill two, low half first."""
    column = np.ascontiguousarray(column)
    return (column if column.ndim == 2 else column[:, None]).view(np.uint32)


@helper
def id_at(words: Words, row: Any) -> Any:
    return np.uint64(words[row, 0]) | (np.uint64(words[row, 1]) << HALF)


@helper
def prefetch_cells(cells: NDArray[Any], row: int) -> None:
    start = row * cells.shape[1]
    prefetch(cells, start)
    prefetch(cells, start + min(16, cells.shape[1] - 1))
    prefetch(cells, start + min(32, cells.shape[1] - 1))


@helper
def prefetch_row(cells: NDArray[Any], rows: Ints, i: int) -> None:
    """Start loading the row that a loop over `rows` will reach soon."""
    prefetch_cells(cells, rows[np.uint64(min(i + AHEAD, len(rows) - 1))])


@helper
def _draw(seed: Any, j: int, reach: Any) -> Any:
    """Uniform in (-reach, reach): element j takes the top 24 bits of the SplitMix64 stream's output j."""
    bits = np.int32(mix(seed + np.uint64(j + 1) * GOLDEN) >> np.uint64(40))
    return np.float32(2 * bits - (2**24 - 1)) * np.float32(2.0**-24) * reach


@helper
def first_value(target: Words, row: int, start: int, wanted: Any, seeding: Any) -> None:
    dim, kind, key, reach = seeding
    seed = mix(wanted ^ key)
    if kind == precision.FLOAT32:
        for j in range(dim):
            target[np.uint64(row), np.uint64(start + j)] = np.float32(_draw(seed, j, reach)).view(np.uint32)
    else:
        for j in range((dim + 1) // 2):
            low = precision.nearest(kind, _draw(seed, 2 * j, reach))
            high = precision.nearest(kind, _draw(seed, 2 * j + 1, reach))
            target[np.uint64(row), np.uint64(start + j)] = low | high << 16


@jit
def copy_rows(cells: Words, rows: Ints) -> Words:
    """Those of `rows` that `cells` has, whole. NumPy's `take` would wait for the memory of each in turn."""
    chosen = np.empty(len(rows), np.int64)
    count = 0
    for row in rows:
        chosen[np.uint64(count)] = row
        count += (row >= 0) & (row < len(cells))
    chosen = chosen[:count]
    width = cells.shape[1]
    copied = np.empty((count, width), np.uint32)
    for i in range(count):
        prefetch_row(cells, chosen, i)
        copy(copied, i * width, cells, chosen[np.uint64(i)] * width, width)
    return copied


@jit
def _gather(cells: Words, rows: Ints, columns: tuple[Words, ...], starts: tuple[int, ...]) -> None:
    for block in range(0, len(rows), _BLOCK):
        for k in range(len(columns)):
            column = columns[k]
            width = columns[k].shape[1]
            for i in range(block, min(block + _BLOCK, len(column))):
                prefetch_row(cells, rows, i)
                copy(column, i * width, cells, rows[np.uint64(i)] * cells.shape[1] + starts[k], width)


@jit
def _scatter(cells: Words, rows: Ints, columns: tuple[Words, ...], starts: tuple[int, ...]) -> None:
    for block in range(0, len(rows), _BLOCK):
        for k in range(len(columns)):
            column = columns[k]
            width = columns[k].shape[1]
            for i in range(block, min(block + _BLOCK, len(column))):
                copy(cells, rows[np.uint64(i)] * cells.shape[1] + starts[k], column, i * width, width)
