"""What retrieval models share: the item tower, the sampled softmax, and the search of the whole catalogue."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from oarlock.data import Batch, Slots
from oarlock.models.base import Inputs, Model, Pooled
from oarlock.models.layers import Hidden, Tower
from oarlock.models.retrieval.catalogue import Catalogue
from oarlock.runtime import comm

_SCORES_AT_ONCE = 1 << 23
_ITEMS_AT_ONCE = 1 << 16


@dataclasses.dataclass(frozen=True)
class Items:
    """Describes what a model retrieves.

    Attributes:
        target: The slot that holds a row's item.
        slots: The slots that describe the item, and which the query therefore never sees.
        columns: The same for the raw dense columns.
        negatives: How many items of the catalogue a step draws, beside those of the batch.
        has_labels: Whether the model has other tasks too.
    """

    catalogue: Catalogue
    target: int
    slots: Sequence[int] = ()
    columns: Sequence[int] = ()
    negatives: int = 2048
    has_labels: bool = False


class Retrieved(NamedTuple):
    """A retrieval model's output for each row.

    Attributes:
        values: The outputs for the other tasks' labels.
        queries: The vectors whose dot products with the items' vectors are the scores.
        losses: In training, the sum of the row's losses.
        counts: How many those are.
    """

    values: Tensor | None
    queries: Tensor
    losses: Tensor | None = None
    counts: Tensor | None = None


class Examples(NamedTuple):
    """What a batch teaches: each example's query, the id that it should find, and its row."""

    queries: Tensor
    ids: Tensor
    rows: Tensor


