"""Tables with a shard on each worker's GPU.

In training, distinct ids, their rows and their gradients go from GPU to GPU in all-to-alls, so every worker must make
the same lookups. All else, such as one worker's evaluation or a checkpoint, asks the shards by message.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from oarlock.runtime import comm
from oarlock.table.api import GpuLookups, Step, Table, Update
from oarlock.table.remote.client import Client
from oarlock.table.remote.table import RemoteGroup, RemoteTable
from oarlock.table.shard import Missing, Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.gpu.hashing import shard_of
from oarlock.table.stores.gpu.shard import GpuShard
from oarlock.table.stores.gpu.table import GpuTable

# Sums updates by id, in the order given.
Merge = Callable[[Sequence[Mapping[str, Any]]], Mapping[str, Any]]


class GpuShards(RemoteGroup):
    """`client` reaches the workers' own services. `gpu_bytes` has each table's `gpu_memory`, by its name."""

    def __init__(self, client: Client, device: torch.device, gpu_bytes: Mapping[str, int | None], merge: Merge) -> None:
        super().__init__(client)
        self._device = device
        self._gpu_bytes = gpu_bytes
        self._merge = merge
        self._staged: list[Step] = []

    def create(self, spec: TableSpec, key: str | None = None) -> "SpreadTable":
        own = GpuShard(GpuTable(self, spec, key, self._device, self._gpu_bytes[spec.name]))
        with self.client.own_session() as session:
            session.adopt(own.table.key, own)
        comm.barrier("setting up a table")  # Or another worker's request would make this shard on the host.
        return SpreadTable(self, own)

    def offer(self, updates: Mapping[Table, Update]) -> None:
        pass

    def together(self, *, background: bool = False) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def apply(
        self, steps: Sequence[Step], *, scale: float = 1.0, covered: int = 1
    ) -> Callable[[], Mapping[str, Sizes]]:
        summed = self._sum(steps) if steps else self._staged
        self._staged = []
        if not steps:  # A worker that has read since `stage` must have finished before the rows change.
            comm.barrier("the tables' step")
        try:
            with self.client.own_session(stepping=True):
                for table, update, lr in summed:
                    with cast(SpreadTable, table).own.changing() as own:
                        own.apply(update, table.step, lr, scale)
        except BaseException as error:  # The other shards take the step, so the table is no longer whole.
            comm.abort(error)
            raise
        return lambda: {step.table.key: step.table.sizes() for step in summed}

    def stage(self, steps: Sequence[Step]) -> float:
        self._staged = self._sum(steps)
        norms = [torch.linalg.vector_norm(step.update.gradient, dtype=torch.float64) for step in self._staged]
        own = sum(float(norm) ** 2 for norm in norms)
        return float(sum(comm.all_gather_json(own, "the norm of the gradients")))

    def _sum(self, steps: Sequence[Step]) -> list[Step]:
        """Exchange the workers' gradients, and sum those for this worker's shard."""
        summed = []
        for table, update, lr in steps:
            given = {name: each.to(self._device) for name, each in update._asdict().items() if each is not None}
            what = f"step {table.step} of table {table.key!r}"
            route = cast(SpreadTable, table).route(given["ids"], given["counts"], what)
            pieces = {name: route.there(column).split(route.coming) for name, column in given.items()}
            by_worker = [{name: each[worker] for name, each in pieces.items()} for worker in range(self.workers)]
            summed.append(Step(table, Update(**self._merge(by_worker)), lr))
        return summed


class SpreadTable(RemoteTable, GpuLookups):
    def __init__(self, group: GpuShards, own: GpuShard) -> None:
        super().__init__(group, own.spec, own.table.key)
        self.own = own
        self.device = own.table.device
        self._shard_rows = [0] * group.shards

    def look_up(self, ids: torch.Tensor, counts: torch.Tensor, missing: Missing) -> torch.Tensor:
        weights = torch.empty(len(ids), self.spec.dim, dtype=torch.float32, device=self.device)
        # A recomputation in backward has no fixed place among the exchanges of dense gradients.
        if missing != "first" or not torch.is_grad_enabled() or torch._C._current_graph_task_id() != -1:
            real = counts.nonzero().squeeze(1)
            return weights.index_copy_(0, real, self.pull(ids[real].cpu(), missing)().weight.to(self.device))
        route = self.route(ids, counts, f"a lookup that all workers must make, of table {self.spec.name!r}")
        asked = route.there(ids)
        with self._client.own_session():
            rows = self.own.table.look_up(asked, torch.ones_like(asked), missing)
        return weights.index_copy_(0, route.places, route.back(rows))

    def prefetch(self, ids: torch.Tensor) -> None:
        """A shard learns which rows the workers want only in the lookup's own exchange."""

    def route(self, ids: torch.Tensor, counts: torch.Tensor, what: str) -> "_Route":
        """Agree on how many ids each worker has for each shard. The host waits for its GPU to count them."""
        shards = self.group.shards
        homes = torch.where(counts > 0, shard_of(ids, shards), shards)
        sent = homes.bincount(minlength=shards)[:shards].tolist()
        everyones = np.stack(comm.all_gather_arrays(np.array([*sent, *self.own.table.shard_rows()], np.int64), what))
        self._shard_rows = everyones[:, -1].tolist()
        return _Route(homes.argsort(stable=True)[: sum(sent)], sent, everyones[:, comm.index()].tolist(), what)

    def shard_rows(self) -> list[int]:
        return self._shard_rows


class _Route:
    """`places` are those of this worker's ids, grouped by shard. `sent` and `coming` count ids for each worker."""

    def __init__(self, places: torch.Tensor, sent: list[int], coming: list[int], what: str) -> None:
        self.places = places
        self.coming = coming
        self._sent = sent
        self._what = what

    def there(self, column: torch.Tensor) -> torch.Tensor:
        """All workers' values for this shard, in the workers' order."""
        return comm.all_to_all_tensor(column[self.places], self._sent, self.coming, self._what)

    def back(self, answers: torch.Tensor) -> torch.Tensor:
        """The shards' answers to this worker, in the order of `places`."""
        return comm.all_to_all_tensor(answers, self.coming, self._sent, self._what)
