"""Tang et al., "Progressive Layered Extraction (PLE): A Novel Multi-Task Learning Model" (2020)."""

import dataclasses
import itertools

import torch

from oarlock.data import Batch
from oarlock.models.base import Inputs, Model, Pooled
from oarlock.models.layers import Hidden, Mixture, heads


class PLE(Model):
    """Levels of experts, `experts` for each task and as many that are shared, and then a tower for each task.

    A task's gate mixes its own experts and the shared ones, and the shared gate mixes all. The last of the hidden
    layers is the towers', and each one before it is a level.
    """

    def __init__(self, inputs: Inputs, dim: int, hidden: Hidden, experts: int) -> None:
        super().__init__(inputs, dim)
        below, above = hidden.split()
        tasks = inputs.outputs
        count = (tasks + 1) * experts
        *own, shared = (list(range(start, start + experts)) for start in range(0, count, experts))
        gates = [[*mine, *shared] for mine in own] + [list(range(count))]
        levels = [dataclasses.replace(below, widths=[width]) for width in below.widths]
        # The last level has no use for the shared gate.
        gates_of = [*[gates] * (len(levels) - 1), gates[:-1]]
        self.first = Mixture(inputs.slots * dim, inputs.dense.width, levels[0], count, gates_of[0])
        self.later = torch.nn.ModuleList(
            _Level(before.widths[0], level, tasks + 1, experts, level_gates)
            for (before, level), level_gates in zip(itertools.pairwise(levels), gates_of[1:], strict=True)
        )
        self.towers = heads(below.widths[-1], above, tasks)

    def logits(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        mixed = self.first(self.fields(batch), dense)
        for level in self.later:
            mixed = level(mixed)
        return torch.cat([tower(own) for tower, own in zip(self.towers, mixed, strict=True)], 1)


class _Level(torch.nn.Module):
    """Above the first level, each group of experts and its gate have an input of their own."""

    def __init__(self, width: int, hidden: Hidden, groups: int, experts: int, gates: list[list[int]]) -> None:
        super().__init__()
        self.each = experts
        self.choices = gates
        self.experts = torch.nn.ModuleList(torch.nn.Sequential(*hidden.layers(width)) for _ in range(groups * experts))
        self.gates = torch.nn.ModuleList(torch.nn.Linear(width, len(choice)) for choice in gates)

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        outputs = [expert(inputs[k // self.each]) for k, expert in enumerate(self.experts)]
        return Mixture.mix(outputs, [gate(inputs[k]) for k, gate in enumerate(self.gates)], self.choices)
