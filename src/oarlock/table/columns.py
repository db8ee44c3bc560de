"""A table's contents as named arrays with one entry for each id: in messages, in files and in `state_dict`."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.jit import jit
from oarlock.kernels.runs import add_scaled
from oarlock.table.hashing import Floats, Ints, Words, distinct, frozen
from oarlock.table.spec import TableSpec

Columns = Mapping[str, NDArray[Any]]
Layout = Mapping[str, tuple[Any, tuple[int, ...]]]

# What scoring needs, what training needs, and what is kept of the ids that wait for a row.
MODEL = ("ids", "weight")
FULL = ("ids", "weight", "state", "shows", "clicks", "seen")
WAITING = ("ids", "marks")
# Tables move in pieces of about this size, which bounds the memory that a save or a load takes.
PIECE_BYTES = 16 << 20


def layout(spec: TableSpec) -> Layout:
    """Each column's type, and its shape after the first dimension."""
    return _layout(spec.dim, spec.state_width)


@functools.lru_cache(maxsize=1024)
def _layout(dim: int, state_width: int) -> Layout:
    return {
        "ids": (np.uint64, ()),
        "weight": (np.float32, (dim,)),
        "state": (np.float32, (state_width,)),
        "shows": (np.float32, ()),
        "clicks": (np.float32, ()),
        "seen": (np.uint32, ()),
        "marks": (np.uint32, ()),
        # An update has counts of occurrences, and either gradients or differences in weight and state.
        "counts": (np.int64, ()),
        "gradient": (np.float32, (dim,)),
        "difference": (np.float32, (dim + state_width,)),
    }


def problem(spec: TableSpec, columns: Columns, required: Collection[str], allowed: Collection[str] = ()) -> str | None:
    """Why these columns must not reach a kernel, if there is a reason."""
    if missing := [name for name in required if name not in columns]:
        return f"column {missing[0]!r} is missing"
    expected = layout(spec)
    count = columns["ids"].size
    for name, array in columns.items():
        if name not in required and name not in allowed:
            return f"column {name!r} is not expected"
        dtype, tail = expected[name]
        if array.dtype != dtype or array.shape != (count, *tail):
            return f"column {name!r} is {array.dtype}{list(array.shape)}, not {np.dtype(dtype)}{[count, *tail]}"
    return None


def problem_to_write(spec: TableSpec, columns: Columns) -> str | None:
    return problem(spec, columns, WAITING) if "marks" in columns else problem(spec, columns, MODEL, FULL)


def empty(spec: TableSpec, names: Iterable[str]) -> dict[str, NDArray[Any]]:
    kinds = layout(spec)
    return {name: np.empty((0, *kinds[name][1]), kinds[name][0]) for name in names}


def take(columns: Columns, chosen: Ints) -> dict[str, NDArray[Any]]:
    return {name: array.take(chosen, 0) for name, array in columns.items()}


def concatenate(pieces: Sequence[Columns]) -> dict[str, NDArray[Any]]:
    if len(pieces) == 1:
        return dict(pieces[0])
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def merge(updates: Sequence[Columns]) -> Columns:
    """Sum updates by id, in the order given, so that the result repeats bit for bit."""
    if len(updates) == 1:
        return updates[0]
    ids, places, _ = distinct(frozen(np.concatenate([update["ids"] for update in updates])))
    merged: dict[str, NDArray[Any]] = {"ids": ids}
    for name, first in updates[0].items():
        if name in ("gradient", "difference"):
            merged[name] = np.zeros((len(ids), first.shape[1]), np.float32)
            start = 0
            for update in updates:
                _add_rows(merged[name], places[start : start + len(update[name])], frozen(update[name]))
                start += len(update[name])
        elif name != "ids":
            values = np.concatenate([update[name] for update in updates])
            merged[name] = np.bincount(places, values, len(ids)).astype(first.dtype)
    return merged


def scaled(update: Columns, factor: float) -> Columns:
    return update if factor == 1 else {**update, "gradient": update["gradient"] * float(factor)}


def squares(update: Columns) -> float:
    """The squared norm of an update's gradients."""
    return float(np.einsum("ij,ij->", update["gradient"], update["gradient"], dtype=np.float64))


def all_below(array: NDArray[Any], limit: float = math.inf) -> bool:
    """Whether every float is smaller in size than `limit`. NaN is not."""
    if array.dtype != np.float32:
        return not array.size or bool(-limit < array.min() <= array.max() < limit)
    # Without its sign, a float's bits are in the order of its size, and NaN's come last.
    return bool(_largest_bits(frozen(array).reshape(-1).view(np.uint32)) < np.float32(limit).view(np.uint32))


@jit
def _largest_bits(words: Words) -> Any:
    largest = np.uint32(0)
    for i in range(len(words)):
        largest = max(largest, np.uint32(words[i] & np.uint32(0x7FFFFFFF)))
    return largest


@jit
def _add_rows(totals: Floats, places: Ints, values: Floats) -> None:
    width = values.shape[1]
    for i in range(len(places)):
        add_scaled(totals, places[i] * width, values, i * width, np.float32(1), width)
