"""Which rows deserve a place in memory: those shown most, with older shows counting less.

Unlike eviction, this need not be exact or agree between shards, since a wrong guess costs only a read.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.jit import helper, jit
from oarlock.table import eviction
from oarlock.table.cells import SEEN, SHOWS, WEIGHT, id_at
from oarlock.table.hashing import Ints, Words, mix

_SAMPLE_ROWS = 4096
# Shows count for this many times as long as they do in eviction.
_LONGER_HALF_LIFE = 8
# The bits of positive floats sort as the floats do, and taking this from them halves a float.
_HALVING = 1 << 23
# A score has up to 50 bits, and a rank must fit in 63.
_TIE_BITS = 12


def best(words: Words, count: int, now: int) -> NDArray[np.bool_]:
    """Mark about `count` of these rows, by a threshold that is found in a sample of them."""
    sample = np.ascontiguousarray(words[:: max(len(words) // _SAMPLE_ROWS, 1), :WEIGHT])
    if not (kept := len(sample) * count // len(words)):
        return np.zeros(len(words), np.bool_)
    half_life = _LONGER_HALF_LIFE * eviction.half_life(eviction.idle_lengths(sample, now))
    fading = max(_HALVING // half_life, 1)
    threshold = np.partition(_ranks(sample, fading), -kept)[-kept]
    return _at_least(words, fading, threshold)


@helper
def _rank(words: Words, row: int, fading: int) -> Any:
    """A step more of idleness costs `fading`. The id's hash breaks ties, of which a loaded table may have many."""
    score = np.int64(words[row, SHOWS]) + np.int64(words[row, SEEN]) * fading
    return (score << _TIE_BITS) + np.int64(mix(id_at(words, row)) >> np.uint64(64 - _TIE_BITS))


@jit
def _ranks(words: Words, fading: int) -> Ints:
    ranks = np.empty(len(words), np.int64)
    for row in range(len(words)):
        ranks[row] = _rank(words, row, fading)
    return ranks


@jit
def _at_least(words: Words, fading: int, threshold: int) -> NDArray[np.bool_]:
    chosen = np.empty(len(words), np.bool_)
    for row in range(len(words)):
        chosen[row] = _rank(words, row, fading) >= threshold
    return chosen
