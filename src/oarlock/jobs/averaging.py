"""A moving average of the dense weights. It scores better than the last step's, whose noise it evens out."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from oarlock.data import Batch
from oarlock.nn.handle import dense_only


class Average:
    """Of a model's parameters and its batch norms' statistics. It is part of every checkpoint.

    Args:
        steps: About how many of the latest steps count.

    Attributes:
        means: The averages.
        taken: How many steps it has seen.
    """

    def __init__(self, model: torch.nn.Module, steps: int) -> None:
        statistics = [buffer for norm in _norms(model) for buffer in norm.buffers() if buffer.is_floating_point()]
        self._live = [*dense_only(model.parameters()), *statistics]
        self.means = [tensor.detach().clone() for tensor in self._live]
        self._steps = steps
        self.taken = 0

    @torch.no_grad()
    def update(self) -> None:
        self.taken += 1
        # At first only the last quarter of the steps counts, since the ones before are far from any good model.
        share = max(1 / self._steps, 4 / (self.taken + 3))
        for mean, tensor in zip(self.means, self._live, strict=True):
            mean.lerp_(tensor, share)

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        """Within this, the model has the averages."""
        trained = [tensor.detach().clone() for tensor in self._live]
        _copy(self._live, self.means)
        try:
            yield
        finally:
            _copy(self._live, trained)

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self.taken, "means": self.means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.taken = state["taken"]
        _copy(self.means, state["means"])


@torch.no_grad()
def measure_norms(model: torch.nn.Module, batch: Batch, weights: torch.Tensor) -> None:
    """Give a built-in model's batch norms the statistics of these weighted rows.

    Averaged weights give less varied outputs than those of any one step. With the steps' statistics, a rare label's
    scores would be up to a fifth too low.
    """

    def measure(norm: Any, arguments: tuple[torch.Tensor]) -> None:
        values = arguments[0].float()
        shares = (weights / weights.sum()).to(values)[:, None]
        norm.running_mean.copy_((shares * values).sum(0))
        norm.running_var.copy_((shares * (values - norm.running_mean).square()).sum(0))

    if not (norms := _norms(model)):
        return
    with contextlib.ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(measure))
        stack.callback(model.train, model.training)
        model.eval()(batch)


def _norms(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]


@torch.no_grad()
def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
