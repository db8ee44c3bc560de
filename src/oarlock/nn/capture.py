"""What a CUDA graph may hold. A replay runs no Python, so it would silently repeat whatever the host did once."""

import gc

import torch

from oarlock.errors import ConfigError

# The parameters that have a gradient from before a captured lookup, each with that gradient.
OldGradients = list[tuple[torch.Tensor, torch.Tensor]]


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refusal(table: str, reason: str) -> ConfigError:
    return ConfigError(f"a CUDA graph cannot hold this lookup of table {table!r}: {reason}")


def old_gradients(table: str, handle: torch.Tensor) -> OldGradients:
    """All in the process, since a table cannot know its model, or who steps the rest of it. A capture is rare."""
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    if not any(tensor is handle for tensor in tensors):
        raise refusal(table, "gc.freeze() hides its model's gradients from a check. Call that after the capture")
    leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
    return [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None and leaf.layout == torch.strided]


def refuse_accumulation(table: str, old: OldGradients) -> None:
    """Called in backward. Replays would add to the old gradients that it reaches, but never to a table's."""
    for leaf, gradient in old:
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        if leaf.grad is gradient and torch._C._will_engine_execute_node(node):
            raise refusal(
                table,
                "a replay replaces its gradient, and cannot add to one. Capture one backward pass, "
                "and first call zero_grad(set_to_none=True) on every optimizer",
            )


def refuse_step() -> None:
    if is_capturing():
        raise ConfigError(
            "a CUDA graph cannot hold this optimizer's step. Capture forward and backward, "
            "and call step() after each replay"
        )
