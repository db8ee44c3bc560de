"""A hash table on a GPU, from any 64-bit id to a row. Ids are int64 tensors, and -1 stands for no row."""

import torch

from oarlock.errors import ConfigError
from oarlock.kernels.gpu.launching import launch, tiling, upload
from oarlock.table.cells import SHOWS, WEIGHT
from oarlock.table.spec import TableSpec
from oarlock.table.stores.gpu import row_kernels
from oarlock.table.stores.gpu.pages import Pages

MAX_ROWS = 2**31 - 1
_MAX_LOAD = 0.5
_LEAST_SLOTS = 1024
# One id for each thread of a program, so that no two threads make the same claim on a slot.
_PROBES = 128
# Room is kept for this many batches of new ids, which is how far the host can run ahead of the GPU.
_BATCHES_AHEAD = 4


def new_directory(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # It is written in place, also once that mode has ended.
        return torch.zeros(4, dtype=torch.int64, device=device)


class GpuRows:
    """New rows are numbered in the order of their ids in the batch, so the numbers too repeat from run to run.

    The count of rows lives on the GPU. The host knows a bound on it, and waits only if that is too high.

    Args:
        spec: Gives new rows their first values. Without one, a row is an id and one more cell.
        directory: Four numbers on the GPU, in which to tell lookups where the index and the pages are.
    """

    def __init__(self, spec: TableSpec | None, directory: torch.Tensor, gpu_bytes: int | None) -> None:
        device = directory.device
        self._device = device
        self._directory = directory
        self._dim = spec.dim if spec else 0
        self._key = spec.key - (spec.key >> 63 << 64) if spec else 0
        self._reach = float(spec.init_range) if spec else 0.0
        self.pages = Pages(WEIGHT + spec.dim + spec.state_width if spec else 3, device, gpu_bytes)
        self._keys, self._numbers = self._empty_index(0)
        self._count = torch.zeros(1, dtype=torch.int64, device=device)
        # How many ids `insert` has been given, and how many of those needed no row, as far as the GPU has said.
        self._offered = 0
        with torch.inference_mode(False):  # It is written in place, also once that mode has ended.
            self._spared = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._update_directory()

    def count(self) -> int:
        """It waits for the GPU."""
        return int(self._count)

    @property
    def most(self) -> int:
        """The count, or somewhat more while the GPU is behind."""
        return self._offered - int(self._spared)

    def every_row(self) -> torch.Tensor:
        return torch.arange(self.count(), device=self._device)

    def find(self, ids: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """The row of each id whose count is above zero."""
        rows = torch.empty_like(ids)
        launch(row_kernels.find, ids, counts, self._directory, rows, TILE=_PROBES)
        return rows

    def pull(
        self, ids: torch.Tensor, counts: torch.Tensor, rows: torch.Tensor, prefetched: torch.Tensor, *, first: bool
    ) -> torch.Tensor:
        """Each id's weights. Where its count is zero they are left unwritten. `first` gives new ids first values."""
        out = torch.empty(len(ids), self._dim, dtype=torch.float32, device=self._device)
        arguments = (counts, rows, self._directory, prefetched, self._key, self._reach if first else 0.0, out)
        launch(row_kernels.pull, ids, *arguments, DIM=self._dim, **self.pages.constants, **tiling(self._dim))
        return out

    def insert(
        self, ids: torch.Tensor, rows: torch.Tensor, wanted: torch.Tensor, *, shows: float = 0.0, step: int = 0
    ) -> torch.Tensor:
        """Give a row to each `wanted` id that has none in `rows`, and return all their rows. The ids are distinct."""
        if not len(ids):
            return rows
        if self.most + len(ids) > self._capacity():
            count = self.count()
            self.reserve(count + max(_BATCHES_AHEAD * len(ids), count // 16))
        new = wanted & (rows < 0)
        ends = new.cumsum(0) + self._count
        new_rows = torch.where(new, ends - 1, -1)
        launch(row_kernels.place, ids, new_rows, *self._index(), TILE=_PROBES)
        arguments = (new_rows, self.pages.addresses, self._key, self._reach, shows, step)
        launch(row_kernels.start, ids, *arguments, DIM=self._dim, **self.pages.constants, **tiling(self.pages.width))
        self._offered += len(ids)
        self._set_count(ends[-1:])
        return torch.maximum(rows, new_rows)

    def reserve(self, count: int) -> None:
        if count > MAX_ROWS:
            raise ConfigError(f"a table on a GPU holds at most {MAX_ROWS:,} rows; use servers, or gpu_memory=0")
        self.pages.reserve(count)
        self._update_directory()
        if count > _MAX_LOAD * len(self._keys):
            self._rebuild(self._numbers, count)

    def keep(self, wanted: torch.Tensor) -> None:
        """Drop the other rows, and fill their places with the last ones."""
        kept = self._bring_forward(wanted)
        self._set_count(torch.full_like(self._count, kept))

    def promote(self) -> None:
        """Give the places on the GPU to the rows that have been shown most."""
        if self.most > self.pages.gpu_rows and len(rows := self.every_row()) > self.pages.gpu_rows > 0:
            shows = self.pages.read(rows, SHOWS, 1).view(torch.float32).squeeze(1)
            hot = torch.zeros_like(rows, dtype=torch.bool)
            hot[shows.argsort(descending=True, stable=True)[: self.pages.gpu_rows]] = True
            self._bring_forward(hot, dropping=False)

    def _bring_forward(self, chosen: torch.Tensor, *, dropping: bool = True) -> int:
        """Swap rows until the `chosen` ones come first, and return how many they are."""
        count = int(chosen.sum())
        holes = (~chosen[:count]).nonzero().squeeze(1)
        late = chosen[count:].nonzero().squeeze(1) + count
        self.pages.swap(holes, late)
        # The extra entry, at -1, is for the slots that are free.
        moved = torch.arange(len(chosen) + 1, dtype=torch.int32, device=self._device)
        moved[holes] = late.int()
        moved[late] = holes.int()
        moved[moved >= (count if dropping else len(chosen))] = -1
        self._rebuild(moved[self._numbers], int(_MAX_LOAD * len(self._keys)))
        return count

    def _rebuild(self, numbers: torch.Tensor, room: int) -> None:
        """Make a new index, in which the old one's keys have these `numbers`."""
        keys = self._keys
        self._keys, self._numbers = self._empty_index(room)
        launch(row_kernels.place, keys, numbers, *self._index(), TILE=_PROBES)
        self._update_directory()

    def _update_directory(self) -> None:
        keys, numbers, last_slot = self._index()
        entries = [keys.data_ptr(), numbers.data_ptr(), last_slot, self.pages.addresses.data_ptr()]
        self._directory.copy_(upload(torch.tensor(entries, device="cpu"), self._device))

    def _empty_index(self, room: int) -> tuple[torch.Tensor, torch.Tensor]:
        slots = 1 << (max(int(room / _MAX_LOAD), _LEAST_SLOTS) - 1).bit_length()
        keys = torch.zeros(slots, dtype=torch.int64, device=self._device)
        return keys, torch.full((slots,), -1, dtype=torch.int32, device=self._device)

    def _index(self) -> tuple[torch.Tensor, torch.Tensor, int]:
        return self._keys, self._numbers, len(self._keys) - 1

    def _capacity(self) -> int:
        return min(len(self.pages), int(_MAX_LOAD * len(self._keys)))

    def _set_count(self, count: torch.Tensor) -> None:
        self._count = count
        # This number never falls, so a copy that is late leaves `most` too high, and never too low.
        self._spared.copy_(self._offered - count, non_blocking=True)
