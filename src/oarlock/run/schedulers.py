"""Finding the learning-rate schedulers that a script has not handed to its run."""

import gc
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from oarlock.errors import ConfigError
from oarlock.parallel.optimizer import DistributedOptimizer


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
