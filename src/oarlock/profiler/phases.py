"""What the training thread is doing. It is in one phase at a time, so a step's phases add up to the step.

The user's loop calls nothing here: datasets, the model's hooks and the optimizer do. A step runs from the
wait for its batch, or from its forward, to the same point of the next. Evaluation and the time between
passes belong to no step.
"""

import collections
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, TypeVar

from oarlock.profiler import device
from oarlock.profiler.record import Span, add, record

T = TypeVar("T")

DATA = "waiting for data"
PULL = "pull"
FORWARD = "forward"
LOSS = "loss"
BACKWARD = "backward"
ALL_REDUCE = "all-reduce"
PEERS = "waiting for peers"
PUSH = "push"
DENSE = "dense step"
CHECKPOINT = "checkpoint"
OTHER = "other"
ALL = (DATA, PULL, FORWARD, LOSS, BACKWARD, ALL_REDUCE, PEERS, PUSH, DENSE, CHECKPOINT, OTHER)
STEP = "step"
CHECKPOINT_BETWEEN = "checkpoint between passes"
# A loop that never steps must not collect marks for ever.
_MOST_MARKS = 100_000


# A phase, when it began, and CUDA's event for that. A named tuple would cost more than the rest of a mark.
_Mark = tuple[str, float, Any]


@dataclasses.dataclass
class _State:
    thread: int | None = None
    # Where each phase of the open step began. Empty outside steps.
    marks: list[_Mark] = dataclasses.field(default_factory=list)
    # Whether the open step has run the model for training, has run it for evaluation, and has called the optimizer.
    trained: bool = False
    evaluated: bool = False
    stepped: bool = False
    # How much of this step's all-reduce was a wait for a later worker.
    waited: float = 0.0
    on_gpu: bool = False
    nvtx_range: int | None = None


_state = _State()
# Called between steps, on the training thread.
after_step: list[Callable[[], None]] = []


def claim() -> None:
    """This thread trains. Others that read data or run the model are not timed."""
    _state.thread = threading.get_ident()
    pause()


def timing() -> bool:
    return record.on and _state.thread == threading.get_ident()


def begin(phase: str, *, training: bool = False) -> None:
    """Enter `DATA` or `FORWARD`, the phases that can open a step."""
    if not timing():
        return
    if _state.stepped or (_state.evaluated and not _state.trained) or len(_state.marks) > _MOST_MARKS:
        pause()
    _mark(phase)
    if phase == FORWARD:
        _state.trained |= training
        _state.evaluated |= not training


def fetching(batches: Iterable[T]) -> Iterator[T]:
    """Time the wait for each of `batches`."""
    begin(DATA)
    for batch in batches:
        if timing():
            switch(OTHER)
        yield batch
        begin(DATA)
    pause()


def switch(phase: str) -> None:
    """Enter a phase of the open step. Autograd's threads may call this, since the training thread waits for them."""
    if _state.marks:
        _mark(phase)


def begin_backward() -> bool:
    """Enter `BACKWARD` if the open step is at a phase that leads to it. Returns whether it did."""
    marks = _state.marks
    if not marks or marks[-1][0] not in (FORWARD, LOSS, OTHER):
        return False
    if not _state.trained:  # A compiled model runs no hook of ours, so what came before was its forward.
        marks[:] = [(FORWARD if phase == OTHER else phase, time, event) for phase, time, event in marks]
        _state.trained = True
    _mark(BACKWARD)
    return True


class during:
    """A phase that interrupts another, such as a pull within forward. A checkpoint is not interrupted."""

    __slots__ = ("_before", "_phase")

    def __init__(self, phase: str) -> None:
        self._phase = phase

    def __enter__(self) -> None:
        marks = _state.marks
        self._before = None
        if marks and marks[-1][0] not in (self._phase, CHECKPOINT) and timing():
            self._before = marks[-1][0]
            _mark(self._phase)

    def __exit__(self, *_: object) -> None:
        if self._before is not None:
            switch(self._before)


@contextlib.contextmanager
def checkpoint() -> Iterator[None]:
    """Time a checkpoint, as part of the open step or, between passes, by itself."""
    start = perf_counter()
    alone = timing() and not _state.stepped
    if alone:
        pause()
    with during(CHECKPOINT):
        yield
    if alone:
        with record.lock:
            seconds = perf_counter() - start
            add(record.phases, CHECKPOINT_BETWEEN, seconds, seconds)


def note_wait(seconds: float) -> None:
    """This much of the step's all-reduce passed before the last worker joined it."""
    _state.waited += seconds


def note_step() -> None:
    """The optimizer has been called, so the next batch or forward opens a new step."""
    if timing():
        _state.stepped = True


def drop_step() -> None:
    if timing():
        _state.stepped = False
        pause()


def pause() -> None:
    """Close the open step, or drop it if it trained nothing."""
    if _state.thread != threading.get_ident():
        return
    marks = _state.marks
    stepped = _state.stepped
    waited = _state.waited
    if marks:
        _mark("")
    _state.marks = []
    _state.waited = 0.0
    _state.trained = False
    _state.evaluated = False
    _state.stepped = False
    if not marks or not stepped:
        return
    if record.spans is not None:
        record.spans.append(Span("phases", STEP, marks[0][1], marks[-1][1]))
        record.spans += [
            Span("phases", phase, start, end) for (phase, start, _), (_, end, _) in itertools.pairwise(marks)
        ]
    _, _, last_event = marks[-1]
    if last_event is None:
        record.later(_count, marks, waited)
    else:
        device.when_stamped(last_event, lambda: record.later(_count, marks, waited))
    for action in list(after_step):
        action()


def _mark(phase: str) -> None:
    if not _state.marks:
        _state.on_gpu = device.in_use() is not None
    _state.marks.append((phase, perf_counter(), _event(phase) if _state.on_gpu else None))


def _event(phase: str) -> Any:
    if (cuda := device.in_use()) is None:
        return None
    # Unlike pushed ranges, these may end on another thread and overlap the user's.
    if _state.nvtx_range is not None:
        cuda.nvtx.range_end(_state.nvtx_range)
    _state.nvtx_range = cuda.nvtx.range_start(phase) if phase else None
    return device.event(cuda)


def _count(marks: list[_Mark], waited: float) -> None:
    spent: dict[str, float] = collections.defaultdict(float)
    for (phase, start, first), (_, end, last) in itertools.pairwise(marks):
        spent[phase] += end - start if first is None else device.seconds(first, last, end - start)
    if waited := min(waited, spent.get(ALL_REDUCE, 0.0)):
        spent[ALL_REDUCE] -= waited
        spent[PEERS] += waited
    add(record.phases, STEP, sum(spent.values()), 0.0)
    for phase, seconds in spent.items():
        add(record.phases, phase, seconds, seconds)
    record.end_step()


def _flush() -> None:
    if _state.stepped:
        pause()


record.flushes.append(_flush)
