"""One lookup's place in autograd."""

import dataclasses
from typing import Any, cast

import torch
from numpy.typing import NDArray

from oarlock.errors import ConfigError
from oarlock.nn import pooling
from oarlock.nn.backing import Backing
from oarlock.table.hashing import Floats

_MOST_UNCLAIMED = 200


@dataclasses.dataclass
class Lookup:
    """Gradients and counts reach the table in backward, so a forward that is recomputed or dropped counts nothing."""

    backing: Backing
    rows: Floats
    cells: pooling.Cells
    how: pooling.Pooling
    shape: tuple[int, ...]
    tally: dict[str, NDArray[Any]]

    def __post_init__(self) -> None:
        self._loss_scale = self.backing.loss_scale

    def forward(self) -> torch.Tensor:
        return torch.from_numpy(pooling.pool(self.rows, self.cells, self.how).reshape(self.shape))

    def backward(self, gradient: torch.Tensor) -> None:
        totals = pooling.unpool(self.rows, self.cells, self.how, torch.atleast_2d(gradient.detach()))
        if not self.backing.has_optimizer and len(self.backing.gradients) >= _MOST_UNCLAIMED:
            raise ConfigError(
                "a table's gradients are piling up: step it through fleet.distributed_optimizer, or freeze it"
            )
        if self._loss_scale != 1:
            totals /= self._loss_scale
        self.backing.on_gradient()
        self.backing.gradients.append(self.tally | {"gradient": totals})

    def tracked(self, anchor: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, _Tracked.apply(anchor, self))  # type: ignore[no-untyped-call]


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: torch.Tensor, lookup: Lookup) -> torch.Tensor:
        context.lookup = lookup
        return lookup.forward()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[None, None]:
        context.lookup.backward(gradients[0])
        return None, None
