"""The check for gradients that are not finite, for a lone worker whose host must not wait for its GPU.

The GPU itself skips a bad step, as it does for `torch.amp.GradScaler`. The host hears of that two steps later.
"""

import atexit
import collections
import contextlib
import functools
import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from oarlock.errors import NonFiniteError
from oarlock.log import logger
from oarlock.nn.updates import LARGEST_GRADIENT, on_gpu
from oarlock.parallel.exchange import finite
from oarlock.table.columns import Columns

# How many steps the host may run ahead of the GPU.
STEPS_AHEAD = 2
_checks: "weakref.WeakSet[LateCheck]" = weakref.WeakSet()


class _Pending(NamedTuple):
    step: int
    names: list[str]
    # On the host, once the GPU has passed the event.
    are_finite: torch.Tensor
    event: Any

    def fault(self) -> str | None:
        if self.event is not None:
            self.event.synchronize()
        outcomes = zip(self.names, self.are_finite.tolist(), strict=True)
        return next((name for name, is_finite in outcomes if not is_finite), None)


def can_skip(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step leaves no trace if a flag on the GPU says so. Fused SGD's first one would."""
    groups = [group for group in optimizer.param_groups if group["params"]]
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and all(group["fused"] for group in groups)


class LateCheck:
    def __init__(self) -> None:
        self._pending: collections.deque[_Pending] = collections.deque()
        _checks.add(self)

    @contextlib.contextmanager
    def guarding(
        self,
        step: int,
        updates: dict[str, Columns],
        parameters: Mapping[str, torch.Tensor],
        optimizer: torch.optim.Optimizer,
    ) -> Iterator[None]:
        """Within this, `updates` and `optimizer` change nothing unless every gradient is finite."""
        sparse: dict[str, Any] = {name: each for name, each in updates.items() if on_gpu(each) and len(each["ids"])}
        gradients = {f"table {name!r}": each["gradient"] for name, each in sparse.items()}
        for name, parameter in parameters.items():
            if parameter.grad is not None and parameter.numel():
                gradients[f"parameter {name!r}"] = parameter.grad
        if not gradients:
            yield
            return
        largest = torch.stack(torch._foreach_norm(list(gradients.values()), math.inf))
        are_finite = largest < _limits(len(sparse), len(gradients), largest.device)
        copied = are_finite.to("cpu", non_blocking=True)
        event = torch.cuda.current_stream(largest.device).record_event() if largest.is_cuda else None
        self._pending.append(_Pending(step, list(gradients), copied, event))

        all_finite = are_finite.all()
        for name, update in sparse.items():  # An id with a count of zero stands for nothing.
            updates[name] = {**update, "counts": update["counts"] * all_finite}
        vars(optimizer)["found_inf"] = all_finite.logical_not().float()
        try:
            yield
        finally:
            del vars(optimizer)["found_inf"]

    def raise_for_fault(self, *, leaving: int = 0) -> None:
        """Wait for the outcomes of all steps but the last few, and raise for the first that was skipped."""
        while len(self._pending) > leaving:
            first = self._pending.popleft()
            if (fault := first.fault()) is None:
                continue
            # One error tells of them all, or a script that goes back to a saved model would get stale ones.
            since = [f"step {each.step} was {'skipped too' if each.fault() else 'taken'}" for each in self._pending]
            self._pending.clear()
            raise finite.error(first.step, f"{fault} on worker 0", f" Since then, {' and '.join(since)}." * bool(since))


@atexit.register
def _report_last_steps() -> None:
    if torch.cuda._is_in_bad_fork():  # A forked child cannot ask the GPU.
        return
    for check in list(_checks):
        try:
            check.raise_for_fault()
        except NonFiniteError as error:
            logger.error("%s", error)


@functools.cache
def _limits(tables: int, gradients: int, device: torch.device) -> torch.Tensor:
    return torch.tensor([LARGEST_GRADIENT] * tables + [math.inf] * (gradients - tables), device=device)
