"""Ma et al., "Modeling Task Relationships in Multi-task Learning with Multi-gate Mixture-of-Experts" (2018)."""

import torch

from oarlock.data import Batch
from oarlock.models.base import Inputs, Model, Pooled
from oarlock.models.layers import Hidden, Mixture, heads


class MMoE(Model):
    """Each task has a tower over its own mixture of experts that all share.

    The last of the hidden layers is the towers', and those before it are the experts'.
    """

    def __init__(self, inputs: Inputs, dim: int, hidden: Hidden, experts: int) -> None:
        super().__init__(inputs, dim)
        below, above = hidden.split()
        everyone = list(range(experts))
        self.mixture = Mixture(inputs.slots * dim, inputs.dense.width, below, experts, [everyone] * inputs.outputs)
        self.towers = heads(below.widths[-1], above, inputs.outputs)

    def logits(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        mixed = self.mixture(self.fields(batch), dense)
        return torch.cat([tower(own) for tower, own in zip(self.towers, mixed, strict=True)], 1)
