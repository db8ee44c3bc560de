"""The state of Python's, NumPy's and torch's global random numbers, which a run keeps for its script."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.checkpoint import tree


def random_state() -> dict[str, Any]:
    version, numbers, gauss = random.getstate()
    state = {
        # As an array, Python's 625 numbers stay out of the manifest.
        "python": (version, np.array(numbers, np.int64), gauss),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    version, numbers, gauss = state["python"]
    random.setstate((version, tuple(numbers.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


class PackedRandomState:
    """Packs a worker's random state, with the `earlier` ones that its loop began from, as bytes.

    Most steps change none of them, so the last result is kept.
    """

    def __init__(self) -> None:
        self._last: object = None
        self._earlier: list[object] = []
        self._packed = np.empty(0, np.uint8)

    def pack(self, earlier: Mapping[str, Any]) -> NDArray[np.uint8]:
        _, keys, *place = np.random.get_state()
        generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
        now = (random.getstate(), np.asarray(keys).tobytes(), place, [each.numpy().tobytes() for each in generators])
        if now != self._last or [*map(id, earlier.values())] != [*map(id, self._earlier)]:
            self._last = now
            self._earlier = list(earlier.values())
            self._packed = np.frombuffer(tree.pack([random_state(), earlier], "the random state"), np.uint8)
        return self._packed

    @staticmethod
    def unpack(packed: NDArray[np.uint8]) -> list[dict[str, Any]]:
        return list(tree.unpack(packed.tobytes()))
