"""Local SGD: workers step apart, and average their parameters every few steps."""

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
        self._apart = 0

    @property
    def accumulating(self) -> bool:
        return self._apart > 0 or super().accumulating

    def end_step(self) -> None:
        self.discard()
        self._apart += 1
        if self._apart == self._period:
            with phases.during(phases.ALL_REDUCE):
                self.settle()

    def settle(self) -> None:
        apart = self._apart
        self._apart = 0
        if apart and comm.size() > 1:
            from torch.distributed.algorithms.model_averaging.utils import average_parameters

            comm.barrier("the averaging of parameters")  # Ours can name a worker that does not come.
            trainable = [parameter for parameter in self.replica.parameters.values() if parameter.requires_grad]
            average_parameters(iter(trainable), torch.distributed.group.WORLD)  # type: ignore[arg-type]
            share(list(self.replica.model.buffers()))

    def reloaded(self) -> None:
        self._apart = 0
