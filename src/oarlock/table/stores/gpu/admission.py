"""`table.admission` on a GPU, with the same marks and the same draws."""

import numpy as np
import torch

from oarlock.table import admission, options
from oarlock.table.hashing import Ids, Words
from oarlock.table.spec import TableSpec
from oarlock.table.stores.gpu.hashing import mix, shifted
from oarlock.table.stores.gpu.rows import GpuRows, new_directory

_MARK = 2


class GpuWaiting:
    """An id that has been admitted keeps its entry, with a mark of zero, until the next sweep."""

    def __init__(self, device: torch.device) -> None:
        self._entries = GpuRows(None, new_directory(device), None)
        self._count = torch.zeros((), dtype=torch.int64, device=device)

    def count(self) -> int:
        return int(self._count) if self._entries.most else 0

    def admit(self, spec: TableSpec, ids: torch.Tensor, counts: torch.Tensor, step: int) -> torch.Tensor:
        """Count this step's occurrences of ids that have no row, and say which have earned one."""
        threshold = spec.entry(options.CountFilterEntry)
        if threshold is None:
            return _draw(spec, ids, counts, step)
        entries = self._entries.insert(ids, self._entries.find(ids, counts), counts > 0)
        totals = (self._marks(entries) >> 1) + counts
        chances = torch.minimum((totals - threshold.n + 1).clamp(min=0), counts)  # Occurrences from the nth on.
        admitted = _draw(spec, ids, chances, step)
        self._set(entries, torch.where(admitted, 0, 2 * totals.clamp(max=max(threshold.n, 1)) + 1))
        return admitted

    def remove(self, ids: torch.Tensor) -> None:
        if self._entries.most:
            self._set(self._entries.find(ids, torch.ones_like(ids)), torch.zeros_like(ids))

    def restore(self, ids: torch.Tensor, marks: torch.Tensor) -> None:
        self._set(self._entries.insert(ids, self._entries.find(ids, marks), marks > 0), marks)

    def sweep(self) -> None:
        """Forget the ids that have not occurred since the last sweep."""
        entries = self._entries.every_row()
        marks = self._marks(entries)
        recent = marks & 1 == 1
        self._set(entries, torch.where(recent, marks - 1, 0))
        self._entries.keep(recent)

    def everything(self) -> tuple[Ids, Words]:
        entries = self._entries.pages.read(self._entries.every_row(), 0, _MARK + 1).cpu().numpy().view(np.uint32)
        entries = entries[entries[:, _MARK] != 0]
        return entries[:, :_MARK].copy().view(np.uint64)[:, 0], entries[:, _MARK].copy()

    def _marks(self, entries: torch.Tensor) -> torch.Tensor:
        return self._entries.pages.read(entries, _MARK, 1).squeeze(1).long() & 0xFFFFFFFF

    def _set(self, entries: torch.Tensor, marks: torch.Tensor) -> None:
        self._count = self._count + ((entries >= 0) & (marks != 0)).sum() - (self._marks(entries) != 0).sum()
        self._entries.pages.write(entries, _MARK, marks.int()[:, None])


def _draw(spec: TableSpec, ids: torch.Tensor, chances: torch.Tensor, step: int) -> torch.Tensor:
    lottery = spec.entry(options.ProbabilityEntry)
    if lottery is None:
        return chances > 0
    salt = int(admission.salt(spec, step).view(np.int64)[0])
    draws = shifted(mix(mix(ids ^ salt)), 11).double() * 2.0**-53
    return (chances > 0) & (draws >= (1 - lottery.p) ** chances.double())
