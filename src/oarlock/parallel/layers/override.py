"""Replacing the `forward` of one module, without changing its class or the names in the model's state."""

from collections.abc import Callable
from typing import Any

import torch


class Override:
    """Takes the place of one module's `forward`. A copy of the module gets the plain one back."""

    def __init__(self, module: torch.nn.Module, run: Callable[..., Any]) -> None:
        self._module = module
        self._run = run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, "forward")
