"""A table whose shards this process can address, and so calls directly."""

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.profiler.record import record
from oarlock.table import columns, eviction
from oarlock.table.api import Pulled, ids_to_array
from oarlock.table.columns import Columns
from oarlock.table.hashing import Ids, Ints
from oarlock.table.shard import Missing, Shard, Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.sharded import ShardedTable, as_asked


class DirectTable(ShardedTable):
    def __init__(self, spec: TableSpec, key: str | None, shards: list[Shard]) -> None:
        super().__init__(spec, key, len(shards))
        self.shards = shards

    @abc.abstractmethod
    def _turn(self, *, writing: bool) -> AbstractContextManager[object]:
        """Wait for the steps that have been started, and keep others from changing the shards meanwhile."""

    def pull(self, ids: torch.Tensor, missing: Missing, *, with_state: bool = False) -> Callable[[], Pulled]:
        moves_rows = missing == "first" and self.spec.memory is not None
        with self._turn(writing=missing == "create" or moves_rows):
            pulled = self._pull(ids_to_array(ids), missing, with_state)
        return lambda: pulled

    def read_ahead(self, ids: torch.Tensor) -> None:
        with self._turn(writing=False):
            self._read_ahead(ids_to_array(ids))

    def read(self, ids: Ids, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        shares = zip(self.shards, self.split({"ids": ids}), strict=True)
        with self._turn(writing=False):
            return columns.concatenate([shard.read(share["ids"], names) for shard, share in shares])

    def sizes(self) -> Sizes:
        with self._turn(writing=False):
            return Sizes.total(shard.sizes() for shard in self.shards)

    def shard_rows(self) -> list[int]:
        return [shard.sizes().rows for shard in self.shards]

    def shrink(self, decay: float, min_score: float, max_idle: int | None) -> int:
        with self._turn(writing=True):
            return sum(shard.shrink(decay, min_score, max_idle) for shard in self.shards)

    def drop(self) -> None:
        self.shards = []

    def _pull(self, ids: Ids, missing: Missing, with_state: bool) -> Pulled:
        weight = np.empty((len(ids), self.spec.dim), np.float32)
        state = np.zeros((len(ids), self.spec.state_width * with_state), np.float32)
        order, spans = self._spans(ids)
        grouped = ids if order is None else ids.take(order)
        for shard, span in zip(self.shards, spans, strict=True):
            shard.pull_into(weight[span], state[span], grouped[span], missing)
        if self.spec.memory is not None:
            record.disk |= {f"{self.key} {index}": shard.disk_use() for index, shard in enumerate(self.shards)}
        return as_asked(weight, state, order)

    def _read_ahead(self, ids: Ids) -> None:
        for shard, share in zip(self.shards, self.split({"ids": ids}), strict=True):
            shard.read_ahead(share["ids"])

    def _export(self, start: int, stop: int, names: Sequence[str]) -> Sequence[Columns]:
        with self._turn(writing=False):
            return [shard.export(start, stop, names) for shard in self.shards]

    def _write(self, shares: Sequence[Columns]) -> None:
        with self._turn(writing=True):
            for shard, share in zip(self.shards, shares, strict=True):
                shard.write(share)

    def _reset(self, sizes: Sizes) -> None:
        with self._turn(writing=True):
            for shard in self.shards:
                shard.reset(sizes)

    def _idle_lengths(self, now: int) -> Ints:
        with self._turn(writing=False):
            return np.add.reduce([shard.idle_lengths(now) for shard in self.shards])  # type: ignore[no-any-return]

    def _histogram(self, cutoff: eviction.Cutoff) -> Ints:
        with self._turn(writing=False):
            return np.add.reduce([shard.histogram(cutoff) for shard in self.shards])  # type: ignore[no-any-return]

    def _evict(self, cutoff: eviction.Cutoff) -> None:
        with self._turn(writing=True):
            for shard in self.shards:
                shard.evict(cutoff)

    def _sweep(self) -> None:
        with self._turn(writing=True):
            for shard in self.shards:
                shard.sweep()
