"""Which row goes where: slices of global batches, shuffles, and held-out rows. Nothing here needs communication."""

import dataclasses
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from oarlock.data.parsing.scan import Ints
from oarlock.errors import ConfigError
from oarlock.kernels.jit import jit
from oarlock.table.hashing import GOLDEN, mix

FILE_SHIFT = 40  # A file's number and a row's within it make one integer.


def check_count(name: str, value: object, least: int) -> int:
    """Refuse a setting that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ConfigError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return int(value)


def share(rows: int, worker: int, workers: int) -> range:
    """A worker's slice of a global batch. The first workers get the remainder."""
    each, extra = divmod(rows, workers)
    start = worker * each + min(worker, extra)
    return range(start, start + each + (worker < extra))


def own_places(rows: int, batch_size: int, worker: int, workers: int) -> Ints:
    """A worker's places among `rows` that are cut into global batches."""
    full, last = divmod(rows, batch_size)
    mine = share(batch_size, worker, workers)
    tail = share(last, worker, workers)
    places = np.arange(full)[:, None] * batch_size + np.arange(mine.start, mine.stop if full else 0)
    return np.concatenate([places.ravel(), full * batch_size + np.arange(tail.start, tail.stop)])


def owners(places: Ints, rows: int, batch_size: int, workers: int) -> Ints:
    """The worker that each place belongs to: the reverse of `own_places`."""
    full, last = divmod(rows, batch_size)

    def among(size: int, offsets: Ints) -> Ints:
        return np.searchsorted([share(size, worker, workers).stop for worker in range(workers)], offsets, "right")

    result = among(batch_size, places % batch_size)
    in_last = places >= full * batch_size
    result[in_last] = among(last, places[in_last] % batch_size)
    return result


def key_of(*parts: object) -> np.uint64:
    """A random key that depends only on its parts."""
    return np.uint64(xxhash.xxh64_intdigest(" ".join(map(str, parts)).encode()))


def permute(numbers: Ints, size: int, key: np.uint64) -> Ints:
    """Where a random permutation of `range(size)` sends some numbers. It takes no memory for the others."""
    result = np.empty(len(numbers), np.int64)
    _permute(np.ascontiguousarray(numbers), size, max((size - 1).bit_length(), 6), key, result)
    return result


@dataclasses.dataclass(frozen=True)
class Part:
    """One side of a random split of the rows."""

    fraction: float
    held_out: bool
    key: np.uint64

    def select(self, file: int, first: int, rows: Ints) -> Ints:
        """Those `rows` that are on this side. They count from row `first` of the file with this number."""
        return np.compress((draw(file, first + rows, self.key) < self.fraction) == self.held_out, rows)

    def __str__(self) -> str:
        return f"{'only' if self.held_out else 'without'} {self.fraction}"


def draw(file: int, rows: Ints, key: np.uint64) -> NDArray[np.float64]:
    """A random number from 0 to 1 for each of some rows of the file with this number."""
    draws = np.empty(len(rows))
    _draw(rows + (file << FILE_SHIFT), key, draws)
    return draws


@jit
def _draw(positions: Ints, key: np.uint64, draws: Any) -> None:
    for k in range(len(positions)):
        draws[k] = (mix(key + np.uint64(positions[k]) * GOLDEN) >> np.uint64(11)) / 2.0**53


@jit
def _permute(numbers: Ints, size: int, bits: int, key: np.uint64, result: Ints) -> None:
    """A Feistel network over `bits` bits, applied again until the value is below `size`."""
    low_bits = np.uint64(bits // 2)
    one = np.uint64(1)
    low_mask = (one << low_bits) - one
    high_mask = (one << np.uint64(bits - bits // 2)) - one
    for k in range(len(numbers)):
        value = np.uint64(numbers[k])
        while True:
            low = value & low_mask
            high = value >> low_bits
            step = key
            for _ in range(4):
                step += GOLDEN
                low = (low + mix(step ^ high)) & low_mask
                high = (high + mix(~step ^ low)) & high_mask
            value = high << low_bits | low
            if value < np.uint64(size):
                break
        result[k] = value
