"""A built-in model in plain tensor operations, which `torch.export` and ONNX can hold."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.models.base import Model, Pooled
from oarlock.models.dense import LIMIT, DenseTransform
from oarlock.models.retrieval.base import Retriever
from oarlock.models.weights import WeightTransform
from oarlock.serving.version import Version


class Dictionary(torch.nn.Module):
    """Finds the values of int64 keys. ONNX has no search, so this is a binary search with its loop written out."""

    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        order = keys.argsort()
        self.register_buffer("keys", keys[order] if len(keys) else torch.zeros(1, dtype=torch.int64))
        self.register_buffer("values", values[order] if len(keys) else values.new_zeros(1, values.shape[1]))

    def forward(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Each key's values, or zeros, and whether it is here."""
        last = len(self.keys) - 1
        places = torch.zeros_like(wanted)
        for bit in reversed(range(last.bit_length())):
            further = (places + (1 << bit)).clamp(max=last)
            places = torch.where(self.keys.index_select(0, further) <= wanted, further, places)
        found = self.keys.index_select(0, places) == wanted
        return torch.where(found[:, None], self.values.index_select(0, places), self.values.new_zeros(())), found


class FrozenNetwork(torch.nn.Module):
    """From raw numbers and ids to predictions, or to a retrieval model's queries.

    Without `table`, the caller gives each id's row too.
    """

    origins: Tensor

    def __init__(self, version: Version, *, table: bool) -> None:
        super().__init__()
        model = version.model
        assert isinstance(model, Model)
        self.objective = version.objective
        self.table = Dictionary(*model.embed.all_rows()) if table and model.embed is not None else None
        without_table: dict[int, Any] = {} if model.embed is None else {id(model.embed): torch.nn.Identity()}
        if isinstance(model, Retriever):
            without_table[id(model.catalogue)] = torch.nn.Identity()
        self.model = copy.deepcopy(model, without_table)
        self.weight_transform = _Weights(model.inputs.weights or WeightTransform())
        schema = version.schema
        origins = [schema.origin_of(name) for name, width in schema.dense_widths.items() for _ in range(width)]
        self.register_buffer("origins", torch.tensor(origins, dtype=torch.float64))

    def forward(
        self,
        dense: Tensor | None = None,
        ids: Tensor | None = None,
        lengths: Tensor | None = None,
        weights: Tensor | None = None,
        embeddings: Tensor | None = None,
    ) -> Tensor:
        if dense is None:
            assert lengths is not None
            numbers = torch.zeros(lengths.shape[0], 0)
        else:
            numbers = _transformed(self.model.dense, (dense - self.origins).float())
        if ids is None or lengths is None:
            fields = numbers.new_zeros(numbers.shape[0], 0, self.model.width)
            pooled = Pooled(fields, numbers.new_zeros(numbers.shape[0], self.model.width), {})
        else:
            rows = embeddings if self.table is None else self.table(ids)[0]
            assert rows is not None
            factors = rows.new_ones(ids.shape[0]) if weights is None else self.weight_transform(ids, weights)
            pooled = self._pool(rows * factors[:, None], factors[:, None], lengths)
        if isinstance(self.model, Retriever):
            return self.model.queries(pooled, self.model.query_columns(numbers))
        return self.objective.predictions(self.model.shaped(self.model.logits(pooled, numbers)))

    def _pool(self, rows: Tensor, factors: Tensor, lengths: Tensor) -> Pooled:
        inputs = self.model.inputs
        shape = (*lengths.shape, rows.shape[1])
        sizes = lengths.flatten()
        ends = sizes.cumsum(0)
        # An id's cell is the number of cells that end at or before its place.
        cells = sizes.new_zeros(rows.shape[0] + 1).scatter_add(0, ends, torch.ones_like(sizes)).cumsum(0)[:-1]
        limits = torch.tensor([inputs.max_lens.get(slot, 2**62) for slot in range(inputs.slots)])
        firsts = ends - lengths.minimum(limits).flatten()
        is_kept = (torch.arange(rows.shape[0]) >= firsts.index_select(0, cells))[:, None]
        index = cells[:, None]

        def summed(values: Tensor) -> Tensor:
            totals = values.new_zeros(sizes.shape[0], values.shape[1])
            return totals.scatter_add(0, index.expand_as(values), values * is_kept if inputs.max_lens else values)

        fields = rows.new_zeros(shape)
        squares = rows.new_zeros(shape)
        for pooling in dict.fromkeys(self.model.poolings.values()):
            if pooling == "max":
                lowest = rows.new_full((sizes.shape[0], rows.shape[1]), -torch.inf)
                highest = lowest.scatter_reduce(0, index.expand_as(rows), rows.where(is_kept, -torch.inf), "amax")
                own = torch.where(sizes[:, None] > 0, highest, 0.0)
            elif pooling == "mean":
                totals = summed(factors)
                own = torch.where(totals != 0, summed(rows) / totals, 0.0)
            else:
                own = summed(rows)
            chosen = torch.tensor([[self.model.poolings.get(slot) == pooling] for slot in range(inputs.slots)])
            fields = torch.where(chosen, own.view(shape), fields)
            squares = torch.where(chosen, (summed(rows * rows) if pooling == "sum" else own * own).view(shape), squares)
        sequences = {
            slot: _last(rows, ends.view(lengths.shape)[:, slot], lengths[:, slot], inputs.length_of(slot))
            for slot in inputs.histories
            if slot not in self.model.poolings
        }
        return Pooled(fields, squares.sum(1), sequences)


def _last(rows: Tensor, ends: Tensor, lengths: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """What `SparseEmbedding.sequence` gives, for cells with these ends among `rows`."""
    counts = lengths.clamp(max=most)[:, None]
    mask = torch.arange(most) < counts
    places = torch.where(mask, ends[:, None] - counts + torch.arange(most) + 1, 0)
    padded = torch.cat([rows.new_zeros(1, rows.shape[1]), rows])
    return padded.index_select(0, places.flatten()).view(lengths.shape[0], most, rows.shape[1]), mask


class _Weights(torch.nn.Module):
    """`WeightTransform`, which itself works in NumPy."""

    def __init__(self, transform: WeightTransform) -> None:
        super().__init__()
        self.scale = transform.scale
        # Each fitted entry is an id, and then its rate, gain and shift.
        terms = torch.from_numpy(np.array([entry[1:] for entry in transform.fitted]).reshape(-1, 3))
        self.terms = Dictionary(torch.tensor([entry[0] for entry in transform.fitted]), terms)
        self.is_fitted = bool(transform.fitted)

    def forward(self, ids: Tensor, raw: Tensor) -> Tensor:
        scaled = raw.abs() / self.scale
        weights = raw.sign() * (scaled.clamp(max=1) + scaled.clamp(min=1).log())
        if self.is_fitted:
            terms, found = self.terms(ids)
            rate, gain, shift = terms.unbind(1)
            weights = torch.where(found, (raw.sign() * torch.log1p(raw.abs() * rate) * gain + shift).float(), weights)
        return weights.clamp(-LIMIT, LIMIT)


def _transformed(transform: DenseTransform, raw: Tensor) -> Tensor:
    """ONNX computes log1p as log(1 + x), and in float32 a large gain would magnify what that loses."""
    missing = raw.isnan()
    known = torch.where(missing, 0.0, raw)
    squashed = known.sign() * torch.log1p((known.abs() * transform.rate).double()).float()
    values = (squashed.double() * transform.gain + transform.shift).float().clamp(-LIMIT, LIMIT)
    return transform.extended(torch.where(missing, 0.0, values), raw)
