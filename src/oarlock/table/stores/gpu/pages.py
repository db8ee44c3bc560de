"""A matrix that grows a page at a time, so that no row is ever copied to make room.

Once the GPU has no room for a page, the next ones are in pinned host memory, which its kernels read across the bus.
"""

import weakref

import torch

from oarlock.kernels.gpu.launching import launch, tiling, upload
from oarlock.table.stores.gpu import row_kernels

# Torch would put smaller pages in blocks of 20 MB, and leave part of each unused.
PAGE_BYTES = 16 << 20
# With no limit given, this part of a GPU is left for the rest of the model.
_LEFT_FREE = 0.3
# Pages that are kept until those of the next table go.
_unreleased: dict[torch.device, list[torch.Tensor]] = {}


class Pages:
    """Rows of 32-bit cells.

    Attributes:
        addresses: Where each page starts, on the GPU.
        constants: What a kernel needs to find a row.
        gpu_rows: How many of the first rows have their place on the GPU itself.
    """

    def __init__(self, width: int, device: torch.device, gpu_bytes: int | None) -> None:
        self._device = device
        self._gpu_bytes = gpu_bytes
        self._page_rows = max(PAGE_BYTES // (4 * width), 1)
        self._pages: list[torch.Tensor] = []
        self.width = width
        self.constants = {"WIDTH": width, "PAGE_ROWS": self._page_rows}
        self.addresses = torch.zeros(1, dtype=torch.int64, device=device)
        self.gpu_rows = 0
        weakref.finalize(self, _release, self._pages, device).atexit = False

    def __len__(self) -> int:
        return len(self._pages) * self._page_rows

    def reserve(self, rows: int) -> None:
        if rows <= len(self):
            return
        shape = (self._page_rows, self.width)
        while len(self) < rows:
            if self.gpu_rows == len(self) and self._has_room():
                self._pages.append(torch.empty(shape, dtype=torch.int32, device=self._device))
                self.gpu_rows = len(self)
            else:
                pinned = self._device.type == "cuda"
                self._pages.append(torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=pinned))
        self.addresses = upload(torch.tensor([page.data_ptr() for page in self._pages]), self._device)

    def read(self, rows: torch.Tensor, first_cell: int, length: int) -> torch.Tensor:
        """These cells of each row, with zeros for a row that is negative."""
        words = torch.zeros(len(rows), length, dtype=torch.int32, device=self._device)
        self.read_into(rows, first_cell, words)
        return words

    def read_into(self, rows: torch.Tensor, first_cell: int, words: torch.Tensor) -> None:
        self._copy(rows, first_cell, words, writing=False)

    def write(self, rows: torch.Tensor, first_cell: int, words: torch.Tensor) -> None:
        self._copy(rows, first_cell, words.contiguous(), writing=True)

    def swap(self, these: torch.Tensor, those: torch.Tensor) -> None:
        for left, right in zip(these.split(self._page_rows), those.split(self._page_rows), strict=True):
            both = self.read(torch.cat([left, right]), 0, self.width)
            self.write(torch.cat([right, left]), 0, both)

    def _copy(self, rows: torch.Tensor, first_cell: int, words: torch.Tensor, *, writing: bool) -> None:
        if length := words.shape[1]:
            arguments = (self.addresses, first_cell, length, words)
            launch(row_kernels.copy, rows, *arguments, WRITING=writing, **self.constants, **tiling(length))

    def _has_room(self) -> bool:
        if self._gpu_bytes is not None:
            return (len(self._pages) + 1) * PAGE_BYTES <= self._gpu_bytes
        if self._device.type != "cuda":
            return True
        free, total = torch.cuda.mem_get_info(self._device)
        return free > _LEFT_FREE * total


def _release(pages: list[torch.Tensor], device: torch.device) -> None:
    """Torch would hand a pinned page out again at once, not knowing that a kernel may still be using it."""
    if device.type == "cuda" and pages and pages[-1].is_cpu:
        if torch.cuda.is_current_stream_capturing():  # The collector may come here within it, and a wait would end it.
            _unreleased.setdefault(device, []).extend(pages)
        else:
            torch.cuda.synchronize(device)
            _unreleased.pop(device, None)
    pages.clear()
