"""Tables whose shards are in shared memory, one for each worker, when all the workers are on one host.

A worker reads rows straight from any shard. At the end of a step each leaves its gradients in its outbox, grouped by
shard. After a barrier each sums the groups for its own shard and applies them. Nobody waits for that until it next
reads, so the dense optimizer's step fills the time.
"""

import contextlib
import itertools
import json
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from oarlock.errors import ConfigError
from oarlock.runtime.arena import SLOT_BYTES, Arena
from oarlock.runtime.host_group import Bytes, HostGroup
from oarlock.table import columns
from oarlock.table.api import Step
from oarlock.table.columns import Columns
from oarlock.table.hashing import by_shard, frozen
from oarlock.table.shard import Shard, Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.direct import DirectTable
from oarlock.table.stores.shared_memory import FLAGS_OFFSET, SharedMemory

_STEP = "the tables' step"
_ALIGNMENT = 64


class _Summed(NamedTuple):
    """All workers' gradients for this worker's shard of a table."""

    table: "SharedTable"
    update: Columns
    number: int
    lr: float


class SharedGroup:
    """The barriers order the steps. Locks guard what lies outside them, such as a lookup that creates rows."""

    private = False
    remote = False
    lockstep = True

    def __init__(self, host: HostGroup) -> None:
        self.host = host
        self.workers = host.size
        self._lock = threading.RLock()
        self._staged: list[_Summed] = []
        # A child must not take the signals that its parent waits for.
        os.register_at_fork(before=self._catch_up)

    def create(self, spec: TableSpec, key: str | None = None) -> "SharedTable":
        own = np.frombuffer(json.dumps(spec.to_json()).encode(), np.uint8)
        for text in self.host.all_gather(own, "a new table", "setting up a table"):
            if (theirs := TableSpec.from_json(json.loads(text.tobytes()))) != spec:
                raise ConfigError(
                    f"workers describe one table in two ways, {theirs} and {spec}; build the same model on all"
                )
        return SharedTable(self, spec, key)

    def apply(
        self, steps: Sequence[Step], *, scale: float = 1.0, covered: int = 1
    ) -> Callable[[], Mapping[str, Sizes]]:
        with self._lock:
            self._catch_up()
            summed = self._sum(steps) if steps else self._staged
            self._staged = []
            if not steps:  # A worker that has read since `stage` must have finished before the rows change.
                self.host.exchange("the step's scale", _STEP)
            try:
                with self._locked(self.host.index, 1, exclusive=True):
                    for table, update, number, lr in summed:
                        table.shards[self.host.index].apply(columns.scaled(update, scale), number, lr)
            except BaseException as error:  # The other shards take the step, so the table is no longer whole.
                self.host.peers.abort(error)
                raise
            self.host.finished.arrive()
        tables = [each.table for each in summed]
        return lambda: {table.key: table.sizes() for table in tables}

    def stage(self, steps: Sequence[Step]) -> float:
        self._staged = self._sum(steps)
        own = np.array([sum(columns.squares(each.update) for each in self._staged)], np.float64)
        parts = self.host.all_gather(own.view(np.uint8), "squares", "the norm of the gradients")
        return math.fsum(part.view(np.float64)[0] for part in parts)

    def finish_step(self) -> None:
        pass

    def together(self, *, background: bool = False) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def turn(self, *, writing: bool) -> Iterator[None]:
        with self._lock:
            self._catch_up()
            with self._locked(0, self.workers, exclusive=writing):
                yield

    def _catch_up(self) -> None:
        """Wait until every shard has taken the last step."""
        with self._lock:
            self.host.wait(self.host.finished, _STEP)

    @contextlib.contextmanager
    def _locked(self, first: int, count: int, *, exclusive: bool) -> Iterator[None]:
        def take_soon() -> bool:
            time.sleep(0.0002)
            return self.host.arena.try_lock(first, count, exclusive=exclusive)

        if not self.host.arena.try_lock(first, count, exclusive=exclusive):
            self.host.peers.wait_until(take_soon, "a table that another worker is using", lambda: self.host.others)
        try:
            yield
        finally:
            self.host.arena.unlock(first, count)

    def _sum(self, steps: Sequence[Step]) -> list[_Summed]:
        """Exchange the workers' gradients, and sum those for this worker's shard."""
        tables = [cast(SharedTable, step.table) for step in steps]
        updates = [step.update.columns() for step in steps]
        self._post(tables, updates, [step.lr for step in steps])
        outboxes = self.host.exchange(f"steps of {len(steps)} tables", _STEP)
        heads = [self._head(outbox, len(steps)) for outbox in outboxes]
        for worker, head in enumerate(heads):
            if head[:, :2].tobytes() != heads[0][:, :2].tobytes():
                raise ConfigError(f"workers 0 and {worker} step different tables; all must call the same optimizer")
        summed = []
        for place, (table, update) in enumerate(zip(tables, updates, strict=True)):
            parts = []
            for outbox, head in zip(outboxes, heads, strict=True):
                offset, *bounds = head[place, 3:].tolist()
                own = slice(bounds[self.host.index], bounds[self.host.index + 1])
                parts.append({name: array[own] for name, array in _views(outbox, offset, bounds[-1], update).items()})
            lr = float(heads[0][place, 2].view(np.float64))
            summed.append(_Summed(table, columns.merge(parts), table.step, lr))
        return summed

    def _post(self, tables: Sequence["SharedTable"], updates: Sequence[Columns], rates: Sequence[float]) -> None:
        """Fill this worker's outbox: the head, and then each update's columns with their rows in shard order."""
        lengths = [sum(_padded(array.nbytes) for array in update.values()) for update in updates]
        offsets = list(itertools.accumulate(lengths, initial=_padded(self._head_bytes(len(tables)))))
        outbox = self.host.outbox(offsets[-1])
        for line, table, update, lr, offset in zip(
            self._head(outbox, len(tables)), tables, updates, rates, offsets, strict=False
        ):
            order, bounds = by_shard(frozen(update["ids"]), self.workers)
            line[:] = table.slot, table.step, np.float64(lr).view(np.int64), offset, *bounds
            for name, view in _views(outbox, offset, len(order), update).items():
                update[name].take(order, 0, view, "clip")  # NumPy would copy twice in the mode that checks bounds.

    def _head(self, outbox: Bytes, tables: int) -> NDArray[np.int64]:
        """For each table: its slot, step and learning rate, its columns' offset, and each shard's bounds."""
        return outbox[: self._head_bytes(tables)].view(np.int64).reshape(tables, -1)

    def _head_bytes(self, tables: int) -> int:
        return 8 * tables * (4 + self.workers + 1)


