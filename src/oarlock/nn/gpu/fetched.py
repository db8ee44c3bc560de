"""A lookup whose rows are pooled on a GPU, wherever the table is."""

import dataclasses
from typing import Any

import torch

from oarlock.kernels.gpu.launching import upload
from oarlock.nn.gpu.plan import GpuPlan
from oarlock.nn.plan import Plan
from oarlock.nn.pooling import Pooling


@dataclasses.dataclass
class FromGpu:
    plan: GpuPlan
    rows: torch.Tensor
    how: Pooling

    def tally(self) -> dict[str, Any]:
        return {"ids": self.plan.ids, "counts": self.plan.counts}

    def totals(self, values: torch.Tensor) -> Any:
        return self.plan.totals(values)

    def pool(self) -> torch.Tensor:
        return self.plan.pool(self.rows, self.how)

    def unpool(self, gradient: torch.Tensor) -> Any:
        return self.plan.unpool(self.rows, self.how, gradient.reshape(-1, self.rows.shape[1]))


@dataclasses.dataclass
class FromHost(FromGpu):
    """Only the distinct rows and their gradients cross the bus."""

    host_plan: Plan

    def __post_init__(self) -> None:
        self.rows = upload(self.rows, self.plan.places.device)

    def tally(self) -> dict[str, Any]:
        return {"ids": self.host_plan.ids, "counts": self.host_plan.counts}

    def totals(self, values: torch.Tensor) -> Any:
        return self.host_plan.totals(values.cpu().numpy())

    def unpool(self, gradient: torch.Tensor) -> Any:
        totals = super().unpool(gradient)
        return torch.empty_like(totals, device="cpu", pin_memory=totals.is_cuda).copy_(totals).numpy()
