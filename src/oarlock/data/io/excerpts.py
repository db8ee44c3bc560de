"""Rows from all through some files, without reading all of them."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.data.io.files import File
from oarlock.data.io.streams import Stream

STRETCHES = 64  # From how many places in the data a sample is taken.
ENOUGH_PLACES = 8  # With this many files or row groups in a sample, the start of each will do.
_MOST_SCANNED = 16 << 20


class Share(NamedTuple):
    """What to take from one file.

    Attributes:
        file: Its number.
        size: About how many bytes of text.
        stretches: From how many places.
        hurry: Whether enough other files are sampled that the early part of this one will do, if it cannot seek.
    """

    file: int
    size: int
    stretches: int
    hurry: bool


def shares(files: Sequence[File], size: int, most: int = STRETCHES) -> list[Share]:
    """Spread `size` bytes over the files. Up to `most` files are all taken, so that a small one shows its columns."""
    ends = list(itertools.accumulate(file.size for file in files))
    total = max(ends[-1], 1)
    if len(files) <= most or total <= size:
        fractions = {number: file.size / total for number, file in enumerate(files)}
    else:
        places = [bisect.bisect_left(ends, (total - 1) * k // (most - 1) + 1) for k in range(most)]
        fractions = {number: places.count(number) / most for number in places}
    hurry = len(fractions) >= ENOUGH_PLACES
    return [
        Share(number, max(int(size * fraction), 1 << 14), max(round(STRETCHES * fraction), 2), hurry)
        for number, fraction in fractions.items()
    ]


def excerpt(stream: Stream, stored_size: int, share: Share) -> bytes:
    """All of a short stream. Of a long one, its start, and whole lines from evenly spaced places after that."""
    start = stream.sample().encode()
    longest = max(map(len, start.split(b"\n")))
    length = max(share.size // share.stretches, 4 * longest)
    share = share._replace(stretches=min(share.stretches, max(share.size // length, 2 * ENOUGH_PLACES)))
    if stream.can_seek and stored_size > max(share.size, length * share.stretches):
        last = stored_size - length
        places = (last * k // (share.stretches - 1) for k in range(1, share.stretches))
        stretches = [start[:length], *(stream.read_at(place, length) for place in places)]
    else:
        stretches = _scan(stream, length, share)
    if len(stretches) == 1:
        return stretches[0]
    first, *others = (stretch[: stretch.rfind(b"\n") + 1] for stretch in stretches)
    return b"".join([first, *(stretch.partition(b"\n")[2] for stretch in others)])


def spread(rows: int, most: int) -> list[int]:
    """The numbers of up to `most` rows, in evenly spaced runs. Within a run, ids repeat as they do in all the data."""
    if rows <= most:
        return list(range(rows))
    runs = min(STRETCHES, most)
    length = most // runs
    return [(rows - length) * run // max(runs - 1, 1) + k for run in range(runs) for k in range(length)]


def _scan(stream: Stream, length: int, share: Share) -> list[bytes]:
    """Keep every so many stretches, and thin them out whenever they are too many. The text's length is not known."""
    kept: list[bytes] = []
    stride = 1
    for number in itertools.count():
        stretch = _read(stream, length)
        is_last = len(stretch) < length
        if is_last or number % stride == 0:
            kept.append(stretch)
        if is_last:
            return [b"".join(kept)] if stride == 1 else kept
        if len(kept) > 2 * share.stretches:
            kept = kept[::2]
            stride *= 2
        if share.hurry and number * length > _MOST_SCANNED:
            break
    return kept


def _read(stream: Stream, length: int) -> bytes:
    buffer = memoryview(bytearray(length))
    size = 0
    while size < length and (count := stream.readinto(buffer[size:])):
        size += count
    return bytes(buffer[:size])