class SharedTable(DirectTable):
    def __init__(self, group: SharedGroup, spec: TableSpec, key: str | None) -> None:
        host = group.host
        slots = [host.new_slot() for _ in range(host.size)]
        super().__init__(spec, key, [Shard(spec, SharedMemory(host.arena, slot)) for slot in slots])
        self.group = group
        self.slot = slots[0]
        self._let_go = weakref.finalize(self, _let_go, host.arena, self.slot, host.index, host.size, os.getpid())
        self._let_go.atexit = False

    def drop(self) -> None:
        super().drop()
        self._let_go()

    def _turn(self, *, writing: bool) -> contextlib.AbstractContextManager[object]:
        return self.group.turn(writing=writing)


def _let_go(arena: Arena, slot: int, worker: int, workers: int, pid: int) -> None:
    """The last worker to let go frees the table. The collector may call this anywhere, so it takes no lock."""
    if os.getpid() == pid:
        os.pwrite(arena.descriptor, b"\1", slot + FLAGS_OFFSET + worker)
        if all(os.pread(arena.descriptor, workers, slot + FLAGS_OFFSET)):
            arena.free(slot, workers * SLOT_BYTES)


def _views(outbox: Bytes, offset: int, rows: int, like: Columns) -> dict[str, NDArray[Any]]:
    """The columns that lie one after another from `offset`, with `like`'s names, types and widths."""
    views = {}
    for name, array in like.items():
        views[name] = np.ndarray((rows, *array.shape[1:]), array.dtype, outbox, offset)
        offset += _padded(views[name].nbytes)
    return views


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
