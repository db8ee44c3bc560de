"""A stored model's tables, frozen for scoring. A delta makes a new table out of the old."""

import copy
import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from oarlock.checkpoint import Reader, merging
from oarlock.data import Slots
from oarlock.errors import StoreError
from oarlock.nn import plan
from oarlock.nn.backing import Backing
from oarlock.nn.embedding import SparseEmbedding, tables_of
from oarlock.table.columns import Columns
from oarlock.table.stores.frozen import FrozenRows, FrozenTable


class ServedRows(FrozenRows):
    """The table `name` of `reader`, made of `pieces`."""

    def __init__(self, reader: Reader, name: str, pieces: Iterable[Columns]) -> None:
        stored = reader.manifest.tables[name]
        super().__init__(stored.rows, stored.spec["dim"], pieces)
        if not self.whole:
            raise StoreError(f"{reader.path} is damaged: table {name!r} does not come to {stored.rows:,} rows in order")

    def after(self, delta: Reader, name: str) -> "ServedRows":
        stored = delta.manifest.tables[name]
        if not stored.parts and not stored.removed_parts:
            return self
        empty: Columns = {"ids": self.ids[:0], "weight": self.weight[:0]}
        return ServedRows(delta, name, merging.applied(self.pieces(), [(delta.rows(name), delta.removed(name))], empty))


def copy_with(model: torch.nn.Module, tables: Mapping[str, ServedRows]) -> torch.nn.Module:
    """A copy of `model` for scoring. It reads `tables`, which the caller must keep alive, and has no other rows."""
    replacements: dict[int, Any] = {}
    for name, module in tables_of(model).items():
        spec = module._backing.spec
        replacements[id(module._backing)] = Backing(spec, FrozenTable(spec, tables[name]) if name in tables else None)
    model = copy.deepcopy(model, replacements).cpu().eval()
    for name, module in tables_of(model).items():
        plain = type(module) is SparseEmbedding and module.handle.dtype == torch.float32
        if name in tables and plain and module.pooling == "sum" and not _holds(tables[name], module.padding_id):
            vars(module)["forward"] = functools.partial(_forward, module, weakref.proxy(tables[name]))
    return model


def _holds(rows: ServedRows, padding: int | None) -> bool:
    """Training never stores the padding id, but a table that was loaded, as from Paddle, may have a row for it."""
    return padding is not None and bool(rows.find(np.array([padding], np.uint64))[0] >= 0)


def _forward(module: SparseEmbedding, rows: ServedRows, ids: Slots | torch.Tensor, **counts: Any) -> torch.Tensor:
    """The usual lookup in one step. Finding the distinct ids first pays only for gradients and remote shards."""
    if not isinstance(ids, Slots):
        return SparseEmbedding.forward(module, ids)
    return torch.from_numpy(rows.sums(*plan.checked(ids)).reshape(*ids._shape, module.dim))
