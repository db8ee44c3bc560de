"""What every built-in model shares: one table, the transforms of raw values and the shape of the output."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch

from oarlock.data import Batch, Slots
from oarlock.models.dense import DenseTransform
from oarlock.models.weights import WeightTransform
from oarlock.nn import SparseEmbedding


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Describes the batches that a model will get.

    Attributes:
        slots: The number of sparse columns.
        dense: The transform of the dense columns.
        labels: The length of the list of labels. None is a single label, and logits of shape `[rows]`.
        table: Makes the table, given its width.
        count_clicks: Whether training tells the table the (first) label, which `ShowClickEntry` needs.
        weights: The transform of the ids' weights. None leaves them raw.
    """

    slots: int
    dense: DenseTransform
    labels: int | None = None
    table: Callable[[int], SparseEmbedding] = SparseEmbedding
    count_clicks: bool = False
    weights: WeightTransform | None = None

    @property
    def outputs(self) -> int:
        """The number of logits in a row."""
        return self.labels or 1


class Pooled(NamedTuple):
    """Stands for a batch whose ids have been looked up already, as in an exported model.

    Attributes:
        fields: The pooled row of each slot, `[rows, slots, width]`.
        squares: The sum of the features' squared rows, `[rows, width]`.
    """

    fields: torch.Tensor
    squares: torch.Tensor


class ClickModel(torch.nn.Module):
    """The base of the built-in models. All slots share one table, `embed`, which is None if there are no slots."""

    def __init__(self, inputs: Inputs, width: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.width = width
        self.dense = inputs.dense
        self.embed = inputs.table(width) if inputs.slots else None

    def forward(self, batch: Batch) -> torch.Tensor:
        """Logits: `[rows]`, or `[rows, n]` for a list of labels."""
        if self.inputs.weights is not None and batch.sparse.weights is not None:
            batch = dataclasses.replace(batch, sparse=self.inputs.weights(batch.sparse))
        logits = self.logits(batch, self.dense(batch.dense))
        return logits if self.inputs.labels else logits.squeeze(1)

    def logits(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        """`[rows, outputs]`, from a batch and its transformed dense columns. Each model defines it."""
        raise NotImplementedError

    def fields(self, batch: Batch | Pooled) -> torch.Tensor:
        """The pooled row of each slot: `[rows, slots, width]`."""
        return batch.fields if isinstance(batch, Pooled) else self._look_up(batch, batch.sparse, slice(None))

    def ids(self, batch: Batch, cells: torch.Tensor) -> torch.Tensor:
        """The weighted row of each id, unpooled: `[ids, width]`. `cells` is the cell that each id is in."""
        sparse = batch.sparse
        singles = Slots(["id"], sparse.ids, torch.arange(len(sparse.ids) + 1), sparse.weights)
        return self._look_up(batch, singles, cells // self.inputs.slots).squeeze(1)

    def _look_up(self, batch: Batch, slots: Slots, rows: torch.Tensor | slice) -> torch.Tensor:
        if self.embed is None:
            return batch.dense.new_zeros(len(batch), 0, self.width)
        clicks = None
        if self.inputs.count_clicks and self.training and batch.label is not None:
            clicks = (batch.label[:, 0] if self.inputs.labels else batch.label)[rows]
        found: torch.Tensor = self.embed(slots, clicks=clicks)
        return found
