"""The hash that turns the text of a CSV or Parquet cell into an id. Stored models depend on every detail."""

import functools
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from oarlock.data.parsing.letters import DOT, MINUS, NINE, ZERO
from oarlock.data.parsing.scan import Text, byte, lowered, word
from oarlock.kernels.jit import helper

_P1 = np.uint64(0x9E3779B185EBCA87)
_P2 = np.uint64(0xC2B2AE3D27D4EB4F)
_P3 = np.uint64(0x165667B19E3779F9)
_P4 = np.uint64(0x85EBCA77C2B2AE63)
_P5 = np.uint64(0x27D4EB2F165667C5)
_TRUE = np.uint64(int.from_bytes(b"true", "little"))
_FALSE = np.uint64(int.from_bytes(b"false", "little"))


@functools.lru_cache(maxsize=256)
def seeds_of(spaces: tuple[str, ...]) -> NDArray[np.uint64]:
    """For each space: its seed, and its ids for `true` and `false`."""
    seeds = [xxhash.xxh64_intdigest(space.encode()) for space in spaces]
    rows = [(seed, xxhash.xxh64_intdigest(b"true", seed), xxhash.xxh64_intdigest(b"false", seed)) for seed in seeds]
    return np.array(rows, np.uint64).reshape(len(spaces), 3)


@helper
def hash_text(text: Text, start: int, end: int, seeds: NDArray[np.uint64], space: int) -> Any:
    """The id of some trimmed text. Tools disagree on `7` or `7.0` and on `true` or `True`, so those are one."""
    spelling = lowered(text, start, end)
    if (spelling == _TRUE) | (spelling == _FALSE):
        return np.int64(seeds[space, 1 if spelling == _TRUE else 2])
    point = end - 1
    while point > start and byte(text, point) == ZERO:
        point -= 1
    if point < end - 1 and byte(text, point) == DOT:
        first = start + 1 if byte(text, start) == MINUS else start
        at = first
        while ZERO <= byte(text, at) <= NINE:
            at += 1
        if at == point and at > first and (byte(text, first) != ZERO or at == first + 1):
            end = point
    return np.int64(_xxh64(text, start, end, seeds[space, 0]))


@helper
def _rotate(value: Any, bits: Any) -> Any:
    return (value << bits) | (value >> (np.uint64(64) - bits))


@helper
def _round(state: Any, lane: Any) -> Any:
    return _rotate(state + lane * _P2, np.uint64(31)) * _P1


@helper
def _xxh64(text: Text, at: int, end: int, seed: Any) -> Any:
    """XXH64, from its specification. The xxhash package cannot be called without the GIL."""
    size = np.uint64(end - at)
    zero = np.uint64(0)
    state = seed + _P5
    if end - at >= 32:
        a = seed + _P1 + _P2
        b = seed + _P2
        c = seed
        d = seed - _P1
        while at + 32 <= end:
            a = _round(a, word(text, at))
            b = _round(b, word(text, at + 8))
            c = _round(c, word(text, at + 16))
            d = _round(d, word(text, at + 24))
            at += 32
        state = _rotate(a, np.uint64(1)) + _rotate(b, np.uint64(7))
        state += _rotate(c, np.uint64(12)) + _rotate(d, np.uint64(18))
        for lane in (a, b, c, d):
            state = (state ^ _round(zero, lane)) * _P1 + _P4
    state += size
    while at + 8 <= end:
        state = _rotate(state ^ _round(zero, word(text, at)), np.uint64(27)) * _P1 + _P4
        at += 8
    if at + 4 <= end:
        state = _rotate(state ^ (word(text, at) & np.uint64(0xFFFFFFFF)) * _P1, np.uint64(23)) * _P2 + _P3
        at += 4
    while at < end:
        state = _rotate(state ^ np.uint64(byte(text, at)) * _P5, np.uint64(11)) * _P1
        at += 1
    state = (state ^ (state >> np.uint64(33))) * _P2
    state = (state ^ (state >> np.uint64(29))) * _P3
    return state ^ (state >> np.uint64(32))
