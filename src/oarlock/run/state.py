"""State that training depends on, though a script does not hand it to its run: random numbers and schedulers."""

import gc
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim.lr_scheduler import LRScheduler

from oarlock.checkpoint import tree
from oarlock.errors import ConfigError
from oarlock.parallel.optimizer import DistributedOptimizer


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


class Schedulers:
    """The schedulers of an optimizer that the run was not given. Left out, each would begin anew at every restart."""

    def __init__(self, optimizer: DistributedOptimizer, given: Mapping[str, object]) -> None:
        self._optimizer = optimizer
        self._were_given = any(isinstance(thing, LRScheduler) for thing in given.values())
        self._found_none = False
        self._found: dict[str, LRScheduler] = {}

    def state_dict(self, *, look_again: bool = True) -> dict[str, Any]:
        if look_again or not self._found:
            self._found = self._find()
        return {name: scheduler.state_dict() for name, scheduler in self._found.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not state:
            return
        for name, scheduler in self._find().items():
            if name in state:
                scheduler.load_state_dict(state[name])

    def _find(self) -> dict[str, LRScheduler]:
        """By the names of their classes. An optimizer keeps no list of them, so this looks through all objects."""
        # A scheduler may have been given the wrapper or the user's own optimizer, and each has its own groups.
        groups = self._optimizer.param_groups + self._optimizer._groups.given.param_groups
        # A search takes tens of milliseconds, so one that found none is repeated only once a scheduler has set its key.
        if self._were_given or (self._found_none and not any("initial_lr" in group for group in groups)):
            return {}
        ours = {id(group) for group in groups}
        every = [thing for thing in gc.get_objects() if issubclass(type(thing), LRScheduler)]
        every = [each for each in every if hasattr(each, "optimizer")]
        attached = [each for each in every if ours & {id(group) for group in each.optimizer.param_groups}]
        # SequentialLR and ChainedScheduler store their parts themselves.
        parts = [part for each in attached for part in getattr(each, "_schedulers", ())]
        whole = [each for each in attached if each not in parts]
        found = {type(each).__name__: each for each in whole}
        if len(found) < len(whole):
            raise ConfigError(
                "this optimizer has two schedulers of one class, which a checkpoint cannot tell apart; "
                'name them, as in fleet.Run(..., state={"first": first, "second": second})'
            )
        self._found_none = not found
        return found
