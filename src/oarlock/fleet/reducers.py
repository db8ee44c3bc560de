"""Ways to replace each dense gradient by its mean over workers, weighted by their rows.

What an earlier backward left in `.grad` is equal on all workers, and a weighted mean leaves it so. An empty
slice's loss is NaN, so its gradients are dropped and never multiplied by zero.
"""

import abc
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from oarlock.fleet import finite
from oarlock.profiler import phases
from oarlock.runtime import comm


class Reducer(abc.ABC):
    """For each backward pass: `begin`, `note` for each gradient, `flush`, and after torch's own callbacks, `finish`."""

    def __init__(self, parameters: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        self._parameters = parameters
        self.rows = self.total = 0

    def trainable(self) -> dict[str, torch.Tensor]:
        return {name: parameter for name, parameter in self._parameters().items() if parameter.requires_grad}

    def begin(self, rows: int, changed: bool) -> None:
        """`changed` is a flag that `finish` returns if any worker has set it."""
        counts = torch.tensor([rows, changed])
        with phases.during(phases.PEERS):
            comm.all_reduce(counts, what="the exchange of gradients")
        self.rows, (self.total, self._changed) = rows, counts.tolist()

    def note(self, parameter: torch.Tensor) -> None:  # noqa: B027
        """This parameter's gradient is complete."""

    def flush(self) -> None:  # noqa: B027
        """No more gradients will come."""

    def finish(self, fault: bool | None) -> tuple[bool, bool]:
        """Set `total`, and say whether any worker has a fault and whether any has changed. None is nobody's fault."""
        faults = torch.tensor([bool(fault)], dtype=torch.int64)
        if fault is not None:
            comm.all_reduce(faults, what="a check for NaN")
        return bool(faults), bool(self._changed)

    @abc.abstractmethod
    def own_fault(self) -> str | None:
        """Where this worker's own gradients were not finite, before they were mixed with the others'."""


class Flat(Reducer):
    """One all-reduce, in a fixed layout, that carries the row counts and flags too.

    It is for models with tables. Their dense part is small, and on Gloo each of the three further collectives
    that `Bucketed` needs would cost a good part of their step.
    """

    _fault: str | None = None
    _left: float | None = None

    def begin(self, rows: int, changed: bool) -> None:
        self.rows, self._changed = rows, changed

    def own_fault(self) -> str | None:
        return self._fault

    @torch.no_grad()
    def finish(self, fault: bool | None) -> tuple[bool, bool]:
        parameters = list(self.trainable().values())
        sizes = [parameter.numel() for parameter in parameters]
        dtype = functools.reduce(torch.promote_types, {parameter.dtype for parameter in parameters}, torch.float32)
        extra = len(sizes) + 3 + comm.size()
        flat = torch.empty(sum(sizes) + extra, dtype=dtype, device=parameters[0].device if sizes else "cpu")
        *pieces, tail = flat.split([*sizes, extra])
        used = [self.rows > 0 and parameter.grad is not None for parameter in parameters]
        for parameter, piece in zip(parameters, pieces, strict=True):
            if self.rows and parameter.grad is not None:
                piece.view_as(parameter).copy_(parameter.grad).mul_(self.rows)
            else:
                piece.zero_()
        self._fault = None if math.isfinite(flat[: sum(sizes)].sum()) else finite.bad_parameter(self._parameters())
        # Workers leave an all-reduce together, so the times since the last one tell who waits for whom in this one.
        away = [0.0] * comm.size()
        away[comm.index()] = 0.0 if self._left is None else time.perf_counter() - self._left
        tail.copy_(torch.tensor([*used, self.rows, bool(fault), self._changed, *away], dtype=dtype))

        comm.all_reduce(flat, what="the exchange of gradients")

        summed, self._left = tail.tolist(), time.perf_counter()
        (*used_anywhere, total, faults, changed), away = summed[: -comm.size()], summed[-comm.size() :]
        phases.note_wait(max(away) - away[comm.index()])
        self.total = int(total)
        for parameter, piece, is_used in zip(parameters, pieces, used_anywhere, strict=True):
            if not is_used:  # As in one process, the optimizer then leaves the parameter alone.
                parameter.grad = None
                continue
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.copy_(piece.view_as(parameter).div_(total))
        return bool(faults), bool(changed)


class Bucketed(Reducer):
    """DistributedDataParallel, which overlaps its all-reduces with backward.

    DDP wraps a stand-in that holds the parameters, and is armed when the first gradient comes. The model
    can then be called in any way and any number of times, and a parameter can be used outside it.
    `find_unused_parameters` also keeps DDP from rebuilding its buckets, which would change the rounding on a resume.
    """

    def __init__(self, parameters: Callable[[], Mapping[str, torch.Tensor]], *, compress: bool) -> None:
        super().__init__(parameters)
        self._compress = compress
        self._ddp: Any = None
        self._held: list[int] = []
        self._waiting: dict[torch.Tensor, str] = {}
        self._sums: dict[str, torch.Tensor] = {}

    def begin(self, rows: int, changed: bool) -> None:
        super().begin(rows, changed)
        self._waiting, self._sums = {parameter: name for name, parameter in self.trainable().items()}, {}
        if (held := list(map(id, self._waiting))) != self._held:
            self._held = held
            self._wrap(list(self._waiting))
        if self._waiting:
            with torch.enable_grad():
                self._ddp()

    def note(self, parameter: torch.Tensor) -> None:
        if (name := self._waiting.pop(parameter, None)) is None or parameter.grad is None:
            return
        if not self.rows:
            parameter.grad = None
            return
        self._sums[name] = parameter.grad.sum()
        if self.rows * comm.size() != self.total:  # DDP takes the plain mean.
            parameter.grad.mul_(self.rows * comm.size() / self.total)

    def flush(self) -> None:
        if unused := list(self._waiting):
            for parameter in unused:
                self.note(parameter)
            with torch.enable_grad():
                _Touch.apply(*unused).backward()  # type: ignore[no-untyped-call]

    def own_fault(self) -> str | None:
        return next((f"parameter {name!r}" for name, total in self._sums.items() if not total.isfinite()), None)

    def _wrap(self, parameters: Sequence[torch.Tensor]) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        self._ddp = None
        if parameters:
            self._ddp = torch.nn.parallel.DistributedDataParallel(
                _Holder(parameters), find_unused_parameters=True, init_sync=False, gradient_as_bucket_view=True
            )
            if self._compress:
                self._ddp.register_comm_hook(None, fp16_compress_hook)


class _Holder(torch.nn.Module):
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._real = parameters
        # Directly, because registering would refuse a plain tensor that an optimizer holds.
        self._parameters.update({str(index): parameter for index, parameter in enumerate(parameters)})  # type: ignore[misc]
        # DDP warns the user, who has not chosen it, if `find_unused_parameters` finds none.
        self.unused = torch.nn.Parameter(parameters[0].new_zeros(1))

    def forward(self) -> Any:
        return _Touch.apply(*self._real)  # type: ignore[no-untyped-call]


class _Touch(torch.autograd.Function):
    """A zero that depends on its inputs and gives them no gradient. Its backward makes DDP's hooks run."""

    @staticmethod
    def forward(context: Any, *inputs: torch.Tensor) -> torch.Tensor:
        context.count = len(inputs)
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        return (None,) * context.count
