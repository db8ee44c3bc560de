"""What a CUDA graph may hold. A replay runs no Python, so it would silently repeat whatever the host did once."""

import gc

import torch

from oarlock.errors import ConfigError


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refusal(table: str, reason: str) -> ConfigError:
    return ConfigError(f"a CUDA graph cannot hold this lookup of table {table!r}: {reason}")


def parameters_with_gradients() -> list[torch.nn.Parameter]:
    """All in the process, since a table cannot know its model, or who steps the rest of it. A capture is rare."""
    parameters = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter)]
    return [parameter for parameter in parameters if parameter.requires_grad and parameter.grad is not None]


def refuse_accumulation(table: str, with_gradients: list[torch.nn.Parameter]) -> None:
    """Called in backward. Replays would add up the gradients of those parameters that it reaches, but not a table's."""
    for parameter in with_gradients:
        if torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node):
            reason = "a replay replaces its gradient, and cannot add to one. Call zero_grad(set_to_none=True) first"
            raise refusal(table, f"{reason}, on every optimizer")


def refuse_step() -> None:
    if is_capturing():
        raise ConfigError(
            "a CUDA graph cannot hold this optimizer's step. Capture forward and backward, "
            "and call step() after each replay"
        )
