"""Weights in 16 bits. They are narrow in a shard, in a pull's reply and in files, and float32 everywhere else.

A step often moves a weight by less than the gap between two 16-bit numbers, and rounding to the nearest would undo
it. So a step rounds up or down at random, with odds that keep the mean. The draw depends on the table's seed and name,
the id and the step alone, so it is the same on any layout.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.jit import helper, jit
from oarlock.table.columns import Columns
from oarlock.table.hashing import GOLDEN, Floats, Ids, Words, frozen, mix
from oarlock.table.spec import TableSpec

# The bits of 16-bit floats. NumPy has no bfloat16, and Numba has no float16.
Halves = NDArray[np.uint16]

FLOAT32 = 0
BFLOAT16 = 1
FLOAT16 = 2
KINDS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}
STORED_AS = {"float32": "float32", "bfloat16": "uint16", "float16": "float16"}

# Below this a float16 has no exponent. Adding it moves such a number to where the gaps are the same.
_LEAST_NORMAL = np.float32(2.0**-14)
_NO_NOISE: Halves = np.empty(0, np.uint16)


def narrow(dtype: str, weights: Floats, noise: Halves = _NO_NOISE) -> Halves:
    """Round to the nearest, or by a draw for each weight. What is too large becomes the largest finite number."""
    return _narrow(KINDS[dtype], frozen(weights).reshape(-1), noise).reshape(weights.shape)


def widen(dtype: str, halves: Halves) -> Floats:
    return _widen(KINDS[dtype], frozen(halves).reshape(-1)).reshape(halves.shape)


def narrowed(dtype: str, rows: Columns) -> Columns:
    """The columns of a table of this type, with their weights as they travel and are stored."""
    if dtype == "float32" or "weight" not in rows:
        return rows
    return {**rows, "weight": narrow(dtype, rows["weight"]).view(STORED_AS[dtype])}


def widened(dtype: str, rows: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    if rows["weight"].dtype == np.float32:
        return rows
    return rows | {"weight": widen(dtype, rows["weight"].view(np.uint16))}


def after_step(spec: TableSpec, weights: Floats, ids: Ids, step: int) -> Halves:
    """Round the rows of `ids`, which have just taken step number `step`."""
    draws = _draws(frozen(ids), np.uint64(spec.key), step, -(-spec.dim // 4)).view(np.uint16)
    return narrow(spec.dtype, weights, np.ascontiguousarray(draws[:, : spec.dim]).reshape(-1))


def to_cells(halves: Halves) -> Words:
    """Two to a cell. An odd one out has a cell to itself."""
    return (np.pad(halves, ((0, 0), (0, 1))) if halves.shape[1] % 2 else halves).view(np.uint32)


def from_cells(spec: TableSpec, cells: Words) -> Floats:
    return widen(spec.dtype, cells.view(np.uint16)[:, : spec.dim])


@helper
def nearest(kind: int, value: Any) -> Any:
    """The bits of the nearest 16-bit number, and of the even one in a tie."""
    size = _size(kind, value)
    dropped = _dropped_bits(kind)
    return _round(kind, value, size, np.uint32((1 << dropped - 1) - 1 + (size >> dropped & 1)))


@helper
def _dropped_bits(kind: int) -> int:
    return 16 if kind == BFLOAT16 else 13


@helper
def _size(kind: int, value: Any) -> Any:
    """The bits of the absolute value, as a float32 that has the same gaps to round to."""
    size = abs(value)
    return np.float32(size + _LEAST_NORMAL if kind == FLOAT16 and size < _LEAST_NORMAL else size).view(np.uint32)


@helper
def _round(kind: int, value: Any, size: Any, nudge: Any) -> Any:
    sign = np.float32(value).view(np.uint32) >> 16 & 0x8000
    kept = np.int32(np.uint32(size + nudge) >> _dropped_bits(kind))
    if kind == BFLOAT16:
        return np.uint16(sign | min(kept, np.int32(0x7F7F)))
    # The exponents' biases differ by 112.
    rebased = np.int32(kept - ((113 if abs(value) < _LEAST_NORMAL else 112) << 10))
    return np.uint16(sign | min(rebased, np.int32(0x7BFF)))


@jit
def _narrow(kind: int, weights: Floats, noise: Halves) -> Halves:
    halves = np.empty(len(weights), np.uint16)
    # Each loop has its kind as a constant, which lets LLVM vectorise it.
    if len(noise) and kind == BFLOAT16:
        for i in range(len(weights)):
            halves[i] = _round(BFLOAT16, weights[i], _size(BFLOAT16, weights[i]), noise[i])
    elif len(noise):
        for i in range(len(weights)):
            halves[i] = _round(FLOAT16, weights[i], _size(FLOAT16, weights[i]), noise[i] >> 3)
    elif kind == BFLOAT16:
        for i in range(len(weights)):
            halves[i] = nearest(BFLOAT16, weights[i])
    else:
        for i in range(len(weights)):
            halves[i] = nearest(FLOAT16, weights[i])
    return halves


@jit
def _widen(kind: int, halves: Halves) -> Floats:
    bits = np.empty(len(halves), np.uint32)
    if kind == BFLOAT16:
        for i in range(len(halves)):
            bits[i] = halves[i] << 16
    else:
        for i in range(len(halves)):
            size = np.uint32(halves[i] & 0x7FFF)
            small = size < 1 << 10
            value = np.uint32(size + ((113 if small else 112) << 10) << 13).view(np.float32)
            bits[i] = np.float32(value - _LEAST_NORMAL if small else value).view(np.uint32) | (halves[i] & 0x8000) << 16
    return bits.view(np.float32)


@jit
def _draws(ids: Ids, key: Any, step: int, count: int) -> Ids:
    """`count` random 64-bit numbers for each id."""
    salt = mix(mix(key) + np.uint64(step) * GOLDEN)
    draws = np.empty((len(ids), count), np.uint64)
    for i in range(len(ids)):
        seed = mix(ids[i] ^ salt)
        for j in range(count):
            draws[i, j] = mix(seed + np.uint64(j + 1) * GOLDEN)
    return draws
