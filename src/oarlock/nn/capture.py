"""What a CUDA graph may hold. A replay runs no Python, so it would silently repeat whatever the host did once."""

import torch

from oarlock.errors import ConfigError


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refusal(table: str, reason: str) -> ConfigError:
    return ConfigError(f"a CUDA graph cannot hold this lookup of table {table!r}: {reason}")


def refuse_step() -> None:
    if is_capturing():
        raise ConfigError(
            "a CUDA graph cannot hold this optimizer's step. Capture forward and backward, "
            "and call step() after each replay"
        )
