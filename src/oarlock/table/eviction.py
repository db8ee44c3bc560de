"""Scores, and the choice of the rows to drop.

Rows are ranked by their score, halved for every half-life that they have been idle, then by the step that last
touched them, then by their id's hash: a 128-bit key with no ties. The key that leaves a given number of rows is
found 16 bits at a time from histograms, which add up over shards, so the same rows go however the table is split.

`words` are a shard's rows, or only their cells that come before the weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.jit import helper, jit
from oarlock.table import options
from oarlock.table.cells import CLICKS, SEEN, SHOWS, id_at
from oarlock.table.hashing import HALF, Floats, Ints, Words, mix

DIGITS = 8
BASE = 1 << 16
# Steps are 32-bit numbers, so the time that a row has been idle has from 0 to 32 bits.
_IDLE_LENGTHS = 33
_MANTISSA_BITS = 23


class Cutoff(NamedTuple):
    """The leading `digits` of a key, among the keys that rows have at step `now`."""

    now: int
    half_life: int
    digits: list[int]


def half_life(idle_lengths: Ints) -> int:
    """Eight times the steps in which training touches a tenth of the rows, given all shards' `idle_lengths`.

    That is about the time in which it could fill the table, whatever the size of the table and of a batch.
    Only the latest rows count, so dead ones cannot lengthen their own lives.
    """
    counts = np.cumsum(idle_lengths)
    return 8 << int(np.searchsorted(counts * 10, counts[-1]))


def find_cutoff(keep: int, now: int, half_life: int, histogram: Callable[[Cutoff], Ints]) -> Cutoff:
    """The lowest key among the `keep` best rows.

    `histogram(cutoff)` counts, by their next digit, the rows of all shards whose keys begin with its digits.
    """
    digits: list[int] = []
    while len(digits) < DIGITS:
        from_top = np.cumsum(histogram(Cutoff(now, half_life, digits))[::-1])
        place = min(int(np.searchsorted(from_top, keep)), BASE - 1)
        digits = [*digits, BASE - 1 - place]
        if from_top[place] <= keep:
            break
        keep -= int(from_top[place - 1]) if place else 0
    return Cutoff(now, half_life, digits)


def idle_lengths(words: Words, now: int) -> Ints:
    """Count the rows by the bit length of the number of steps since they were last touched."""
    return _idle_lengths(words, now)


def histogram(words: Words, rule: options.ShowClickEntry, cutoff: Cutoff) -> Ints:
    return _histogram(words, words.view(np.float32), _ranking(rule, cutoff), np.array(cutoff.digits, np.int64))


def at_least(words: Words, rule: options.ShowClickEntry, cutoff: Cutoff) -> NDArray[np.bool_]:
    return _at_least(words, words.view(np.float32), _ranking(rule, cutoff), np.array(cutoff.digits, np.int64))


def decay(
    words: Words, rule: options.ShowClickEntry, factor: float, min_score: float, oldest_step: int
) -> NDArray[np.bool_]:
    """Decay the counts, and say which rows may stay."""
    weights = rule.show_weight, rule.click_weight
    return _decay(words, words.view(np.float32), *weights, np.float32(factor), np.float32(min_score), oldest_step)


def _ranking(rule: options.ShowClickEntry, cutoff: Cutoff) -> tuple[float, float, int, int]:
    return rule.show_weight, rule.click_weight, cutoff.now, cutoff.half_life


@helper
def score(shows: Any, clicks: Any, show_weight: float, click_weight: float) -> Any:
    return np.float32(show_weight) * (shows - clicks) + np.float32(click_weight) * clicks


@helper
def _idle(words: Words, row: int, now: int) -> Any:
    # In the async modes, another worker may have touched the row since `now`.
    return max(now - np.int64(words[row, SEEN]), 0)


@helper
def _key(words: Words, floats: Floats, row: int, ranking: Any) -> tuple[Any, Any]:
    show_weight, click_weight, now, half_life = ranking
    value = score(floats[row, SHOWS], floats[row, CLICKS], show_weight, click_weight)
    # The bits of floats that are not negative sort as the floats do, and one less in the exponent is a halving.
    bits: Any = np.int64(np.float32(value if value > 0 else 0).view(np.uint32))
    bits = max(bits - (_idle(words, row, now) // half_life << _MANTISSA_BITS), 0)
    return (np.uint64(bits) << HALF) | np.uint64(words[row, SEEN]), mix(id_at(words, row))


@helper
def _digit(key: tuple[Any, Any], place: int) -> Any:
    return np.int64((key[place // 4] >> np.uint64(48 - 16 * (place % 4))) & np.uint64(BASE - 1))


@helper
def _compare(key: tuple[Any, Any], digits: Ints) -> Any:
    for place in range(len(digits)):
        if _digit(key, place) != digits[place]:
            return _digit(key, place) - digits[place]
    return 0


@jit
def _idle_lengths(words: Words, now: int) -> Ints:
    counts = np.zeros(_IDLE_LENGTHS, np.int64)
    for row in range(len(words)):
        idle = _idle(words, row, now)
        length = 0
        while idle >> length:
            length += 1
        counts[length] += 1
    return counts


@jit
def _histogram(words: Words, floats: Floats, ranking: Any, digits: Ints) -> Ints:
    counts = np.zeros(BASE, np.int64)
    for row in range(len(words)):
        key = _key(words, floats, row, ranking)
        if _compare(key, digits) == 0:
            counts[_digit(key, len(digits))] += 1
    return counts


@jit
def _at_least(words: Words, floats: Floats, ranking: Any, digits: Ints) -> NDArray[np.bool_]:
    wanted = np.empty(len(words), np.bool_)
    for row in range(len(words)):
        wanted[row] = _compare(_key(words, floats, row, ranking), digits) >= 0
    return wanted


@jit
def _decay(
    words: Words, floats: Floats, show_weight: float, click_weight: float, factor: Any, min_score: Any, oldest_step: int
) -> NDArray[np.bool_]:
    wanted = np.empty(len(words), np.bool_)
    for row in range(len(words)):
        floats[row, SHOWS] *= factor
        floats[row, CLICKS] *= factor
        value = max(score(floats[row, SHOWS], floats[row, CLICKS], show_weight, click_weight), 0)
        wanted[row] = value >= min_score and words[row, SEEN] >= oldest_step
    return wanted
