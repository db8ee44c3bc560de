"""Tables that belong to this process alone, with one shard each."""

import abc
import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar, cast

import torch

from oarlock.runtime import background
from oarlock.table import columns
from oarlock.table.api import GpuLookups, Pulled, Step, Update, ids_to_array
from oarlock.table.columns import Columns
from oarlock.table.shard import Missing, Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.direct import DirectTable
from oarlock.table.stores.disk.shard import new_shard
from oarlock.table.stores.sharded import ShardedTable

T = TypeVar("T")


class DeviceTable(ShardedTable, GpuLookups):
    """A table whose device keeps its own work in order, so that it needs no turns."""

    @abc.abstractmethod
    def apply(self, update: Update, step: int, lr: float, scale: float) -> None:
        """Take step number `step`, counted from 1, on gradients times `scale`."""


class LocalGroup:
    """Calls take effect in their order, though steps and early pulls may run on the background thread."""

    private = True
    remote = False
    workers = 1
    shards = 1
    lockstep = True

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._staged: Sequence[Step] = ()
        # The thread that is inside `together(background=True)`.
        self._handing_over: int | None = None
        self._behind: collections.deque[Future[Any]] = collections.deque()

    def create(self, spec: TableSpec, key: str | None = None) -> "LocalTable":
        return LocalTable(self, spec, key)

    def apply(
        self, steps: Sequence[Step], *, scale: float = 1.0, covered: int = 1
    ) -> Callable[[], Mapping[str, Sizes]]:
        steps = steps or self._staged
        self._staged = ()
        for step in steps:
            if isinstance(step.table, DeviceTable):
                step.table.apply(step.update, step.table.step, step.lr, scale)
        steps = [step for step in steps if isinstance(step.table, LocalTable)]
        # The tables' numbers are read now, since they may have moved on before the work is done.
        work = [(cast(LocalTable, step.table), step.update.columns(), step.table.step, step.lr) for step in steps]
        return self.start(functools.partial(_apply, work, scale))

    def stage(self, steps: Sequence[Step]) -> float:
        self._staged = steps
        return sum(columns.squares(step.update.columns()) for step in steps)

    def offer(self, updates: object) -> None:
        pass

    def finish_step(self) -> None:
        pass

    @contextlib.contextmanager
    def together(self, *, background: bool = False) -> Iterator[None]:
        self._handing_over = threading.get_ident() if background else None
        try:
            yield
        finally:
            self._handing_over = None

    def start(self, work: Callable[[], T]) -> Callable[[], T]:
        """Do `work` in its turn. The result waits for it."""
        if self._handing_over != threading.get_ident():
            with self.turn():
                result = work()
            return lambda: result
        with self._lock:
            while self._behind and self._behind[0].done():
                self._behind.popleft().result()
            self._behind.append(background.start(work))
            return self._behind[-1].result

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for the background thread, and raise its error. Nothing else touches the shards within this."""
        with self._lock:
            while self._behind:
                self._behind[0].exception()  # Only a wait, which Ctrl-C may end.
                self._behind.popleft().result()
            yield


class LocalTable(DirectTable):
    def __init__(self, group: LocalGroup, spec: TableSpec, key: str | None) -> None:
        super().__init__(spec, key, [new_shard(spec)])
        self.group = group

    def pull(self, ids: torch.Tensor, missing: Missing, *, with_state: bool = False) -> Callable[[], Pulled]:
        return self.group.start(functools.partial(self._pull, ids_to_array(ids), missing, with_state))

    def read_ahead(self, ids: torch.Tensor) -> None:
        self.group.start(functools.partial(self._read_ahead, ids_to_array(ids)))

    def _turn(self, *, writing: bool) -> contextlib.AbstractContextManager[object]:
        return self.group.turn()


def _apply(work: Sequence[tuple[LocalTable, Columns, int, float]], scale: float) -> dict[str, Sizes]:
    for table, update, number, lr in work:
        table.shards[0].apply(columns.scaled(update, scale), number, lr)
    return {table.key: table.shards[0].sizes() for table, *_ in work}
