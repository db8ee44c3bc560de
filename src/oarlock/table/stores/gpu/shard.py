"""A worker's shard on its GPU, as a server's session sees it. That serves all but the lookups and steps of training."""

from collections.abc import Collection
from typing import Any

from numpy.typing import NDArray

from oarlock.table import eviction
from oarlock.table.api import ids_to_tensor
from oarlock.table.columns import Columns
from oarlock.table.hashing import Ids, Ints
from oarlock.table.shard import Missing, Shard, Sizes
from oarlock.table.stores.gpu.table import GpuTable


class GpuShard(Shard):
    def __init__(self, table: GpuTable) -> None:
        super().__init__(table.spec)
        self._table = table

    def sizes(self) -> Sizes:
        return self._table.sizes()

    def reset(self, sizes: Sizes) -> None:
        self._table.reset(sizes)

    def pull(self, ids: Ids, missing: Missing, *, with_state: bool = False) -> Columns:
        pulled = self._table.pull(ids_to_tensor(ids), missing, with_state=with_state)()
        return {"weight": pulled.weight.numpy(), "state": pulled.state.numpy()}

    def read(self, ids: Ids, names: Collection[str]) -> dict[str, NDArray[Any]]:
        return self._table.read(ids, list(names))

    def write(self, columns: Columns) -> None:
        self._table.write(columns)

    def export(self, start: int, stop: int, names: Collection[str]) -> dict[str, NDArray[Any]]:
        return dict(self._table._export(start, stop, list(names))[0])

    def shrink(self, decay: float, min_score: float, max_idle: int | None) -> int:
        return self._table.shrink(decay, min_score, max_idle)

    def sweep(self) -> None:
        self._table._sweep()

    def idle_lengths(self, now: int) -> Ints:
        return self._table._idle_lengths(now)

    def histogram(self, cutoff: eviction.Cutoff) -> Ints:
        return self._table._histogram(cutoff)

    def evict(self, cutoff: eviction.Cutoff) -> int:
        before = self.sizes().rows
        self._table._evict(cutoff)
        return before - self.sizes().rows
