"""Mixed precision around a model's forward, so that the user's loss and `backward()` stay as they are."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from oarlock.errors import ConfigError
from oarlock.fleet import nested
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
        self._scaling: _Scaling | None = None
        self.scale = _FIRST_SCALE if kind == "fp16" else 1.0
        self.good_steps = 0

    def enter(self, inputs: Any) -> Any:
        self._stacks.append(stack := contextlib.ExitStack())
        device = next((tensor.device.type for tensor in self._model.parameters()), "cpu")
        stack.enter_context(torch.autocast(device, self._dtype))
        if self.scale == 1 or not torch.is_grad_enabled() or len(self._stacks) > 1:
            return inputs
        self._scaling = scaling = _Scaling(self.scale, self._model)
        for module in self._model.modules():
            stack.callback(module._parameters.update, dict(module._parameters))
            module._parameters.update(scaling.on_inputs(module._parameters))
        for backing in self._backings:
            stack.callback(setattr, backing, "loss_scale", 1.0)
            backing.loss_scale = self.scale
        return scaling.on_inputs(inputs)

    def leave(self, outputs: Any) -> Any:
        if not self._stacks:  # A hook before ours has raised.
            return outputs
        self._stacks.pop().close()
        outputs = nested.replace_tensors(lambda x: x.float() if x.dtype == self._dtype else x, outputs)
        if self._stacks or self._scaling is None:
            return outputs
        scaling, self._scaling = self._scaling, None
        return scaling.on_outputs(outputs, self._model)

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


class _Scaling:
    """The loss scaling of one forward pass."""

    def __init__(self, scale: float, model: torch.nn.Module) -> None:
        self._scale, self._raised = scale, False
        self._older = {tensor for _, _, tensor in _kept(model)}

    def on_inputs(self, values: Any) -> Any:
        return _hooked(values, self._lower)

    def on_outputs(self, values: Any, model: torch.nn.Module) -> Any:
        """A tensor that the pass left in an attribute, such as an auxiliary loss, is an output too."""
        for module, name, tensor in _kept(model):
            if tensor not in self._older:
                vars(module)[name] = _hooked(tensor.float() if tensor.dtype == torch.float16 else tensor, self._raise)
        self._older.clear()  # The graph holds this object, and must not hold the graphs before it.
        return _hooked(values, self._raise)

    def _raise(self, gradient: torch.Tensor) -> torch.Tensor:
        self._raised = True
        return gradient * self._scale

    def _lower(self, gradient: torch.Tensor) -> torch.Tensor:
        if not self._raised:
            raise ConfigError(
                'amp "fp16" cannot scale this loss, which uses none of the tensors that the model returned. '
                'Return them alone or in a tuple, list, dict or dataclass, or use amp "bf16"'
            )
        return gradient * (1 / self._scale)


def _kept(model: torch.nn.Module) -> list[tuple[torch.nn.Module, str, torch.Tensor]]:
    return [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) and value.grad_fn is not None
    ]


def _hooked(values: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return nested.replace_tensors(lambda x: _Hook.apply(x, change) if x.requires_grad else x, values)  # type: ignore[no-untyped-call]


class _Hook(torch.autograd.Function):
    """The identity, with a change to its gradient."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        context.change = change
        context.set_materialize_grads(False)
        # Not a view, which could not be changed in place afterwards.
        return tensor.detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, None]:
        return None if gradients[0] is None else context.change(gradients[0]), None
