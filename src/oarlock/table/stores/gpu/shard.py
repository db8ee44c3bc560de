"""A worker's shard on its GPU, as a server's session sees it. That serves all but the lookups and steps of training."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from oarlock.table import eviction
from oarlock.table.api import ids_to_tensor
from oarlock.table.columns import Columns
from oarlock.table.hashing import Ids, Ints
from oarlock.table.shard import Missing, Shard, Sizes
from oarlock.table.stores.gpu.table import GpuTable


class GpuShard(Shard):
    """Reads have a stream of their own: the worker's may be held up by a collective that waits for the reader."""

    def __init__(self, table: GpuTable) -> None:
        super().__init__(table.spec)
        self.table = table
        self._reads = torch.cuda.Stream(table.device) if table.device.type == "cuda" else None
        self._order_reads()

    @contextlib.contextmanager
    def changing(self) -> Iterator[GpuTable]:
        """Changes run on their thread's stream, one after another."""
        if self._reads is not None:
            torch.cuda.current_stream(self.table.device).wait_stream(self._reads)  # Which follows earlier changes.
        try:
            yield self.table
        finally:
            self._order_reads()

    def sizes(self) -> Sizes:
        with self._reading() as table:
            return table.sizes()

    def reset(self, sizes: Sizes) -> None:
        with self.changing() as table:
            table.reset(sizes)

    def pull(self, ids: Ids, missing: Missing, *, with_state: bool = False) -> Columns:
        with self.changing() if missing == "create" else self._reading() as table:
            pulled = table.pull(ids_to_tensor(ids), missing, with_state=with_state)()
        return {"weight": pulled.weight.numpy(), "state": pulled.state.numpy()}

    def read(self, ids: Ids, names: Collection[str]) -> dict[str, NDArray[Any]]:
        with self._reading() as table:
            return table.read(ids, list(names))

    def write(self, columns: Columns) -> None:
        with self.changing() as table:
            table.write(columns)

    def export(self, start: int, stop: int, names: Collection[str]) -> dict[str, NDArray[Any]]:
        with self._reading() as table:
            return dict(table._export(start, stop, list(names))[0])

    def shrink(self, decay: float, min_score: float, max_idle: int | None) -> int:
        with self.changing() as table:
            return table.shrink(decay, min_score, max_idle)

    def sweep(self) -> None:
        with self.changing() as table:
            table._sweep()

    def idle_lengths(self, now: int) -> Ints:
        with self._reading() as table:
            return table._idle_lengths(now)

    def histogram(self, cutoff: eviction.Cutoff) -> Ints:
        with self._reading() as table:
            return table._histogram(cutoff)

    def evict(self, cutoff: eviction.Cutoff) -> int:
        with self.changing() as table:
            before = table.sizes().rows
            table._evict(cutoff)
            return before - table.sizes().rows

    @contextlib.contextmanager
    def _reading(self) -> Iterator[GpuTable]:
        with contextlib.nullcontext() if self._reads is None else torch.cuda.stream(self._reads):
            yield self.table

    def _order_reads(self) -> None:
        """Later reads see all that this thread has asked of the GPU so far."""
        if self._reads is not None:
            self._reads.wait_stream(torch.cuda.current_stream(self.table.device))
