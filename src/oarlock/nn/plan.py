"""What a lookup works out from its ids alone. For the batches to come, that is done on another thread."""

from concurrent.futures import Future
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from oarlock.data.slots import Key, Slots
from oarlock.errors import ConfigError
from oarlock.kernels.jit import jit
from oarlock.nn.pooling import NO_FACTORS, Cells
from oarlock.runtime import background
from oarlock.table.hashing import Floats, Ids, Ints, by_shard, distinct, frozen


class Plan(NamedTuple):
    ids: Ids  # Distinct, grouped by shard, and without the padding id.
    counts: Ints
    cells: Cells
    digest: int | None = None  # Of the slots, if the plan was made ahead.

    def totals(self, values: Floats) -> Floats:
        """Sum, for each distinct id, one value for each cell that it occurs in."""
        each = np.repeat(values, np.diff(self.cells.offsets))
        return np.bincount(self.cells.places + 1, each, len(self.ids) + 1)[1:].astype(np.float32)


class _Work(dict[object, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a batch starts with none. Futures cannot be copied, and the rows are for one lookup."""
        return _Work, ()


def work_for(slots: Slots) -> dict[object, Any]:
    """What has been started ahead for this batch, and for any selection from it."""
    return cast(_Work, slots._prepared.setdefault("work", _Work()))


def as_int64(ids: torch.Tensor) -> torch.Tensor:
    if ids.dtype not in (torch.int64, torch.uint64, torch.int32):
        raise ConfigError(f"ids must be an int64 tensor, not {ids.dtype}; oarlock.hash_ids turns text into ids")
    if ids.dtype == torch.uint64:
        return ids.view(torch.int64)
    return ids.long()


def as_ids(ids: torch.Tensor) -> Ids:
    return frozen(as_int64(ids).cpu().numpy().reshape(-1).view(np.uint64))


def make(ids: Ids, offsets: Ints, factors: Floats, padding: int | None, shards: int) -> Plan:
    unique, places, counts = distinct(ids)
    if shards > 1:  # Then each shard's rows and gradients are a slice, and need not be picked out.
        unique, counts = _reorder(by_shard(frozen(unique), shards)[0], unique, counts, places)
    if padding is not None and len(found := np.flatnonzero(unique == np.uint64(padding))):
        places = np.where(places == found[0], -1, places - (places > found[0]))
        unique = np.delete(unique, found)
        counts = np.delete(counts, found)
    return Plan(unique, counts, Cells(places, offsets, factors))


def of_tensor(ids: torch.Tensor, padding: int | None, shards: int) -> Plan:
    return make(as_ids(ids), np.arange(ids.numel() + 1), NO_FACTORS, padding, shards)


def of_slots(slots: Slots, padding: int | None, shards: int) -> Plan:
    """The plan that `prepare` started for `slots`, unless they have been changed since, or else a new one."""
    made = work_for(slots).get(("plan", slots._key, padding, shards))
    if made is not None and not made.exception() and made.result().digest == slots._digest():
        return cast(Plan, made.result())
    return make(*checked(slots), padding, shards)


def prepare(batch: Slots, selection: Key | None, padding: int | None, shards: int) -> "Future[Plan]":
    """Start to make the plan on another thread, once however many tables look this selection up."""

    def plan() -> Plan:
        slots = batch if selection is None else batch._select(selection)
        digest = slots._digest()  # First, since the loop may get the batch and change it meanwhile.
        return make(*checked(slots), padding, shards)._replace(digest=digest)

    work = work_for(batch)
    key = ("plan", selection, padding, shards)
    if key not in work:
        work[key] = background.start(plan)
    return cast("Future[Plan]", work[key])


def has_single_ids(slots: Slots) -> bool:
    """Whether every cell has one id, and no weight."""
    cells = len(slots) * len(slots.names)
    if slots.weights is not None or slots.ids.shape != (cells,):
        return False
    return np.array_equal(slots.offsets.numpy(), np.arange(cells + 1))


def checked(slots: Slots) -> tuple[Ids, Ints, Floats]:
    """The arrays of `slots`. Users can build Slots, and the kernels check no bounds.

    Offsets and weights are copied, since a loop may refill them before backward has read them.
    """
    ids = as_ids(slots.ids)
    offsets = slots.offsets.numpy().astype(np.int64, order="C")
    factors = NO_FACTORS if slots.weights is None else slots.weights.detach().numpy().astype(np.float32, order="C")
    if (
        offsets.shape != (len(slots) * len(slots.names) + 1,)
        or not _offsets_are_valid(offsets, len(ids))
        or (slots.weights is not None and factors.shape != ids.shape)
    ):
        raise ConfigError(
            "these Slots are inconsistent: offsets must rise from 0 to len(ids), with a weight for each id"
        )
    return ids, offsets, factors


@jit
def _offsets_are_valid(offsets: Ints, end: int) -> bool:
    falls = 0
    for i in range(len(offsets) - 1):
        falls += offsets[np.uint64(i + 1)] < offsets[i]
    return bool(falls == 0 and offsets[0] == 0 and offsets[-1] == end)


@jit
def _reorder(order: Ints, ids: Ids, counts: Ints, places: Ints) -> tuple[Ids, Ints]:
    """Return `ids` and `counts` in this order, and make `places` point there."""
    new_ids = np.empty(len(ids), np.uint64)
    new_counts = np.empty(len(ids), np.int64)
    new_places = np.empty(len(ids), np.int32)
    for new in range(len(order)):
        old = np.uint64(order[new])
        new_ids[new] = ids[old]
        new_counts[new] = counts[old]
        new_places[old] = new
    for i in range(len(places)):
        places[i] = new_places[np.uint64(places[i])]
    return new_ids, new_counts
