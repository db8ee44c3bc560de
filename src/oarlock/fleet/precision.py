"""Mixed precision around a model's forward, so that the user's loss and `backward()` stay as they are."""

import contextlib
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from oarlock.nn.embedding import tables_of

# The schedule of `torch.amp.GradScaler`. That class itself needs the loss, which we never see.
_FIRST_SCALE = 2.0**16
_GROWTH_STEPS = 2000


class Precision:
    """For fp16, gradients are multiplied by `scale` where they enter the model and divided where they leave it.

    So `.grad` always holds true gradients, and a term of the loss that bypasses the model is unaffected.
    """

    def __init__(self, kind: str, model: torch.nn.Module) -> None:
        self._dtype = torch.float16 if kind == "fp16" else torch.bfloat16
        self._model = model
        self._backings = [table._backing for table in tables_of(model).values()]
        self._stacks: list[contextlib.ExitStack] = []
        self.scale = _FIRST_SCALE if kind == "fp16" else 1.0
        self.good_steps = 0

    def enter(self, inputs: Any) -> Any:
        self._stacks.append(stack := contextlib.ExitStack())
        device = next((tensor.device.type for tensor in self._model.parameters()), "cpu")
        stack.enter_context(torch.autocast(device, self._dtype))
        if not self._scaling:
            return inputs
        for module in self._model.modules():
            stack.callback(module._parameters.update, dict(module._parameters))
            module._parameters.update(self._scaled(module._parameters, 1 / self.scale))
        for backing in self._backings:
            stack.callback(setattr, backing, "loss_scale", 1.0)
            backing.loss_scale = self.scale
        return self._scaled(inputs, 1 / self.scale)

    def leave(self, outputs: Any) -> Any:
        if not self._stacks:  # A hook before ours has raised.
            return outputs
        scaling = self._scaling
        self._stacks.pop().close()
        outputs = tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == self._dtype else x, outputs)
        return self._scaled(outputs, self.scale) if scaling else outputs

    def excuses(self, *, finite: bool) -> bool:
        """Adjust the scale after a step, and say whether it may explain gradients that are not finite."""
        if self._dtype != torch.float16:
            return False
        self.good_steps = (self.good_steps + 1) % _GROWTH_STEPS if finite else 0
        if finite:
            self.scale *= 1 if self.good_steps else 2
            return False
        excused, self.scale = self.scale > 1, max(self.scale / 2, 1.0)
        return excused

    @property
    def _scaling(self) -> bool:
        return self.scale != 1 and torch.is_grad_enabled() and len(self._stacks) == 1

    def _scaled(self, values: Any, factor: float) -> Any:
        return tree_map_only(torch.Tensor, lambda x: _Scale.apply(x, factor) if x.requires_grad else x, values)  # type: ignore[no-untyped-call]


class _Scale(torch.autograd.Function):
    """The identity, with its gradient multiplied by a factor."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, factor: float) -> torch.Tensor:
        context.factor = factor
        context.set_materialize_grads(False)
        # Not a view, which could not be changed in place afterwards.
        return tensor.detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, None]:
        return None if gradients[0] is None else gradients[0] * context.factor, None
