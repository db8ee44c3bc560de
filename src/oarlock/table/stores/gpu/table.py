"""The `Table` protocol over `GpuRows`. A step stays on the GPU, and saving and eviction use the host."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.kernels.gpu.launching import launch, tiling, upload
from oarlock.table import columns, eviction, options, penalty
from oarlock.table.api import Pulled, TableGroup, Update, ids_to_tensor
from oarlock.table.cells import SEEN, WEIGHT, as_words, first_cells
from oarlock.table.columns import Columns
from oarlock.table.hashing import HALF, Ids, Ints, Words, hash_order, mix
from oarlock.table.shard import Missing, Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.gpu import optimizer_kernel, row_kernels
from oarlock.table.stores.gpu.admission import GpuWaiting
from oarlock.table.stores.gpu.prefetch import HostRowPrefetcher
from oarlock.table.stores.gpu.rows import GpuRows, new_directory
from oarlock.table.stores.local import DeviceTable

# The hot rows are brought to the GPU after this many steps, and again each time that their number has doubled.
_FIRST_PROMOTION = 1
_MOST_STEPS_BETWEEN_PROMOTIONS = 4096


class GpuTable(DeviceTable):
    """One shard, which belongs to this process.

    The host cannot know how many distinct ids a batch has without waiting. So `look_up` and `apply` take as many
    entries as the batch has ids, and those with a count of zero stand for nothing.
    """

    def __init__(
        self, group: TableGroup, spec: TableSpec, key: str | None, device: torch.device, gpu_bytes: int | None
    ) -> None:
        super().__init__(spec, key, 1)
        self.group = group
        self.device = device
        self._gpu_bytes = gpu_bytes
        self._directory = new_directory(device)
        self._prefetcher = HostRowPrefetcher(spec.dim, device)
        self._scoring = spec.entry(options.ShowClickEntry) or options.ShowClickEntry()
        # The steps that the rows have taken, counted on from those that they were loaded with.
        self._applied = 0
        self._reset(Sizes(0, 0, 0))

    def look_up(self, ids: torch.Tensor, counts: torch.Tensor, missing: Missing) -> torch.Tensor:
        if self.spec.filters:
            missing = "zeros"
        rows = self._rows.find(ids, counts)
        if missing == "create":
            self._changed()
            rows = self._rows.insert(ids, rows, counts > 0, step=self._applied)
        weights = self._rows.pull(ids, counts, rows, self._prefetcher.directory, first=missing == "first")
        return weights * self._remaining(rows, self._applied) if self.spec.has_penalty else weights

    def prefetch(self, ids: torch.Tensor) -> None:
        if self._rows.most > self._rows.pages.gpu_rows:
            on_gpu = upload(ids, self.device).contiguous()
            self._prefetcher.start(self._rows.pages, self._rows.find(on_gpu, torch.ones_like(on_gpu)))

    def apply(self, update: Update, step: int, lr: float, scale: float) -> None:
        self._forget_summaries()
        self._prefetcher.finish()
        update = Update(*(each if each is None else each.to(self.device).contiguous() for each in update))  # type: ignore[arg-type]
        assert update.gradient is not None
        gradient = update.gradient if scale == 1 else update.gradient * scale
        ids = update.ids
        found = self._rows.find(ids, update.counts)
        self._prefetcher.forget(found)
        wanted = update.counts > 0
        if self.spec.filters:
            wanted = self._waiting.admit(self.spec, ids, update.counts * (found < 0), step)
        rows = self._rows.insert(ids, found, wanted)
        counted = self.spec.entry(options.CountFilterEntry)
        if counted and step // counted.forget_every > self._applied // counted.forget_every:
            self._waiting.sweep()
        self._applied = max(self._applied, step)
        pages = self._rows.pages
        if self.spec.has_penalty:
            weights = pages.read(found, WEIGHT, self.spec.dim).view(torch.float32)
            pages.write(found, WEIGHT, (weights * self._remaining(found, self._applied - 1)).view(torch.int32))
        shows = update.counts if update.shows is None else update.shows
        launch(row_kernels.tally, rows, pages.addresses, shows, update.clicks, step, TILE=128, **pages.constants)
        rule = self.spec.optimizer
        if lr > 0 or not isinstance(rule, options.FTRL):  # That rule divides by the rate, and a warm-up may start at 0.
            # A row admitted now read as zeros in this step, so the step's gradient is not its own.
            trained = found if self.spec.filters else rows
            arguments = (pages.addresses, gradient, float(lr), float(rule.weight_decay), _settings(rule))
            constants = pages.constants | tiling(self.spec.dim) | {"DIM": self.spec.dim}
            launch(optimizer_kernel.update, trained, *arguments, RULE=type(rule).__name__, **constants)
            if self.spec.has_penalty:
                totals = pages.read(trained, WEIGHT + self.spec.dim, 1).view(torch.float32)
                pages.write(trained, pages.width - 1, penalty.rates(rule, lr, totals).view(torch.int32))
        self._promote_if_due()

    def pull(self, ids: torch.Tensor, missing: Missing, *, with_state: bool = False) -> Callable[[], Pulled]:
        on_gpu = upload(ids, self.device).contiguous()
        each_once = torch.ones_like(on_gpu)
        if missing == "create":
            distinct = on_gpu.unique()
            self.look_up(distinct, torch.ones_like(distinct), missing)
        weight = self.look_up(on_gpu, each_once, "zeros" if missing == "zeros" else "first")
        rows = self._rows.find(on_gpu, each_once)
        state = self._rows.pages.read(rows, WEIGHT + self.spec.dim, self.spec.state_width if with_state else 0)
        pulled = Pulled(weight.to(ids.device), state.view(torch.float32).to(ids.device))
        return lambda: pulled

    def read(self, ids: Ids, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        on_gpu = upload(ids_to_tensor(ids), self.device)
        rows = self._rows.find(on_gpu, torch.ones_like(on_gpu))
        return self._columns(rows[rows >= 0], names)

    def sizes(self) -> Sizes:
        return Sizes(self._rows.count(), self._waiting.count(), self._applied)

    def shard_rows(self) -> list[int]:
        return [self._rows.most]

    def shrink(self, decay: float, min_score: float, max_idle: int | None) -> int:
        self._sweep()
        heads = self._heads
        oldest = 0 if max_idle is None else self._applied - max_idle + 1
        wanted = eviction.decay(heads, self._scoring, decay, min_score, oldest)
        self._rows.pages.write(self._rows.every_row(), 0, self._words(heads))
        return self._keep(wanted)

    def drop(self) -> None:
        self._reset(Sizes(0, 0, 0))

    def _export(self, start: int, stop: int, names: Sequence[str]) -> Sequence[Columns]:
        if "marks" in names:
            buckets, waiting = self._waiting_in_order
            first, last = np.searchsorted(buckets, np.array([start, stop], np.uint64))
            return [{name: array[first:last] for name, array in waiting.items()}]
        buckets, order = self._rows_in_order
        first, last = np.searchsorted(buckets, np.array([start, stop], np.uint64))
        return [self._columns(upload(torch.from_numpy(order[first:last]), self.device), names)]

    def _write(self, shares: Sequence[Columns]) -> None:
        self._changed()
        (given,) = shares
        # Of an id that is given twice, the last counts.
        _, from_end = np.unique(given["ids"][::-1], return_index=True)
        given = columns.take(given, len(given["ids"]) - 1 - from_end)
        ids = upload(ids_to_tensor(given["ids"]), self.device)
        if "marks" in given:
            self._waiting.restore(ids, upload(torch.from_numpy(given["marks"].astype(np.int64)), self.device))
            return
        each_once = torch.ones_like(ids)
        rows = self._rows.insert(ids, self._rows.find(ids, each_once), each_once > 0, shows=1.0, step=self._applied)
        for name, values in given.items():
            self._rows.pages.write(rows, first_cells(self.spec)[name], self._words(as_words(values)))
        if penalty.hides_steps(self.spec, given):
            self._rows.pages.write(rows, self._rows.pages.width - 1, rows.new_zeros(len(rows), 1, dtype=torch.int32))
        self._waiting.remove(ids)

    def _reset(self, sizes: Sizes) -> None:
        self._changed()
        self._rows = GpuRows(self.spec, self._directory, self._gpu_bytes)
        self._rows.reserve(sizes.rows)
        self._waiting = GpuWaiting(self.device)
        self._applied = sizes.step
        self._steps_taken = 0
        self._next_promotion = _FIRST_PROMOTION

    def _idle_lengths(self, now: int) -> Ints:
        return eviction.idle_lengths(self._heads, now)

    def _histogram(self, cutoff: eviction.Cutoff) -> Ints:
        return eviction.histogram(self._heads, self._scoring, cutoff)

    def _evict(self, cutoff: eviction.Cutoff) -> None:
        self._keep(eviction.at_least(self._heads, self._scoring, cutoff))

    def _sweep(self) -> None:
        self._changed()
        self._waiting.sweep()

    def _keep(self, wanted: NDArray[np.bool_]) -> int:
        self._changed()
        self._rows.keep(upload(torch.from_numpy(wanted), self.device))
        return len(wanted) - int(np.count_nonzero(wanted))

    def _promote_if_due(self) -> None:
        self._steps_taken += 1
        if self._steps_taken == self._next_promotion:
            self._next_promotion += min(self._steps_taken, _MOST_STEPS_BETWEEN_PROMOTIONS)
            self._changed()
            self._rows.promote()

    def _columns(self, rows: torch.Tensor, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        kinds = columns.layout(self.spec)
        result = {name: np.empty((len(rows), *kinds[name][1]), kinds[name][0]) for name in names}
        for name, column in result.items():
            words = as_words(column)
            words[:] = self._rows.pages.read(rows, first_cells(self.spec)[name], words.shape[1]).cpu().numpy()
        if penalty.hides_steps(self.spec, names):
            result["weight"] *= self._remaining(rows, self._applied).cpu().numpy()
        return result

    def _remaining(self, rows: torch.Tensor, step: int) -> torch.Tensor:
        """`penalty.remaining`, on the GPU. A row of -1 reads as one with a rate of zero."""
        pages = self._rows.pages
        steps = (step + 1 - pages.read(rows, SEEN, 1)).clamp(min=0)
        exponents = pages.read(rows, pages.width - 1, 1).view(torch.float32) * steps
        return torch.where(exponents < penalty.MOST_EXPONENT, torch.exp(-exponents), 0.0)

    def _words(self, words: Words) -> torch.Tensor:
        return upload(torch.from_numpy(words.view(np.int32)), self.device)

    @functools.cached_property
    def _heads(self) -> Words:
        """The cells that come before each row's weights."""
        return self._rows.pages.read(self._rows.every_row(), 0, WEIGHT).cpu().numpy().view(np.uint32)

    @functools.cached_property
    def _rows_in_order(self) -> tuple[Ids, Ints]:
        """The rows' hash buckets, sorted, and the row of each."""
        return _in_hash_order(self._columns(self._rows.every_row(), ["ids"])["ids"])

    @functools.cached_property
    def _waiting_in_order(self) -> tuple[Ids, Columns]:
        ids, marks = self._waiting.everything()
        buckets, order = _in_hash_order(ids)
        return buckets, {"ids": ids[order], "marks": marks[order]}

    def _changed(self) -> None:
        """Any row is about to change, or to move."""
        self._prefetcher.forget_all()
        self._forget_summaries()

    def _forget_summaries(self) -> None:
        for cached in ("_heads", "_rows_in_order", "_waiting_in_order"):
            vars(self).pop(cached, None)


def _in_hash_order(ids: Ids) -> tuple[Ids, Ints]:
    order = hash_order(ids)
    return mix(ids[order]) >> HALF, order


def _settings(rule: options.SparseOptimizer) -> tuple[float, ...]:
    """In the order that the kernel reads them."""
    match rule:
        case options.Adagrad() | options.RowAdagrad():
            settings = [rule.initial_accumulator_value, rule.eps]
        case options.Adam():
            # A float32 would keep few digits of 0.999 apart from its nines.
            logs = [math.log(beta) if beta else -math.inf for beta in rule.betas]
            settings = [1 - rule.betas[0], 1 - rule.betas[1], rule.eps, *logs]
        case options.FTRL():
            settings = [rule.beta, rule.l1, rule.l2]
        case _:
            settings = [0]
    return tuple(map(float, settings))
