"""Finding the column that a token's name stands for, from within a kernel."""

from collections.abc import Sequence

import numpy as np

from oarlock.data.parsing.scan import Ints, Text, digest, padded
from oarlock.kernels.jit import helper, jit


def index_of(keys: Sequence[str], first: int = 0) -> Ints:
    """An open-addressing table from the digest of each key to its column. They count from `first`."""
    index = np.full((4 << len(keys).bit_length(), 2), -1, np.int64)
    for column, key in enumerate(keys, first):
        data = key.encode(errors="replace")
        _insert(index, padded(data), len(data), column)
    return index


@helper
def lookup(index: Ints, key: int) -> int:
    """The column of the key with this digest, or -1."""
    column: int = index[_probe(index, key), 1]
    return column


@helper
def _probe(index: Ints, key: int) -> int:
    at = (key ^ (key >> 29)) & (len(index) - 1)
    while index[at, 1] >= 0 and index[at, 0] != key:
        at = (at + 1) & (len(index) - 1)
    return at


@jit
def _insert(index: Ints, text: Text, size: int, column: int) -> None:
    key = digest(text, size - size, size)  # A constant 0 would compile the helper again.
    at = _probe(index, key)
    index[at, 0] = key
    index[at, 1] = column
