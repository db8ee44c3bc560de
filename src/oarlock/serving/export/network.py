"""A built-in model in plain tensor operations, which `torch.export` and ONNX can hold."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.models import ClickModel, DenseTransform, WeightTransform
from oarlock.models.base import Pooled
from oarlock.models.dense import LIMIT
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
    """From raw numbers and ids to probabilities. Without `table`, the caller gives each id's row too."""

    origins: Tensor

    def __init__(self, version: Version, *, table: bool) -> None:
        super().__init__()
        model = version.model
        assert isinstance(model, ClickModel)
        self.pooling = "sum" if model.embed is None else model.embed.pooling
        self.table = Dictionary(*model.embed.all_rows()) if table and model.embed is not None else None
        without_table: dict[int, Any] = {} if model.embed is None else {id(model.embed): torch.nn.Identity()}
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
            pooled = Pooled(fields, numbers.new_zeros(numbers.shape[0], self.model.width))
        else:
            rows = embeddings if self.table is None else self.table(ids)[0]
            assert rows is not None
            factors = rows.new_ones(ids.shape[0]) if weights is None else self.weight_transform(ids, weights)
            pooled = self._pool(rows * factors[:, None], factors[:, None], lengths)
        logits = self.model.logits(pooled, numbers)
        return (logits if self.model.inputs.labels else logits.squeeze(1)).double().sigmoid()

    def _pool(self, rows: Tensor, factors: Tensor, lengths: Tensor) -> Pooled:
        sizes = lengths.flatten()
        # An id's cell is the number of cells that end at or before its place.
        ends = sizes.new_zeros(rows.shape[0] + 1).scatter_add(0, sizes.cumsum(0), torch.ones_like(sizes))
        cells = ends.cumsum(0)[:-1, None]

        def summed(values: Tensor) -> Tensor:
            return values.new_zeros(sizes.shape[0], values.shape[1]).scatter_add(0, cells.expand_as(values), values)

        if self.pooling == "max":
            lowest = rows.new_full((sizes.shape[0], rows.shape[1]), -torch.inf)
            fields = torch.where(sizes[:, None] > 0, lowest.scatter_reduce(0, cells.expand_as(rows), rows, "amax"), 0.0)
        elif self.pooling == "mean":
            totals = summed(factors)
            fields = torch.where(totals != 0, summed(rows) / totals, 0.0)
        else:
            fields = summed(rows)
        squares = summed(rows * rows) if self.pooling == "sum" else fields * fields
        shape = (*lengths.shape, rows.shape[1])
        return Pooled(fields.view(shape), squares.view(shape).sum(1))


class _Weights(torch.nn.Module):
    """`WeightTransform`, which itself works in NumPy."""

    def __init__(self, transform: WeightTransform) -> None:
        super().__init__()
        self.scale = transform.scale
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
    values = torch.where(missing, 0.0, values)
    return torch.cat([values, missing[:, transform.flagged].float()], 1) if transform.flagged else values
