"""`nn.plan` and `nn.pooling` on a GPU. No size here depends on the ids' values, so the host never waits."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from oarlock.kernels.gpu.launching import launch, tiling, upload
from oarlock.nn.gpu import kernels
from oarlock.nn.plan import Plan
from oarlock.nn.pooling import Cells, Pooling
from oarlock.table.api import ids_to_tensor
from oarlock.table.hashing import Floats, Ids, Ints

_BLOCK_COLUMNS = 32


@dataclasses.dataclass(frozen=True)
class GpuPlan:
    """A batch's occurrences of ids, sorted by id.

    Attributes:
        ids: The distinct ids. Entries with a count of zero fill it up to the number of occurrences.
        places: For each occurrence, its id's place among those, or -1 for padding.
        order: The occurrences, sorted by their places, and otherwise in the order of the batch.
        sorted_places: Their places in that order, and `starts` is where each id's begin.
        offsets: Where each cell's occurrences begin. None if every cell has one.
        factors: The occurrences' weights, if they have any.
    """

    ids: torch.Tensor
    counts: torch.Tensor
    places: torch.Tensor
    order: torch.Tensor
    sorted_places: torch.Tensor
    starts: torch.Tensor
    offsets: torch.Tensor | None = None
    factors: torch.Tensor | None = None

    def pool(self, rows: torch.Tensor, how: Pooling) -> torch.Tensor:
        """A vector for each cell, from one for each distinct id."""
        return _pool(rows, self.places, self.offsets, self.factors, largest=how == "max")

    def unpool(self, rows: torch.Tensor | None, how: Pooling, gradient: torch.Tensor) -> torch.Tensor:
        """The gradient of each distinct id, from those of the cells. Only a maximum needs the `rows`."""
        if how != "max" or self.offsets is None:
            return self._sum_by_id(gradient, self._cells(self.order), self.factors)
        assert rows is not None
        occurrences = torch.arange(len(self.places), device=rows.device)
        cells = self._cells(occurrences)
        vectors = _pool(rows, self.places, None, self.factors)
        is_top = ((vectors == self.pool(rows, how)[cells]) & (self.places >= 0)[:, None]).float()
        # Ties share the gradient.
        ties = _pool(is_top, occurrences, self.offsets, None)
        return self._sum_by_id((gradient / ties.clamp(min=1))[cells] * is_top, self.order, self.factors)

    def totals(self, values: torch.Tensor) -> torch.Tensor:
        """Sum, for each distinct id, one value for each cell that it occurs in."""
        return self._sum_by_id(upload(values, self.ids.device)[:, None], self._cells(self.order), None).squeeze(1)

    def _cells(self, occurrences: torch.Tensor) -> torch.Tensor:
        return occurrences if self.offsets is None else torch.searchsorted(self.offsets, occurrences, right=True) - 1

    def _sum_by_id(self, values: torch.Tensor, lines: torch.Tensor, factors: torch.Tensor | None) -> torch.Tensor:
        """`lines` gives the line of `values` for each sorted occurrence."""
        dim = values.shape[1]
        sources = (values.contiguous(), lines, None if factors is None else factors[self.order])
        count = len(lines) // kernels.BLOCK.value
        blocks = values.new_empty(max(count, 1), dim)
        columns = min(tiling(dim)["COLUMNS"], _BLOCK_COLUMNS)
        launch(kernels.sum_blocks, blocks[:count], *sources, self.sorted_places, DIM=dim, TILE=1, COLUMNS=columns)
        totals = values.new_empty(len(self.counts), dim)
        launch(kernels.sum_by_id, totals, *sources, self.starts, self.counts, blocks, DIM=dim, **tiling(dim))
        return totals


def of_tensor(ids: torch.Tensor, padding: int | None, device: torch.device) -> GpuPlan:
    """The plan for cells of one id each."""
    ids = upload(ids, device).reshape(-1)
    in_order, order = ids.sort(stable=True)
    sorted_places = (in_order.diff(prepend=in_order[:1]) != 0).cumsum(0)
    starts = torch.searchsorted(sorted_places, torch.arange(len(ids) + 1, device=device))
    distinct = in_order[starts[:-1].clamp(max=len(ids) - 1)]
    counts = starts.diff()
    places = torch.empty_like(order).scatter_(0, order, sorted_places)
    if padding is not None:
        signed = padding - 2**64 if padding >= 2**63 else padding
        counts.masked_fill_(distinct == signed, 0)
        places.masked_fill_(ids == signed, -1)
    return GpuPlan(distinct, counts, places, order, sorted_places, starts)


def of_arrays(
    ids: Ids, offsets: Ints, factors: Floats, padding: int | None, how: Pooling, device: torch.device
) -> GpuPlan:
    # A mean's factors depend only on which ids are padding.
    places = np.zeros(len(ids), np.int64) if padding is None else np.where(ids == np.uint64(padding), -1, 0)
    cells = Cells(places, offsets, factors).pooled_by(how)
    return _in_cells(of_tensor(ids_to_tensor(ids), padding, device), cells)


def of_host_plan(plan: Plan, how: Pooling, device: torch.device) -> GpuPlan:
    """For a table on the host, which has found the distinct ids there to fetch their rows."""
    cells = plan.cells.pooled_by(how)
    places = upload(torch.from_numpy(cells.places), device)
    counts = upload(torch.from_numpy(plan.counts), device)
    sorted_places, order = places.sort(stable=True)
    starts = torch.searchsorted(sorted_places, torch.arange(len(counts), device=device))
    return _in_cells(GpuPlan(ids_to_tensor(plan.ids), counts, places, order, sorted_places, starts), cells)


def merge(updates: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """`columns.merge` for updates on a GPU."""
    joined = {name: torch.cat([update[name] for update in updates]) for name in updates[0]}
    ids = joined.pop("ids")
    counts = joined.pop("counts")
    # The entries that stand for nothing would otherwise all repeat one id, and be added one after another.
    plan = of_tensor(torch.where(counts > 0, ids, torch.arange(len(ids), device=ids.device)), None, ids.device)
    merged = {"ids": plan.ids, "counts": torch.zeros_like(counts).index_add_(0, plan.places, counts)}
    # A script that has added to a gradient has added to those entries too.
    merged["gradient"] = plan.unpool(None, "sum", torch.where(counts[:, None] > 0, joined.pop("gradient"), 0))
    return merged | {name: plan.totals(values) for name, values in joined.items()}


def _in_cells(plan: GpuPlan, cells: Cells) -> GpuPlan:
    device = plan.places.device
    one_each = len(cells.offsets) == len(cells.places) + 1 and bool((np.diff(cells.offsets) == 1).all())
    offsets = None if one_each else upload(torch.tensor(cells.offsets), device)
    factors = upload(torch.tensor(cells.factors), device) if len(cells.factors) else None
    return dataclasses.replace(plan, offsets=offsets, factors=factors)


def _pool(
    rows: torch.Tensor,
    places: torch.Tensor,
    offsets: torch.Tensor | None,
    factors: torch.Tensor | None,
    *,
    largest: bool = False,
) -> torch.Tensor:
    dim = rows.shape[1]
    out = rows.new_empty(len(places) if offsets is None else len(offsets) - 1, dim)
    launch(kernels.pool, out, rows, places, offsets, factors, MAX=largest, DIM=dim, **tiling(dim))
    return out
