"""Passing nested values that hold tensors, such as state dicts, between worker 0 and the others."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from oarlock.checkpoint import tree
from oarlock.runtime import comm

T = TypeVar("T")


def from_first(function: Callable[[], T], what: str) -> T:
    """Like `comm.lead`, for a result that holds tensors."""
    if comm.size() == 1:
        return function()
    packed = bytearray()

    def measure() -> int:
        packed.extend(tree.pack(function(), what))
        return len(packed)

    size = comm.lead(measure, what)
    buffer = torch.frombuffer(packed or bytearray(size), dtype=torch.uint8)
    comm.broadcast(buffer, what)
    return tree.unpack(buffer.numpy().tobytes())  # type: ignore[no-any-return]


def to_first(value: object, what: str) -> list[Any]:
    """Give worker 0 every worker's value. The others get an empty list."""
    nothing = np.empty(0, np.uint8)
    pieces = [np.frombuffer(tree.pack(value, what), np.uint8), *[nothing] * (comm.size() - 1)]
    return [tree.unpack(piece.tobytes()) for piece in comm.all_to_all(pieces, what) if len(piece)]
