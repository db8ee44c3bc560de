"""Copying between named columns and the cells of packed rows."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.jit import jit
from oarlock.kernels.runs import copy
from oarlock.table import penalty, precision
from oarlock.table.columns import Columns, layout
from oarlock.table.hashing import Ints, Words, frozen
from oarlock.table.rows import UNWANTED, first_cells, prefetch_row
from oarlock.table.spec import TableSpec

# Rows are copied this many at a time, so that each is read from memory once.
_BLOCK = 256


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
