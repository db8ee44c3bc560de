"""Embeddings under a feed-forward network."""

import torch

from oarlock.data import Batch
from oarlock.models.base import Inputs, Model, Pooled
from oarlock.models.layers import Hidden, Tower


class DNN(Model):
    """A network over the slots' embeddings and the dense columns. With no hidden layer it is one linear layer."""

    def __init__(self, inputs: Inputs, dim: int, hidden: Hidden) -> None:
        super().__init__(inputs, dim)
        self.deep = Tower(inputs.slots * dim, inputs.dense.width, hidden, inputs.outputs)

    def logits(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.deep(self.fields(batch), dense)
        return logits

    def start_at(self, logits: torch.Tensor) -> None:
        self.deep.start_at(logits)
