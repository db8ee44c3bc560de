"""What every dataset does around its batches: epochs, looking ahead, and keeping the workers in step."""

import abc
import collections
import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from oarlock.data.datasets.order import check_count
from oarlock.errors import ConfigError, DataError, PeerError
from oarlock.profiler import phases
from oarlock.runtime import comm

T = TypeVar("T")

# A step asks for the rows of the batch after the next, whose distinct ids should be known by then.
LEAST_LOOKAHEAD = 3
_lookahead = LEAST_LOOKAHEAD


def set_lookahead(depth: int) -> None:
    """Set how many batches to come each batch's slots know of, so that tables can prepare their ids."""
    global _lookahead
    _lookahead = check_count("the lookahead", depth, 0)


def lookahead() -> int:
    """The depth that `set_lookahead` set."""
    return _lookahead


class Slice(NamedTuple):
    """One worker's slice of a global batch, its row count, and how much of the pass is done after it."""

    batch: Any
    rows: int
    progress: float


@contextlib.contextmanager
def telling_others() -> Iterator[None]:
    """Pass an error in the data on to the other workers, who may not meet it themselves."""
    try:
        yield
    except (DataError, ConfigError, PeerError) as error:
        comm.abort(error)
        raise


class Passes(abc.ABC, Generic[T]):
    """Something that every worker iterates over together, pass after pass.

    Attributes:
        epoch: Selects the shuffle. Each full pass adds 1.
    """

    def __init__(self, batch_size: int, seed: int) -> None:
        self.batch_size = check_count("batch_size", batch_size, 1)
        self.seed = check_count("seed", seed, 0)
        self.epoch = 0
        self._progress: float | None = None

    def __iter__(self) -> Iterator[T]:
        return self.batches()

    def batches(self, start: int = 0) -> Generator[T, None, None]:
        """This worker's slice of each global batch from number `start` on. Close it to stop early."""
        check_count("start", start, 0)
        comm.note_pass(self)
        self._progress = None
        try:
            with telling_others(), contextlib.closing(self._steps(start)) as steps:
                for step in phases.fetching(steps):
                    comm.check()
                    self._progress = step.progress
                    comm.note_rows(step.rows)
                    yield step.batch
        finally:
            comm.note_rows(None)
        self._finish()
        self._progress = 1.0
        self.epoch += 1

    def progress(self) -> float | None:
        """The fraction of the current pass that has been handed out, or None before its first batch."""
        return self._progress

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """Everything that decides the batches, as JSON. A run must not resume if it differs."""

    @abc.abstractmethod
    def _steps(self, start: int) -> Generator[Slice, None, None]:
        """The pass of the current epoch. Every worker must get the same number of steps."""

    def _finish(self) -> None:
        """End a full pass."""


def looking_ahead(steps: Iterator[Slice | Exception]) -> Generator[Slice, None, None]:
    """Show each batch the slots of the next ones. An error among them is raised only in its turn."""
    waiting: collections.deque[Slice | Exception] = collections.deque()
    while True:
        depth = lookahead()
        waiting.extend(itertools.islice(steps, max(depth + 1 - len(waiting), 0)))
        if not waiting:
            return
        step = waiting.popleft()
        if isinstance(step, Exception):
            raise step
        known = itertools.takewhile(lambda later: isinstance(later, Slice), itertools.islice(waiting, depth))
        step.batch.sparse._upcoming = [later.batch.sparse for later in known if isinstance(later, Slice)]
        try:
            yield step
        finally:
            step.batch.sparse._upcoming = ()


def deferring_errors(groups: Iterator[list[Slice]]) -> Iterator[Slice | Exception]:
    """The steps of each group, and then in place of a step the error that ended them, if one did."""
    try:
        for group in groups:
            yield from group
    except Exception as error:
        yield error
