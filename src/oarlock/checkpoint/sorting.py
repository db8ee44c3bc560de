"""Bringing rows that come in any order into the stored one, through files, so that they need not fit in memory."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.table.hashing import hash_order, mix

_BUCKETS = 256


def in_hash_order(pieces: Iterable[NDArray[Any]], scratch: Path) -> Iterator[NDArray[Any]]:
    """Sort records by the hash of their field "ids". Those of one id come together, in their first order."""
    with contextlib.ExitStack() as stack:
        # The files have no names, so a kill leaves nothing behind.
        files = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(_BUCKETS)]
        dtype = None
        for piece in pieces:
            dtype = piece.dtype
            buckets = (mix(piece["ids"]) >> np.uint64(56)).astype(np.uint8)
            ends = np.bincount(buckets, minlength=_BUCKETS).cumsum()
            shares = np.split(piece.take(buckets.argsort(kind="stable")), ends[:-1])
            for file, share in zip(files, shares, strict=True):
                file.write(share.tobytes())
        for file in files:
            file.seek(0)
            if data := file.read():
                records = np.frombuffer(data, dtype)
                yield records.take(hash_order(records["ids"]))
            file.close()
