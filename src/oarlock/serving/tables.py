"""A stored model's tables, for scoring: a base that never changes, with its deltas laid over it."""

import copy
import fcntl
import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.checkpoint import Reader, merging
from oarlock.data import Slots
from oarlock.errors import StoreError
from oarlock.nn import plan, pooling
from oarlock.nn.backing import Backing
from oarlock.nn.embedding import SparseEmbedding, tables_of
from oarlock.runtime import headroom
from oarlock.table import memory, penalty
from oarlock.table.columns import Columns
from oarlock.table.hashing import Floats, Ids, hash_order
from oarlock.table.stores.disk.file import default_folder
from oarlock.table.stores.frozen import FrozenRows, FrozenTable


class Layer(NamedTuple):
    """What one or more deltas have changed. An id that they removed has a row of zeros, and is not `live`."""

    rows: FrozenRows
    live: NDArray[np.bool_]

    @classmethod
    def of(cls, parts: Iterable[tuple[Ids, Floats, NDArray[np.bool_]]]) -> "Layer":
        """From ids, their rows and whether they are live, oldest first."""
        ids, weight, live = map(np.concatenate, zip(*parts, strict=True))
        order = hash_order(ids)  # It is stable, so the last entry of an id is its newest.
        newest = order[np.append(ids[order][1:] != ids[order][:-1], True)[: len(ids)]]
        rows = FrozenRows.allocate(len(newest), weight.shape[1])
        rows.fill([{"ids": ids[newest], "weight": weight.take(newest, 0)}])
        return cls(rows, live[newest])

    def over(self, base: FrozenRows) -> "Layer":
        """This layer, to lie right on `base`. Removed ids that `base` never had are dropped, or they would pile up."""
        needed = self.live.copy()
        needed[~self.live] = base.holds(self.rows.ids[~self.live])
        if needed.all():
            return self
        return Layer.of([(self.rows.ids[needed], self.rows.weight[needed], self.live[needed])])


class ServedRows:
    """A table. It never changes: a delta gives another, which shares the base and the older layers."""

    def __init__(self, base: FrozenRows, layers: tuple[Layer, ...], size: int) -> None:
        self._base = base
        self._layers = layers
        self._size = size

    @classmethod
    def load(cls, base: Reader, name: str, shared_folder: Path | None) -> "ServedRows":
        """Processes that give the same `shared_folder` hold the rows once between them."""
        stored = base.manifest.tables[name]
        if shared_folder is None:
            row_bytes = 4 * stored.spec["dim"] + 12  # Its floats, its id, and its share of the index.
            fits = stored.rows * row_bytes <= headroom.available() // 2
            rows = FrozenRows.allocate(stored.rows, stored.spec["dim"], memory.zeros if fits else _zeros_on_disk)
            _fill(rows, base, name)
        else:
            rows = _map_shared(base, name, shared_folder)
        return cls(rows, (), stored.rows)

    def __len__(self) -> int:
        return self._size

    def look_up(self, ids: Ids) -> tuple[Floats, NDArray[np.bool_]]:
        weight = np.zeros((len(ids), self._base.weight.shape[1]), np.float32)
        found = self._base.copy_into(weight, ids) >= 0
        for layer in self._layers:
            places = layer.rows.copy_into(weight, ids)
            found = np.where(places >= 0, layer.live[places], found)
        return weight, found

    def pieces(self) -> Iterator[Columns]:
        deltas: list[tuple[merging.Pieces, merging.Pieces]] = [
            ([{"ids": rows.ids[live], "weight": rows.weight[live]}], [{"ids": rows.ids[~live]}])
            for rows, live in self._layers
        ]
        return merging.applied(
            self._base.pieces(), deltas, {"ids": self._base.ids[:0], "weight": self._base.weight[:0]}
        )

    def after(self, delta: Reader, name: str) -> "ServedRows":
        stored = delta.manifest.tables[name]
        parts = [(piece["ids"], piece["weight"], np.ones(len(piece["ids"]), np.bool_)) for piece in delta.rows(name)]
        for piece in delta.removed(name):
            count = len(piece["ids"])
            parts.append((piece["ids"], np.zeros((count, stored.spec["dim"]), np.float32), np.zeros(count, np.bool_)))
        if not any(len(ids) for ids, _, _ in parts):
            return self
        top = Layer.of(parts)
        if self._size + top.live.sum() - self.look_up(top.rows.ids)[1].sum() != stored.rows:
            raise _damaged(delta, name)
        # Each layer stays more than twice as large as the next. So layers are few, and a row is rarely merged again.
        layers = list(self._layers)
        while layers and len(layers[-1].live) <= 2 * len(top.live):
            top = Layer.of((rows.ids, rows.weight, live) for rows, live in (layers.pop(), top))
        layers.append(top if layers else top.over(self._base))
        return ServedRows(self._base, tuple(layer for layer in layers if len(layer.live)), stored.rows)


