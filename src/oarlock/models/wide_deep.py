"""Cheng et al., "Wide & Deep Learning for Recommender Systems" (2016)."""

import torch

from oarlock.data import Batch
from oarlock.models.base import Inputs, Model, Pooled
from oarlock.models.layers import Hidden, Linear, Tower


class WideDeep(Model):
    """Logistic regression plus a network, summed before the sigmoid. Feature crosses are columns like any other.

    A table row is an id's wide weight, one for each label, and then its embedding, so one lookup serves both parts.
    """

    def __init__(self, inputs: Inputs, dim: int, hidden: Hidden) -> None:
        super().__init__(inputs, inputs.outputs + dim)
        self.dim = dim
        self.linear = Linear(inputs.dense.width, inputs.outputs)
        self.deep = Tower(inputs.slots * dim, inputs.dense.width, hidden, inputs.outputs)

    def logits(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        weights, embeddings = self.fields(batch).split([self.inputs.outputs, self.dim], 2)
        logits: torch.Tensor = self.linear(weights.sum(1), dense) + self.deep(embeddings, dense)
        return logits

    def start_at(self, logits: torch.Tensor) -> None:
        self.deep.start_at(logits)
