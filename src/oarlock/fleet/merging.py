"""Gradient merging: several batches, one exchange and one update."""

from typing import Any

import torch
from numpy.typing import NDArray

from oarlock.fleet.replica import Replica
from oarlock.runtime.world import world


class Merger:
    """Sums batches weighted by their rows, so that the update is the one for all their rows as one batch.

    The sums are kept apart from `.grad`, which the user's loop zeroes after every batch.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.clear()

    def clear(self) -> None:
        self.batches = self._rows = 0
        self._dense: dict[torch.Tensor, torch.Tensor] = {}
        self._sparse: dict[str, list[dict[str, NDArray[Any]]]] = {name: [] for name in self._replica.tables}

    @torch.no_grad()
    def take(self) -> None:
        rows = world.rows
        self.batches, self._rows = self.batches + 1, self._rows + rows
        for parameter in self._replica.parameters.values():
            gradient, parameter.grad = parameter.grad, None
            if rows and gradient is not None and parameter in self._dense:
                self._dense[parameter].add_(gradient, alpha=rows)
            elif rows and gradient is not None:
                self._dense[parameter] = gradient * rows
        for name, backing in self._replica.mode.backings.items():
            self._sparse[name] += [
                update | {"gradient": update["gradient"] * rows} for update in backing.gradients if rows
            ]
            backing.gradients = []

    @torch.no_grad()
    def give(self) -> int:
        """Put the mean of the batches where a backward pass would have left it, and return their rows."""
        rows = self._rows
        for parameter in self._replica.parameters.values():
            parameter.grad = self._dense[parameter].div_(rows) if parameter in self._dense else None
        for name, backing in self._replica.mode.backings.items():
            backing.gradients = [update | {"gradient": update["gradient"] / rows} for update in self._sparse[name]]
        self.clear()
        return rows
