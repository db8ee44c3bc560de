"""One lookup's place in autograd."""

import dataclasses
from typing import Any, cast

import torch

from oarlock.errors import ConfigError
from oarlock.nn import capture, context, stepping
from oarlock.nn.backing import Backing
from oarlock.nn.fetching import Fetched
from oarlock.nn.handle import Handle
from oarlock.runtime import comm

_MOST_UNSTEPPED_PASSES = 200


@dataclasses.dataclass
class Lookup:
    """Gradients and counts reach the table in backward, so a forward that is recomputed or dropped counts nothing."""

    backing: Backing
    handle: Handle
    fetched: Fetched
    shape: tuple[int, ...]
    # The distinct ids, their counts, and any shows and clicks.
    tally: dict[str, Any]
    # Empty unless a CUDA graph is being captured.
    old_gradients: capture.OldGradients

    def forward(self) -> torch.Tensor:
        # Detached from its base, or autograd would forbid the caller to change it in place.
        return self.fetched.pool().view(self.shape).detach()

    def backward(self, gradient: torch.Tensor) -> None:
        self._check_pass()
        self.backing.engine.on_gradient()
        factor = 1.0
        if (current := context.backward()) is not None:
            if comm.size() > 1 and not self.backing.engine.is_distributed:
                raise stepping.outside_model(self.backing.spec.name)
            if not current.rows and self.backing.engine.is_distributed:
                return
            factor = (current.share if self.handle.partial else 1.0) / current.loss_scale
        totals = self.fetched.unpool(gradient.detach())
        if factor != 1:
            totals *= factor
        self.handle.add_gradient(self.tally | {"gradient": totals})

    def tracked(self) -> torch.Tensor:
        """The result of `forward`, with autograd set to call `backward`."""
        return cast(torch.Tensor, _Lookup.apply(self.handle, self))  # type: ignore[no-untyped-call]

    def _check_pass(self) -> None:
        name = self.backing.spec.name
        if not self.backing.engine.has_optimizer and self.handle.backward_passes >= _MOST_UNSTEPPED_PASSES:
            raise ConfigError(
                f"the gradients of table {name!r} are piling up: give its parameters to an optimizer, or freeze it"
            )
        if not torch.autograd._is_checkpoint_valid():  # Which means `backward(inputs=...)` or `torch.autograd.grad`.
            try:
                torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(self.handle).node)
            except RuntimeError:  # Which is how torch answers within `torch.autograd.grad`.
                raise ConfigError(
                    f"torch.autograd.grad cannot return the gradient of table {name!r}; call backward(), "
                    "or ask only for the dense modules' parameters"
                ) from None
        capture.refuse_accumulation(name, self.old_gradients)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, _: Handle, lookup: Lookup) -> torch.Tensor:
        node.lookup = lookup
        return lookup.forward()

    @staticmethod
    def backward(node: Any, *gradients: Any) -> tuple[None, None]:
        node.lookup.backward(gradients[0])
        return None, None


def blank(backing: Backing, handle: Handle, shape: tuple[int, ...]) -> torch.Tensor:
    """Zeros that touch no row. Their backward still tells the table's model that a pass has reached it."""
    return cast(torch.Tensor, _Blank.apply(handle, backing, shape))  # type: ignore[no-untyped-call]


class _Blank(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, handle: Handle, backing: Backing, shape: tuple[int, ...]) -> torch.Tensor:
        node.backing = backing
        return handle.new_zeros(shape)

    @staticmethod
    def backward(node: Any, *_: Any) -> tuple[None, None, None]:
        node.backing.engine.on_gradient()
        return None, None, None
