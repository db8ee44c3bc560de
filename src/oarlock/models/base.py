"""What every built-in model shares: one table, the transforms of raw values and the shape of the output."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from oarlock.data import Batch, Slots
from oarlock.models.dense import DenseTransform
from oarlock.models.weights import WeightTransform
from oarlock.nn import SparseEmbedding
from oarlock.nn.pooling import Pooling

SEQUENCE_LENGTH = 50


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Describes the batches that a model will get. Slots are given by their places.

    Attributes:
        slots: The number of sparse columns.
        dense: The transform of the dense columns.
        labels: The length of the list of labels. None is a single label, and outputs of shape `[rows]`.
        table: Makes the table, given its width.
        count_clicks: Whether training tells the table the (first) label, which `ShowClickEntry` needs.
        weights: The transform of the ids' weights. None leaves them raw.
        poolings: For the slots that are not pooled as the table's others.
        max_lens: For the slots that keep only their last ids.
        histories: For each slot that lists earlier items, the slot of the row's own item.
    """

    slots: int
    dense: DenseTransform
    labels: int | None = None
    table: Callable[[int], SparseEmbedding] = SparseEmbedding
    count_clicks: bool = False
    weights: WeightTransform | None = None
    poolings: Mapping[int, Pooling] = dataclasses.field(default_factory=dict)
    max_lens: Mapping[int, int] = dataclasses.field(default_factory=dict)
    histories: Mapping[int, int] = dataclasses.field(default_factory=dict)

    @property
    def outputs(self) -> int:
        """The number of outputs in a row."""
        return self.labels or 1

    def length_of(self, slot: int) -> int:
        """How many ids of a slot count when it is read in order."""
        return self.max_lens.get(slot, SEQUENCE_LENGTH)


class Pooled(NamedTuple):
    """Stands for a batch whose ids have been looked up already, as in an exported model.

    Attributes:
        fields: The pooled row of each slot, `[rows, slots, width]`.
        squares: The sum of the features' squared rows, `[rows, width]`.
        sequences: What `Model.sequence` gives for each slot that is read in order.
    """

    fields: torch.Tensor
    squares: torch.Tensor
    sequences: Mapping[int, tuple[torch.Tensor, torch.Tensor]]


class Model(torch.nn.Module):
    """The base of the built-in models. All slots share one table, `embed`, which is None if there are no slots.

    Args:
        unpooled: The slots that the model reads in a way of its own. Their `fields` are zeros.

    Attributes:
        poolings: How each of the other slots is pooled.
    """

    def __init__(self, inputs: Inputs, width: int, unpooled: Sequence[int] = ()) -> None:
        super().__init__()
        self.inputs = inputs
        self.width = width
        self.dense = inputs.dense
        self.embed = inputs.table(width) if inputs.slots else None
        usual = "sum" if self.embed is None else self.embed.pooling
        self.poolings = {k: inputs.poolings.get(k, usual) for k in range(inputs.slots) if k not in unpooled}
        self._groups: dict[Pooling, list[int]] = {}
        for slot, pooling in self.poolings.items():
            self._groups.setdefault(pooling, []).append(slot)
        grouped = [slot for slots in self._groups.values() for slot in slots] + sorted(unpooled)
        self._order = sorted(range(inputs.slots), key=grouped.__getitem__)

    def forward(self, batch: Batch) -> Any:
        """`[rows]`, or `[rows, n]` for a list of labels."""
        return self.shaped(self.logits(self.prepared(batch), self.dense(batch.dense)))

    def logits(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        """`[rows, outputs]`, from a batch and its transformed dense columns. Each model defines it."""
        raise NotImplementedError

    def start_at(self, logits: torch.Tensor) -> None:
        """Before training, make the model give about these outputs for every row. Only some models can."""

    def shaped(self, logits: torch.Tensor) -> torch.Tensor:
        return logits if self.inputs.labels else logits.squeeze(1)

    def prepared(self, batch: Batch) -> Batch:
        """The batch with its long lists cut, and its ids' weights transformed."""
        sparse = batch.sparse
        if self.inputs.max_lens:
            sparse = sparse.last({sparse.names[slot]: most for slot, most in self.inputs.max_lens.items()})
        if self.inputs.weights is not None:
            sparse = self.inputs.weights(sparse)
        return batch if sparse is batch.sparse else dataclasses.replace(batch, sparse=sparse)

    def fields(self, batch: Batch | Pooled) -> torch.Tensor:
        """The pooled row of each slot: `[rows, slots, width]`."""
        if isinstance(batch, Pooled):
            return batch.fields
        return self.joined(batch, [self.look_up(batch, slots, pooling) for slots, pooling in self.groups(batch)])

    def groups(self, batch: Batch) -> list[tuple[Slots, Pooling]]:
        """The slots that are pooled alike, and so take one lookup."""
        sparse = batch.sparse
        return [
            (sparse if len(slots) == self.inputs.slots else sparse[[sparse.names[k] for k in slots]], pooling)
            for pooling, slots in self._groups.items()
        ]

    def joined(self, batch: Batch, groups: list[torch.Tensor]) -> torch.Tensor:
        """The fields of the `groups`, in the order of the slots."""
        if len(groups) == 1 and len(self.poolings) == self.inputs.slots:
            return groups[0]
        unpooled = batch.dense.new_zeros(len(batch), self.inputs.slots - len(self.poolings), self.width)
        return torch.cat([*groups, unpooled], 1)[:, self._order]

    def sequence(self, batch: Batch | Pooled, slot: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A slot's last rows in order, `[rows, length, width]`, and a mask of the real ones, which come first."""
        if isinstance(batch, Pooled):
            return batch.sequences[slot]
        assert self.embed is not None
        slots = batch.sparse[batch.sparse.names[slot]]
        return self.embed.sequence(slots, self.inputs.length_of(slot), clicks=self._clicks(batch))

    def real(self, batch: Batch | Pooled, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The rows and places of a sequence that are worth computing. In an export, shapes cannot follow the mask."""
        if isinstance(batch, Pooled):
            every = torch.arange(mask.shape[0] * mask.shape[1])
            return every // mask.shape[1], every % mask.shape[1]
        return mask.nonzero().unbind(1)

    def look_up(self, batch: Batch, slots: Slots, pooling: Pooling, rows: torch.Tensor | None = None) -> torch.Tensor:
        """`rows` gives the batch's row for each row of `slots`, if they differ."""
        assert self.embed is not None
        clicks = self._clicks(batch)
        clicks = clicks if clicks is None or rows is None else clicks[rows]
        found: torch.Tensor = self.embed(slots, pooling=pooling, clicks=clicks)
        return found

    def feature_axes(self) -> dict[str, tuple[str, ...]]:
        """For each of this module's own parameters with an axis of features, what its axes hold.

        "slots" is an equal run for each slot, "dense" the transformed dense columns, "both" the two in a row,
        "raw" the dense columns as read, "pieces" and "buckets" those of the transform, and "" anything else. Any
        module within a model may have this method.
        """
        return {}

    def _clicks(self, batch: Batch) -> torch.Tensor | None:
        if not (self.inputs.count_clicks and self.training) or batch.label is None:
            return None
        return (batch.label[:, 0] if self.inputs.labels else batch.label).nan_to_num(0.0)
