"""One worker's slice of a global batch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from oarlock.data.slots import Slots


@dataclasses.dataclass(eq=False)
class Batch:
    """One worker's slice of a global batch. It has no rows when the global batch has fewer than there are workers.

    Attributes:
        label: float32, `[rows]`, or `[rows, n]` for a list of labels. None if the schema has no label.
        dense: float32 `[rows, width]`, as read. A missing value is NaN.
        sparse: The ids.
        weight: float32 `[rows]` sample weights, or None.
        group: int64 `[rows]`, equal within a group, or None.
        keep: The kept columns, each an array of `str`. `batch["name"]` gives one too.
    """

    label: torch.Tensor | None
    dense: torch.Tensor
    sparse: Slots
    weight: torch.Tensor | None = None
    group: torch.Tensor | None = None
    keep: Mapping[str, NDArray[Any]] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.keep[name]

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """Return the batch with its tensors on `device`. The ids stay on the CPU until a table looks them up."""
        if self.dense.device == device:
            return self
        # From memory that is not pinned, a copy may wait for the GPU's earlier work all the same.
        pins = non_blocking and self.dense.is_cpu and torch.device(device).type == "cuda"
        moved = {
            name: (tensor.contiguous().pin_memory() if pins else tensor).to(device, non_blocking=non_blocking)
            for name, tensor in vars(self).items()
            if isinstance(tensor, torch.Tensor)
        }
        return dataclasses.replace(self, **moved)  # type: ignore[arg-type]