class Retriever(Model):
    """An item's vector is its row in the table, plus a layer over its features if it has any."""

    item_mask: Tensor

    def __init__(self, inputs: Inputs, items: Items, dim: int, unpooled: Sequence[int] = ()) -> None:
        super().__init__(inputs, dim, [items.target, *items.slots, *unpooled])
        self.items = items
        self.catalogue = items.catalogue
        self._steps = 0
        of_item = [k in items.columns for k in inputs.dense.sources]
        self.register_buffer("item_mask", torch.tensor(of_item).bool(), persistent=False)
        self.item_layer = None
        if items.slots or items.columns:
            self.item_layer = Tower(inputs.slots * dim, inputs.dense.width, Hidden([]), dim)
            torch.nn.init.zeros_(self.item_layer.bias)
        self.head = torch.nn.Linear(3 * dim, inputs.outputs) if items.has_labels else None
        self._all_vectors: Tensor | None = None

    def queries(self, batch: Batch | Pooled, dense: Tensor) -> Tensor:
        """`[rows, dim]`. Each model defines it."""
        raise NotImplementedError

    def examples(self, batch: Batch, dense: Tensor) -> tuple[Tensor, Examples]:
        """The queries, and an example for each row that has an item."""
        queries = self.queries(batch, dense)
        target = self.slot(batch, self.items.target)
        rows = torch.repeat_interleave(target.lengths).to(queries.device)
        return queries, Examples(queries[rows], target.ids, rows)

    def finished(self, vectors: Tensor) -> Tensor:
        """The last step of the item tower."""
        return vectors

    def forward(self, batch: Batch) -> Retrieved:
        batch = self.prepared(batch)
        dense = self.query_columns(self.dense(batch.dense))
        if not self.training:
            queries = self.queries(batch, dense)
            return Retrieved(self._values(batch, queries), queries)
        queries, examples = self.examples(batch, dense)
        losses, rows = self._sampled_softmax(examples)
        sums = losses.new_zeros(len(batch)).index_put((rows,), losses, accumulate=True)
        return Retrieved(self._values(batch, queries), queries, sums, rows.bincount(minlength=len(batch)).float())

    def train(self, mode: bool = True) -> Self:
        self._all_vectors = None
        return super().train(mode)

    def get_extra_state(self) -> int:
        """The steps so far, which seed the negatives. In a buffer, they would be sent to all workers at each."""
        return self._steps

    def set_extra_state(self, state: int) -> None:
        self._steps = state
        self._all_vectors = None

    def query_columns(self, dense: Tensor) -> Tensor:
        return dense.masked_fill(self.item_mask, 0.0)

    def slot(self, batch: Batch, place: int) -> Slots:
        return batch.sparse[batch.sparse.names[place]]

    @torch.no_grad()
    def all_vectors(self) -> Tensor:
        """Those of the whole catalogue. They are kept until `train` or `eval` is next called."""
        if self._all_vectors is None:
            places = torch.arange(len(self.catalogue.ids), device=self.item_mask.device)
            self._all_vectors = torch.cat([self._vectors_at(some) for some in places.split(_ITEMS_AT_ONCE)])
        return self._all_vectors

    @torch.no_grad()
    def best(self, batch: Batch, queries: Tensor, count: int) -> Tensor:
        """The places of each row's best items, best first, but for those in its history. -1 where none is left."""
        vectors = self.all_vectors()
        histories = batch.sparse[[batch.sparse.names[slot] for slot in self.inputs.histories]]
        places = self.catalogue.places(histories.ids)
        rows = torch.repeat_interleave(histories.lengths.sum(1)).to(places.device)[places >= 0]
        places = places[places >= 0]
        found = [places.new_empty(0, min(count, len(vectors)))]
        step = max(_SCORES_AT_ONCE // len(vectors), 16)
        for start in range(0, len(queries), step):
            scores = queries[start : start + step].float() @ vectors.T
            own = slice(*torch.searchsorted(rows, rows.new_tensor([start, start + step])).tolist())
            scores[rows[own] - start, places[own]] = -torch.inf
            top = scores.topk(min(count, len(vectors)))
            found.append(top.indices.where(top.values > -torch.inf, -1))
        return torch.cat(found)

    def _sampled_softmax(self, examples: Examples) -> tuple[Tensor, Tensor]:
        """Each example's loss, and its row. All workers have the same candidates, so any layout trains alike."""
        places = self.catalogue.places(examples.ids)
        known = places >= 0
        places = places[known]
        positives = places.cpu().numpy()
        if comm.size() > 1 and comm.lockstep():
            positives = np.concatenate(comm.all_gather_arrays(positives, "the batch's items"))
        self._steps += 1
        size = len(self.catalogue.ids)
        drawn = np.random.default_rng(self._steps).choice(size, min(self.items.negatives, size), replace=False)
        candidates = torch.from_numpy(np.union1d(positives, drawn)).to(places.device)
        # The logQ correction: a negative counts in inverse proportion to its chance of being a candidate.
        shares = self.catalogue.targets[candidates].double() / self.catalogue.targets.sum()
        left_out = (1 - shares) ** len(positives) * (1 - len(drawn) / size)
        corrections = -torch.log1p(-left_out).float()
        logits = torch.addmm(corrections, examples.queries[known], self._vectors_at(candidates).T).float()
        own = torch.searchsorted(candidates, places)
        logits.scatter_add_(1, own[:, None], -corrections[own, None])  # The right item is there for certain.
        return functional.cross_entropy(logits, own, reduction="none"), examples.rows[known]

    def _vectors_at(self, places: Tensor) -> Tensor:
        assert self.embed is not None
        rows = self.embed(self.catalogue.ids[places].cpu())
        if self.item_layer is None:
            return self.finished(rows)
        slots, numbers = self.catalogue.features(places, [str(slot) for slot in self.items.slots])
        raw = numbers.new_zeros(len(places), len(self.dense.rate))
        raw[:, list(self.items.columns)] = numbers
        return self._with_features(rows, slots, raw)

    def _with_features(self, rows: Tensor, slots: Slots, raw: Tensor) -> Tensor:
        assert self.embed is not None and self.item_layer is not None
        fields = rows.new_zeros(len(rows), self.inputs.slots, self.width)
        for name, slot in zip(slots.names, self.items.slots, strict=True):
            fields[:, slot] = self.embed(slots[name], pooling=self.inputs.poolings.get(slot))
        return self.finished(rows + self.item_layer(fields, self.dense(raw).masked_fill(~self.item_mask, 0.0)))

    def _values(self, batch: Batch, queries: Tensor) -> Tensor | None:
        """The other tasks get a layer over the query and the row's own item."""
        if self.head is None:
            return None
        assert self.embed is not None
        rows = self.embed(self.slot(batch, self.items.target))
        if self.item_layer is None:
            items = self.finished(rows)
        else:
            slots = batch.sparse[[batch.sparse.names[slot] for slot in self.items.slots]]
            items = self._with_features(rows, slots, batch.dense)
        return self.shaped(self.head(torch.cat([queries, items, queries * items], 1)))
