"""Copies, on the GPU, of the weights that the next batch needs from host memory. They cross the bus beside a step."""

import contextlib
from typing import NamedTuple

import torch

from oarlock.kernels.gpu.launching import upload
from oarlock.table.cells import WEIGHT
from oarlock.table.stores.gpu.pages import Pages


class _Copies(NamedTuple):
    """A line of `weights` for each of `rows` that is not -1."""

    rows: torch.Tensor
    weights: torch.Tensor


class HostRowPrefetcher:
    """Lookups prefer a copy to its row, so the table must call `finish` before it changes rows, and `forget` them.

    Attributes:
        directory: Tells a lookup's kernel, also in a CUDA graph, where `_lines` is, for how many rows, and where the
            copies are.
    """

    def __init__(self, dim: int, device: torch.device) -> None:
        self._dim = dim
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._coming: _Copies | None = None
        self._current: _Copies | None = None
        with torch.inference_mode(False):  # They are written in place, also once that mode has ended.
            self.directory = torch.zeros(3, dtype=torch.int64, device=device)
            # Each row's line among the copies, or -1. The last entry belongs to no row, and takes the writes to -1.
            self._lines = torch.full((1,), -1, dtype=torch.int32, device=device)

    def start(self, pages: Pages, rows: torch.Tensor) -> None:
        """Start to copy those of `rows` that are in host memory. They may repeat."""
        self.finish()
        if len(self._lines) <= len(pages):
            self.forget_all()
            with torch.inference_mode(False):
                self._lines = self._lines.new_full((len(pages) + 1,), -1)
        rows = rows.sort().values
        is_first = rows.diff(prepend=rows.new_full((1,), -1)) != 0
        wanted = torch.where(is_first & (rows >= pages.gpu_rows), rows, -1)
        self._coming = _Copies(wanted, self._lines.new_empty(len(rows), self._dim))
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            pages.read_into(wanted, WEIGHT, self._coming.weights)

    def finish(self) -> None:
        """Let lookups use the copies that were last started. The GPU waits for them, and the host does not."""
        coming = self._coming
        if coming is None:
            return
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        if self._current is not None:
            self.forget(self._current.rows)
        self._coming = None
        self._current = coming
        self._lines[coming.rows] = torch.arange(len(coming.rows), dtype=torch.int32, device=self._lines.device)
        entries = [self._lines.data_ptr(), len(self._lines) - 1, coming.weights.data_ptr()]
        self.directory.copy_(upload(torch.tensor(entries, device="cpu"), self.directory.device))

    def forget(self, rows: torch.Tensor) -> None:
        if self._current is not None:
            self._lines.index_fill_(0, rows.clamp(max=len(self._lines) - 1), -1)

    def forget_all(self) -> None:
        self.finish()
        if self._current is not None:
            self.forget(self._current.rows)
            self.directory.zero_()
            self._current = None
