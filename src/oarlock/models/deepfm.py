"""Guo et al., "DeepFM: A Factorization-Machine based Neural Network for CTR Prediction" (2017)."""

import torch

from oarlock.data import Batch
from oarlock.models.base import Inputs, Pooled
from oarlock.models.fm import FM
from oarlock.models.layers import Hidden, Tower


class DeepFM(FM):
    """A factorization machine plus a network that takes the machine's factors as its embeddings.

    The network takes a dense column's value, not that value times its factors: under a linear layer
    the two describe the same functions.
    """

    def __init__(self, inputs: Inputs, dim: int, hidden: Hidden) -> None:
        super().__init__(inputs, dim)
        self.deep = Tower(inputs.slots * inputs.outputs * dim, inputs.dense.width, hidden, inputs.outputs)

    def logits(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        machine, factors = self.machine(batch, dense)
        logits: torch.Tensor = machine + self.deep(factors, dense)
        return logits
