"""Launching kernels that work on tiles of rows."""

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


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy through pinned memory, so that the host need not wait for the GPU's earlier work."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