def _fill(rows: FrozenRows, base: Reader, name: str) -> None:
    stored = base.manifest.tables[name]
    pieces = base.rows(name)
    if stored.has_penalty:
        pieces = (penalty.settled(stored.dtype, piece, stored.step) for piece in pieces)
    if not rows.fill(pieces):
        raise _damaged(base, name)


def _damaged(reader: Reader, name: str) -> StoreError:
    rows = reader.manifest.tables[name].rows
    return StoreError(f"{reader.path} is damaged: table {name!r} does not come to {rows:,} rows in order")


def _zeros_on_disk(count: int, dtype: Any) -> NDArray[Any]:
    """A mapped file without a name. The system keeps in memory those of its pages that are read most."""
    try:
        with tempfile.TemporaryFile(dir=default_folder()) as file:
            os.posix_fallocate(file.fileno(), 0, count * np.dtype(dtype).itemsize + 1)
            pages = mmap.mmap(file.fileno(), 0)
    except OSError as error:
        raise StoreError(f"the table needs the disk, and {default_folder()}: {error.strerror}; set TMPDIR") from None
    pages.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(pages, dtype, count)


def _map_shared(base: Reader, name: str, folder: Path) -> FrozenRows:
    """The first process to come copies the table into a file, and all map that.

    Mapping the model's own files would spare the copy, but a `cp` over them would then change rows under a request.
    """
    stored = base.manifest.tables[name]
    path = folder / f"{base.checksum}-{list(base.manifest.tables).index(name)}.rows"

    def mapped(file: Path) -> FrozenRows:
        end = 0

        def allocator(count: int, dtype: Any) -> NDArray[Any]:
            nonlocal end
            start = end
            end += (count * np.dtype(dtype).itemsize // mmap.PAGESIZE + 1) * mmap.PAGESIZE
            if os.fstat(opened.fileno()).st_size < end:
                os.posix_fallocate(opened.fileno(), 0, end)  # On a full disk, writing to the map would be a SIGBUS.
            return np.frombuffer(mmap.mmap(opened.fileno(), end - start, offset=start), dtype, count)

        with file.open("r+b") as opened:
            return FrozenRows.allocate(stored.rows, stored.spec["dim"], allocator)

    try:
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                for old in folder.glob("*.rows"):
                    if not old.name.startswith(base.checksum):
                        old.unlink()  # Its pages last for as long as a process maps them.
                draft = folder / "draft.rows"
                draft.touch()
                _fill(mapped(draft), base, name)
                draft.rename(path)
            return mapped(path)
    except OSError as error:
        raise StoreError(f"cannot share the table through {folder}: {error.strerror}; set TMPDIR") from None


def copy_with(model: torch.nn.Module, tables: Mapping[str, ServedRows]) -> torch.nn.Module:
    """A copy of `model` for scoring. It reads `tables`, which the caller must keep alive, and has no other rows."""
    replacements: dict[int, Any] = {}
    for name, module in tables_of(model).items():
        spec = module._backing.spec
        table = FrozenTable(spec, tables[name]) if name in tables else None
        replacements[id(module._backing)] = Backing(spec, table, gpu_bytes=0)
    model = copy.deepcopy(model, replacements).cpu().eval()
    for name, module in tables_of(model).items():
        plain = type(module) is SparseEmbedding and module.handle.dtype == torch.float32
        if name in tables and plain and not _holds(tables[name], module.padding_id):
            vars(module)["forward"] = functools.partial(_forward, module, weakref.proxy(tables[name]))
    return model


def _holds(rows: ServedRows, padding: int | None) -> bool:
    """Training never stores the padding id, but a table that was loaded, as from Paddle, may have a row for it."""
    return padding is not None and bool(rows.look_up(np.array([padding], np.uint64))[1][0])


def _forward(module: SparseEmbedding, rows: ServedRows, ids: Slots | torch.Tensor, **options: Any) -> torch.Tensor:
    """The usual lookup, but it skips finding the distinct ids, which pays only for gradients and remote shards."""
    if not isinstance(ids, Slots) or (options.get("pooling") or module.pooling) != "sum":
        return SparseEmbedding.forward(module, ids, pooling=options.get("pooling"))
    wanted, offsets, factors = plan.checked(ids)
    cells = pooling.Cells(np.arange(len(wanted)), offsets, factors)
    sums = pooling.pool(rows.look_up(wanted)[0], cells, "sum")
    return torch.from_numpy(sums.reshape(*ids._shape, module.dim)).to(module.handle.device)
