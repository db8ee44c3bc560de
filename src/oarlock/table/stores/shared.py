"""Tables whose shards are in shared memory, one for each worker, when all the workers are on one host.

A worker reads rows straight from any shard. At the end of a step each leaves its gradients in its outbox, grouped by
shard. After a barrier each sums the groups for its own shard and applies them. Nobody waits for that until it next
reads.
"""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from oarlock.errors import ConfigError
from oarlock.runtime.arena import SLOT_BYTES, Arena
from oarlock.runtime.host_group import HostGroup
from oarlock.table import columns
from oarlock.table.api import Step
from oarlock.table.columns import Columns
from oarlock.table.shard import Shard, Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.direct import DirectTable
from oarlock.table.stores.disk.file import ScratchFile
from oarlock.table.stores.disk.shard import SpillingShard
from oarlock.table.stores.pushes import sum_pushes
from oarlock.table.stores.shared_memory import FLAGS_OFFSET, SharedMemory
from oarlock.transport.wire import Message

_STEP = "the tables' step"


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
        self.shards = host.size
        self._lock = threading.RLock()
        self._staged: list[_Summed] = []
        # A child must not take the signals that its parent waits for.
        os.register_at_fork(before=self._catch_up)

    def create(self, spec: TableSpec, key: str | None = None) -> "SharedTable":
        for message in self.host.exchange_messages([Message(spec.to_message())] * self.workers, "setting up a table"):
            if (theirs := TableSpec.from_json(dict(message.fields))) != spec:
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

    def offer(self, updates: object) -> None:
        pass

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
        outgoing: list[list[Message]] = [[] for _ in range(self.workers)]
        for table, (_, update, lr) in zip(tables, steps, strict=True):
            about = {"table": table.key, "step": table.step, "lr": lr}
            for parts, share in zip(outgoing, table.split(update.columns()), strict=True):
                parts.append(Message(about, share))
        incoming = self.host.exchange_messages([Message(parts=parts) for parts in outgoing], _STEP)
        summed = sum_pushes(dict(enumerate(incoming)))
        return [
            _Summed(table, part.arrays, table.step, part.fields["lr"])
            for table, part in zip(tables, summed, strict=True)
        ]


class SharedTable(DirectTable):
    def __init__(self, group: SharedGroup, spec: TableSpec, key: str | None) -> None:
        host = group.host
        slots = [host.new_slot() for _ in range(host.size)]
        memories = [SharedMemory(host.arena, slot) for slot in slots]
        if spec.memory is None:
            shards = [Shard(spec, memory, on_host=host.size) for memory in memories]
        else:
            shards = [SpillingShard(spec, *each) for each in zip(memories, _share_files(host, spec), strict=True)]
        super().__init__(spec, key, shards)
        self.group = group
        self.slot = slots[0]
        self._let_go = weakref.finalize(self, _let_go, host.arena, self.slot, host.index, host.size, os.getpid())
        self._let_go.atexit = False

    def drop(self) -> None:
        super().drop()
        self._let_go()

    def _turn(self, *, writing: bool) -> contextlib.AbstractContextManager[object]:
        return self.group.turn(writing=writing)


def _share_files(host: HostGroup, spec: TableSpec) -> list[ScratchFile]:
    """Each worker makes its shard's file, and opens the others'."""
    own = ScratchFile(spec.folder)
    offers = host.exchange_messages([Message({"path": own.path})] * host.size, "setting up a table")
    files = [ScratchFile(spec.folder, offer.fields["path"]) for offer in offers]
    host.exchange("the files are open", "setting up a table")
    return files


def _let_go(arena: Arena, slot: int, worker: int, workers: int, pid: int) -> None:
    """The last worker to let go frees the table. The collector may call this anywhere, so it takes no lock."""
    if os.getpid() == pid:
        os.pwrite(arena.descriptor, b"\1", slot + FLAGS_OFFSET + worker)
        if all(os.pread(arena.descriptor, workers, slot + FLAGS_OFFSET)):
            arena.free(slot, workers * SLOT_BYTES)
