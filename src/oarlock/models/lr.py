"""Logistic regression."""

import torch

from oarlock.data import Batch
from oarlock.models.base import Inputs, Model, Pooled
from oarlock.models.layers import Linear


class LR(Model):
    """`bias + w·x`, with one weight for each id and each dense column."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs, inputs.outputs)
        self.linear = Linear(inputs.dense.width, inputs.outputs)

    def logits(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.linear(self.fields(batch).sum(1), dense)
        return logits
