"""Wang et al., "DCN V2: Improved Deep & Cross Network" (2021)."""

import torch

from oarlock.data import Batch
from oarlock.models.base import Inputs, Model, Pooled
from oarlock.models.layers import Hidden, Tower


class DCN(Model):
    """Full-rank cross layers, `x ← x₀ * (W x + b) + x`, beside a network: the paper's parallel structure."""

    def __init__(self, inputs: Inputs, dim: int, hidden: Hidden, cross_layers: int) -> None:
        super().__init__(inputs, dim)
        width = inputs.slots * dim + inputs.dense.width
        self.cross = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(cross_layers))
        # The paper's output layer over both parts' last values, split into one layer for each.
        self.cross_output = torch.nn.Linear(width, inputs.outputs, bias=False)
        self.deep = Tower(inputs.slots * dim, inputs.dense.width, hidden, inputs.outputs)

    def logits(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        fields = self.fields(batch)
        first = torch.cat([fields.flatten(1), dense], 1)
        crossed = first
        for layer in self.cross:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        logits: torch.Tensor = self.cross_output(crossed) + self.deep(fields, dense)
        return logits

    def feature_axes(self) -> dict[str, tuple[str, ...]]:
        weights = {f"cross.{k}.weight": ("both", "both") for k in range(len(self.cross))}
        biases = {f"cross.{k}.bias": ("both",) for k in range(len(self.cross))}
        return {**weights, **biases, "cross_output.weight": ("", "both")}
