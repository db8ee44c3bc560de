"""Rendle, "Factorization Machines" (2010)."""

import torch

from oarlock.data import Batch, Slots
from oarlock.models.base import Inputs, Model, Pooled
from oarlock.models.layers import Linear
from oarlock.nn.pooling import Pooling


class FM(Model):
    """`bias + w·x + Σ <v_i, v_j> x_i x_j` over all pairs of features: ids and dense columns alike.

    Each label has a machine of its own. A table row is an id's weight for each label, then its factors for each.
    Two ids in one slot form a pair too, unless it is pooled by mean or max, which makes it one feature.
    """

    def __init__(self, inputs: Inputs, dim: int) -> None:
        super().__init__(inputs, inputs.outputs * (1 + dim))
        self.dim = dim
        self.linear = Linear(inputs.dense.width, inputs.outputs)
        factors = torch.empty(inputs.dense.width, inputs.outputs * dim).uniform_(-0.01, 0.01)
        self.dense_factors = torch.nn.Parameter(factors) if inputs.dense.width else None

    def logits(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        return self.machine(batch, dense)[0]

    def machine(self, batch: Batch | Pooled, dense: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits, and each slot's pooled factors as `[rows, slots, outputs * dim]`."""
        outputs = self.inputs.outputs
        fields, squares = self._fields_and_squares(batch)
        sums = fields.sum(1)
        first_order = sums[:, :outputs]
        sums = sums[:, outputs:]
        squares = squares[:, outputs:]
        if self.dense_factors is not None:
            sums = torch.addmm(sums, dense, self.dense_factors)
            squares = torch.addmm(squares, dense.square(), self.dense_factors.square())
        # The paper's lemma 3.1: the sum over pairs is half of (the square of the sum - the sum of the squares).
        pairs = (sums.square() - squares).unflatten(1, (outputs, self.dim)).sum(2) / 2
        return self.linear(first_order, dense) + pairs, fields[:, :, outputs:]

    def _fields_and_squares(self, batch: Batch | Pooled) -> tuple[torch.Tensor, torch.Tensor]:
        """The slots' pooled rows, and the `[rows, width]` sum of the features' squared rows."""
        if isinstance(batch, Pooled):
            return batch.fields, batch.squares
        groups = [self._group(batch, slots, pooling) for slots, pooling in self.groups(batch)]
        squares = [own for _, own in groups] or [batch.dense.new_zeros(len(batch), self.width)]
        return self.joined(batch, [fields for fields, _ in groups]), sum(squares[1:], squares[0])

    def _group(self, batch: Batch, slots: Slots, pooling: Pooling) -> tuple[torch.Tensor, torch.Tensor]:
        lengths = slots.lengths.flatten()
        if pooling != "sum" or lengths.numpy().max(initial=0) <= 1:
            fields = self.look_up(batch, slots, pooling)
            return fields, (fields * fields).sum(1)
        # Squares cannot be had from a sum, so these ids are pooled here instead of in the table.
        cells = torch.repeat_interleave(lengths).to(batch.dense.device)
        rows = cells // len(slots.names)
        singles = Slots(["id"], slots.ids, torch.arange(len(slots.ids) + 1), slots.weights)
        ids = self.look_up(batch, singles, "sum", rows).squeeze(1)
        fields = _add_up(ids, cells, len(lengths)).view(len(batch), len(slots.names), self.width)
        return fields, _add_up(ids * ids, rows, len(batch))

    def feature_axes(self) -> dict[str, tuple[str, ...]]:
        return {"dense_factors": ("dense", "")}


def _add_up(rows: torch.Tensor, groups: torch.Tensor, count: int) -> torch.Tensor:
    """Each group's sum. Each device has one operator that adds in a fixed order."""
    totals = rows.new_zeros(count, rows.shape[1])
    return totals.index_add_(0, groups, rows) if rows.is_cpu else totals.index_put_((groups,), rows, accumulate=True)
