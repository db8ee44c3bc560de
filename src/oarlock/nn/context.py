"""What the layers of a distributed model need to know about the forward or backward pass that they are in."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True, eq=False)
class Forward:
    """One call of a distributed model.

    Attributes:
        rows: The size of this worker's slice. With 0 the model runs on blank rows, which must leave no trace.
        first_row: Where the slice starts in the global batch. Known only if a layer needs it.
        number: Tells this call from the job's others, and is the same on any layout.
    """

    rows: int
    first_row: int = 0
    number: tuple[int, int] = (0, 0)


@dataclasses.dataclass(frozen=True)
class Backward:
    """One backward pass. The update is the mean of all workers' gradients, each with its `weight`.

    Attributes:
        rows: The size of this worker's slice. With 0 its gradients are dropped, since its loss is NaN.
        weight: The same as `rows`, unless gradient merging weighs the batch by what its loss has counted.
        share: What this worker's gradients are multiplied by before all are added. It is 1 while they stay local.
        loss_scale: What the loss was multiplied by, for fp16.
        afterwards: What to call once the pass has ended.
    """

    rows: int
    weight: float
    share: float = 1.0
    loss_scale: float = 1.0
    afterwards: list[Callable[[], None]] = dataclasses.field(default_factory=list)


class _Thread(threading.local):
    forward: Forward | None = None


_thread = _Thread()
# Not in `_thread`, because autograd runs a GPU's part of the pass on a thread of its own.
_backward: Backward | None = None


def forward() -> Forward | None:
    """The call that this thread is in, if any."""
    return _thread.forward


def backward() -> Backward | None:
    """The backward pass that this thread is working on, if its gradients are weighted or scaled."""
    return _backward if torch._C._current_graph_task_id() != -1 else None


def on_blank_rows() -> bool:
    """Whether the model is running on made-up rows. A recomputation in backward does so if the forward did."""
    current = forward() or backward()
    return current is not None and current.rows == 0


@contextlib.contextmanager
def in_forward(current: Forward | None) -> Iterator[None]:
    outer = _thread.forward
    _thread.forward = current
    try:
        yield
    finally:
        _thread.forward = outer


@contextlib.contextmanager
def in_backward(current: Backward) -> Iterator[None]:
    global _backward
    _backward = current
    try:
        yield
    finally:
        _backward = None


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, without the second that importing the compiler costs those who never use it."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, call)
