"""Scores, and the choice of the rows to drop.

Rows are ranked by score, then by the step that last touched them, then by their id's hash: a 128-bit key
with no ties. The key that leaves a given number of rows is found 16 bits at a time from histograms, which
add up over shards, so the same rows go however the table is split.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.jit import helper, jit
from oarlock.table import options
from oarlock.table.hashing import HALF, Floats, Ints, Words, mix
from oarlock.table.rows import CLICKS, SEEN, SHOWS, Rows, id_at

DIGITS = 8
BASE = 1 << 16


def threshold(keep: int, histogram: Callable[[list[int]], Ints]) -> list[int]:
    """The leading digits of the lowest key among the `keep` best rows.

    `histogram(digits)` counts, by their next digit, the rows of all shards whose keys begin with `digits`.
    """
    digits: list[int] = []
    while len(digits) < DIGITS:
        from_top = np.cumsum(histogram(digits)[::-1])
        place = min(int(np.searchsorted(from_top, keep)), BASE - 1)
        digits.append(BASE - 1 - place)
        if from_top[place] <= keep:
            break
        keep -= int(from_top[place - 1]) if place else 0
    return digits


def histogram(rows: Rows, rule: options.ShowClickEntry, digits: list[int]) -> Ints:
    return _histogram(*_cells(rows), rule.show_weight, rule.click_weight, np.array(digits, np.int64))


def at_least(rows: Rows, rule: options.ShowClickEntry, digits: list[int]) -> NDArray[np.bool_]:
    return _at_least(*_cells(rows), rule.show_weight, rule.click_weight, np.array(digits, np.int64))


def decay(
    rows: Rows, rule: options.ShowClickEntry, factor: float, min_score: float, oldest_step: int
) -> NDArray[np.bool_]:
    """Decay the counts, and say which rows may stay."""
    weights = rule.show_weight, rule.click_weight
    return _decay(*_cells(rows), *weights, np.float32(factor), np.float32(min_score), oldest_step)


def _cells(rows: Rows) -> tuple[Words, Floats]:
    return rows.matrix.words[: rows.count], rows.matrix.floats[: rows.count]


@helper
def score(shows: Any, clicks: Any, show_weight: float, click_weight: float) -> Any:
    return np.float32(show_weight) * (shows - clicks) + np.float32(click_weight) * clicks


@helper
def _key(words: Words, floats: Floats, row: int, show_weight: float, click_weight: float) -> tuple[Any, Any]:
    value = score(floats[row, SHOWS], floats[row, CLICKS], show_weight, click_weight)
    # The bits of floats that are not negative sort as the floats do.
    bits = np.float32(value if value > 0 else 0).view(np.uint32)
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
def _histogram(words: Words, floats: Floats, show_weight: float, click_weight: float, digits: Ints) -> Ints:
    counts = np.zeros(BASE, np.int64)
    for row in range(len(words)):
        key = _key(words, floats, row, show_weight, click_weight)
        if _compare(key, digits) == 0:
            counts[_digit(key, len(digits))] += 1
    return counts


@jit
def _at_least(words: Words, floats: Floats, show_weight: float, click_weight: float, digits: Ints) -> NDArray[np.bool_]:
    wanted = np.empty(len(words), np.bool_)
    for row in range(len(words)):
        wanted[row] = _compare(_key(words, floats, row, show_weight, click_weight), digits) >= 0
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
