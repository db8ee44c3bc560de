"""What a worker can ask of a table, wherever its rows are.

A step's rows and gradients are tensors, with ids as int64. Whole tables move as `Columns`, the arrays that files hold.
"""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.table.columns import Columns
from oarlock.table.hashing import Ids
from oarlock.table.shard import Missing, Sizes
from oarlock.table.spec import TableSpec


class Pulled(NamedTuple):
    """A row for each id that was asked for. `state` is the optimizer's, and has no columns unless it was asked for."""

    weight: torch.Tensor
    state: torch.Tensor


class Update(NamedTuple):
    """One worker's part of a step: distinct ids, how often each occurred, and a gradient or a difference for each.

    A difference is what a worker did to its own copy of a row's weights and state, but for `optimizers.sent_whole`.
    """

    ids: torch.Tensor
    counts: torch.Tensor
    gradient: torch.Tensor | None = None
    difference: torch.Tensor | None = None
    shows: torch.Tensor | None = None
    clicks: torch.Tensor | None = None

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "Update":
        if isinstance(columns["ids"], torch.Tensor):
            return cls(**columns)
        tensors = {name: torch.from_numpy(array) for name, array in columns.items() if name != "ids"}
        return cls(ids_to_tensor(columns["ids"]), **tensors)

    def columns(self) -> Columns:
        arrays = {name: tensor.numpy() for name, tensor in self._asdict().items() if tensor is not None}
        return arrays | {"ids": ids_to_array(self.ids)}


class Step(NamedTuple):
    """What one worker has for one table at the end of a step. The step's number is `table.step`."""

    table: "Table"
    update: Update
    lr: float


class Table(Protocol):
    """Any one worker may read. One worker calls the methods that change the table, while the others wait."""

    spec: TableSpec
    # Tells apart tables of one name in different models. It has no effect on their contents.
    key: str
    # The steps that this worker has applied, counted on from the table's own when it was last loaded.
    step: int

    @property
    def group(self) -> "TableGroup": ...

    def pull(self, ids: torch.Tensor, missing: Missing, *, with_state: bool = False) -> Callable[[], Pulled]:
        """Start to fetch these ids' rows. The result waits for them, and they are the caller's to write to."""

    def read_ahead(self, ids: torch.Tensor) -> None:
        """These very ids will be pulled soon. Shards start to read those of their rows that are on disk."""

    def read(self, ids: Ids, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        """These columns of those ids that have a row, in no fixed order."""

    def export(self, names: Sequence[str], first: int = 0, stride: int = 1) -> Iterator[dict[str, NDArray[Any]]]:
        """The table in hash order, in pieces that depend on its contents and not on its shards.

        Workers that share the work each take every `stride`-th piece, from their own `first`.
        """

    def sizes(self) -> Sizes: ...

    def shard_rows(self) -> list[int]:
        """Each shard's rows as of a recent step. It never waits, so any thread may ask."""

    def write(self, rows: Columns) -> None:
        """Set rows, or the counts of waiting ids, bypassing admission."""

    def reset(self, sizes: Sizes) -> None:
        """Empty the table, ready for this many rows."""

    def shrink(self, decay: float, min_score: float, max_idle: int | None) -> int:
        """Decay the counts and drop weak or idle rows. Returns how many went."""

    def evict(self, sizes: Sizes) -> None:
        """Enforce `max_rows`, given the table's sizes. In the async modes, several workers may at once."""

    def drop(self) -> None:
        """Let go of the table, as collecting it does too. Its memory is freed once every worker has."""


class GpuLookups(abc.ABC):
    """What a table with its rows on GPUs has besides."""

    device: torch.device

    @abc.abstractmethod
    def look_up(self, ids: torch.Tensor, counts: torch.Tensor, missing: Missing) -> torch.Tensor:
        """The weights of these distinct ids. Those of an id with a count of zero are left unwritten."""

    @abc.abstractmethod
    def prefetch(self, ids: torch.Tensor) -> None:
        """The next batch has these ids. Start to bring those of their rows that are in host memory."""


class TableGroup(Protocol):
    """The place where a job's tables live. Those of one model take a step together, in one exchange."""

    # Whether no other process has a part in these tables.
    private: bool
    # Whether a pull is a round trip, and so worth starting a step early.
    remote: bool
    workers: int
    # How many each table has. A step is quickest if its ids come grouped by shard.
    shards: int
    # Whether every read sees every worker's steps so far.
    lockstep: bool

    def create(self, spec: TableSpec, key: str | None = None) -> Table:
        """An empty table. Every worker calls this, with the same arguments."""

    def offer(self, updates: Mapping[Table, Update]) -> None:
        """Exchange the likely updates of the next step now, beside the dense gradients. Every worker calls this.

        No row changes. `apply` exchanges only those updates that have changed since.
        """

    def apply(
        self, steps: Sequence[Step], *, scale: float = 1.0, covered: int = 1
    ) -> Callable[[], Mapping[str, Sizes]]:
        """Start a step on gradients times `scale`. The result waits for it, and gives the tables' sizes by key.

        In lockstep the workers' gradients are summed by id, in the workers' order. `covered` is how many of the
        worker's steps this one stands for.
        """

    def stage(self, steps: Sequence[Step]) -> float:
        """Sum a step over the workers and return its squared norm. The next `apply`, given no steps, takes it."""

    def finish_step(self) -> None:
        """Every worker calls this after `apply`, and before its next collective. Rows that were pulled then arrive."""

    def together(self, *, background: bool = False) -> AbstractContextManager[None]:
        """Let the steps and pulls within this travel as one. Wait for none of them before its end.

        With `background`, nothing will need them soon, so they are worth handing to another thread.
        """


def ids_to_tensor(ids: Ids) -> torch.Tensor:
    """The same bits as int64, in the same memory unless that is read-only, which a tensor cannot be."""
    return torch.from_numpy((ids if ids.flags.writeable else ids.copy()).view(np.int64))


def ids_to_array(ids: torch.Tensor) -> Ids:
    return ids.numpy().view(np.uint64)
