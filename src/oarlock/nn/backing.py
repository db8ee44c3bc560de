"""The table behind a `SparseEmbedding`, and all that is done to it outside a step."""

import dataclasses
import importlib.util
import os
import shutil
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.errors import ConfigError
from oarlock.nn.engine import Engine
from oarlock.runtime import comm
from oarlock.table import columns
from oarlock.table.api import GpuLookups, Table, TableGroup, ids_to_tensor
from oarlock.table.hashing import Floats, Ids
from oarlock.table.shard import Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.local import DeviceTable, LocalGroup, LocalTable

T = TypeVar("T")

_WAITING = "waiting_"
_PULL_BYTES = 32 << 20
# Tests add "cpu", to run the GPU's kernels in Triton's interpreter.
GPU_TYPES = {"cuda"}


class Backing:
    """Starts with a shard and an engine of its own. `move` hands its rows to the job's shards.

    Attributes:
        changes: Counts the changes made outside steps.
        gpu: The model's GPU, on which lookups pool. The rows are there too if they can be.
        gpu_bytes: The most that the rows may take there. With 0 all of a lookup's work is done on the host.
    """

    def __init__(self, spec: TableSpec, table: Table | None = None, gpu_bytes: int | None = None) -> None:
        self.gpu: torch.device | None = None
        self.gpu_bytes = gpu_bytes
        self.table = table or LocalGroup().create(spec)
        self.engine = Engine(self.table.group)
        self.engine.add(self.table)
        self.changes = 0

    @property
    def spec(self) -> TableSpec:
        return self.table.spec

    @property
    def on_gpu(self) -> bool:
        return isinstance(self.table, GpuLookups)

    @property
    def fits_gpu(self) -> bool:
        """Whether its rows could be on the model's GPU."""
        return self.gpu is not None and not self.spec.is_narrow and self.spec.memory is None

    def follow(self, device: torch.device) -> bool:
        """Move to the model's device, and say whether that is another than before."""
        gpu = device if device.type in GPU_TYPES and self.gpu_bytes != 0 else None
        if gpu == self.gpu:
            return False
        if gpu is not None and not has_triton():
            raise ConfigError(
                "a table on a GPU needs Triton (pip install 'oarlock[gpu]') and a C compiler, or else gpu_memory=0"
            )
        self.gpu = gpu
        if isinstance(self.table, LocalTable | DeviceTable):
            changes = self.changes
            self.move(self.engine, self.spec.name, self.table.key)
            self.changes = changes  # The rows are the same ones.
        return True

    def note_change(self) -> None:
        """The table is about to change outside a step."""
        self.engine.flush()
        self.engine.forget(self.table)
        self.changes += 1

    def change(self, action: Callable[[], T], what: str) -> T:
        """Change the table outside a step. Every worker calls this, and worker 0 does it while all stand still."""
        self.note_change()
        if self.table.group.private:
            result = action()
            self.table.step = self.table.sizes().step
            return result
        self.table.sizes()  # Its reply proves that this worker's pushes have arrived.
        comm.barrier(what)
        result, self.table.step = comm.lead(lambda: (action(), self.table.sizes().step), what)
        return result

    def move(self, engine: Engine, name: str, key: str) -> None:
        """Continue on the shards of `engine`, with worker 0's rows."""
        old = self.table
        self.engine.flush()
        self.table = self._create(engine.group, dataclasses.replace(self.spec, name=name), key)
        self.engine.remove(old)
        self.engine = engine
        engine.add(self.table)
        # A forward before wrapping has made rows for each worker's own slice. Give worker 0 all of them, so that
        # the table does not depend on the number of workers.
        if not engine.group.private and not self.changes:
            held = np.concatenate([np.empty(0, np.uint64), *(piece["ids"] for piece in old.export(["ids"]))])
            old.pull(ids_to_tensor(np.concatenate(comm.all_gather_arrays(held, "setting up a table"))), "create")()

        def copy() -> None:
            self.table.reset(old.sizes())
            for names in (columns.FULL, columns.WAITING):
                for piece in old.export(names):
                    self.table.write(piece)
                    comm.still_leading()

        self.change(copy, "setting up a table")

    def read(self, ids: Ids) -> Floats:
        self.engine.flush()
        pieces = ids_to_tensor(ids).split(max(1, _PULL_BYTES // (4 * self.spec.dim)))
        return np.concatenate([self.table.pull(piece, "zeros")().weight for piece in pieces])

    def gather(self, names: tuple[str, ...]) -> dict[str, NDArray[Any]]:
        """These columns of the whole table, in this process's memory."""
        self.engine.flush()
        return columns.concatenate([columns.empty(self.spec, names), *self.table.export(names)])

    def snapshot(self) -> dict[str, NDArray[Any]]:
        waiting = {_WAITING + name: array for name, array in self.gather(columns.WAITING).items()}
        return self.gather(columns.FULL) | waiting | {"step": np.array(self.table.sizes().step)}

    def snapshot_names(self) -> list[str]:
        return [*columns.FULL, *(_WAITING + name for name in columns.WAITING), "step"]

    def restore(self, snapshot: Mapping[str, NDArray[Any]]) -> str | None:
        """Replace the table's contents, or say why they do not fit."""
        rows = {name: snapshot[name] for name in columns.FULL}
        waiting = {name: snapshot[_WAITING + name] for name in columns.WAITING}
        if problem := columns.problem(self.spec, rows, rows) or columns.problem(self.spec, waiting, waiting):
            return problem

        def replace() -> None:
            self.table.reset(Sizes(len(rows["ids"]), len(waiting["ids"]), int(snapshot["step"])))
            self.table.write(rows)
            self.table.write(waiting)

        self.change(replace, "load_state_dict")
        return None

    def _create(self, group: TableGroup, spec: TableSpec, key: str) -> Table:
        if self.gpu is None or not self.fits_gpu or not isinstance(group, LocalGroup):
            return group.create(spec, key)
        from oarlock.table.stores.gpu.table import GpuTable

        return GpuTable(group, spec, key, self.gpu, self.gpu_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has all the rows, in a shard of its own, and belongs to no job."""
        return _rebuild, (self.spec, self.snapshot(), self.gpu_bytes)


def has_triton() -> bool:
    """Whether Triton can run. It needs a C compiler, for the code that launches its kernels."""
    compiler = "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler and importlib.util.find_spec("triton"))


def _rebuild(spec: TableSpec, snapshot: Mapping[str, NDArray[Any]], gpu_bytes: int | None) -> Backing:
    backing = Backing(spec, gpu_bytes=gpu_bytes)
    backing.restore(snapshot)
    return backing
