"""Mixed precision around a model's forward, so that the user's loss and `backward()` stay as they are."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from oarlock.nn import context
from oarlock.parallel import nested

# The schedule of `torch.amp.GradScaler`, which itself cannot skip a step on all workers together.
_FIRST_SCALE = 2.0**16
_GROWTH_STEPS = 2000


class Precision:
    """For fp16, the loss is multiplied by `scale`, and each gradient is divided by it before it reaches `.grad`."""

    def __init__(self, kind: str) -> None:
        self._dtype = torch.float16 if kind == "fp16" else torch.bfloat16
        self.scale = _FIRST_SCALE if kind == "fp16" else 1.0
        self.good_steps = 0

    def adopt(self, parameters: Iterable[torch.Tensor]) -> None:
        if self._dtype != torch.float16:
            return
        for parameter in parameters:
            if parameter.is_floating_point():
                # A frozen parameter takes no hook, and may be thawed later.
                frozen = not parameter.requires_grad
                parameter.requires_grad_(True).register_hook(unscale)
                parameter.requires_grad_(not frozen)

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self._dtype)

    def widen(self, outputs: Any) -> Any:
        return nested.replace_tensors(lambda x: x.float() if x.dtype == self._dtype else x, outputs)

    def adjust_scale(self, *, finite: bool) -> bool:
        """Called after each step. Say whether its gradients may have overflowed only because of the scale."""
        if self._dtype != torch.float16:
            return False
        if finite:
            self.good_steps += 1
            if self.good_steps == _GROWTH_STEPS:
                self.good_steps = 0
                self.scale *= 2
            return False
        was_scaled = self.scale > 1
        self.good_steps = 0
        self.scale = max(self.scale / 2, 1.0)
        return was_scaled


def scaled(roots: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None] | None, scale: float) -> list[Any]:
    """The gradients with which to start a backward pass."""
    result = []
    for root, gradient in zip(roots, gradients or [None] * len(roots), strict=True):
        if gradient is None and root.numel() == 1:
            gradient = torch.ones_like(root)
        result.append(None if gradient is None else gradient * scale)
    return result


def unscale(gradient: torch.Tensor | None) -> torch.Tensor | None:
    current = context.backward()
    if gradient is None or current is None or current.loss_scale == 1:
        return None
    return gradient * (1 / current.loss_scale)
