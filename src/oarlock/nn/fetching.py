"""The first half of a lookup: from a batch's ids to the rows of the distinct ones, on the host or on a GPU."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import torch

from oarlock.data.slots import Slots
from oarlock.nn import capture, plan, pooling
from oarlock.nn.backing import Backing
from oarlock.nn.handle import Handle
from oarlock.nn.plan import Plan
from oarlock.nn.pooling import Cells, Pooling
from oarlock.profiler import phases
from oarlock.table.api import GpuLookups
from oarlock.table.hashing import Floats, Ids, Ints


class Lists(NamedTuple):
    """The ids of some cells, as in `Slots`."""

    ids: Ids
    offsets: Ints
    factors: Floats


Source = Slots | torch.Tensor | Lists


class Fetched(Protocol):
    """The rows of a lookup's distinct ids. Results by id are arrays, or tensors if the table is on a GPU."""

    def tally(self) -> dict[str, Any]:
        """The ids, and their counts."""

    def totals(self, values: torch.Tensor) -> Any:
        """Sum, for each id, one value for each cell that it occurs in."""

    def pool(self) -> torch.Tensor:
        """A vector for each cell."""

    def unpool(self, gradient: torch.Tensor) -> Any:
        """Each id's gradient, from that of the lookup's result."""


@dataclasses.dataclass
class _OnHost:
    plan: Plan
    cells: Cells
    rows: Floats
    how: Pooling

    def tally(self) -> dict[str, Any]:
        return {"ids": self.plan.ids, "counts": self.plan.counts}

    def totals(self, values: torch.Tensor) -> Floats:
        return self.plan.totals(values.cpu().numpy())

    def pool(self) -> torch.Tensor:
        return torch.from_numpy(pooling.pool(self.rows, self.cells, self.how))

    def unpool(self, gradient: torch.Tensor) -> Floats:
        return pooling.unpool(self.rows, self.cells, self.how, torch.atleast_2d(gradient))


def fetch(backing: Backing, source: Source, padding: int | None, how: Pooling, *, training: bool) -> Fetched:
    if backing.on_gpu:
        return _fetch_on_gpu(backing, source, padding, how, training=training)
    shards = backing.table.group.shards
    slots = source if isinstance(source, Slots) else None
    if isinstance(source, Lists):
        wanted = plan.make(*source, padding, shards)
    elif isinstance(source, Slots):
        wanted = plan.of_slots(source, padding, shards)
    else:
        wanted = plan.of_tensor(source, padding, shards)
    with phases.during(phases.PULL):
        rows = backing.engine.fetch(backing.table, wanted, slots, padding, training=training)
    if backing.gpu is None:
        return _OnHost(wanted, wanted.cells.pooled_by(how), rows, how)
    from oarlock.nn.gpu import fetched
    from oarlock.nn.gpu import plan as gpu_plan

    return fetched.FromHost(gpu_plan.of_host_plan(wanted, how, backing.gpu), torch.from_numpy(rows), how, wanted)


def fetch_nothing(backing: Backing, *, training: bool) -> None:
    """A worker whose slice is empty must still answer the others from the shard on its GPU."""
    table = backing.table
    if isinstance(table, GpuLookups):
        nothing = torch.empty(0, dtype=torch.int64, device=table.device)
        table.look_up(nothing, nothing, backing.engine.missing(training=training))


def prefetch_on_gpu(backing: Backing, slots: Slots) -> None:
    """Tell the table of the batch after `slots`, once however many selections from them it is asked for."""
    table = backing.table
    assert isinstance(table, GpuLookups)
    for coming in slots._batches_ahead()[:1]:
        if id(table) not in plan.work_for(coming):
            plan.work_for(coming)[id(table)] = True
            table.prefetch(plan.as_int64(coming.ids))


def check_capture(backing: Backing, handle: Handle, source: Source, *, training: bool) -> None:
    """Raise unless a CUDA graph could replay this lookup with other ids, and after further steps."""
    ids = _single_ids(source)
    reason = None
    if not backing.on_gpu or not backing.table.group.private:
        reason = "its rows are on the host, or in other processes"
    elif ids is None or ids.device != backing.gpu:
        reason = "the ids must be a tensor on the table's GPU"
    elif backing.spec.has_penalty or backing.spec.counts_clicks or handle.has_hooks:
        reason = "it has an l2 penalty, a ShowClickEntry or a hook on its gradient"
    elif backing.engine.missing(training=training) == "create":
        reason = "no optimizer has stepped it yet; take a step first, or call eval()"
    if reason is not None:
        raise capture.refusal(backing.spec.name, reason)


def _single_ids(source: Source) -> torch.Tensor | None:
    """The ids, if each is a cell of its own, which every pooling leaves as it is."""
    if isinstance(source, Slots):
        return source.ids if plan.has_single_ids(source) else None
    return source if isinstance(source, torch.Tensor) else None


def _fetch_on_gpu(backing: Backing, source: Source, padding: int | None, how: Pooling, *, training: bool) -> Fetched:
    from oarlock.nn.gpu import fetched
    from oarlock.nn.gpu import plan as gpu_plan

    table = backing.table
    assert isinstance(table, GpuLookups)
    with phases.during(phases.PULL):
        if isinstance(source, Slots) and not capture.is_capturing():
            prefetch_on_gpu(backing, source)
        if (ids := _single_ids(source)) is not None:
            wanted = gpu_plan.of_tensor(plan.as_int64(ids), padding, table.device)
        else:
            assert not isinstance(source, torch.Tensor)
            lists = plan.checked(source) if isinstance(source, Slots) else source
            wanted = gpu_plan.of_arrays(*lists, padding, how, table.device)
        rows = table.look_up(wanted.ids, wanted.counts, backing.engine.missing(training=training))
    return fetched.FromGpu(wanted, rows, how)
