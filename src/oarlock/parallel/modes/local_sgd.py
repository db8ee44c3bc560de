"""Local SGD: workers step apart, and average their parameters every few steps."""

from collections.abc import Sequence

import torch

from oarlock.nn.engine import Engine
from oarlock.parallel.exchange.drift import share
from oarlock.parallel.modes.base import Mode
from oarlock.parallel.replica import Replica
from oarlock.profiler import phases
from oarlock.runtime import comm


class LocalSgd(Mode):
    def __init__(self, replica: Replica, engine: Engine, period: int) -> None:
        super().__init__(replica, engine)
        self._period = period
        self._unshared_steps = 0

    @property
    def accumulating(self) -> bool:
        return self._unshared_steps > 0 or super().accumulating

    def end_step(self) -> None:
        self.discard()
        self._unshared_steps += 1
        if self._unshared_steps == self._period:
            with phases.during(phases.ALL_REDUCE):
                self.settle()

    def settle(self) -> None:
        has_stepped = self._unshared_steps > 0
        self._unshared_steps = 0
        if has_stepped and comm.size() > 1:
            comm.barrier("the averaging of parameters")
            trainable = [parameter for parameter in self.replica.parameters.values() if parameter.requires_grad]
            _average(trainable)
            share(list(self.replica.model.buffers()))

    def reloaded(self) -> None:
        self._unshared_steps = 0


@torch.no_grad()
def _average(parameters: Sequence[torch.Tensor]) -> None:
    if not parameters:
        return
    flat = torch.cat([parameter.flatten() for parameter in parameters]) / comm.size()
    comm.all_reduce(flat, what="the averaging of parameters")
    for parameter, mean in zip(parameters, flat.split([each.numel() for each in parameters]), strict=True):
        parameter.data.copy_(mean.view(parameter.shape))
