"""Launching Triton's kernels, and copying their inputs to the GPU."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton

_TILE_ELEMENTS = 2048
_MOST_COLUMNS = 256


def tiling(width: int) -> dict[str, int]:
    """The rows and columns that one program holds at once, for rows of this width."""
    columns = min(triton.next_power_of_2(max(width, 1)), _MOST_COLUMNS)
    return {"TILE": min(_TILE_ELEMENTS // columns, 128), "COLUMNS": columns}


def launch(kernel: Any, items: torch.Tensor, *arguments: object, **constants: Any) -> None:
    """Run `kernel(items, len(items), ...)` with a program for each `TILE` of the items, on their GPU."""
    if len(items):
        with torch.cuda.device_of(items):
            kernel[(triton.cdiv(len(items), constants["TILE"]),)](items, len(items), *arguments, **constants)


class Repeated:
    """A kernel that is launched again and again with the same grid and constants.

    Triton works out which compiled form fits from every argument of every call, which takes longer than a small kernel.
    """

    def __init__(self, kernel: Any, programs: int, constants: dict[str, Any]) -> None:
        self._kernel = kernel
        self._grid = (programs, 1, 1)
        self._constants = [constants[name] for name in kernel.arg_names if name in constants]
        self._compiled: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, form: Hashable, *arguments: object) -> None:
        """`form` must differ whenever the device, a number or a tensor's alignment does."""
        if (compiled := self._compiled.get(form)) is not None:
            compiled(*arguments, *self._constants)
            return
        kernel = self._kernel[self._grid](*arguments, *self._constants)
        if kernel is not None:  # Triton's interpreter compiles nothing.
            self._compiled[form] = kernel[self._grid]


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy through pinned memory, so that the host need not wait for the GPU's earlier work."""
    if tensor.is_cpu and device.type == "cuda":
        # Always a copy: the caller may refill a pinned tensor before the GPU has read it.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)
